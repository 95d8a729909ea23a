//! The device as the engine's thread drives it.
//!
//! A tick works through short lists of rows, never the table of links, so it costs what is active.

mod delivery;
mod fast_path;
mod lifecycle;
mod link;
mod open;
mod poll;
mod report;
mod station;
#[cfg(all(test, not(loom)))]
mod tests;
mod trimming;
mod windows;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bumpalo::Bump;
use hashbrown::HashMap;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::{DeviceIndex, Id, Identity, LinkId, QueuePairId};
use tickwire_components::link::{Closing, DeviceKind, Dial, PathId};
use tickwire_components::memory::{Outgoing, Span};
use tickwire_components::poll_batch::PollBatch;
use tickwire_components::remote::{Atomics, Domain, Operation, Registration, Rights};
use tickwire_systems::device::{Activity, Device, Frames, Registrar, RemoteAccess, Rest};

use self::link::{Links, State};
pub use self::open::open;
use self::station::Station;
use super::address::{self, Section};
use super::cache::domain_of;
use super::counters::Counters;
use super::fabric::Completion;
use super::keeper::{Command, KeeperHandle};
use super::local::Local;
use super::ring::HEADER_BYTES;
use super::send::{Action, Work};
use super::send_pools::SendBuffer;
use super::shape::FAST_PATH;
use super::work_id::Serial;
use crate::handshake::Route;
use crate::kinds;
use crate::wake::WakeSet;

/// How soon a sleeper looks at rings whose writers have yet to stop. The time doubles up to the
/// second bound: a writer that has not answered for long is not ticking, and its next tick takes
/// the request before it sends.
const RING_NAPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(100));

/// Links are dropped first, so that their queue pairs are gone before any memory that they use,
/// and stations before the sites whose memory their gates register.
struct Verbs {
    links: Links,
    keeper: KeeperHandle,
    stations: Vec<Station>,
    local: Arc<Local>,
    index: DeviceIndex,
    wake: WakeSet,
    /// The row of each link.
    rows: HashMap<Serial, usize>,
    /// Every completion queue, as a station and an index there.
    polled: Vec<(usize, usize)>,
    /// Which of those is polled first. The rings have the turn after the last.
    turn: usize,
    /// Links with something to post.
    dirty: Vec<usize>,
    /// Links that owe the engine a `Room` event, and may have room. One that waits for its own send
    /// queue is listed by the completion that makes room there.
    refusing: Vec<usize>,
    /// Links whose rings are polled.
    rings: Vec<usize>,
    /// Links on their way out, in the order of their next turns. One that lingers over sends under
    /// way is listed by their completions.
    ending: VecDeque<usize>,
    /// Whether a slot or a vbuf has come free since `refusing` was last looked at.
    room_made: bool,
    /// Whether this tick has reported a frame from a shared queue.
    shared_consumed: bool,
    /// The vbuf between `lend` and `commit`.
    lent: Option<SendBuffer>,
    /// How often the engine has gone to sleep.
    sleeps: u64,
    /// How often it has polled.
    polls: u64,
    /// When to give back the memory that is not in use.
    next_trim: Instant,
    ring_nap: Duration,
    /// Holds chains of work requests until they are posted.
    scratch: Bump,
    batch: [Completion; poll::BATCH],
    /// Holds a copy of a ring's frame while it is checked.
    copy: Vec<u8>,
    counters: Counters,
    report: report::Report,
}

/// The lane that carries one of the engine's queues, and the bytes that come before its frames.
#[inline]
fn carrier(queue_pair: QueuePairId) -> (usize, usize) {
    match queue_pair.queue() {
        FAST_PATH => (0, HEADER_BYTES),
        queue => (queue - 1, 0),
    }
}

impl Device for Verbs {
    fn kind(&self) -> DeviceKind {
        kinds::VERBS
    }

    fn address(&self) -> Vec<u8> {
        self.local.section.encode()
    }

