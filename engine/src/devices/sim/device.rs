//! One engine's device on the fabric, which holds the engine to the device contract.

use std::time::Duration;

use hashbrown::HashMap;
use tickwire_components::error::{Cause, Fault, FaultExt};
use tickwire_components::ids::{DeviceIndex, Identity, LinkId, QueuePairId};
use tickwire_components::link::{Closing, DeviceKind, Dial, LinkInfo, PathId, Receipts};
use tickwire_components::memory::{Incoming, Outgoing, Span};
use tickwire_components::poll_batch::{DeviceEvent, PollBatch};
use tickwire_components::remote::{Atomics, Domain, Operation, Registration, Rights, Verb};
use tickwire_systems::device::{Activity, Device, Frames, Registrar, RemoteAccess, Rest};

use super::connection::EndId;
use super::network::{Action, Item, Network};
use super::{Fabric, Mishap, Model, Queue};
use crate::cm::Route;

/// What a frame reads as once the engine may no longer look at it.
const POISON: u8 = 0xDD;
/// The fabric has no descriptor to wake an engine with.
const NAP: Duration = Duration::from_micros(200);

/// A link as the engine has been told of it.
struct Link {
    end: EndId,
    /// Here `gated` says that the queue is shut now.
    info: LinkInfo,
    closing: Option<Closing>,
    refused: bool,
}

/// A device on a [`Fabric`].
pub struct Sim {
    fabric: Fabric,
    node: usize,
    index: DeviceIndex,
    model: Model,
    links: HashMap<LinkId, Link>,
    ids: HashMap<EndId, LinkId>,
    reserved: Option<(QueuePairId, Vec<u8>)>,
    unsubmitted: bool,
    /// The links that came up in the last poll.
    fresh: Vec<EndId>,
    /// This tick's frames, and the last tick's, poisoned.
    reported: Vec<Vec<u8>>,
    poisoned: Vec<Vec<u8>>,
    frames: u64,
    operations: u64,
    registrations: u64,
    rail_bytes: Vec<u64>,
}

impl Sim {
    pub(super) fn new(fabric: Fabric, node: usize, index: DeviceIndex, model: Model) -> Self {
        Self {
            fabric,
            node,
            index,
            links: HashMap::new(),
            ids: HashMap::new(),
            reserved: None,
            unsubmitted: false,
            fresh: Vec::new(),
            reported: Vec::new(),
            poisoned: Vec::new(),
            frames: 0,
            operations: 0,
            registrations: 0,
            rail_bytes: vec![0; model.rails.len()],
            model,
        }
    }

    fn open(&mut self, link: LinkId) -> &mut Link {
        let open = self.links.get_mut(&link).filter(|open| open.closing.is_none());
        open.unwrap_or_else(|| panic!("sim: a call on the closed link {link:?}"))
    }

    /// Acts on the network, unless this engine has been killed.
    fn act<T>(&self, act: impl FnOnce(&mut Network) -> T) -> Option<T> {
        assert!(self.reserved.is_none(), "sim: a reservation was not followed by its commit");
        let mut network = self.fabric.lock();
        network.nodes[self.node].alive.then(|| act(&mut network))
    }

    fn poison(&mut self) {
        if !self.reported.is_empty() {
            self.reported.iter_mut().for_each(|frame| frame.fill(POISON));
            self.poisoned = std::mem::take(&mut self.reported);
        }
    }

    /// The link at an end, unless the engine has closed it.
    fn listening(&mut self, end: EndId) -> Option<(LinkId, &mut Link)> {
        let id = *self.ids.get(&end)?;
        Some((id, self.links.get_mut(&id).filter(|link| link.closing.is_none())?))
    }

    fn report(&mut self, item: Item, network: &mut Network, batch: &mut PollBatch) {
        let event = match item {
            Item::Up(end, info) => {
                let id = batch.link_up(self.index, LinkInfo::clone(&info));
                self.links.insert(id, Link { end, info: *info, closing: None, refused: false });
                self.ids.insert(end, id);
                self.fresh.push(end);
                None
            }
            Item::Frame(end, queue, frame) => {
                let kind = self.model.queues[queue];
                if let Queue::Shared { .. } = kind {
                    network.nodes[self.node].stocks[queue].consumed += 1;
                }
                let Some((id, _)) = self.listening(end) else { return };
                network.note_taken(end);
                let direction = &mut network.end(end).expect("the link is open").directions[queue];
                match kind {
                    Queue::PerPeer(_) => direction.consumed += 1,
                    _ => direction.outstanding -= 1,
                }
                // SAFETY: the bytes stay where they are until the tick after they are poisoned.
                let bytes = unsafe { Incoming::new(frame.as_ptr(), frame.len()) };
                batch.frame(id.queue_pair(queue), bytes);
                self.reported.push(frame);
                None
            }
            Item::Reassembled(end) => {
                let Some((queue, frame)) = network.take_reassembled(end) else { return };
                return self.report(Item::Frame(end, queue, frame), network, batch);
            }
            Item::Room(end, queue) => self.listening(end).map(|(id, link)| {
                link.refused = false;
                DeviceEvent::Room(id.queue_pair(queue))
            }),
            Item::Gate(end, queue) => self.listening(end).map(|(id, link)| {
                link.info.queues[queue].gated ^= true;
                DeviceEvent::Gate(id.queue_pair(queue), !link.info.queues[queue].gated)
            }),
            Item::Down(end, cause) => {
                // The frames that wait for their link's turn come first.
                if let Some((queue, frame)) = network.take_reassembled(end) {
                    network.nodes[self.node].inbox.push_front(item);
                    return self.report(Item::Frame(end, queue, frame), network, batch);
                }
                self.listening(end).map(|(id, _)| DeviceEvent::Down(id, cause.into()))
            }
            Item::Undelivered(end, cause) => {
                let lingering = |id: &LinkId| self.links[id].closing == Some(Closing::Linger);
                self.ids
                    .get(&end)
                    .copied()
                    .filter(lingering)
                    .map(|id| DeviceEvent::Down(id, cause.into()))
            }
            Item::Closed(end) => self.ids.remove(&end).map(|id| {
                self.links.remove(&id);
                network.forget(end);
                DeviceEvent::Closed(id)
            }),
            Item::Event(event) => Some(event),
        };
        batch.events.extend(event);
    }
}

