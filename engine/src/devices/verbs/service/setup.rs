//! Takes a connection whose hellos have been exchanged to a link that the engine can send on.
//!
//! Each end makes its queue pairs as soon as it has the other's hello. Then, unless the dialler
//! asked for [RDMA CM](super::rdma_cm):
//!
//! ```text
//! dialler                                acceptor
//! Numbers                          ⇄     Numbers
//! connects its queue pairs               connects its queue pairs
//! probes the path                  ←     Connected
//! gives them to the engine; Ready  →     gives them to the engine
//!                                  ←     Ready
//! ```
//!
//! Either way an end says `Ready` once its engine has the link, and sends once the other has too.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tickwire_components::error::{Cause, Fault};

use super::probe::PathProbe;
use super::{Notice, Service};
use crate::cm::{ConnectionId, Hello};
use crate::devices::verbs::address::Path;
use crate::devices::verbs::connection::{Connection, LocalEnd, Offer};
use crate::devices::verbs::window_guard::GuardAddresses;

/// What the two ends' devices tell each other, through the connection manager.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The numbers of the speaker's queue pairs.
    Numbers { probe: u32, link: Vec<u32> },
    /// The acceptor's queue pairs take packets, so the path can be probed.
    Connected,
    /// Where the acceptor listens for RDMA CM, and its own id of the connection.
    Listening { address: SocketAddr, id: u32 },
    /// The speaker's engine has the link.
    Ready(GuardAddresses),
    /// The speaker's engine has closed the link, having been given so many frames.
    Taken(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Dialler,
    Acceptor,
}

/// What a set-up waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The other end's `Numbers`.
    Numbers,
    /// The acceptor's `Connected`.
    Connected,
    /// The acknowledgement of the dialler's probe.
    Probe,
    /// The dialler's `Ready`, which tells that its probe got through.
    Ready,
    /// The acceptor's `Listening`.
    Listening,
    /// RDMA CM. A bit is set for each queue pair that it has connected.
    RdmaCm { connected: u8 },
    /// Nothing: the queue pairs can go to the engine.
    Nothing,
}

/// A link that is being set up.
pub struct Setup {
    pub connection: Box<Connection>,
    pub role: Role,
    pub awaited: Awaited,
    /// Links that RDMA CM connects have none, since its own packets prove the path.
    probe: Option<PathProbe>,
    /// What came with the other end's `Ready`, if that has come.
    peer_ready: Option<GuardAddresses>,
}

impl Service {
    /// Answers a dial that has proved the key.
    pub(super) fn accept(&mut self, id: ConnectionId, theirs: &Hello<Offer>) -> Result<(), Fault> {
        let near = LocalEnd::new(&self.local, Path::from_id(theirs.path, theirs.to, theirs.from))?;
        let setup = self.make_queue_pairs(id, Role::Acceptor, near, theirs)?;
        self.streams.manager.accept(id, &near.offer(&self.local));
        self.begin(setup, theirs.offer.extra.rdma_cm)
    }

    /// Goes on with a dial of ours that has been answered.
    pub(super) fn accepted(
        &mut self,
        id: ConnectionId,
        ours: &Hello<Offer>,
        theirs: &Hello<Offer>,
    ) -> Result<(), Fault> {
        // The peer connects to the port as our hello described it, so it is not looked at again.
        let path = Path::from_id(ours.path, ours.from, ours.to);
        let near = LocalEnd { path, info: ours.offer.extra };
        let setup = self.make_queue_pairs(id, Role::Dialler, near, theirs)?;
        self.begin(setup, near.info.rdma_cm)
    }

    fn make_queue_pairs(
        &mut self,
        id: ConnectionId,
        role: Role,
        near: LocalEnd,
        theirs: &Hello<Offer>,
    ) -> Result<Setup, Fault> {
        let budget = &mut self.budgets[near.port(&self.local).adapter];
        let connection = Box::new(Connection::new(&self.local, budget, id, near, theirs)?);
        Ok(Setup { connection, role, awaited: Awaited::Numbers, probe: None, peer_ready: None })
    }

    /// Takes the first step towards connecting the queue pairs.
    fn begin(&mut self, mut setup: Setup, by_rdma_cm: bool) -> Result<(), Fault> {
        let connection = &setup.connection;
        let id = connection.id;
        match (by_rdma_cm, setup.role) {
            (true, Role::Dialler) => setup.awaited = Awaited::Listening,
            (true, Role::Acceptor) => {
                let address = self.listen_for_rdma_cm(&connection.near)?;
                self.streams.send(id, &Message::Listening { address, id: id.0 });
                setup.awaited = Awaited::RdmaCm { connected: 0 };
            }
            (false, _) => {
                let channel = &self.probe_channels[connection.near.port(&self.local).adapter];
                let probe = setup.probe.insert(PathProbe::new(&self.local, connection, channel)?);
                let numbers =
                    Message::Numbers { probe: probe.number(), link: connection.numbers() };
                self.streams.send(id, &numbers);
                // TCP has just worked, so if time runs out the path is to blame. Both ends say so,
                // because either may be the first to give up.
                self.streams.manager.on_timeout(id, connection.no_answer(&self.local));
            }
        }
        self.setups.insert(id, setup);
        Ok(())
    }

