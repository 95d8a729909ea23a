//! What one end's simulated hardware is like.

use std::time::Duration;

use crate::kinds;
use rand::Rng;
use rand::seq::IndexedRandom;
use tickwire_components::link::{DeviceKind, MIN_FRAME_BYTES, QueueLimits};
use tickwire_components::remote::Atomics;

/// One receive queue of each link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Each link has its own buffers, which the engine must repost.
    PerPeer(QueueLimits),
    /// All links draw on one set of buffers. A frame that finds none waits.
    Shared {
        /// What each link may have in flight.
        limits: QueueLimits,
        /// How many buffers there are.
        buffers: u32,
        /// Consumed buffers are reposted once fewer than this are left.
        low_water: u32,
    },
    /// A fast path, which opens and shuts at random. It has no reserve.
    Gated(QueueLimits),
}

impl Queue {
    pub(super) fn limits(self) -> QueueLimits {
        let (Self::PerPeer(limits) | Self::Shared { limits, .. } | Self::Gated(limits)) = self;
        limits
    }
}

/// What happens to the datagrams that one end sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lossy {
    /// The chance that one is lost.
    pub loss: f64,
    /// The chance that one arrives twice.
    pub duplication: f64,
    /// The chance that one has a bit flipped.
    pub corruption: f64,
    /// The length of the longest.
    pub datagram_bytes: usize,
}

/// One end's hardware. Two ends need not have the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// If this is set, frames cross a lossy network under the reliability layer of `udp` and `ud`.
    /// Such a device is of another kind than one without, so an engine can have one of each.
    pub datagrams: Option<Lossy>,
    /// If both ends say so, a frame is with the peer once it is committed, and its sender can see
    /// whether it has been taken. [`in_shared_memory`](Self::in_shared_memory) sets it.
    pub shared_memory: bool,
    /// The receive queues: a fast path if any, then ascending sizes.
    pub queues: Vec<Queue>,
    /// The longest message taken eagerly.
    pub eager_limit: usize,
    /// The speed of each rail, in megabits a second. Rail `n` reaches a peer's rail `n`.
    pub rails: Vec<u32>,
    /// The speed that every rail claims to have, if that is not its true one.
    pub nominal_speed: Option<u32>,
    /// Whether another link can take a failed one's place. Both ends must say so.
    pub replaceable: bool,
    /// Whether it does remote reads. Both ends must.
    pub read: bool,
    /// Whether it does remote writes. Both ends must.
    pub write: bool,
    /// Its atomic operations. A link has those of its target, if the other end has any.
    pub atomics: Atomics,
    /// Whether registration is reported to be costly.
    pub costly_registration: bool,
    /// The least time that anything sent from here takes.
    pub latency: Duration,
    /// The most that is added to it at random, so that queue pairs overtake each other.
    pub jitter: Duration,
    /// The chance that a registration fails.
    pub failed_registrations: f64,
    /// The chance that an operation turns out to be unsupported.
    pub unsupported_operations: f64,
    /// The chance that the device refuses to reserve a frame.
    pub refusals: f64,
    /// The chance that a dial from here fails, if it would start a conversation.
    pub failed_dials: f64,
    /// How long a dial from here takes to fail on each rail, if that is cut. The others fail at once.
    pub cut_dial_times: Vec<Duration>,
}

fn limits(frame_bytes: u32, credits: u32, repost_batch: u32, reserve: u32) -> QueueLimits {
    QueueLimits { frame_bytes, credits, window: credits.div_ceil(2), repost_batch, reserve }
}

impl Default for Model {
    /// A well-behaved adapter with one port of 100 Gb/s.
    fn default() -> Self {
        Self {
            datagrams: None,
            shared_memory: false,
            queues: vec![
                Queue::PerPeer(limits(256, 64, 8, 4)),
                Queue::Shared { limits: limits(16_448, 32, 1, 0), buffers: 256, low_water: 128 },
            ],
            eager_limit: 16_384,
            rails: vec![100_000],
            nominal_speed: None,
            replaceable: true,
            read: true,
            write: true,
            atomics: Atomics::Global,
            costly_registration: true,
            latency: Duration::from_micros(1),
            jitter: Duration::ZERO,
            failed_registrations: 0.0,
            unsupported_operations: 0.0,
            refusals: 0.0,
            failed_dials: 0.0,
            cut_dial_times: Vec::new(),
        }
    }
}