    fn paths(&self, peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault> {
        let unreachable = |why: String| Fault::new(Cause::Unreachable, why);
        let theirs = Section::decode(address);
        let theirs = theirs.ok_or_else(|| unreachable("its verbs address is corrupt".into()))?;
        let paths = address::paths((self.local.identity, &self.local.section), (peer, &theirs));
        if paths.is_empty() {
            let [ours, theirs] = [&self.local.section, &theirs].map(|section| {
                Vec::from_iter(section.ports.iter().map(|port| port.gid.to_string())).join(", ")
            });
            return Err(unreachable(format!("no RDMA port here ({ours}) reaches its ({theirs})")));
        }
        Ok(paths)
    }

    fn connect(&mut self, dial: Dial<'_>) {
        let route = Route { peer: dial.peer, path: dial.path, round: dial.ticket.round };
        self.keeper.command(Command::Dial(route, dial.ticket, dial.address.to_vec()));
    }

    fn close(&mut self, link: LinkId, how: Closing) {
        self.close_link(link.row(), how);
    }

    fn attend(&mut self, batch: &mut PollBatch) {
        self.take_notices(batch);
    }

    fn arm(&mut self) -> Rest {
        let mut rest = self.rest_while_ending().min(self.rest_until_trim());
        if rest == Rest::Busy || self.rings_have_frames() {
            return Rest::Busy;
        }
        for (site, station) in self.local.sites.iter().zip(&mut self.stations) {
            if !station.queues.is_empty() && site.channel.quiet() {
                station.queues.iter_mut().for_each(|polled| polled.armed = false);
            }
            for polled in &mut station.queues {
                polled.armed = polled.armed || polled.queue.arm().is_ok();
                if polled.has_entry() {
                    return Rest::Busy;
                }
                if !polled.armed {
                    rest = rest.min(Rest::For(RING_NAPS.1));
                }
            }
        }
        self.sleeps += 1;
        if !self.rings.is_empty() {
            let longer = (self.ring_nap * 2).min(RING_NAPS.1);
            self.ring_nap = if self.stop_writers() { RING_NAPS.0 } else { longer };
            rest = rest.min(Rest::For(self.ring_nap));
        }
        self.submit();
        let owes_room = self.room_made && !self.refusing.is_empty();
        if owes_room { Rest::Busy } else { rest.min(self.rest_while_ending()) }
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        self.list_counters()
    }

    fn gauges(&self) -> &'static [&'static str] {
        &[
            "cache_bytes",
            "completion_queues",
            "fast_path_rings",
            "send_vbufs_in_use",
            "send_bytes",
            "receive_bytes",
        ]
    }

    fn describe(&self) -> Vec<String> {
        self.report.lines.clone()
    }

    fn remote_access(&mut self) -> Option<&mut dyn RemoteAccess> {
        Some(self)
    }

    fn registrar(&mut self) -> Option<&mut dyn Registrar> {
        Some(self)
    }
}

impl Frames for Verbs {
    fn poll(&mut self, batch: &mut PollBatch) -> Activity {
        self.scratch.reset();
        self.poll_in_turn(batch);
        if !self.ending.is_empty() {
            self.wind_down(batch);
        }
        if std::mem::take(&mut self.room_made) && !self.refusing.is_empty() {
            self.report_room(batch);
        }
        if !self.dirty.is_empty() {
            self.submit();
        }
        self.count_poll();
        if self.rows.is_empty() { Activity::Dormant } else { Activity::Awake }
    }

