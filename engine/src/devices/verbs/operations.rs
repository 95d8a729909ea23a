//! A link's remote operations: split into work requests, queued, and finished in order.

use std::collections::VecDeque;

use tickwire_components::poll_batch::{DeviceEvent, PollBatch};
use tickwire_components::remote::{Operation, OperationId, Outcome, Verb};

use super::cache::local_key;
use super::fabric::Segment;
use super::send::{Action, Number, SendQueue, Work};
use super::window_guard::BusyFlags;

/// An operation's next work request. All but a long access to a window only move their bytes: see
/// [`window_guard`](super::window_guard).
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Raise,
    Guard,
    Move,
    Lower,
}

struct Progress {
    operation: Operation,
    guarded: bool,
    step: Step,
    /// How many of its bytes are in work requests.
    fed: usize,
    /// Its latest work request.
    latest: Option<Number>,
    /// The work request that, if it is refused, has kept all of the operation from happening.
    opening: Option<Number>,
    /// Verbs has no swap, so it is a compare-and-swap, repeated until this guess is right.
    guess: u64,
}

impl Progress {
    fn new(operation: Operation, guarded: bool, guess: u64) -> Self {
        let step = if guarded { Step::Raise } else { Step::Move };
        Self { operation, guarded, step, fed: 0, latest: None, opening: None, guess }
    }

    /// The work request for the next `most` bytes.
    fn chunk(&mut self, most: u32) -> Work {
        let Operation { verb, ref local, registration, remote, .. } = self.operation;
        let remote = remote.at(self.fed);
        let action = match verb {
            Verb::Read => Action::Read(remote),
            Verb::Write => Action::Write(remote),
            Verb::FetchAdd(add) => Action::FetchAdd(remote, add),
            Verb::Swap(new) => Action::CompareSwap(remote, self.guess, new),
            Verb::CompareSwap { expected, new } => Action::CompareSwap(remote, expected, new),
        };
        let local = Segment {
            address: (local.start().expose_provenance() + self.fed) as u64,
            len: (local.size() - self.fed).min(most as usize) as u32,
            key: local_key(registration),
        };
        self.fed += local.len as usize;
        Work { action, local, buffer: None }
    }
}

/// The operations of one link, oldest first.
pub struct Operations {
    queue: VecDeque<Progress>,
    /// How many at the front are wholly in work requests.
    fed: usize,
    /// The one that the peer's adapter refused, until that is reported.
    denied: Option<OperationId>,
    max_message: u32,
    /// The path's MTU. An access of no more than this happens whole or not at all.
    packet: u32,
}

impl Operations {
    pub fn new(max_message: u32, packet: u32) -> Self {
        Self { queue: VecDeque::new(), fed: 0, denied: None, max_message, packet }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether some are waiting for room in the send queue.
    #[inline]
    pub fn has_unfed(&self) -> bool {
        self.fed < self.queue.len()
    }

    pub fn add(&mut self, operation: Operation) {
        let atomic = operation.verb.is_atomic();
        assert!(!atomic || operation.local.size() == 8, "an atomic operation acts on 8 bytes");
        let guarded = operation.id.is_access() && operation.local.size() > self.packet as usize;
        self.queue.push_back(Progress::new(operation, guarded, 0));
    }

    /// Queues work requests while the send queue has room.
    pub fn feed(&mut self, send_queue: &mut SendQueue, flags: &mut BusyFlags) {
        while send_queue.has_room()
            && let Some(progress) = self.queue.get_mut(self.fed)
        {
            let (step, len) = (progress.step, progress.operation.local.size());
            let (work, next) = match step {
                Step::Raise => (flags.raise(), Some(Step::Guard)),
                Step::Guard => (flags.write_guard(progress.operation.remote), Some(Step::Move)),
                Step::Move => match progress.chunk(self.max_message) {
                    work if progress.fed < len => (work, Some(Step::Move)),
                    work => (work, progress.guarded.then_some(Step::Lower)),
                },
                Step::Lower => (flags.lower(progress.operation.verb == Verb::Read), None),
            };
            // SAFETY: the span is the device's until the outcome is reported, which is only after
            // the request is done or the queue pair is destroyed. The flags outlive it.
            let number = unsafe { send_queue.push(work) };
            if step == Step::Guard || (next.is_none() && progress.latest.is_none()) {
                progress.opening = Some(number);
            }
            (progress.latest, progress.step) = (Some(number), next.unwrap_or(step));
            self.fed += usize::from(next.is_none());
        }
    }

    /// Reports the operations whose work requests are all done.
    pub fn finish(&mut self, send_queue: &SendQueue, batch: &mut PollBatch) {
        let done = |progress: &mut Progress| progress.latest.is_some_and(|n| send_queue.is_done(n));
        while self.fed > 0
            && let Some(progress) = self.queue.pop_front_if(done)
        {
            self.fed -= 1;
            if let Verb::Swap(_) = progress.operation.verb {
                // SAFETY: the span has 8 bytes, which the adapter has done with.
                let found =
                    unsafe { progress.operation.local.start().cast::<u64>().read_unaligned() };
                // The word held something else, so nothing was swapped. That value is the next
                // guess.
                if found != progress.guess {
                    self.queue.push_back(Progress::new(progress.operation, false, found));
                    continue;
                }
            }
            batch.event(DeviceEvent::Finished(progress.operation.id, Outcome::Done));
        }
    }

    /// The peer's adapter refused request `number`. If that was the whole of the oldest operation,
    /// or its write through the guard, nothing was touched, and it counts as denied. Otherwise it is
    /// lost with the link.
    pub fn deny(&mut self, number: Number) {
        if let Some(progress) = self.queue.pop_front_if(|oldest| oldest.opening == Some(number)) {
            // What is left of it was queued behind the refusal, and the adapter will not touch it.
            self.fed = self.fed.saturating_sub(1);
            self.denied = Some(progress.operation.id);
        }
    }

    /// Reports a denial. The refusal has killed the link, so this waits until the engine hears of that
    /// too. Any sooner, the application's next access could go to the dead link and end as
    /// indeterminate.
    pub fn report_denial(&mut self, batch: &mut PollBatch) {
        if let Some(id) = self.denied.take() {
            batch.event(DeviceEvent::Finished(id, Outcome::Denied));
        }
    }

    /// Reports the rest as lost. Their queue pair must have been destroyed.
    pub fn lose(&mut self, batch: &mut PollBatch) {
        self.report_denial(batch);
        self.fed = 0;
        for progress in self.queue.drain(..) {
            batch.event(DeviceEvent::Finished(progress.operation.id, Outcome::Lost));
        }
    }
}
