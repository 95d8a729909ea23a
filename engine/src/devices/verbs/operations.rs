//! A link's remote operations: split into work requests, fed to their lane, and finished in order.

use std::collections::VecDeque;

use tickwire_components::completions::{Completions, DeviceEvent};
use tickwire_components::remote::{Operation, Outcome, Verb};

use super::cache::local_key;
use super::fabric::Segment;
use super::send::{Action, Lane, Number, Work};

struct Progress {
    operation: Operation,
    /// How many of its bytes are in work requests.
    fed: usize,
    /// Its first and latest work request.
    numbers: Option<(Number, Number)>,
    /// Verbs has no swap, so it is a compare-and-swap, repeated until this guess is right.
    guess: u64,
}

/// The operations of one link, oldest first.
pub struct Operations {
    queue: VecDeque<Progress>,
    /// How many at the front are wholly in work requests.
    fed: usize,
    max_message: u32,
    /// The path's MTU. A write of no more than this lands whole or not at all.
    packet: u32,
}

impl Operations {
    pub fn new(max_message: u32, packet: u32) -> Self {
        Self { queue: VecDeque::new(), fed: 0, max_message, packet }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether some are waiting for room in the lane.
    #[inline]
    pub fn has_unfed(&self) -> bool {
        self.fed < self.queue.len()
    }

    pub fn add(&mut self, operation: Operation) {
        let atomic = !matches!(operation.verb, Verb::Read | Verb::Write);
        assert!(!atomic || operation.local.size() == 8, "an atomic operation acts on 8 bytes");
        self.queue.push_back(Progress { operation, fed: 0, numbers: None, guess: 0 });
    }

    /// Queues work requests while the lane has room.
    pub fn feed(&mut self, lane: &mut Lane) {
        while lane.has_room()
            && let Some(progress) = self.queue.get_mut(self.fed)
        {
            let Operation { verb, ref local, registration, remote, .. } = progress.operation;
            let remote = remote.at(progress.fed);
            let action = match verb {
                Verb::Read => Action::Read(remote),
                Verb::Write => Action::Write(remote),
                Verb::FetchAdd(add) => Action::FetchAdd(remote, add),
                Verb::Swap(new) => Action::CompareSwap(remote, progress.guess, new),
                Verb::CompareSwap { expected, new } => Action::CompareSwap(remote, expected, new),
            };
            // A window can close under a long put. Its first packet goes as a request of its own,
            // whose fate shows whether anything has landed.
            let is_head = progress.fed == 0 && is_put(&progress.operation);
            let most = if is_head { self.packet } else { self.max_message };
            let piece = Segment {
                address: (local.start().expose_provenance() + progress.fed) as u64,
                len: (local.size() - progress.fed).min(most as usize) as u32,
                key: local_key(registration),
            };
            // SAFETY: the span is the device's until the outcome is reported, which is only after
            // the request is done or the queue pair is destroyed.
            let number = unsafe { lane.push(Work { action, local: piece, buffer: None }) };
            progress.numbers = Some((progress.numbers.map_or(number, |numbers| numbers.0), number));
            progress.fed += piece.len as usize;
            self.fed += usize::from(progress.fed == local.size());
        }
    }

    /// Reports the operations whose work requests are all done.
    pub fn finish(&mut self, lane: &Lane, completions: &mut Completions) {
        let done = |progress: &mut Progress| progress.numbers.is_some_and(|n| lane.is_done(n.1));
        while self.fed > 0
            && let Some(progress) = self.queue.pop_front_if(done)
        {
            self.fed -= 1;
            if let Verb::Swap(_) = progress.operation.verb {
                // SAFETY: the span has 8 bytes, which the adapter has done with.
                let found =
                    unsafe { progress.operation.local.start().cast::<u64>().read_unaligned() };
                if found != progress.guess {
                    self.queue.push_back(Progress {
                        fed: 0,
                        numbers: None,
                        guess: found,
                        ..progress
                    });
                    continue;
                }
            }
            completions.event(DeviceEvent::Finished(progress.operation.id, Outcome::Done));
        }
    }

    /// The peer's adapter refused request `number`. If that was the whole of the oldest operation, or
    /// the first packet of a put, nothing was touched, and it is reported as denied. Otherwise it is
    /// lost with the link.
    pub fn deny(&mut self, number: Number, completions: &mut Completions) {
        let untouched = |progress: &mut Progress| {
            progress.numbers.is_some_and(|(first, last)| {
                first == number && (last == number || is_put(&progress.operation))
            })
        };
        if self.fed > 0
            && let Some(progress) = self.queue.pop_front_if(untouched)
        {
            self.fed -= 1;
            completions.event(DeviceEvent::Finished(progress.operation.id, Outcome::Denied));
        }
    }

    /// Reports the rest as lost. Their queue pair must have been destroyed.
    pub fn lose(&mut self, completions: &mut Completions) {
        self.fed = 0;
        for progress in self.queue.drain(..) {
            completions.event(DeviceEvent::Finished(progress.operation.id, Outcome::Lost));
        }
    }
}

fn is_put(operation: &Operation) -> bool {
    operation.verb == Verb::Write && operation.id.is_access()
}
