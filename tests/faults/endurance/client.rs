//! The processes that come to the host: the same test again, with a part to play.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Signal, set_parent_process_death_signal};
use tickwire::Address;

use super::talk::{self, HELLO, Parting, Talk};

const PART_VARIABLE: &str = "TICKWIRE_TEST_CLIENT";

/// What a client does. Each has a number to go by.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// Has as many rounds as each hello asks for, until it is killed from outside.
    Resident,
    /// Has rounds, and is killed so many microseconds after it starts to dial.
    Victim,
    /// Connects so many times.
    Caller,
}

/// A client's process, which waits to be told to [`go`](Self::go).
pub struct Client {
    pub process: Child,
    pub address: Address,
    line: UnixStream,
}

impl Client {
    pub fn start(
        part: Part,
        number: u64,
        (device, protocol): (&str, &str),
        host: &Address,
    ) -> Self {
        let (line, theirs) = UnixStream::pair().unwrap();
        let process = Command::new(std::env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(PART_VARIABLE, format!("{part:?} {number} {device} {protocol} {host}"))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { process, address: read_line(&line).parse().unwrap(), line }
    }

    pub fn go(&mut self) {
        writeln!(self.line).unwrap();
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn read_line(line: &UnixStream) -> String {
    BufReader::new(line).lines().next().expect("the other process has failed").unwrap()
}

/// Has the kernel kill this process after `delay`, at whatever instruction each thread is then.
fn kill_self_after(delay: Duration) {
    // SAFETY: both structures are plain C, for which zero is valid, and outlive the calls.
    unsafe {
        let (mut event, mut when): (libc::sigevent, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        when.it_value.tv_nsec = delay.subsec_nanos().into();
        let mut timer = std::ptr::null_mut();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &when, std::ptr::null_mut()), 0);
    }
}

/// In a client's process, plays its part and exits.
pub fn play_if_asked() {
    let Ok(orders) = std::env::var(PART_VARIABLE) else { return };
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let [part, number, device, protocol, host] = orders.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{orders}");
    };
    let (number, host): (u64, Address) = (number.parse().unwrap(), host.parse().unwrap());
    let mut engine = talk::engine(device, protocol);
    let mut line = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    writeln!(line, "{}", engine.address()).unwrap();
    read_line(&line);

    if part == "Caller" {
        for connection in 0..number {
            let (peer, parting) = (engine.connect(&host), Parting::of(connection));
            engine.send_copy::<u8>(peer, HELLO, &[]).unwrap();
            let talk = Talk::new(&mut engine, peer, connection.is_multiple_of(2));
            parting.converse(&mut engine, talk, false);
            if parting == Parting::ClientCloses {
                std::mem::replace(&mut engine, talk::engine(device, protocol)).close().unwrap();
            }
        }
        engine.close().unwrap();
        std::process::exit(0);
    }
    let peer = engine.connect(&host);
    let mut talk = Talk::new(&mut engine, peer, number.is_multiple_of(2));
    if part == "Victim" {
        kill_self_after(Duration::from_micros(number));
        loop {
            talk.round(&mut engine).unwrap();
        }
    }
    loop {
        let mut rounds = [0u64];
        engine.recv_blocking(peer, HELLO, &mut rounds).unwrap();
        (0..rounds[0]).for_each(|_| talk.round(&mut engine).unwrap());
        talk.settle(&mut engine, false);
    }
}