impl Device for Sim {
    fn kind(&self) -> DeviceKind {
        self.model.kind()
    }

    fn address(&self) -> Vec<u8> {
        vec![self.model.rails.len() as u8]
    }

    fn paths(&self, _peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault> {
        let &[rails @ 1..=u8::MAX] = address else {
            return Err(Fault::new(Cause::Unreachable, "it has no simulated rail"));
        };
        Ok((0..usize::from(rails).min(self.model.rails.len()) as u64).map(PathId).collect())
    }

    fn connect(&mut self, dial: Dial<'_>) {
        let route = Route { peer: dial.peer, path: dial.path, round: dial.ticket.round };
        self.act(|network| {
            let (node, ticket, since) = (self.node, dial.ticket, network.now);
            let at = &mut network.nodes[node];
            if !at.routes.contains_key(&route) && at.dials.insert(route) {
                network.soon(node, Action::Dial { node, route, ticket, since });
            }
        });
    }

    fn close(&mut self, link: LinkId, how: Closing) {
        let known = self.links.get_mut(&link);
        let known = known.unwrap_or_else(|| panic!("sim: a call on the closed link {link:?}"));
        let (before, end) = (known.closing.replace(how), known.end);
        let escalation = (before, how) == (Some(Closing::Linger), Closing::Abort);
        assert!(before.is_none() || escalation, "sim: {link:?} was closed twice");
        let is_fresh = self.fresh.contains(&end);
        self.act(|network| {
            network.note_dropped(end, is_fresh);
            network.close(end, how);
        });
    }

    fn arm(&mut self) -> Rest {
        let rest = self.act(|network| match network.next_due() {
            _ if !network.nodes[self.node].inbox.is_empty() => Rest::Busy,
            Some(due) => Rest::For((due - network.now).min(NAP)),
            None => Rest::For(NAP),
        });
        rest.unwrap_or(Rest::UntilWoken)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let network = self.fabric.lock();
        let node = &network.nodes[self.node];
        let mut counters = vec![
            ("frames", self.frames),
            ("operations", self.operations),
            ("registrations", self.registrations),
            ("empty_shared_queue", node.empty_shared_queue),
            ("retransmits", node.reliability.retransmits),
            ("links", self.links.len() as u64),
        ];
        let rails = ["rail_0_bytes", "rail_1_bytes", "rail_2_bytes", "rail_3_bytes"];
        counters.extend(rails.into_iter().zip(self.rail_bytes.iter().copied()));
        counters
    }

    fn gauges(&self) -> &'static [&'static str] {
        &["links"]
    }

    fn describe(&self) -> Vec<String> {
        self.model.rails.iter().map(|speed| format!("a simulated rail of {speed} Mb/s")).collect()
    }

    fn remote_access(&mut self) -> Option<&mut dyn RemoteAccess> {
        Some(self)
    }

    fn registrar(&mut self) -> Option<&mut dyn Registrar> {
        Some(self)
    }
}

