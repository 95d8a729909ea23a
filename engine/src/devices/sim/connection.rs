//! A simulated link's life, and the frames that cross it.

use std::collections::VecDeque;
use std::time::Duration;

use rand::Rng;
use tickwire_components::error::Cause;
use tickwire_components::link::{Closing, LinkInfo, QueueLayout, QueueLimits, Ticket};
use tickwire_components::poll_batch::DeviceEvent;
use tickwire_components::remote::{Atomics, Capabilities, Domain};
use tickwire_components::time::Time;

use super::Queue;
use super::datagrams::Reliable;
use super::network::{Action, Item, Network};
use super::receipts::Counts;
use crate::cm::Route;

/// How often a dial is repeated while the other end still holds an old link on the route.
const REDIAL: Duration = Duration::from_micros(100);
/// How long it is repeated for.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The chance that a frame makes a fast path open or shut.
const GATE_CHANCE: f64 = 0.15;

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndId {
    pub name: u64,
    pub side: usize,
}

impl EndId {
    pub fn other(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }
}

/// One direction of a queue pair, kept at its receiving end.
#[derive(Default)]
pub struct Direction {
    pub queue: Option<Queue>,
    pub wire: VecDeque<Vec<u8>>,
    last_due: Time,
    /// Frames sent whose buffers are not free again.
    pub outstanding: u32,
    /// Frames reported whose per-peer buffers are not reposted.
    pub consumed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Open,
    /// `Down` is reported, or waits in the inbox.
    Down,
    /// Closed, but its frames are still being delivered.
    Lingering,
    /// Closed, but the other end's writes may still land.
    Closing,
    /// Out of the other end's reach; its own operations are yet to end.
    Fenced,
    Closed,
}

pub struct End {
    pub node: usize,
    pub route: Route,
    pub phase: Phase,
    pub directions: Vec<Direction>,
    pub operations: u32,
    pub counts: Counts,
    /// In shared memory, the frames that the other end has yet to take.
    pub untaken: VecDeque<Vec<u8>>,
    /// There if the link carries datagrams.
    pub reliable: Option<Box<Reliable>>,
}

pub struct Connection {
    pub ends: [End; 2],
    pub rail: u8,
    pub speed: u32,
    pub is_in_memory: bool,
    /// Nothing that is sent from now on gets through.
    pub severed: bool,
    /// Why, if so.
    pub cause: Cause,
}

impl Network {
    pub fn end(&mut self, id: EndId) -> Option<&mut End> {
        Some(&mut self.connections.get_mut(&id.name)?.ends[id.side])
    }

    /// Leaves an item for an end that is open.
    pub fn tell(&mut self, id: EndId, item: Item) {
        if let Some(&mut End { node, phase: Phase::Open, .. }) = self.end(id) {
            self.nodes[node].inbox.push_back(item);
        }
    }

    pub fn dial(&mut self, node: usize, route: Route, ticket: Ticket, since: Time) {
        if !self.nodes[node].alive || !self.nodes[node].dials.contains(&route) {
            return;
        }
        let (rail, back) = (route.path.0 as u8, Route { peer: self.nodes[node].identity, ..route });
        let refused = !ticket.resume && self.chance(self.nodes[node].model.failed_dials);
        let cut = |node: usize| self.nodes[node].rails[usize::from(rail)].cut;
        let cause = match self.living(route.peer, self.nodes[node].model.kind()) {
            None => Cause::Unreachable,
            Some(_) if refused => Cause::Exhausted,
            Some(peer) if cut(node) || cut(peer) => {
                match self.nodes[node].model.cut_dial_times.get(usize::from(rail)) {
                    Some(&time) if self.now < since + time => {
                        let again = Action::Dial { node, route, ticket, since };
                        return self.schedule(since + time, again);
                    }
                    _ => Cause::LinkFailed,
                }
            }
            Some(peer) if !self.nodes[peer].routes.contains_key(&back) => {
                return self.join([(node, route), (peer, back)], rail, ticket);
            }
            Some(_) if self.now - since > DIAL_TIMEOUT => Cause::TimedOut,
            Some(_) => {
                return self
                    .schedule(self.now + REDIAL, Action::Dial { node, route, ticket, since });
            }
        };
        let (Route { peer, path, .. }, node) = (route, &mut self.nodes[node]);
        node.dials.remove(&route);
        let failure = DeviceEvent::DialFailed {
            device: node.model.kind(),
            peer,
            path,
            ticket,
            fault: cause.into(),
        };
        node.inbox.push_back(Item::Event(failure));
    }

