//! The test's own side of a run: it starts the ranks, relays their meetings and judges their ends.
//!
//! Each rank has a socket to it. Once every living rank has written a line, each gets all the lines.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use rustix::process::Signal;

use super::wait_limit;

/// Tells a process which run and rank it is.
pub const ROLE_VARIABLE: &str = "TICKWIRE_TEST_ROLE";

/// A rank's last line, once its body has passed.
pub const PASSED: &str = "passed";

struct Rank {
    line: UnixStream,
    /// Its process and standard error, unless it is a thread.
    process: Option<(Child, File)>,
    said: Option<String>,
    ended: bool,
}

pub struct Conductor {
    label: String,
    victims: Range<usize>,
    ranks: Vec<Rank>,
    heard: (Sender<Heard>, Receiver<Heard>),
}

/// A rank's line, or the end of its socket.
type Heard = (usize, Option<String>);

impl Conductor {
    pub fn new(label: String, victims: Range<usize>) -> Self {
        Self { label, victims, ranks: Vec::new(), heard: channel() }
    }

    pub fn add_thread(&mut self, body: impl FnOnce(UnixStream) + Send + 'static) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let name = format!("rank {}", self.ranks.len());
        thread::Builder::new().name(name).spawn(move || body(theirs)).unwrap();
        self.listen(ours, None);
    }

    /// Runs the current test again in a process of its own, with the socket as its standard input.
    pub fn add_process(&mut self, role: &str) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let errors = tempfile::tempfile().unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args([
                thread::current().name().unwrap(),
                "--exact",
                "--include-ignored",
                "--nocapture",
            ])
            .env(ROLE_VARIABLE, role)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(errors.try_clone().unwrap())
            .spawn();
        self.listen(ours, Some((child.unwrap(), errors)));
    }

    fn listen(&mut self, line: UnixStream, process: Option<(Child, File)>) {
        let (rank, heard) = (self.ranks.len(), self.heard.0.clone());
        let lines = BufReader::new(line.try_clone().unwrap()).lines().map_while(Result::ok);
        thread::spawn(move || {
            lines.map(Some).chain([None]).try_for_each(|text| heard.send((rank, text)))
        });
        self.ranks.push(Rank { line, process, said: None, ended: false });
    }

    /// Returns once every rank has passed, and panics as soon as one has not.
    pub fn see_out(mut self) {
        let label = self.label.clone();
        while self.ranks.iter().any(|rank| !rank.ended) {
            // Longer than a rank's own wait limit, whose failure says more.
            let Ok((index, text)) = self.heard.1.recv_timeout(wait_limit() * 2) else {
                let met: Vec<bool> = self.ranks.iter().map(|rank| rank.said.is_some()).collect();
                panic!("{label} hangs; the ranks that wait at a meeting: {met:?}");
            };
            let rank = &mut self.ranks[index];
            match text {
                Some(text) if text == PASSED => {
                    assert!(!self.victims.contains(&index), "{label}: rank {index} lived");
                    rank.ended = true;
                }
                Some(text) => rank.said = Some(text),
                None if rank.ended => {}
                None => {
                    let status = rank.process.as_mut().map(|(child, _)| child.wait().unwrap());
                    let killed = status.and_then(|status| status.signal());
                    let expected =
                        self.victims.contains(&index) && killed == Some(Signal::KILL.as_raw());
                    assert!(expected, "{label}: rank {index} failed ({status:?})");
                    rank.ended = true;
                }
            }
            self.relay();
        }
    }

    fn relay(&mut self) {
        if self.ranks.iter().all(|rank| rank.ended || rank.said.is_some()) {
            let said = self.ranks.iter_mut().map(|rank| rank.said.take().unwrap_or_default());
            let all = said.collect::<Vec<_>>().join("\t") + "\n";
            for rank in self.ranks.iter_mut().filter(|rank| !rank.ended) {
                // A rank that has just died is judged when its socket ends.
                let _ = rank.line.write_all(all.as_bytes());
            }
        }
    }
}

impl Drop for Conductor {
    fn drop(&mut self) {
        for (child, _) in self.ranks.iter_mut().filter_map(|rank| rank.process.as_mut()) {
            let _ = child.kill();
        }
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            let _ = rank.line.shutdown(Shutdown::Both);
            let Some((child, errors)) = &mut rank.process else { continue };
            let mut text = String::new();
            let _ = child.wait().and(errors.rewind()).and(errors.read_to_string(&mut text));
            if !text.is_empty() {
                eprintln!("rank {index} of {}:\n{}", self.label, text.trim());
            }
        }
    }
}