impl Frames for Sim {
    fn undelivered(&mut self, link: LinkId, each: &mut dyn FnMut(Incoming<'_>)) -> Receipts {
        let end = self.open(link).end;
        self.act(|network| network.undelivered(end, each)).unwrap_or(Receipts::None)
    }

    fn poll(&mut self, batch: &mut PollBatch) -> Activity {
        assert!(!self.unsubmitted, "sim: a tick ended without a submit");
        assert!(self.reported.is_empty(), "sim: a tick with frames ended without a refill");
        self.fresh.clear();
        let fabric = self.fabric.clone();
        let mut network = fabric.lock();
        let (now, mut any) = (network.now, false);
        network.run_until(now);
        while network.nodes[self.node].alive
            && batch.room() > 0
            && let Some(item) = network.nodes[self.node].inbox.pop_front()
        {
            self.report(item, &mut network, batch);
            any = true;
        }
        if any && self.reported.is_empty() {
            // Frames of closed links took buffers too, and no `refill` will follow.
            network.restock(self.node);
        }
        Activity::Awake
    }

    fn reserve(&mut self, queue_pair: QueuePairId, len: usize) -> Option<Outgoing<'_>> {
        let (link, queue) = (self.open(queue_pair.link()), queue_pair.queue());
        let (layout, end) = (link.info.queues[queue], link.end);
        assert!(!layout.gated, "sim: a reservation on a queue that is shut");
        assert!(layout.send.credits > 0, "sim: a reservation on a queue that carries nothing");
        assert!(len <= layout.send.frame_bytes as usize, "sim: an oversize frame of {len} bytes");
        if link.refused {
            return None;
        }
        let refusal = self.act(|network| {
            let refuse = network.chance(self.model.refusals);
            refuse.then(|| network.soon(self.node, Action::Room(end, queue)))
        });
        if refusal.flatten().is_some() {
            self.open(queue_pair.link()).refused = true;
            return None;
        }
        Some(self.reserved.insert((queue_pair, vec![POISON; len])).1.as_mut_slice().into())
    }

    fn commit(&mut self, queue_pair: QueuePairId, len: usize) {
        let reserved =
            self.reserved.take().filter(|(on, frame)| *on == queue_pair && len <= frame.len());
        let (_, mut frame) = reserved.expect("sim: a commit of what was not reserved");
        if let [first, later @ ..] = &frame[len..] {
            // Bytes are all alike if each equals the next, which one `memcmp` finds out.
            let is_untouched = *first == POISON && *later == frame[len..][..later.len()];
            assert!(is_untouched, "sim: a write beyond the frame");
        }
        frame.truncate(len);
        let link = self.open(queue_pair.link());
        let (end, rail) = (link.end, link.info.path.0 as usize);
        (self.unsubmitted, self.frames) = (true, self.frames + 1);
        self.rail_bytes[rail] += len as u64;
        self.act(|network| network.send(end, queue_pair.queue(), frame));
    }

    fn submit(&mut self) {
        self.unsubmitted = false;
    }

    fn repost(&mut self, queue_pair: QueuePairId, count: u32) {
        let (end, queue) = (self.open(queue_pair.link()).end, queue_pair.queue());
        self.poison();
        if let Queue::PerPeer(_) = self.model.queues[queue] {
            self.act(|network| {
                let direction = &mut network.end(end).expect("the link is open").directions[queue];
                assert!(
                    count <= direction.consumed,
                    "sim: more buffers reposted than were consumed"
                );
                (direction.consumed, direction.outstanding) =
                    (direction.consumed - count, direction.outstanding - count);
            });
        }
    }

    fn refill(&mut self) {
        self.poison();
        self.act(|network| network.restock(self.node));
    }
}

impl RemoteAccess for Sim {
    fn post(&mut self, operation: Operation) {
        let link = self.open(operation.link);
        let (end, rail) = (link.end, link.info.path.0 as usize);
        let offered = match operation.verb {
            Verb::Read => link.info.remote.read,
            Verb::Write => link.info.remote.write,
            _ => link.info.remote.atomics != Atomics::None,
        };
        assert!(offered && operation.local.size() > 0, "sim: the link cannot do {operation:?}");
        (self.unsubmitted, self.operations) = (true, self.operations + 1);
        self.rail_bytes[rail] += operation.local.size() as u64;
        self.act(|network| network.post(end, operation));
    }
}

impl Registrar for Sim {
    fn domains(&self) -> u8 {
        self.model.rails.len() as u8
    }

    fn register(
        &mut self,
        domain: Domain,
        span: &Span,
        rights: Rights,
    ) -> Result<Registration, Fault> {
        assert!(domain.0 < self.domains(), "sim: there is no {domain:?}");
        let mut network = self.fabric.lock();
        if network.chance(self.model.failed_registrations) {
            return Err(Fault::new(Cause::Exhausted, "the simulated adapter cannot register more"));
        }
        self.registrations += 1;
        Ok(network.nodes[self.node].memory.register(domain, span, rights))
    }

    fn deregister(&mut self, registration: Registration) {
        self.act(|network| network.nodes[self.node].memory.deregister(registration));
    }

    fn atomics(&self, _domain: Domain, _span: &Span) -> Atomics {
        self.model.atomics
    }

    fn register_window(
        &mut self,
        domain: Domain,
        span: &Span,
        rights: Rights,
    ) -> Result<Registration, Fault> {
        let mut registration = self.register(domain, span, rights)?;
        self.fabric.lock().nodes[self.node].memory.mark_as_window(&mut registration);
        Ok(registration)
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        let mut network = self.fabric.lock();
        let node = &mut network.nodes[self.node];
        // With a link left, the engine is ending abruptly, and may leave a transfer's memory registered.
        let leaked = if node.alive && self.links.is_empty() { node.memory.len() } else { 0 };
        node.memory = Default::default();
        let identity = node.identity;
        network.afflict(self.node, Mishap::Kill(identity));
        assert!(leaked == 0 || std::thread::panicking(), "sim: {leaked} registrations leaked");
    }
}