    #[inline]
    fn reserve(&mut self, queue_pair: QueuePairId, len: usize) -> Option<Outgoing<'_>> {
        let (row, (lane, header)) = (queue_pair.link().row(), carrier(queue_pair));
        let link = &mut self.links[row];
        let pools = &mut self.stations[link.domain].pools;
        if matches!(link.state, State::Up)
            && link.lanes[lane].has_room()
            && (header == 0 || link.fast_path.is_open())
            && let Some(buffer) = pools.take(header + len)
        {
            (self.lent, link.last_lent) = (Some(buffer), self.polls);
            // SAFETY: the vbuf has room for the header and the frame, and is ours until `commit`.
            return Some(unsafe { Outgoing::new(pools.start(buffer).add(header), len) });
        }
        self.counters.send_stalls += 1;
        link.refused |= 1 << queue_pair.queue();
        if link.lanes[lane].has_room() {
            link.offer_room(&mut self.refusing);
        }
        // Whatever shut the fast path has left the other queues open.
        self.room_made |= header != 0 && !link.fast_path.is_open();
        None
    }

    #[inline]
    fn commit(&mut self, queue_pair: QueuePairId, len: usize) {
        let buffer = self.lent.take().expect("commit follows lend");
        let (link, (lane, header)) =
            (&mut self.links[queue_pair.link().row()], carrier(queue_pair));
        let pools = &self.stations[link.domain].pools;
        let local = pools.segment(buffer, header + len);
        // SAFETY: the vbuf is aligned and holds the header's room and the frame, as `segment` has
        // checked. The lane keeps it from now on.
        unsafe {
            let action = match header {
                0 => Action::Send,
                _ => Action::Write(link.fast_path.seal(pools.start(buffer), len)),
            };
            link.lanes[lane].push(Work { action, local, buffer: Some(buffer) });
        }
        link.delivery.committed += 1;
        link.touch(&mut self.dirty);
    }

    fn submit(&mut self) {
        let mut index = 0;
        while let Some(&row) = self.dirty.get(index) {
            match self.submit_link(row) {
                true => self.links[self.dirty.swap_remove(index)].dirty = false,
                false => index += 1,
            }
        }
    }

    fn repost(&mut self, queue_pair: QueuePairId, _count: u32) {
        let (row, (lane, header)) = (queue_pair.link().row(), carrier(queue_pair));
        let link = &mut self.links[row];
        if let (0, State::Starting | State::Up, Some(Some(own))) =
            (header, &link.state, link.own.get_mut(lane))
        {
            self.counters.receive_refills += 1;
            if let Err(error) = own.repost(&link.lanes[lane].queue_pair, &self.scratch) {
                let fault = self.local.sites[link.domain].fault("posting receives", &error);
                self.fail(row, fault);
            }
        }
    }

    fn refill(&mut self) {
        if std::mem::take(&mut self.shared_consumed) {
            for domain in 0..self.stations.len() {
                self.stations[domain]
                    .shared
                    .iter_mut()
                    .flatten()
                    .for_each(|shared| shared.reclaim());
                self.top_up(domain);
            }
        }
    }
}

impl RemoteAccess for Verbs {
    fn post(&mut self, operation: Operation) {
        let link = &mut self.links[operation.link.row()];
        link.operations.add(operation);
        link.touch(&mut self.dirty);
    }
}

impl Registrar for Verbs {
    fn domains(&self) -> u8 {
        self.stations.len() as u8
    }

    fn register(
        &mut self,
        domain: Domain,
        span: &Span,
        rights: Rights,
    ) -> Result<Registration, Fault> {
        let domain = usize::from(domain.0);
        let station = self.stations.get_mut(domain).ok_or(Cause::Protocol)?;
        station.cache.register(&self.local.sites[domain], span, rights)
    }

    fn deregister(&mut self, registration: Registration) {
        let domain = domain_of(registration);
        self.stations[domain].cache.deregister(&self.local.sites[domain], registration);
    }

    fn atomics(&self, domain: Domain, _span: &Span) -> Atomics {
        self.local.sites[usize::from(domain.0)].adapter.limits().atomics
    }

    fn register_window(
        &mut self,
        domain: Domain,
        span: &Span,
        rights: Rights,
    ) -> Result<Registration, Fault> {
        self.open_window(domain, span, rights)
    }

    fn deregister_window(&mut self, registration: Registration) -> bool {
        self.close_window(registration)
    }
}

impl Verbs {
    /// Rings each lane's doorbell. Says whether the link is done with, or must be tried again.
    #[inline]
    fn submit_link(&mut self, row: usize) -> bool {
        let link = &mut self.links[row];
        if !link.can_post() {
            return true;
        }
        let pools = &mut self.stations[link.domain].pools;
        let all_fed = link.fast_path.feed(&mut link.lanes[0], pools);
        link.operations.feed(link.lanes.last_mut().expect("a link has lanes"), &mut link.flags);
        // Inline frames free their vbufs as they are posted.
        self.room_made = true;
        let mut lanes = link.lanes.iter_mut();
        let posted =
            lanes.try_for_each(|lane| lane.ring_doorbell(&self.scratch, pools, &mut self.counters));
        if let Err(error) = posted {
            let fault = self.local.sites[link.domain].fault("posting sends", &error);
            self.fail(row, fault);
        }
        all_fed
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        self.local.sites.iter().for_each(|site| self.wake.unwatch(&site.channel));
    }
}