fn pick<T: Copy>(random: &mut impl Rng, choices: &[T]) -> T {
    *choices.choose(random).expect("there is a choice")
}

impl Model {
    pub(super) fn kind(&self) -> DeviceKind {
        if self.datagrams.is_some() { kinds::UDP } else { kinds::SIM }
    }

    /// The same hardware with rings in shared memory, where no frame waits for another link's buffer.
    pub fn in_shared_memory(mut self) -> Self {
        for queue in &mut self.queues {
            if let Queue::Shared { limits, .. } = *queue {
                *queue = Queue::PerPeer(limits);
            }
        }
        Self { shared_memory: true, ..self }
    }

    /// Any datagram device with this many rails. Its jitter reorders the datagrams.
    pub fn random_lossy(random: &mut impl Rng, rails: usize) -> Self {
        let datagrams = Lossy {
            loss: pick(random, &[0.0, 0.02, 0.2]),
            duplication: pick(random, &[0.0, 0.1]),
            corruption: pick(random, &[0.0, 0.05]),
            datagram_bytes: pick(random, &[512, 1472]),
        };
        let priority = limits(pick(random, &[128, 400]), pick(random, &[2, 8, 256]), 1, 4);
        let bulk = limits(pick(random, &[1000, 6000]), pick(random, &[1, 3, 16]), 1, 0);
        Self {
            datagrams: Some(datagrams),
            queues: vec![Queue::PerPeer(priority), Queue::PerPeer(bulk)],
            replaceable: rails > 1,
            read: false,
            write: false,
            atomics: Atomics::None,
            ..Self::random(random, rails)
        }
    }

    /// Any legal hardware with this many rails, leaning to the smallest and the most awkward.
    pub fn random(random: &mut impl Rng, rails: usize) -> Self {
        let (gated, count) = (random.random_bool(0.4), random.random_range(1..=3));
        let reserved = random.random_range(0..count) + usize::from(gated);
        let mut frame_bytes = pick(random, &[MIN_FRAME_BYTES, 100, 128, 512]);
        let mut queues = Vec::new();
        for index in 0..count + usize::from(gated) {
            let credits = pick(random, &[1, 1, 2, 3, 8, 64]);
            let limits = QueueLimits {
                frame_bytes,
                credits,
                window: random.random_range(1..=credits),
                repost_batch: random.random_range(1..=credits),
                reserve: if index == reserved { pick(random, &[2, 2, 3, 8]) } else { 0 },
            };
            let buffers = pick(random, &[1, 2, 16]);
            queues.push(match index {
                0 if gated => Queue::Gated(QueueLimits { repost_batch: 1, ..limits }),
                _ if random.random() => Queue::PerPeer(limits),
                _ => Queue::Shared {
                    limits: QueueLimits { repost_batch: 1, ..limits },
                    buffers,
                    low_water: random.random_range(1..=buffers),
                },
            });
            frame_bytes *= pick(random, &[1, 2, 4]);
        }
        Self {
            datagrams: None,
            shared_memory: false,
            queues,
            eager_limit: pick(random, &[0, 1, 64, 200, 1000, 5000]),
            rails: (0..rails).map(|_| pick(random, &[1000, 10_000, 100_000])).collect(),
            nominal_speed: None,
            replaceable: rails > 1 || random.random(),
            read: random.random_bool(0.8),
            write: random.random_bool(0.8),
            atomics: [Atomics::Global, Atomics::Domain, Atomics::None][count - 1],
            costly_registration: random.random(),
            latency: Duration::from_nanos(pick(random, &[0, 1000, 5000])),
            jitter: Duration::from_nanos(pick(random, &[0, 2000, 30_000])),
            failed_registrations: pick(random, &[0.0, 0.0, 0.0, 0.2, 1.0]),
            unsupported_operations: pick(random, &[0.0, 0.0, 0.0, 0.2, 1.0]),
            refusals: pick(random, &[0.0, 0.0, 0.05, 0.4]),
            failed_dials: 0.0,
            cut_dial_times: Vec::new(),
        }
    }
}
