//! A listener that admits callers who prove the job key, and spends little on those who do not.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::wire::{CALLER_PROOF, GATE_PROOF, Inbox, Message, Nonce, Purpose, VERSION};
use crate::housekeeping::{Housekeeper, Next, Service};
use crate::key::{JobKey, random};
use crate::shortage::SystemError;

/// Callers that have yet to prove the key. One more displaces the oldest, who tries again if genuine.
pub(super) const STRANGERS_MAX: usize = 128;
/// How long a caller has to prove the key.
const STRANGER_TIME: Duration = Duration::from_secs(10);
/// Kept well under [`STRANGERS_MAX`], so that a burst of genuine callers does not displace itself.
const ACCEPT_BATCH: usize = 16;
/// How long to leave callers in the backlog when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const LISTENER: u64 = 0;

/// One connection. Never reused, and ordered by arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct CallerId(u64);

/// What an admitted caller did.
pub(super) enum Visit {
    Admitted,
    Said(Message),
    Left,
}

/// What is offered behind a gate.
pub(super) trait Host: Send + 'static {
    const PURPOSE: Purpose;

    fn visit(&mut self, callers: &mut Callers, caller: CallerId, visit: Visit);
}

struct Connection {
    stream: TcpStream,
    inbox: Inbox,
    /// Shared, since every rank is sent the same table.
    outbox: VecDeque<Arc<[u8]>>,
    front_sent_bytes: usize,
    /// Hang up once the outbox is empty.
    dismissed: bool,
}

impl Connection {
    /// Sends what the socket takes, and says whether that was everything.
    fn flush(&mut self) -> io::Result<bool> {
        while let Some(front) = self.outbox.front() {
            match rustix::net::send(
                &self.stream,
                &front[self.front_sent_bytes..],
                SendFlags::NOSIGNAL,
            ) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                sent => self.front_sent_bytes += sent?,
            }
            if self.front_sent_bytes == front.len() {
                self.outbox.pop_front();
                self.front_sent_bytes = 0;
            }
        }
        Ok(true)
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut bytes = [0; Inbox::READ_BYTES];
        match self.stream.read(&mut bytes) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.inbox.extend(&bytes[..count]),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

struct Stranger {
    nonce: Nonce,
    deadline: Instant,
}

/// The open connections of a gate.
pub(super) struct Callers {
    epoll: OwnedFd,
    connections: HashMap<CallerId, Connection>,
    strangers: BTreeMap<CallerId, Stranger>,
    /// Admitted callers whose leaving the host has yet to hear of.
    departed: Vec<CallerId>,
}

impl Callers {
    pub(super) fn send(&mut self, caller: CallerId, message: &Message) {
        self.send_encoded(caller, message.encode().into());
    }

    /// Sends at once what the socket takes, and the rest later. A caller that has left is ignored.
    pub(super) fn send_encoded(&mut self, caller: CallerId, messages: Arc<[u8]>) {
        if let Some(connection) = self.connections.get_mut(&caller) {
            connection.outbox.push_back(messages);
            self.flush(caller);
        }
    }

    /// Sends last words, and hangs up.
    pub(super) fn dismiss(&mut self, caller: CallerId, message: &Message) {
        if let Some(connection) = self.connections.get_mut(&caller) {
            connection.dismissed = true;
            self.send(caller, message);
        }
    }

    pub(super) fn hang_up(&mut self, caller: CallerId) {
        let Some(connection) = self.connections.remove(&caller) else { return };
        // Closing is not enough while a forked child still shares the socket.
        let _ = epoll::delete(&self.epoll, &connection.stream);
        if self.strangers.remove(&caller).is_none() {
            self.departed.push(caller);
        }
    }

