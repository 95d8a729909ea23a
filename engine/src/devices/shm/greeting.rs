//! What two engines tell each other when they meet, and the link that is made of it.
//!
//! 1. The acceptor sends a `Challenge`.
//! 2. The dialler sends a `Dial`: its own challenge and its hello.
//! 3. The acceptor answers `Accept`, with its hello, its descriptors and the link's file; or
//!    `Again`, if the dial has crossed its own or was too long in coming.
//! 4. The dialler sends `Confirm`, with its descriptors.
//! 5. The acceptor answers `Ready`; or `Refused`, which it may say in place of any message.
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
use tickwire_components::error::Cause;
use tickwire_components::ids::Identity;
use tickwire_components::link::{LinkInfo, QueueLimits, Ticket};
use tickwire_components::remote::{Atomics, Capabilities};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::layout::{FRONT_BYTES, Front, Layout, Page, Side, map_front};
use super::link::{Knocker, Parts, Slot};
use super::locality::Locality;
use super::reach::{Reach, probe};
use super::ring::Shape;
use super::unseen::Unseen;
use super::visits::Visits;
use crate::config::sections::shm::ShmSettings;
use crate::devices::Setup;
use crate::handshake::{Hello, Route};
use crate::key::{JobKey, random};
use crate::memory::{MemoryFile, Pool, file_size_limit};
use crate::wake::Bell;

/// Two rings of this length fit under any `ulimit -f` that the doorbell's file does.
const SHORTEST_FITTED_RING: usize = 32 << 10;

/// The byte that follows the preamble of each message.
pub mod kind {
    pub const CHALLENGE: u8 = 1;
    pub const DIAL: u8 = 2;
    pub const ACCEPT: u8 = 3;
    pub const CONFIRM: u8 = 4;
    pub const AGAIN: u8 = 5;
    pub const WRONG_KEY: u8 = 6;
    /// The number of the system's error follows, or zero if the engine has no slot left.
    pub const REFUSED: u8 = 7;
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

/// What this engine brings to every link.
pub struct Local {
    pub identity: Identity,
    pub key: JobKey,
    pub timeout: Duration,
    pub locality: Locality,
    pub doorbell: MemoryFile,
    pub bell: Bell,
    pub unseen: Unseen,
    pool: Arc<MemoryFile>,
    settings: ShmSettings,
    /// A random number that peers read back, to check that a process id is ours.
    cookie: u64,
}

impl Local {
    pub fn new(setup: &Setup<'_>, pool: &Pool) -> io::Result<Self> {
        Ok(Self {
            identity: setup.identity,
            key: setup.key.clone(),
            timeout: setup.settings.peer.timeout,
            locality: Locality::new(setup.identity)?,
            doorbell: MemoryFile::new("tickwire-doorbell", FRONT_BYTES)?,
            bell: Bell::new()?,
            unseen: Unseen::default(),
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

    /// The length of our ring and of its frames. The ring is halved until a link with two such fits in
    /// a file of `limit` bytes, since a short ring is still far quicker than any other device.
    fn ring_within(&self, limit: usize) -> (usize, usize) {
        let frame_for = |ring: usize| self.settings.frame_size.bytes().min(ring / 4);
        let is_too_long = |ring| {
            Shape::new(ring, frame_for(ring)).is_some_and(|shape| Layout([shape; 2]).size() > limit)
        };
        let mut ring = self.settings.ring_size.bytes();
        while ring > SHORTEST_FITTED_RING && is_too_long(ring) {
            ring /= 2;
        }
        (ring, frame_for(ring))
    }

    pub fn hello(&self, route: Route, ticket: Ticket, name: u64, slot: Slot) -> Hello {
        let settings = &self.settings;
        let (ring_bytes, frame_bytes) = self.ring_within(file_size_limit());
        let queue = QueueLimits {
            frame_bytes: frame_bytes as u32,
            credits: settings.credits,
            window: settings.credits.div_ceil(2),
            repost_batch: 1,
            reserve: 8,
        };
        let extra = Extra {
            cookie_address: self.cookie_address().into(),
            cookie: self.cookie.into(),
            ring_bytes: (ring_bytes as u32).into(),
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
            address: self.locality.host.to_vec(),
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
}

impl Meeting {
    pub fn new(ours: Hello, theirs: Hello, side: Side) -> Result<Self, Cause> {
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
        Ok(Self { hellos: [ours, theirs], extras: [our.0, their.0], side, layout: Layout(shapes) })
    }

    /// Checks and maps what the peer has handed over.
    pub fn link(
        &self,
        local: &Local,
        file: &MemoryFile,
        [doorbell, bell, pool]: [OwnedFd; 3],
        process: Option<Pid>,
        gone: Arc<AtomicBool>,
    ) -> io::Result<(LinkInfo, Parts)> {
        let ([ours, theirs], [our, their]) = (&self.hellos, &self.extras);
        let (producer, consumer) = self.layout.map(file, self.side)?;
        let Front { doorbell, directory, visitors } = map_front(&MemoryFile::adopt(doorbell)?)?;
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
            remote: Capabilities {
                read: true,
                write: true,
                atomics: Atomics::Global,
                costly_registration: false,
            },
            megabits_per_second: 80_000,
            ..theirs.link(&ours.queues, ours.eager_limit as usize)
        };
        let visits = Visits::new(directory, visitors, knocker.slot);
        let slot = Slot(our.slot.get());
        let _unseen = local.unseen.list(slot, consumer.storage().reader.clone());
        Ok((info, Parts { slot, producer, consumer, knocker, reach, visits, _unseen }))
    }
}