    fn join(&mut self, sides: [(usize, Route); 2], rail: u8, ticket: Ticket) {
        self.connections_made += 1;
        let name = self.connections_made;
        let models = sides.map(|(node, _)| self.nodes[node].model.clone());
        let speed = models[0].rails[usize::from(rail)].min(models[1].rails[usize::from(rail)]);
        let queues = models[0].queues.len().max(models[1].queues.len());
        let queue = |side: usize, index: usize| models[side].queues.get(index).copied();
        let limits = |side, index| queue(side, index).map_or(QueueLimits::default(), Queue::limits);
        let ends = [0, 1].map(|side| {
            let ((node, route), ours, theirs) = (sides[side], &models[side], &models[1 - side]);
            let layout = |index| QueueLayout {
                send: limits(1 - side, index),
                receive: limits(side, index),
                gated: matches!(queue(1 - side, index), Some(Queue::Gated(_))),
            };
            let info = LinkInfo {
                peer: route.peer,
                address: vec![theirs.rails.len() as u8],
                path: route.path,
                ticket,
                name,
                send_eager_limit: theirs.eager_limit,
                receive_eager_limit: ours.eager_limit,
                queues: (0..queues).map(layout).collect(),
                remote: Capabilities {
                    read: ours.read && theirs.read,
                    write: ours.write && theirs.write,
                    costly_registration: ours.costly_registration,
                    atomics: if ours.atomics == Atomics::None {
                        Atomics::None
                    } else {
                        theirs.atomics
                    },
                },
                local_domain: Domain(rail),
                remote_domain: Domain(rail),
                replaceable: ours.replaceable && theirs.replaceable,
                megabits_per_second: ours.nominal_speed.unwrap_or(speed),
            };
            let (id, at) = (EndId { name, side }, &mut self.nodes[node]);
            at.dials.remove(&route);
            at.routes.insert(route, id);
            at.inbox.push_back(Item::Up(id, Box::new(info)));
            let directions = (0..queues)
                .map(|index| Direction { queue: queue(side, index), ..Direction::default() });
            let reliable = Reliable::new(name, ours);
            let (directions, counts, untaken) =
                (directions.collect(), Counts::default(), VecDeque::new());
            End {
                node,
                route,
                phase: Phase::Open,
                directions,
                operations: 0,
                counts,
                untaken,
                reliable,
            }
        });
        let is_in_memory = models.iter().all(|model| model.shared_memory);
        let (severed, cause) = (false, Cause::Died);
        self.connections
            .insert(name, Connection { ends, rail, speed, is_in_memory, severed, cause });
        self.step();
    }

    pub fn send(&mut self, from: EndId, queue: usize, mut frame: Vec<u8>) {
        let misled = self.garbling > 0.0;
        if self.chance(self.garbling) {
            self.damage(&mut frame);
        }
        let connection = self.connections.get_mut(&from.name).expect("the link is open");
        let Connection { rail, speed, is_in_memory, severed, .. } = *connection;
        let end = &mut connection.ends[from.side];
        end.counts.committed += 1;
        end.untaken.extend(is_in_memory.then(|| frame.clone()));
        // Datagrams take their time one by one, and are kept until they are acknowledged.
        let (node, whole) = (end.node, end.reliable.is_none());
        match severed {
            true if whole => return,
            true => return self.send_in_datagrams(from, queue, &frame),
            false => {}
        }
        let due = whole.then(|| self.transmit(node, rail, speed, frame.len()));
        let directions = &mut self.end(from.other()).expect("it was just found").directions;
        let gated = matches!(directions[0].queue, Some(Queue::Gated(_)));
        let direction = &mut directions[queue];
        let kind = direction.queue.expect("`reserve` checked the queue");
        direction.outstanding += 1;
        if direction.outstanding > kind.limits().credits + kind.limits().reserve {
            match kind {
                _ if misled => return self.sever(from.name, Cause::Protocol),
                Queue::PerPeer(_) => panic!("sim: no receive buffer is posted on queue {queue}"),
                _ => panic!("sim: queue {queue} was overrun"),
            }
        }
        let Some(due) = due else { return self.send_in_datagrams(from, queue, &frame) };
        direction.wire.push_back(frame);
        direction.last_due = direction.last_due.max(due);
        let due = direction.last_due;
        if is_in_memory {
            self.deliver(from.other(), queue);
        } else {
            self.schedule(due, Action::Deliver(from.other(), queue));
        }
        if gated && self.chance(GATE_CHANCE) {
            self.tell(from, Item::Gate(from, 0));
        }
        self.step();
    }

