//! Timers. While none is set and no stripe is being timed, the systems ask for no clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use tickwire_components::error::Error;
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::link::PathId;
use tickwire_components::tables::endpoints::Standing;
use tickwire_components::time::Time;

use super::{cancel, complete, connect, depart};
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
    Doom(Peer),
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

/// Acts on the timers that are due, and drops idle ones so that the clock can rest.
#[inline(never)]
pub(crate) fn fire<D: Device>(world: &mut World, devices: &mut [D], now: Time) {
    let mut heap = std::mem::take(&mut world.timers.heap);
    heap.extend(world.timers.unstarted.drain(..).map(|(span, timer)| Reverse((now + span, timer))));
    if heap.len() > world.timers.sweep_at {
        heap.retain(|entry| is_live(world, entry.0.1));
        world.timers.sweep_at = 2 * heap.len() + 1024;
    }
    while let Some(&Reverse((time, timer))) = heap.peek() {
        let live = is_live(world, timer);
        if live && time > now {
            break;
        }
        heap.pop();
        match timer {
            _ if !live => {}
            Timer::Deadline(request) => cancel::give_up(world, request.row(), Error::TimedOut),
            Timer::Abandon(request) => cancel::abandon(world, request.row()),
            Timer::Redial(peer, path) => connect::redial(world, devices, peer, path),
            Timer::Doom(peer) => depart::doom(world, devices, peer),
            Timer::Close(peer) => depart::stop_waiting(world, devices, peer),
            Timer::Windows => (world.windows.polling, world.work.chores) = (false, true),
        }
    }
    world.timers.running = !heap.is_empty() || !world.timers.unstarted.is_empty();
    world.timers.heap = heap;
}

fn is_live(world: &World, timer: Timer) -> bool {
    match timer {
        Timer::Deadline(request) | Timer::Abandon(request) => {
            world.requests.get(request).is_some() && complete::is_owed(world, request.row())
        }
        Timer::Redial(peer, _) | Timer::Doom(peer) => {
            world.endpoints.standing(peer) != Standing::Gone
        }
        Timer::Windows => true,
        Timer::Close(peer) => {
            world.endpoints.session_of(peer).is_some_and(|session| !session.disconnects.is_empty())
        }
    }
}
