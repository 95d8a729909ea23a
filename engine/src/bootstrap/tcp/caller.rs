//! The calling end of a TCP meeting. Every call blocks, until a deadline at most.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::Endpoint;
use super::wire::{CALLER_PROOF, GATE_PROOF, Inbox, Malformed, Message, Purpose, VERSION};
use crate::bootstrap::socket::{send_all, wait_readable};
use crate::bootstrap::{BootstrapError, deadline_after};
use crate::key::{JobKey, random};
use crate::shortage::SystemError;

/// One address of a host that drops packets must not use up the time for its others.
const CONNECT_TIME: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Why one attempt failed.
pub(super) enum Setback {
    /// Another attempt may do better.
    Passing(io::Error),
    Final(BootstrapError),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Passing(error)
    }
}

/// Whom to call.
pub(super) struct Callee {
    pub(super) endpoint: Endpoint,
    pub(super) purpose: Purpose,
    pub(super) key: JobKey,
    pub(super) timeout: Duration,
}

impl Callee {
    /// Calls, proves the key and holds a conversation, all again after each passing setback until the
    /// time is up. Only rank 0 is waited for when nothing listens: ranks start in any order.
    pub(super) fn call<T>(
        &self,
        mut converse: impl FnMut(Caller, Instant) -> Result<T, Setback>,
    ) -> Result<T, BootstrapError> {
        let deadline = deadline_after(self.timeout);
        let mut pause = FIRST_PAUSE;
        loop {
            let attempt = match self.connect(deadline) {
                Ok(mut caller) => {
                    self.prove(&mut caller, deadline).and_then(|()| converse(caller, deadline))
                }
                Err(error) if self.purpose == Purpose::Root => Err(error.into()),
                Err(error) => {
                    return Err(
                        self.unexpected(SystemError::os("cannot be reached", error).to_string())
                    );
                }
            };
            let source = match attempt {
                Ok(outcome) => return Ok(outcome),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(error)) if error.kind() == ErrorKind::InvalidData => {
                    return Err(self.unexpected("answers, but not as Tickwire does".into()));
                }
                Err(Setback::Passing(error)) => error,
            };
            std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
            pause = LONGEST_PAUSE.min(pause * 3 / 2);
            if Instant::now() >= deadline {
                let (what, endpoint) = (self.purpose.describe(), self.endpoint.to_string());
                return Err(BootstrapError::Unreachable {
                    what,
                    endpoint,
                    timeout: self.timeout,
                    source,
                });
            }
        }
    }

    /// Resolves the name afresh, since a container's may not exist yet.
    fn connect(&self, deadline: Instant) -> io::Result<Caller> {
        let mut outcome = Err(io::Error::other("the host has no address"));
        for address in self.endpoint.resolve()? {
            outcome = outcome.or_else(|_| Caller::connect(address, deadline));
        }
        outcome
    }

    fn prove(&self, caller: &mut Caller, deadline: Instant) -> Result<(), Setback> {
        let Message::Challenge { version, purpose, nonce: theirs } = caller.expect(deadline)?
        else {
            return Err(out_of_turn());
        };
        if version != VERSION {
            let problem = format!(
                "speaks version {version} of Tickwire's start-up protocol, and this program version {VERSION}"
            );
            return Err(Setback::Final(self.unexpected(problem)));
        }
        if purpose != self.purpose {
            return Err(Setback::Final(self.unexpected(format!(
                "is {}, not {}",
                purpose.describe(),
                self.purpose.describe()
            ))));
        }
        let ours = random();
        caller.send(&Message::Response {
            nonce: ours,
            proof: self.key.prove(&[CALLER_PROOF, &theirs, &ours]),
        })?;
        match caller.expect(deadline)? {
            Message::Admitted { proof }
                if self.key.verify(&[GATE_PROOF, &theirs, &ours], &proof) =>
            {
                Ok(())
            }
            _ => Err(Setback::Final(BootstrapError::WrongKey {
                with: format!("{} at {}", purpose.describe(), self.endpoint),
            })),
        }
    }

    fn unexpected(&self, problem: String) -> BootstrapError {
        BootstrapError::Endpoint { endpoint: self.endpoint.to_string(), problem }
    }
}

/// The setback of a message that does not belong where it came.
pub(super) fn out_of_turn() -> Setback {
    Setback::Passing(ErrorKind::InvalidData.into())
}

/// A connection to a gate.
pub(super) struct Caller {
    stream: TcpStream,
    inbox: Inbox,
}

impl Caller {
    fn connect(address: SocketAddr, deadline: Instant) -> io::Result<Self> {
        let patience =
            deadline.saturating_duration_since(Instant::now()).clamp(LONGEST_PAUSE, CONNECT_TIME);
        let stream = TcpStream::connect_timeout(&address, patience)?;
        // A call to a free local port now and then gets that very port as its own, and connects to itself.
        if stream.local_addr()? == stream.peer_addr()? {
            rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        Ok(Self { stream, inbox: Inbox::default() })
    }

    pub(super) fn send(&self, message: &Message) -> io::Result<()> {
        send_all(&self.stream, &message.encode())
    }

    /// The next message, or `None` at the deadline.
    pub(super) fn receive(&mut self, deadline: Instant) -> io::Result<Option<Message>> {
        loop {
            if let Some(message) = self.inbox.next().map_err(|Malformed| ErrorKind::InvalidData)? {
                return Ok(Some(message));
            }
            if !wait_readable(&self.stream, deadline)? {
                return Ok(None);
            }
            let mut bytes = [0; Inbox::READ_BYTES];
            match self.stream.read(&mut bytes)? {
                0 => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                count => self.inbox.extend(&bytes[..count]),
            }
        }
    }

    /// The next message, which is due.
    pub(super) fn expect(&mut self, deadline: Instant) -> io::Result<Message> {
        self.receive(deadline)?.ok_or_else(|| {
            let guess = "is it stopped, or out of descriptors (`ulimit -n`)?";
            io::Error::new(
                ErrorKind::TimedOut,
                format!("it took the call but fell silent: {guess}"),
            )
        })
    }

    /// Ends the connection, even while a forked child has a copy of the socket.
    pub(super) fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// A second handle, for sending while another thread listens.
    pub(super) fn sender(&self) -> io::Result<Self> {
        Ok(Self { stream: self.stream.try_clone()?, inbox: Inbox::default() })
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