    /// Takes a message from the other end's device.
    pub(super) fn receive(&mut self, id: ConnectionId, message: Result<Message, Cause>) {
        match message {
            // With RDMA CM the other end can have the link, and close it, before this one has it.
            Ok(Message::Taken(frames)) => self.notify(Notice::Taken(id, frames)),
            _ if self.setups.contains_key(&id) => {
                self.advance(id, |service, setup| service.take_step(setup, message?));
            }
            Ok(Message::Ready(addresses)) => self.notify(Notice::Ready(id, addresses)),
            _ => {
                self.close(id, Cause::Protocol.into());
                self.notify(Notice::Ended(id, Cause::Protocol.into()));
            }
        }
    }

    fn take_step(&mut self, setup: &mut Setup, message: Message) -> Result<(), Fault> {
        let connection = &setup.connection;
        setup.awaited = match (setup.awaited, message, &setup.probe) {
            (Awaited::Numbers, Message::Numbers { probe: number, link }, Some(probe)) => {
                probe.connect(&self.local, connection, number)?;
                connection.connect(&self.local, &link)?;
                if setup.role == Role::Dialler {
                    Awaited::Connected
                } else {
                    self.streams.send(connection.id, &Message::Connected);
                    Awaited::Ready
                }
            }
            (Awaited::Connected, Message::Connected, Some(probe)) => {
                let context = connection.near.context(&self.local);
                probe.send().map_err(|error| context.fault("posting sends", &error))?;
                Awaited::Probe
            }
            (Awaited::Ready, Message::Ready(addresses), _) => {
                setup.peer_ready = Some(addresses);
                Awaited::Nothing
            }
            (Awaited::Listening, Message::Listening { address, id }, _) => {
                self.resolve(connection, address, ConnectionId(id))?;
                Awaited::RdmaCm { connected: 0 }
            }
            // TCP can overtake RDMA CM's last answer.
            (Awaited::RdmaCm { .. }, Message::Ready(addresses), _) => {
                setup.peer_ready = Some(addresses);
                setup.awaited
            }
            _ => return Err(Cause::Protocol.into()),
        };
        Ok(())
    }

    /// Goes on with the set-ups whose probes have completed on an adapter.
    pub(super) fn poll_probes(&mut self, domain: usize) {
        self.probe_channels[domain].quiet();
        let probing = self.setups.iter().filter(|(_, setup)| setup.awaited == Awaited::Probe);
        let outcomes = probing
            .filter_map(|(&id, setup)| Some((id, setup.probe.as_ref()?.was_acknowledged()?)));
        for (id, acknowledged) in Vec::from_iter(outcomes) {
            self.advance(id, |service, setup| {
                setup.awaited = Awaited::Nothing;
                if acknowledged { Ok(()) } else { Err(setup.connection.no_answer(&service.local)) }
            });
        }
    }

    /// Takes a step with a set-up, unless that has ended. A step that fails closes the connection.
    pub(super) fn advance(
        &mut self,
        id: ConnectionId,
        step: impl FnOnce(&mut Self, &mut Setup) -> Result<(), Fault>,
    ) {
        let Some(mut setup) = self.setups.remove(&id) else { return };
        match step(self, &mut setup) {
            Err(fault) => self.close(id, fault),
            Ok(()) if setup.awaited == Awaited::Nothing => self.hand_over(setup),
            Ok(()) => _ = self.setups.insert(id, setup),
        }
    }

    /// Gives connected queue pairs to the engine. From here on a failure ends a link, not a dial.
    fn hand_over(&mut self, setup: Setup) {
        let Setup { connection, peer_ready, .. } = setup;
        let id = connection.id;
        let addresses = connection.flags.addresses(connection.near.context(&self.local));
        self.streams.manager.establish(id);
        // The notice goes first: the peer sends as soon as it hears, and the engine drops a
        // completion whose queue pair it cannot find.
        self.notify(Notice::Up(connection));
        self.streams.send(id, &Message::Ready(addresses));
        if let Some(addresses) = peer_ready {
            self.notify(Notice::Ready(id, addresses));
        }
    }
}
