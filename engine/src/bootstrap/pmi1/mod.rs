//! A client of the PMI-1 line protocol, which Hydra and Slurm's `pmi2` plug-in speak on `PMI_FD`.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::FdFlags;
use rustix::net::SocketType;

use super::socket::{send_all, wait_readable};
use super::store::{ROLL_CALL_TIME, Store};
use super::{BootstrapError, MissingRanks, Place, deadline_after};

const LINE_MAX_BYTES: usize = 4096;

/// The store shows nothing until a barrier completes, so ranks also sign in with the launcher's name
/// service, which answers at once. It is one list in one process: larger jobs leave it alone.
const ROLL_CALL_MAX_RANKS: u32 = 4096;

/// How long an aborting rank waits to be killed, so that the launcher reads the request before it sees an exit.
const ABORT_WAIT: Duration = Duration::from_secs(2);

/// Hydra discards the output that it has not forwarded when it reads an abort, and that output says why.
const OUTPUT_WAIT: Duration = Duration::from_millis(100);

/// A session with the launcher.
pub(super) struct Pmi1 {
    stream: BufReader<UnixStream>,
    /// The start of a line whose end had not come by the deadline.
    line: Vec<u8>,
    place: Place,
    timeout: Duration,
    store_name: String,
    fences: u32,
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

    pub(super) fn over(
        stream: UnixStream,
        place: Place,
        timeout: Duration,
    ) -> Result<Self, BootstrapError> {
        let stream = BufReader::new(stream);
        let mut session =
            Self { stream, line: Vec::new(), place, timeout, store_name: String::new(), fences: 0 };
        session.request("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        session.store_name =
            session.request("cmd=get_my_kvsname", "my_kvsname")?.require("kvsname")?.to_owned();
        Ok(session)
    }

    fn send(&mut self, request: &str) -> Result<(), BootstrapError> {
        send_all(self.stream.get_ref(), format!("{request}\n").as_bytes())
            .map_err(|error| failure(format!("cannot write to PMI_FD: {error}")))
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
                Ok([]) => return Err(failure("it closed the connection".into())),
                Ok(bytes) => bytes.len(),
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
                    ) =>
                {
                    continue;
                }
                Err(error) => return Err(unreadable(error)),
            };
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
                return Ok(Some(reply));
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

    fn roll_name(&self, rank: u32) -> String {
        format!("tickwire-{}-{}-{rank}", self.store_name, self.fences)
    }

    /// Asks after each rank while the barrier is still open. `None` if it completes meanwhile.
    fn call_roll(&mut self) -> Result<Option<MissingRanks>, BootstrapError> {
        let deadline = deadline_after(ROLL_CALL_TIME);
        let mut missing = Vec::new();
        for rank in 0..self.place.size {
            self.send(&format!("cmd=lookup_name service={}", self.roll_name(rank)))?;
            let Some(reply) = self.receive(deadline)? else { break };
            if reply.field("cmd") == Some("barrier_out") {
                // The look-up's answer is still to come.
                return Ok(self
                    .receive(deadline_after(self.timeout))?
                    .is_none()
                    .then(MissingRanks::default));
            }
            if reply.success("lookup_name", "lookup_result").is_err() {
                missing.push(rank);
            }
        }
        Ok(Some(missing.into_iter().collect()))
    }
}

impl Store for Pmi1 {
    const PROTOCOL: &'static str = "PMI-1";

    fn put(&mut self, name: &str, value: &str) -> Result<(), BootstrapError> {
        let request = format!(
            "cmd=put kvsname={} key=tickwire-{}-{name} value={value}",
            self.store_name, self.place.rank
        );
        self.request(&request, "put_result").map(drop)
    }

    fn fence(&mut self) -> Result<(), BootstrapError> {
        self.fences += 1;
        let signed_in = self.place.size <= ROLL_CALL_MAX_RANKS && {
            let request =
                format!("cmd=publish_name service={} port=here", self.roll_name(self.place.rank));
            self.ask(&request)?.success("publish_name", "publish_result").is_ok()
        };
        self.send("cmd=barrier_in")?;
        if let Some(reply) = self.receive(deadline_after(self.timeout))? {
            return reply.success("barrier_in", "barrier_out").map(drop);
        }
        let missing = if signed_in { self.call_roll()? } else { Some(MissingRanks::default()) };
        missing.map_or(Ok(()), |missing| {
            Err(BootstrapError::Timeout { timeout: self.timeout, missing })
        })
    }

    fn get(&mut self, rank: u32, name: &str) -> Result<String, BootstrapError> {
        let reply =
            self.ask(&format!("cmd=get kvsname={} key=tickwire-{rank}-{name}", self.store_name))?;
        Ok(reply
            .success(&format!("get {name} of rank {rank}"), "get_result")?
            .require("value")?
            .to_owned())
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

/// Duplicates the launcher's socket and keeps the original from this process's children.
///
/// An inherited descriptor is never close-on-exec. One that is has been claimed already, or is some
/// other file that got the number after a wrapper closed it.
fn claim(descriptor: RawFd) -> Result<UnixStream, BootstrapError> {
    static CLAIMING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = CLAIMING.lock();
    let unusable = |why: &str| BootstrapError::Environment {
        variable: "PMI_FD",
        problem: format!("is {descriptor}, {why}"),
    };
    // SAFETY: F_GETFD touches no memory and reports a closed descriptor as an error.
    let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
    if flags < 0 {
        return Err(unusable(
            "which is not open: whatever runs between the launcher and this program must pass it on",
        ));
    }
    if flags & libc::FD_CLOEXEC != 0 {
        return Err(unusable(
            "which is already in use: a launched process can join its job only once",
        ));
    }
    // SAFETY: it is open, and was inherited for this purpose, so nothing in the process owns it or closes it.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    if rustix::net::sockopt::socket_type(socket) != Ok(SocketType::STREAM) {
        return Err(unusable("which is not a stream socket"));
    }
    let duplicate = || -> io::Result<UnixStream> {
        rustix::io::fcntl_setfd(socket, FdFlags::CLOEXEC)?;
        Ok(socket.try_clone_to_owned()?.into())
    };
    duplicate().map_err(|error| unusable(&format!("which cannot be duplicated: {error}")))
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
