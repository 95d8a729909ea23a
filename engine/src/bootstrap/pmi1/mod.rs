//! A client of the PMI-1 line protocol, which Hydra and Slurm's `pmi2` plug-in speak on `PMI_FD`.

mod barrier;
mod descriptor;

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use self::barrier::Barrier;
use self::descriptor::claim;
pub(super) use self::descriptor::was_inherited;
use super::socket::{send_all, wait_readable};
use super::store::{CHUNK_MAX_BYTES, Store, first_name};
use super::{BootstrapError, Place, deadline_after};

const LINE_MAX_BYTES: usize = 4096;

/// How long an aborting rank waits to be killed, so that the launcher reads the request before it sees an exit.
const ABORT_WAIT: Duration = Duration::from_secs(2);

/// Hydra discards the output that it has not forwarded when it reads an abort, and that output says why.
const OUTPUT_WAIT: Duration = Duration::from_millis(100);

/// A session with the launcher.
pub(crate) struct Pmi1 {
    stream: BufReader<UnixStream>,
    /// The start of a line whose end had not come by the deadline.
    line: Vec<u8>,
    place: Place,
    timeout: Duration,
    store_name: String,
    key_max_bytes: usize,
    value_max_bytes: usize,
    fences: u32,
    /// Requests to the name service that were given up, whose answers are to be skipped.
    unanswered: u32,
    hung_up: bool,
}

impl Pmi1 {
    /// Takes over the inherited socket and greets the launcher.
    pub(super) fn inherit(
        descriptor: RawFd,
        place: Place,
        timeout: Duration,
    ) -> Result<Self, BootstrapError> {
        Self::over(claim(descriptor)?, place, timeout)
    }

    pub(crate) fn over(
        stream: UnixStream,
        place: Place,
        timeout: Duration,
    ) -> Result<Self, BootstrapError> {
        let mut session = Self {
            stream: BufReader::new(stream),
            line: Vec::new(),
            place,
            timeout,
            store_name: String::new(),
            key_max_bytes: 0,
            value_max_bytes: 0,
            fences: 0,
            unanswered: 0,
            hung_up: false,
        };
        session.greet()?;
        session.store_name =
            session.request("cmd=get_my_kvsname", "my_kvsname")?.require("kvsname")?.to_owned();
        session.learn_limits()?;
        // A program that exits without `finalize` leaves the socket open, and its addresses in the store.
        if place.rank == 0
            && session.look_up(0, &first_name())?.success("get", "get_result").is_ok()
        {
            return Err(BootstrapError::SecondProgram {
                evidence: "the launcher's store is in use",
            });
        }
        Ok(session)
    }

    fn greet(&mut self) -> Result<(), BootstrapError> {
        match self.request("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init") {
            // Hydra and Slurm both close the socket when they are sent `finalize`.
            Err(_) if self.hung_up => {
                Err(BootstrapError::SecondProgram { evidence: "the launcher has closed PMI_FD" })
            }
            reply => reply.map(drop),
        }
    }

    fn learn_limits(&mut self) -> Result<(), BootstrapError> {
        let maxes = self.request("cmd=get_maxes", "maxes")?;
        // Each is the size of a C buffer, so it counts a closing zero. A value needs room for its mark too.
        let limit = |name| match maxes.require(name)?.parse::<usize>() {
            Ok(bytes @ 3..) => Ok(bytes - 1),
            _ => Err(failure(format!("its answer {:?} has no usable `{name}`", maxes.0))),
        };
        self.key_max_bytes = limit("keylen_max")?;
        self.value_max_bytes = limit("vallen_max")?.min(CHUNK_MAX_BYTES);
        Ok(())
    }

    fn send(&mut self, request: &str) -> Result<(), BootstrapError> {
        send_all(self.stream.get_ref(), format!("{request}\n").as_bytes()).map_err(|error| {
            self.hung_up |=
                matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
            failure(format!("cannot write to PMI_FD: {error}"))
        })
    }

