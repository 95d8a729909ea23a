//! What two engines tell each other when they meet, and the link that is made of it.
//!
//! 1. The acceptor sends a `Challenge`.
//! 2. The dialler sends a `Dial`: its own challenge and its hello.
//! 3. The acceptor answers `Accept`, with its hello, its descriptors and the link's file; or not.
//! 4. The dialler sends `Confirm`, with its descriptors.
//! 5. The acceptor answers `Ready`; or `Exhausted`, which it may say in place of any message.
//!
//! So each end hands over descriptors only once the other has proved the job key, and by the time
//! that either can write a frame, the other needs nothing more from it or from the system.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Pid;
use sha2::{Digest, Sha256};
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::Identity;
use tickwire_components::link::{LinkInfo, QueueLimits, Ticket};
use tickwire_components::remote::{Atomics, RemoteAccess};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::layout::{FRONT_BYTES, Layout, Page, Side, map_front};
use super::link::{Knocker, Parts, Slot};
use super::reach::{Reach, probe};
use super::ring::Shape;
use super::socket::Socket;
use crate::config::sections::shm::ShmSettings;
use crate::devices::Setup;
use crate::handshake::{Hello, PREAMBLE, Route};
use crate::key::{JobKey, random};
use crate::memory::{MemoryFile, Pool};
use crate::shortage::{Shortage, advise};
use crate::wake::Bell;

/// The byte that follows the preamble of each message.
pub mod kind {
    pub const CHALLENGE: u8 = 1;
    pub const DIAL: u8 = 2;
    pub const ACCEPT: u8 = 3;
    pub const CONFIRM: u8 = 4;
    pub const CROSSED: u8 = 5;
    pub const WRONG_KEY: u8 = 6;
    /// A `Shortage` follows, if it is one of those.
    pub const EXHAUSTED: u8 = 7;
    pub const READY: u8 = 8;
}

pub type Challenge = [u8; 16];

/// The device's own part of a hello.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Extra {
    cookie_address: U64,
    cookie: U64,
    ring_bytes: U32,
    slot: U32,
    single_copy: u8,
}

/// The fault for a failed step of a handshake.
pub fn fault(error: io::Error) -> Fault {
    use io::ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Fault::new(Cause::Unreachable, "its engine has closed or exited"),
        UnexpectedEof | BrokenPipe | ConnectionReset => Cause::Died.into(),
        InvalidData | InvalidInput | PermissionDenied => Fault::new(Cause::Protocol, error),
        _ => Fault::new(
            Cause::Exhausted,
            advise(format_args!("connecting over shared memory: {error}")),
        ),
    }
}

/// The fault for what follows a peer's `Exhausted`.
pub fn peer_exhausted(body: &[u8]) -> Fault {
    let shortages = [Shortage::Descriptors, Shortage::Memory];
    let detail = match shortages.into_iter().find(|&shortage| body == [shortage as u8]) {
        Some(shortage) => format!("the peer is {shortage}"),
        None => format!("the peer has no room for a link, of which it may have {}", Page::SLOTS),
    };
    Fault::new(Cause::Exhausted, detail)
}

/// Tells a caller why it gets no link, if that is something that it should hear.
pub fn refuse(socket: &Socket, fault: &Fault) {
    // A caller that cannot be told sees its socket close.
    let _ = match fault.cause() {
        Cause::WrongKey => socket.send(&[&PREAMBLE, &[kind::WRONG_KEY]], &[]),
        Cause::Exhausted => {
            tracing::warn!(%fault, "refused a connection");
            let shortage = Shortage::behind(&fault.to_string()).map(|shortage| shortage as u8);
            socket.send(&[&PREAMBLE, &[kind::EXHAUSTED], shortage.as_slice()], &[])
        }
        _ => Ok(()),
    };
}

/// What this engine brings to every link.
pub struct Local {
    pub identity: Identity,
    pub key: JobKey,
    pub timeout: Duration,
    /// The same for two engines exactly if they can reach each other's sockets.
    pub host: [u8; 8],
    pub doorbell: MemoryFile,
    pub bell: Bell,
    /// Cloned for each link that its peer may be using, and that the device has yet to hear of.
    pub unseen: Arc<()>,
    pool: Arc<MemoryFile>,
    settings: ShmSettings,
    /// A random number that peers read back, to check that a process id is ours.
    cookie: u64,
}

fn host_id() -> io::Result<[u8; 8]> {
    let read =
        |path| std::fs::read(path).map_err(|error| io::Error::other(format!("{path}: {error}")));
    let boot = read("/proc/sys/kernel/random/boot_id")?;
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net")?.st_ino;
    let digest = Sha256::new().chain_update(boot).chain_update(namespace.to_le_bytes()).finalize();
    Ok(*digest.first_chunk().expect("SHA-256 is longer than a host id"))
}

