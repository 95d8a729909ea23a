//! Links that run the reliability layer of `udp` and `ud`, over a network that loses, repeats, damages
//! and reorders datagrams.
//!
//! The layer runs when the clock does. That stands for the thread which drives a real datagram device
//! while its engine does not tick.

use std::time::Duration;

use rand::Rng;
use tickwire_components::time::Time;
use zerocopy::IntoBytes;

use super::connection::EndId;
use super::network::{Action, Network};
use super::{Lossy, Model};
use crate::devices::datagram::reliable::{
    Channel, Connection, Content, Datagram, MAX_BURST, Packet, Reception, Terms, Token,
};

/// Short enough for a lost datagram to be sent again within a random program.
const RETRANSMIT_TIMEOUT: Duration = Duration::from_micros(40);
const MAX_FLIGHT_BYTES: usize = 64 << 10;

/// The reliability layer at one end of a link.
pub struct Reliable {
    connection: Connection,
    network: Lossy,
    /// The earliest `Expire` on the timeline.
    timer: Option<Time>,
}

impl Reliable {
    /// The layer for link `name`, if this hardware has one. Its two queues are the two channels.
    pub fn new(name: u64, model: &Model) -> Option<Box<Self>> {
        let network = model.datagrams?;
        let terms = Terms {
            send_token: Token(name),
            datagram_bytes: network.datagram_bytes,
            max_flight_bytes: MAX_FLIGHT_BYTES,
            checksum: true,
            retransmit_timeout: RETRANSMIT_TIMEOUT,
            receive: [model.queues[0].limits(), model.queues[1].limits()],
        };
        Some(Box::new(Self { connection: Connection::new(&terms), network, timer: None }))
    }

    /// Whether the other end has acknowledged every frame.
    pub fn is_drained(&self) -> bool {
        self.connection.is_drained()
    }
}

fn flatten(burst: &[Datagram<'_>]) -> Vec<Vec<u8>> {
    burst.iter().map(|datagram| [datagram.header.as_bytes(), datagram.body].concat()).collect()
}

impl Network {
    fn reliable(&mut self, id: EndId) -> Option<&mut Reliable> {
        self.end(id)?.reliable.as_deref_mut()
    }

    pub fn send_in_datagrams(&mut self, from: EndId, queue: usize, bytes: &[u8]) {
        let mut frame = self.buffers.take(bytes.len(), || true).expect("sim: out of memory");
        frame.bytes_mut().copy_from_slice(bytes);
        let reliable = self.reliable(from).expect("the link carries datagrams");
        reliable.connection.send(Channel::ALL[queue], frame);
        self.pump(from);
        self.step();
    }

    pub fn expire(&mut self, id: EndId) {
        let now = self.now;
        if let Some(reliable) = self.reliable(id)
            && reliable.timer.take_if(|due| *due <= now).is_some()
        {
            self.pump(id);
        }
    }

    /// Sends what is due from an end, and sets its timer.
    fn pump(&mut self, id: EndId) {
        let Some(link) = self.connections.get_mut(&id.name).filter(|link| !link.severed) else {
            return;
        };
        let (rail, speed, end) = (link.rail, link.speed, &mut link.ends[id.side]);
        let (node, Some(reliable)) = (end.node, &mut end.reliable) else { return };
        let (counters, mut datagrams) = (&mut self.nodes[node].reliability, Vec::new());
        while let Some(burst) = reliable.connection.transmit(self.now, MAX_BURST, counters, flatten)
        {
            datagrams.extend(burst);
        }
        let sooner = |due: &Time| reliable.timer.is_none_or(|set| *due < set);
        let (network, timer) = (reliable.network, reliable.connection.deadline().filter(sooner));
        if let Some(due) = timer {
            reliable.timer = timer;
            self.schedule(due, Action::Expire(id));
        }
        for mut datagram in datagrams {
            if self.chance(network.corruption) {
                let at = self.random.random_range(0..datagram.len());
                datagram[at] ^= 1 << self.random.random_range(0..8);
            }
            for _ in 0..1 + u8::from(self.chance(network.duplication)) {
                let due = self.transmit(node, rail, speed, datagram.len());
                if !self.chance(network.loss) {
                    self.schedule(due, Action::Datagram(id.other(), datagram.clone()));
                }
            }
        }
    }

    /// Takes in a datagram. Unlike a real one, an end that its engine has closed still acknowledges.
    pub fn receive_datagram(&mut self, id: EndId, datagram: &[u8]) {
        let in_place = self.random.random();
        let Some(link) = self.connections.get_mut(&id.name) else { return };
        let end = &mut link.ends[id.side];
        let (Some(reliable), Some(packet)) = (&mut end.reliable, Packet::parse(datagram)) else {
            return;
        };
        let (connection, node) = (&mut reliable.connection, &mut self.nodes[end.node]);
        if !node.alive || !connection.is_intact(datagram, &mut node.reliability) {
            return;
        }
        let (buffers, counters) = (&mut self.buffers, &mut node.reliability);
        let reception = connection.receive(&packet, in_place, self.now, buffers, counters);
        assert!(reception != Reception::Invalid, "sim: an intact datagram was found invalid");
        let mut frames = Vec::new();
        if let (Reception::Frame, Content::Data(fragment)) = (reception, packet.content) {
            frames.push((fragment.channel as usize, packet.body.to_vec()));
        }
        while let Some((channel, frame)) = connection.take_frame() {
            frames.push((channel as usize, frame.bytes().to_vec()));
            buffers.give(frame);
        }
        for (queue, frame) in frames {
            if let Some(lane) = self.end(id).and_then(|end| end.lanes.get_mut(queue)) {
                lane.wire.push_back(frame);
                self.deliver(id, queue);
            }
        }
        self.pump(id);
        self.end_linger(id);
    }
}