    /// Most of the damage goes to the headers and records at a frame's start.
    fn damage(&mut self, frame: &mut Vec<u8>) {
        let at = self.random.random_range(0..frame.len().min(80));
        // The low byte of the 64-bit field there, if it is in a record.
        let field = (at.saturating_sub(4) / 8 * 8 + 4).min(frame.len() - 1);
        match self.random.random_range(0..6) {
            0 => frame.truncate(at),
            1 => frame[at] ^= 1 << self.random.random_range(0..8),
            2 => frame[field..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
            3 => frame[field] = frame[field].wrapping_add(1),
            _ => frame[field] = self.random.random_range(0..32),
        }
    }

    pub fn deliver(&mut self, id: EndId, queue: usize) {
        let Some(connection) = self.connections.get_mut(&id.name) else { return };
        let end = &mut connection.ends[id.side];
        let (Some(direction), node) = (end.directions.get_mut(queue), &mut self.nodes[end.node])
        else {
            return;
        };
        let listening = end.phase == Phase::Open && node.alive;
        if listening
            && !direction.wire.is_empty()
            && matches!(direction.queue, Some(Queue::Shared { .. }))
        {
            let stock = &mut node.stocks[queue];
            if stock.free == 0 {
                node.empty_shared_queue += 1;
                return stock.starved.push_back(id);
            }
            stock.free -= 1;
        }
        let Some(frame) = direction.wire.pop_front() else { return };
        if listening {
            end.counts.arrived += 1;
            node.inbox.push_back(Item::Frame(id, queue, frame));
        }
        self.end_linger(id.other());
        self.step();
    }

    /// Tops up the shared queues that are low, and retries the frames that found them empty.
    pub fn restock(&mut self, node: usize) {
        for queue in 0..self.nodes[node].stocks.len() {
            let at = &mut self.nodes[node];
            let (stock, kind) = (&mut at.stocks[queue], at.model.queues[queue]);
            if matches!(kind, Queue::Shared { low_water, .. } if stock.free < low_water.max(1)) {
                stock.free += std::mem::take(&mut stock.consumed);
            }
            while self.nodes[node].stocks[queue].free > 0
                && let Some(id) = self.nodes[node].stocks[queue].starved.pop_front()
            {
                self.deliver(id, queue);
            }
        }
    }

    /// Breaks a connection. Of the frames in flight, some still arrive.
    pub fn sever(&mut self, name: u64, cause: Cause) {
        let Some(connection) = self.connections.get_mut(&name) else { return };
        if std::mem::replace(&mut connection.severed, true) {
            return;
        }
        connection.cause = cause;
        for direction in connection.ends.iter_mut().flat_map(|end| &mut end.directions) {
            direction.wire.truncate(self.random.random_range(0..=direction.wire.len()));
        }
        for (side, node) in connection.ends.each_ref().map(|end| end.node).into_iter().enumerate() {
            let (id, slowness) = (EndId { name, side }, self.random.random_range(1..=8));
            let due = self.now + self.delay(node) * slowness;
            self.schedule(due, Action::Alarm(id, cause));
            self.end_linger(id);
        }
    }

    pub fn alarm(&mut self, id: EndId, cause: Cause) {
        self.tell(id, Item::Down(id, cause));
        if let Some(end) = self.end(id) {
            end.phase = end.phase.max(Phase::Down);
        }
    }

    pub fn close(&mut self, id: EndId, how: Closing) {
        let link = self.connections.get_mut(&id.name).expect("an end outlasts its link id");
        let end = &mut link.ends[id.side];
        if end.phase > Phase::Lingering {
            return;
        }
        end.counts.is_told |= !link.severed;
        let (node, route) = (end.node, end.route);
        if std::mem::replace(&mut end.phase, Phase::Lingering) != Phase::Lingering {
            self.nodes[node].routes.remove(&route);
            self.stop_receiving(id);
        }
        // What is on its way here is dropped, so the other end need not linger over it.
        self.end(id)
            .into_iter()
            .flat_map(|end| &mut end.directions)
            .for_each(|direction| direction.wire.clear());
        self.end_linger(id.other());
        if how == Closing::Abort {
            self.sever(id.name, Cause::Died);
        }
        self.end_linger(id);
    }

    /// Goes on with a lingering end's closing, if its frames have arrived or never will.
    pub fn end_linger(&mut self, id: EndId) {
        let Some(connection) = self.connections.get_mut(&id.name) else { return };
        if connection.ends[id.side].phase != Phase::Lingering {
            return;
        }
        let Some(outcome) = connection.linger_outcome(id.side) else { return };
        connection.ends[id.side].phase = Phase::Closing;
        let node = connection.ends[id.side].node;
        if let Err(cause) = outcome {
            self.nodes[node].inbox.push_back(Item::Undelivered(id, cause));
        }
        self.sever(id.name, Cause::Died);
        self.soon(node, Action::Fence(id));
    }

    /// Puts a closing end out of reach, and reports it closed once its operations have ended.
    pub fn fence(&mut self, id: EndId) {
        let Some(end) = self.end(id) else { return };
        end.phase = if end.operations == 0 { Phase::Closed } else { Phase::Fenced };
        if let End { node, phase: Phase::Closed, .. } = *end {
            self.nodes[node].inbox.push_back(Item::Closed(id));
        }
    }

    /// Frees a connection once the second of its ends has reported `Closed`, or has died.
    pub fn forget(&mut self, id: EndId) {
        let Some(connection) = self.connections.get_mut(&id.name) else { return };
        connection.ends[id.side].directions.clear();
        let nodes = &self.nodes;
        if connection.ends.iter().all(|end| end.directions.is_empty() || !nodes[end.node].alive) {
            self.connections.remove(&id.name);
        }
    }
}