    fn flush(&mut self, caller: CallerId) {
        let Some(connection) = self.connections.get_mut(&caller) else { return };
        let interest = match connection.flush() {
            Ok(false) => EventFlags::IN | EventFlags::OUT,
            Ok(true) if !connection.dismissed => EventFlags::IN,
            _ => return self.hang_up(caller),
        };
        if epoll::modify(&self.epoll, &connection.stream, EventData::new_u64(caller.0), interest)
            .is_err()
        {
            self.hang_up(caller);
        }
    }
}

/// A listener and its callers, all behind one descriptor. Never blocks.
struct Gate<H> {
    listener: TcpListener,
    key: JobKey,
    host: H,
    callers: Callers,
    last_caller: u64,
    paused_until: Option<Instant>,
}

/// Serves `host` behind a non-blocking `listener` until the housekeeper is dropped.
pub(super) fn open(
    housekeeper: &Housekeeper,
    listener: TcpListener,
    key: JobKey,
    host: impl Host,
) -> io::Result<()> {
    let (port, epoll) = (housekeeper.port(), epoll::create(CreateFlags::CLOEXEC)?);
    epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    port.watch(&epoll, 0, EventFlags::IN)?;
    let callers = Callers {
        epoll,
        connections: HashMap::new(),
        strangers: BTreeMap::new(),
        departed: Vec::new(),
    };
    port.serve(Gate { listener, key, host, callers, last_caller: LISTENER, paused_until: None });
    Ok(())
}

impl<H: Host> Service for Gate<H> {
    fn run(&mut self, _: &[u32]) -> Next {
        self.serve(Instant::now()).map_or(Next::Idle, Next::At)
    }
}

impl<H> Drop for Gate<H> {
    fn drop(&mut self) {
        // Frees the port even while a child that is being started still shares the socket.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

impl<H: Host> Gate<H> {
    /// Does a bounded amount of work, and says when to be called again even if nothing happens.
    fn serve(&mut self, now: Instant) -> Option<Instant> {
        let mut space = [MaybeUninit::uninit(); 2 * STRANGERS_MAX];
        if let Ok((events, _)) =
            epoll::wait(&self.callers.epoll, &mut space, Some(&Timespec::default()))
        {
            for event in events {
                match event.data.u64() {
                    LISTENER => self.accept(now),
                    caller => self.attend(CallerId(caller)),
                }
                while let Some(caller) = self.callers.departed.pop() {
                    self.host.visit(&mut self.callers, caller, Visit::Left);
                }
            }
        }
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.watch_listener(EventFlags::IN);
        }
        loop {
            match self.callers.strangers.first_key_value() {
                Some((&oldest, stranger)) if stranger.deadline <= now => {
                    self.callers.hang_up(oldest)
                }
                oldest => {
                    return oldest
                        .map(|(_, stranger)| stranger.deadline)
                        .into_iter()
                        .chain(self.paused_until)
                        .min();
                }
            }
        }
    }

    fn watch_listener(&self, interest: EventFlags) {
        // Changing a registration that exists needs no resources, so it does not fail.
        let _ = epoll::modify(
            &self.callers.epoll,
            &self.listener,
            EventData::new_u64(LISTENER),
            interest,
        );
    }

    fn accept(&mut self, now: Instant) {
        for _ in 0..ACCEPT_BATCH {
            match self.listener.accept().and_then(|(stream, _)| self.challenge(stream, now)) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!("{}", SystemError::os("cannot accept a connection", error));
                    self.paused_until = Some(now + ACCEPT_PAUSE);
                    return self.watch_listener(EventFlags::empty());
                }
            }
        }
    }

    fn challenge(&mut self, stream: TcpStream, now: Instant) -> io::Result<()> {
        let callers = &mut self.callers;
        if callers.strangers.len() >= STRANGERS_MAX
            && let Some(&oldest) = callers.strangers.keys().next()
        {
            callers.hang_up(oldest);
        }
        self.last_caller += 1;
        let (caller, nonce) = (CallerId(self.last_caller), random());
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        epoll::add(&callers.epoll, &stream, EventData::new_u64(caller.0), EventFlags::IN)?;
        let connection = Connection {
            stream,
            inbox: Inbox::default(),
            outbox: VecDeque::new(),
            front_sent_bytes: 0,
            dismissed: false,
        };
        callers.connections.insert(caller, connection);
        callers.strangers.insert(caller, Stranger { nonce, deadline: now + STRANGER_TIME });
        callers.send(caller, &Message::Challenge { version: VERSION, purpose: H::PURPOSE, nonce });
        Ok(())
    }

    fn attend(&mut self, caller: CallerId) {
        if self
            .callers
            .connections
            .get_mut(&caller)
            .is_some_and(|connection| connection.fill().is_err())
        {
            return self.callers.hang_up(caller);
        }
        while let Some(connection) = self.callers.connections.get_mut(&caller) {
            match connection.inbox.next() {
                Ok(None) => return self.callers.flush(caller),
                Ok(Some(message)) if !connection.dismissed => self.hear(caller, message),
                _ => self.callers.hang_up(caller),
            }
        }
    }

    fn hear(&mut self, caller: CallerId, message: Message) {
        let Some(&Stranger { nonce: ours, .. }) = self.callers.strangers.get(&caller) else {
            return self.host.visit(&mut self.callers, caller, Visit::Said(message));
        };
        let Message::Response { nonce: theirs, proof } = message else {
            return self.callers.hang_up(caller);
        };
        if !self.key.verify(&[CALLER_PROOF, &ours, &theirs], &proof) {
            tracing::debug!("refused a caller with a different job key");
            return self.callers.dismiss(caller, &Message::WrongKey);
        }
        self.callers.strangers.remove(&caller);
        self.callers.send(
            caller,
            &Message::Admitted { proof: self.key.prove(&[GATE_PROOF, &ours, &theirs]) },
        );
        self.host.visit(&mut self.callers, caller, Visit::Admitted);
    }
}
