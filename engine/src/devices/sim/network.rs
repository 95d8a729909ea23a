//! The fabric's state: its nodes, its clock, and the timeline of what is in flight.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use smallvec::SmallVec;
use tickwire_components::error::Cause;
use tickwire_components::ids::Identity;
use tickwire_components::link::{DeviceKind, LinkInfo, QueueLimits, Ticket};
use tickwire_components::poll_batch::DeviceEvent;
use tickwire_components::time::Time;

use super::connection::{Connection, EndId};
use super::memory::Memory;
use super::operations::Flight;
use super::{Mishap, Model, Queue};
use crate::cm::Route;
use crate::devices::datagram::reliable::{Buffers, Counters};

/// What waits for a device's next poll.
pub enum Item {
    Up(EndId, Box<LinkInfo>),
    Frame(EndId, usize, Vec<u8>),
    /// The reliability layer at this end has whole frames.
    Reassembled(EndId),
    Room(EndId, usize),
    Gate(EndId, usize),
    Down(EndId, Cause),
    /// The link broke before its closing had ended.
    Undelivered(EndId, Cause),
    Closed(EndId),
    Event(DeviceEvent),
}

/// What happens when its time comes.
pub enum Action {
    Dial {
        node: usize,
        route: Route,
        ticket: Ticket,
        since: Time,
    },
    /// The oldest frame on its way to this end and queue arrives.
    Deliver(EndId, usize),
    /// A datagram reaches this end.
    Datagram(EndId, Vec<u8>),
    /// This end's reliability layer has reached a deadline.
    Expire(EndId),
    /// This end learns that the link has failed.
    Alarm(EndId, Cause),
    /// This end's closing takes effect.
    Fence(EndId),
    Room(EndId, usize),
    Land(Box<Flight>),
    Finish(Box<Flight>),
    LandLate(Box<Flight>),
}

/// The buffers of a shared queue.
#[derive(Default)]
pub struct Stock {
    pub free: u32,
    pub consumed: u32,
    /// One entry for each frame that found no buffer.
    pub starved: VecDeque<EndId>,
}

pub struct Rail {
    pub cut: bool,
    /// When it will have sent all that it was given.
    pub free_at: Time,
}

pub struct Node {
    pub identity: Identity,
    pub model: Model,
    pub alive: bool,
    pub inbox: VecDeque<Item>,
    pub stocks: Vec<Stock>,
    pub rails: Vec<Rail>,
    pub memory: Memory,
    /// The routes being dialled.
    pub dials: HashSet<Route>,
    /// The ends that the engine has not closed.
    pub routes: HashMap<Route, EndId>,
    pub empty_shared_queue: u64,
    pub reliability: Counters,
}

pub struct Network {
    pub now: Time,
    pub random: SmallRng,
    pub steps: u64,
    /// The share of frames that are damaged.
    pub garbling: f64,
    pub planned: BTreeMap<u64, Vec<Mishap>>,
    pub nodes: Vec<Node>,
    pub connections: HashMap<u64, Connection>,
    pub connections_made: u64,
    /// The senders and receivers of frames that arrived and were never taken.
    pub dropped: HashSet<(Identity, Identity)>,
    /// For the frames of datagram links.
    pub buffers: Buffers,
    /// Each engine has a node for each of its devices.
    nodes_of: HashMap<Identity, Vec<usize>>,
    timeline: BTreeMap<(Time, u64), Action>,
    actions_made: u64,
    /// When the clock last followed real time, if it does.
    pub synchronised: Option<Instant>,
}

impl Network {
    pub fn new(seed: u64, synchronised: Option<Instant>) -> Self {
        Self {
            now: Time(0),
            random: SmallRng::seed_from_u64(seed),
            steps: 0,
            garbling: 0.0,
            planned: BTreeMap::new(),
            nodes: Vec::new(),
            connections: HashMap::new(),
            connections_made: 0,
            dropped: HashSet::new(),
            buffers: Buffers::default(),
            nodes_of: HashMap::new(),
            timeline: BTreeMap::new(),
            actions_made: 0,
            synchronised,
        }
    }

    pub fn add_node(&mut self, identity: Identity, model: Model) -> usize {
        let limits: Vec<_> = model.queues.iter().map(|queue| queue.limits()).collect();
        assert!(QueueLimits::usable(&limits) && !model.rails.is_empty(), "sim: unusable {model:?}");
        let stock = |queue: &Queue| match *queue {
            Queue::Shared { buffers, .. } => Stock { free: buffers, ..Stock::default() },
            _ => Stock::default(),
        };
        let siblings = self.nodes_of.entry(identity).or_default();
        let distinct = siblings.iter().all(|&node| self.nodes[node].model.kind() != model.kind());
        assert!(distinct, "sim: two devices of one kind have one identity");
        siblings.push(self.nodes.len());
        self.nodes.push(Node {
            identity,
            alive: true,
            inbox: VecDeque::new(),
            stocks: model.queues.iter().map(stock).collect(),
            rails: model.rails.iter().map(|_| Rail { cut: false, free_at: Time(0) }).collect(),
            memory: Memory::default(),
            dials: HashSet::new(),
            routes: HashMap::new(),
            empty_shared_queue: 0,
            reliability: Counters::default(),
            model,
        });
        self.nodes.len() - 1
    }