impl Local {
    pub fn new(setup: &Setup<'_>, pool: &Pool) -> io::Result<Self> {
        Ok(Self {
            identity: setup.identity,
            key: setup.key.clone(),
            timeout: setup.settings.peer.timeout,
            host: host_id()?,
            doorbell: MemoryFile::new("tickwire-doorbell", FRONT_BYTES)?,
            bell: Bell::new()?,
            unseen: Arc::default(),
            pool: pool.file(),
            settings: setup.settings.shm.clone(),
            cookie: u64::from_ne_bytes(random()),
        })
    }

    pub fn describe(&self) -> String {
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        let large = if !self.settings.single_copy {
            "large heap buffers go through the ring, as shm.single_copy is off"
        } else if !probe(rustix::process::getpid(), self.cookie_address(), self.cookie) {
            "large heap buffers go through the ring, as process_vm_readv is denied"
        } else if scope.is_ok_and(|scope| scope.trim() != "0") {
            "kernel.yama.ptrace_scope may send large heap buffers through the ring"
        } else {
            "large messages take one copy"
        };
        format!("peers on this host and in this network namespace; {large}")
    }

    fn cookie_address(&self) -> u64 {
        (&raw const self.cookie).expose_provenance() as u64
    }

    /// The descriptors that a peer needs of us, in the order that [`Meeting::link`] takes them.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.doorbell.as_fd(), self.bell.as_fd(), self.pool.as_fd()]
    }

    pub fn hello(&self, route: Route, ticket: Ticket, name: u64, slot: Slot) -> Hello {
        let settings = &self.settings;
        let queue = QueueLimits {
            frame_bytes: settings.frame_size.bytes().min(settings.ring_size.bytes() / 4) as u32,
            credits: settings.credits,
            window: settings.credits.div_ceil(2),
            repost_batch: 1,
            reserve: 8,
        };
        let extra = Extra {
            cookie_address: self.cookie_address().into(),
            cookie: self.cookie.into(),
            ring_bytes: (settings.ring_size.bytes() as u32).into(),
            slot: slot.0.into(),
            single_copy: settings.single_copy.into(),
        };
        Hello {
            from: self.identity,
            to: route.peer,
            ticket,
            path: route.path,
            name,
            eager_limit: settings.eager_limit.bytes() as u32,
            queues: [queue].into_iter().collect(),
            address: self.host.to_vec(),
            extra: extra.as_bytes().to_vec(),
        }
    }
}

/// Two hellos that make a link.
pub struct Meeting {
    hellos: [Hello; 2],
    extras: [Extra; 2],
    side: Side,
    pub layout: Layout,
    unseen: Arc<()>,
}

impl Meeting {
    pub fn new(local: &Local, ours: Hello, theirs: Hello, side: Side) -> Result<Self, Cause> {
        let read = |hello: &Hello| {
            let (extra, [queue]) = (Extra::read_from_bytes(&hello.extra).ok()?, &*hello.queues)
            else {
                return None;
            };
            let shape = Shape::new(extra.ring_bytes.get() as usize, queue.frame_bytes as usize)?;
            (extra.slot.get() < Page::SLOTS).then_some((extra, shape))
        };
        let (our, their) = read(&ours).zip(read(&theirs)).ok_or(Cause::Protocol)?;
        if (theirs.from, theirs.to, theirs.name) != (ours.to, ours.from, ours.name) {
            return Err(Cause::Protocol);
        }
        let shapes = if side == Side::Acceptor { [our.1, their.1] } else { [their.1, our.1] };
        Ok(Self {
            hellos: [ours, theirs],
            extras: [our.0, their.0],
            side,
            layout: Layout(shapes),
            unseen: local.unseen.clone(),
        })
    }

    /// Checks and maps what the peer has handed over.
    pub fn link(
        &self,
        file: &MemoryFile,
        [doorbell, bell, pool]: [OwnedFd; 3],
        process: Option<Pid>,
        gone: Arc<AtomicBool>,
    ) -> io::Result<(LinkInfo, Parts)> {
        let ([ours, theirs], [our, their]) = (&self.hellos, &self.extras);
        let (producer, consumer) = self.layout.map(file, self.side)?;
        let (doorbell, directory) = map_front(&MemoryFile::adopt(doorbell)?)?;
        fcntl_setfl(&bell, OFlags::NONBLOCK)?;
        let knocker = Knocker { doorbell, slot: Slot(their.slot.get()), bell: bell.into() };
        let single_copy = our.single_copy != 0 && their.single_copy != 0;
        let process = process.filter(|&process| {
            single_copy && probe(process, their.cookie_address.get(), their.cookie.get())
        });
        let reach = Reach::new(MemoryFile::adopt(pool)?, process, gone);
        let info = LinkInfo {
            path: ours.path,
            ticket: ours.ticket,
            remote: RemoteAccess {
                read: true,
                write: true,
                atomics: Atomics::Global,
                costly_registration: false,
            },
            megabits_per_second: 80_000,
            ..theirs.link(&ours.queues, ours.eager_limit as usize)
        };
        let (slot, _unseen) = (Slot(our.slot.get()), self.unseen.clone());
        Ok((info, Parts { slot, producer, consumer, knocker, reach, directory, _unseen }))
    }
}
