//! Timers. While none is set and no stripe is being timed, the systems ask for no clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use tickwire_components::error::Error;
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::link::PathId;
use tickwire_components::poll_batch::BATCH_FRAMES;
use tickwire_components::tables::endpoints::EndpointState;
use tickwire_components::tables::requests::Phase;
use tickwire_components::tables::session::CloseState;
use tickwire_components::time::Time;

use super::{cancel, complete, connect, teardown};
use crate::device::Device;
use crate::world::World;

/// What to do when the time comes. A timer is never removed: it finds that it has nothing to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Give up on a request.
    Deadline(Request),
    /// Stop waiting for the peer to settle a request.
    Abandon(Request),
    /// Dial a path again.
    Redial(Peer, PathId),
    /// Fail a peer that lost a rail and the frames on it, unless it has said goodbye on another.
    Fail(Peer),
    /// Stop waiting for a draining peer to confirm its last messages.
    Confirm(Peer),
    /// Stop waiting for a disconnect.
    Close(Peer),
    /// Look whether peers have left the windows that are closing.
    Windows,
}

/// The timers that are set.
#[derive(Default)]
pub struct Timers {
    heap: BinaryHeap<Reverse<(Time, Timer)>>,
    /// Set during a tick that may not know the time, and started in the next.
    unstarted: Vec<(Duration, Timer)>,
    running: bool,
    sweep_at: usize,
    /// Whether one is due in this tick.
    is_due: bool,
    /// Whether a link has come up since the last look, and its frames may not have been polled.
    expects_frames: bool,
    /// How many frames have been taken in while due timers were put off.
    put_off_for: usize,
}

impl Timers {
    /// Sets a timer for a known time.
    pub fn at(&mut self, time: Time, timer: Timer) {
        self.heap.push(Reverse((time, timer)));
        self.running = true;
    }

    pub(crate) fn after(&mut self, span: Duration, timer: Timer) {
        self.unstarted.push((span, timer));
        self.running = true;
    }

    /// Has the next tick know the time.
    pub(crate) fn ask_the_time(&mut self) {
        self.running = true;
    }

    /// Puts due timers off by a tick.
    pub(crate) fn expect_frames(&mut self) {
        self.expects_frames = self.running;
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.running
    }

    /// When a tick is next needed for a timer's sake.
    pub fn next(&self) -> Option<Time> {
        if self.unstarted.is_empty() {
            self.heap.peek().map(|next| next.0.0)
        } else {
            Some(Time(0))
        }
    }
}

/// Starts new timers, drops idle ones so that the clock can rest, and sees whether one is due.
#[inline(never)]
pub(crate) fn look(world: &mut World, now: Time) {
    let mut heap = std::mem::take(&mut world.timers.heap);
    heap.extend(world.timers.unstarted.drain(..).map(|(span, timer)| Reverse((now + span, timer))));
    if heap.len() > world.timers.sweep_at {
        heap.retain(|entry| is_live(world, entry.0.1));
        world.timers.sweep_at = 2 * heap.len() + 1024;
    }
    while heap.peek().is_some_and(|next| !is_live(world, next.0.1)) {
        heap.pop();
    }
    let timers = &mut world.timers;
    let is_due = heap.peek().is_some_and(|next| next.0.0 <= now);
    (timers.running, timers.heap) = (!heap.is_empty() || world.chunks.has_stripes(), heap);

    // After a late tick, what came in time may be behind a full batch. Credits bound how much that
    // can be, so traffic that never lets up cannot put a timer off for ever.
    let has_more = std::mem::take(&mut timers.expects_frames) || world.batch.room() == 0;
    if is_due && has_more && timers.put_off_for <= world.queue_pairs.receive_credits {
        timers.put_off_for += BATCH_FRAMES;
    } else {
        (timers.is_due, timers.put_off_for) = (is_due, 0);
        world.work.slow_path |= is_due;
    }
}

/// Acts on the timers that are due.
pub(crate) fn fire<D: Device>(world: &mut World, devices: &mut [D]) {
    let is_due = std::mem::take(&mut world.timers.is_due);
    let Some(now) = world.now.filter(|_| is_due) else { return };
    while let Some(&Reverse((time, timer))) = world.timers.heap.peek()
        && time <= now
    {
        world.timers.heap.pop();
        match timer {
            _ if !is_live(world, timer) => {}
            Timer::Deadline(request) => cancel::give_up(world, request.row(), Error::TimedOut),
            Timer::Abandon(request) => cancel::abandon(world, request.row()),
            Timer::Redial(peer, path) => connect::redial(world, devices, peer, path),
            Timer::Fail(peer) => teardown::fail_after_grace(world, devices, peer),
            Timer::Confirm(peer) => teardown::confirm_by_device(world, devices, peer),
            Timer::Close(peer) => teardown::stop_waiting(world, devices, peer),
            Timer::Windows => (world.windows.polling, world.windows.due) = (false, true),
        }
    }
}

fn is_live(world: &World, timer: Timer) -> bool {
    match timer {
        // A receive that is to discard its message has no completion, but keeps its deadline.
        Timer::Deadline(request) | Timer::Abandon(request) => {
            let is_waiting =
                |phase| phase == Phase::Posted || complete::is_owed(world, request.row());
            world.requests.get(request).is_some_and(|state| is_waiting(state.phase))
        }
        Timer::Confirm(peer) => world
            .endpoints
            .session_of(peer)
            .is_some_and(|it| it.close_state == CloseState::Confirming),
        Timer::Redial(peer, _) | Timer::Fail(peer) => {
            world.endpoints.state_of(peer) != EndpointState::Gone
        }
        Timer::Windows => true,
        Timer::Close(peer) => {
            world.endpoints.session_of(peer).is_some_and(|session| !session.disconnects.is_empty())
        }
    }
}