    /// The next line, or `None` at the deadline.
    fn receive(&mut self, deadline: Instant) -> Result<Option<Reply>, BootstrapError> {
        let unreadable = |error: io::Error| failure(format!("cannot read from PMI_FD: {error}"));
        loop {
            if self.stream.buffer().is_empty()
                && !wait_readable(self.stream.get_ref(), deadline).map_err(unreadable)?
            {
                return Ok(None);
            }
            let available = match self.stream.fill_buf() {
                Ok(bytes) => bytes.len(),
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted | ErrorKind::WouldBlock => continue,
                    ErrorKind::ConnectionReset => 0,
                    _ => return Err(unreadable(error)),
                },
            };
            if available == 0 {
                self.hung_up = true;
                return Err(failure("it closed the connection".into()));
            }
            // Reading past what is buffered could block beyond the deadline.
            self.stream
                .by_ref()
                .take(available as u64)
                .read_until(b'\n', &mut self.line)
                .map_err(unreadable)?;
            if self.line.len() > LINE_MAX_BYTES {
                return Err(failure(format!("it sent a line of over {LINE_MAX_BYTES} bytes")));
            }
            if self.line.ends_with(b"\n") {
                let reply = Reply(String::from_utf8_lossy(&self.line).trim().to_owned());
                self.line.clear();
                let of_name_service =
                    matches!(reply.field("cmd"), Some("publish_result" | "lookup_result"));
                if self.unanswered == 0 || !of_name_service {
                    return Ok(Some(reply));
                }
                self.unanswered -= 1;
            }
        }
    }

    /// Sends a request and returns the answer, whatever it says.
    fn ask(&mut self, request: &str) -> Result<Reply, BootstrapError> {
        self.send(request)?;
        let (command, timeout) = (command_of(request), self.timeout);
        self.receive(deadline_after(timeout))?.ok_or_else(|| {
            failure(format!("no answer to `{command}` within {timeout:?} (job.timeout)"))
        })
    }

    fn request(&mut self, request: &str, expected: &str) -> Result<Reply, BootstrapError> {
        self.ask(request)?.success(command_of(request), expected)
    }

    fn key(&self, rank: u32, name: &str) -> Result<String, BootstrapError> {
        let key = format!("tickwire-{rank}-{name}");
        if key.len() > self.key_max_bytes {
            let limit = self.key_max_bytes;
            return Err(failure(format!(
                "its keys of up to {limit} bytes are too short for {key:?}"
            )));
        }
        Ok(key)
    }

    fn look_up(&mut self, rank: u32, name: &str) -> Result<Reply, BootstrapError> {
        self.ask(&format!("cmd=get kvsname={} key={}", self.store_name, self.key(rank, name)?))
    }
}

impl Store for Pmi1 {
    const PROTOCOL: &'static str = "PMI-1";

    fn value_max_bytes(&self) -> usize {
        self.value_max_bytes
    }

    fn put(&mut self, name: &str, value: &str) -> Result<(), BootstrapError> {
        let key = self.key(self.place.rank, name)?;
        let request = format!("cmd=put kvsname={} key={key} value={value}", self.store_name);
        self.request(&request, "put_result").map(drop)
    }

    fn fence(&mut self) -> Result<(), BootstrapError> {
        Barrier::enter(self)?.wait()
    }

    fn get(&mut self, rank: u32, name: &str) -> Result<String, BootstrapError> {
        let reply = self.look_up(rank, name)?;
        let reply = reply.success(&format!("get {name} of rank {rank}"), "get_result")?;
        Ok(reply.require("value")?.to_owned())
    }

    fn abort(&mut self, code: u8) {
        std::thread::sleep(OUTPUT_WAIT);
        if self.send(&format!("cmd=abort exitcode={code}")).is_ok() {
            let _ = self.receive(deadline_after(ABORT_WAIT));
        }
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        self.request("cmd=finalize", "finalize_ack").map(drop)
    }
}

/// The command alone: the rest of a request may hold the job key, which no error may show.
fn command_of(request: &str) -> &str {
    request.trim_start_matches("cmd=").split(' ').next().unwrap_or_default()
}

fn failure(problem: String) -> BootstrapError {
    BootstrapError::Launcher { protocol: Pmi1::PROTOCOL, problem }
}

/// One line of `name=value` words from the launcher.
struct Reply(String);

impl Reply {
    fn field(&self, name: &str) -> Option<&str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn require(&self, name: &str) -> Result<&str, BootstrapError> {
        self.field(name).ok_or_else(|| failure(format!("its answer {:?} has no `{name}`", self.0)))
    }

    /// Hydra reports a failure in `rc`; Slurm's name service does so in `info`.
    fn success(self, request: &str, expected: &str) -> Result<Self, BootstrapError> {
        let good = self.field("cmd") == Some(expected)
            && self.field("rc").is_none_or(|code| code == "0")
            && self.field("info").is_none_or(|info| info == "ok");
        if good {
            Ok(self)
        } else {
            Err(failure(format!("`{request}` was answered with {:?}", self.0)))
        }
    }
}

#[cfg(test)]
mod tests;