    /// An engine's nodes that are alive.
    pub fn devices_of(&self, identity: Identity) -> SmallVec<[usize; 2]> {
        let nodes = self.nodes_of.get(&identity).into_iter().flatten().copied();
        nodes.filter(|&node| self.nodes[node].alive).collect()
    }

    pub fn living(&self, identity: Identity, kind: DeviceKind) -> Option<usize> {
        self.devices_of(identity).into_iter().find(|&node| self.nodes[node].model.kind() == kind)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.random.random_bool(probability)
    }

    /// How long something from this node takes, this time.
    pub fn delay(&mut self, node: usize) -> Duration {
        let model = &self.nodes[node].model;
        model.latency + self.random.random_range(Duration::ZERO..=model.jitter)
    }

    /// When `bytes` that a node starts to send now will have arrived.
    pub fn transmit(&mut self, node: usize, rail: u8, speed: u32, bytes: usize) -> Time {
        let rail = &mut self.nodes[node].rails[usize::from(rail)];
        let busy = Duration::from_nanos(bytes as u64 * 8000 / u64::from(speed));
        rail.free_at = rail.free_at.max(self.now) + busy;
        rail.free_at + self.delay(node)
    }

    /// Actions for one time happen in the order that they were scheduled in.
    pub fn schedule(&mut self, due: Time, action: Action) {
        self.actions_made += 1;
        self.timeline.insert((due, self.actions_made), action);
    }

    /// Schedules an action for one of the node's delays from now.
    pub fn soon(&mut self, node: usize, action: Action) {
        let due = self.now + self.delay(node);
        self.schedule(due, action);
    }

    pub fn next_due(&self) -> Option<Time> {
        self.timeline.first_key_value().map(|(&(due, _), _)| due)
    }

    pub fn catch_up(&mut self) {
        if let Some(last) = &mut self.synchronised {
            let before = std::mem::replace(last, Instant::now());
            let until = self.now + (*last - before);
            self.run_until(until);
        }
    }

    pub fn run_until(&mut self, until: Time) {
        while let Some(next) = self.timeline.first_entry().filter(|next| next.key().0 <= until) {
            let ((due, _), action) = next.remove_entry();
            self.now = self.now.max(due);
            match action {
                Action::Dial { node, route, ticket, since } => {
                    self.dial(node, route, ticket, since)
                }
                Action::Deliver(end, queue) => self.deliver(end, queue),
                Action::Datagram(end, datagram) => self.receive_datagram(end, &datagram),
                Action::Expire(end) => self.expire(end),
                Action::Alarm(end, cause) => self.alarm(end, cause),
                Action::Fence(end) => self.fence(end),
                Action::Room(end, queue) => self.tell(end, Item::Room(end, queue)),
                Action::Land(flight) => self.land(flight),
                Action::Finish(flight) => self.finish(&flight),
                Action::LandLate(flight) => self.land_late(&flight),
            }
        }
        self.now = until;
    }

    /// Counts a step, and inflicts what was planned for it.
    pub fn step(&mut self) {
        self.steps += 1;
        while let Some(due) = self.planned.first_entry().filter(|due| *due.key() <= self.steps) {
            due.remove().into_iter().for_each(|mishap| self.inflict(mishap));
        }
    }

    pub fn inflict(&mut self, mishap: Mishap) {
        let (Mishap::Kill(identity)
        | Mishap::Unplug(identity)
        | Mishap::Cut(identity, _)
        | Mishap::Restore(identity, _)) = mishap;
        self.devices_of(identity).into_iter().for_each(|node| self.afflict(node, mishap));
    }

    /// Makes something happen to one device.
    pub fn afflict(&mut self, node: usize, mishap: Mishap) {
        let (rail, cause) = match mishap {
            Mishap::Restore(_, rail) => {
                return self.nodes[node].rails[usize::from(rail)].cut = false;
            }
            Mishap::Cut(_, rail) => {
                self.nodes[node].rails[usize::from(rail)].cut = true;
                (Some(rail), Cause::LinkFailed)
            }
            Mishap::Unplug(_) if self.nodes[node].model.datagrams.is_some() => return,
            Mishap::Unplug(_) => {
                self.nodes[node].rails.iter_mut().for_each(|rail| rail.cut = true);
                (None, Cause::LinkFailed)
            }
            Mishap::Kill(_) => {
                self.nodes[node].alive = false;
                self.nodes[node].inbox.clear();
                (None, Cause::Died)
            }
        };
        let hit = self.connections.iter().filter(|(_, connection)| {
            connection.ends.iter().any(|end| end.node == node)
                && rail.is_none_or(|rail| rail == connection.rail)
        });
        // A hash map's order is not the seed's to decide.
        let mut hit: Vec<u64> = hit.map(|(&name, _)| name).collect();
        hit.sort_unstable();
        for name in hit {
            for id in [0, 1].map(|side| EndId { name, side }) {
                if cause == Cause::Died && self.end(id).is_some_and(|end| end.node == node) {
                    self.note_dropped(id, false);
                }
            }
            self.sever(name, cause);
        }
    }
}
