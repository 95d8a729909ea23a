//! The steps of a session.
//!
//! ```text
//! dialler                                  acceptor
//! Challenge                           →
//!                                     ←    Challenge
//! Hello                               →    judges, makes queue pairs
//! makes queue pairs                   ←    Hello, Places, Scout
//! connects its scout; Places, Scout   →    connects its scout
//! connects the others, tries the path ←    Numbers
//! Up; Numbers                         →    connects them, Up
//! may send                            ←    Ready
//! ```
//!
//! With RDMA CM the acceptor says `Listening` in place of `Scout`, the connection manager connects
//! the queue pairs, which also proves the path, and it is the dialler that says `Ready`. Either way
//! a link is handed to the engine before the other end may send on it.

use std::mem;

use tickwire_components::error::{Cause, Fault};
use tickwire_components::link::Ticket;
use zerocopy::{FromBytes, IntoBytes};

use super::wire::{Challenge, Message};
use super::{Keeper, Notice, Session, Stop};
use crate::devices::verbs::address::Path;
use crate::devices::verbs::connection::{Connection, Endpoint, LocalEnd};
use crate::devices::verbs::local::Local;
use crate::devices::verbs::work_id::Serial;
use crate::handshake::{Hello, Route, Verdict};
use crate::key::random;

/// What a session waits for.
pub enum Stage {
    /// The dialler, for its TCP connection.
    Connecting,
    /// The dialler, for the acceptor's challenge. It has sent this one.
    Calling(Challenge),
    /// The dialler, for the answer to its hello, which gave the link this name.
    Asking(Challenge, u64),
    /// The acceptor, for the dialler's challenge.
    Accepted,
    /// The acceptor, for the dialler's hello.
    Challenged { ours: Challenge, theirs: Challenge },
    /// Either, for the other's queue pair numbers or its RDMA CM address.
    Built(Box<Connection>),
    /// The dialler, for the path to acknowledge its scout's write.
    Scouting(Box<Connection>),
    /// Either, for RDMA CM to connect the queue pairs. A bit is set for each that is done.
    Resolving(Box<Connection>, u8),
    /// The engine has the link.
    Linked,
}

impl Stage {
    /// Whether the other end has proved that it has the job key.
    pub fn has_proof(&self) -> bool {
        matches!(self, Self::Built(_) | Self::Scouting(_) | Self::Resolving(..) | Self::Linked)
    }
}

impl Keeper {
    /// Deals with whatever has happened on a session's socket.
    pub(super) fn converse(&mut self, serial: Serial) {
        self.advance(serial, |keeper, session| {
            if matches!(session.stage, Stage::Connecting) {
                return keeper.connected(serial, session);
            }
            while let Some(message) =
                session.wire.receive().map_err(|fault| refuse(session, fault))?
            {
                session.unanswered = 0;
                keeper.hear(serial, session, message)?;
            }
            Ok(())
        });
    }

    fn connected(&mut self, serial: Serial, session: &mut Session) -> Result<(), Stop> {
        let dial = &self.dials[&session.route.expect("a dial has a route")];
        session.wire.finish_connecting(serial).map_err(|error| {
            let why = format!("calling {}: {error}", dial.callee());
            Stop::Told(Fault::new(Cause::Unreachable, why))
        })?;
        self.deadlines.set(serial, dial.deadline);
        let challenge = random();
        session.wire.send(&Message::Challenge(challenge));
        session.stage = Stage::Calling(challenge);
        Ok(())
    }

    fn hear(
        &mut self,
        serial: Serial,
        session: &mut Session,
        message: Message,
    ) -> Result<(), Stop> {
        match (&session.stage, message) {
            (_, Message::End(cause, why)) if why.is_empty() => {
                return Err(Stop::Told(cause.into()));
            }
            (_, Message::End(cause, why)) => {
                return Err(Stop::Told(Fault::new(cause, format_args!("at its end: {why}"))));
            }
            (Stage::Accepted, Message::Challenge(theirs)) => {
                let ours = random();
                session.wire.send(&Message::Challenge(ours));
                session.stage = Stage::Challenged { ours, theirs };
            }
            (&Stage::Calling(ours), Message::Challenge(theirs)) => {
                let (route, name) = (dialled_route(session), u64::from_le_bytes(random()));
                let dial = &self.dials[&route];
                session.wire.send(&self.hello(route, dial.ticket, name, &dial.near, &theirs));
                session.stage = Stage::Asking(ours, name);
            }
            (&Stage::Challenged { ours, theirs }, Message::Hello(sealed)) => {
                let hello = Hello::open(&sealed, &self.local.key, &ours)?;
                self.answer(serial, session, &hello, &theirs)?;
            }
            (Stage::Asking(..), Message::Crossed) => return Err(Stop::Crossed),
            (&Stage::Asking(ours, name), Message::Hello(sealed)) => {
                let hello = Hello::open(&sealed, &self.local.key, &ours)?;
                let route = dialled_route(session);
                if (hello.route(), hello.to, hello.name) != (route, self.local.identity, name) {
                    return Err(Cause::Protocol.into());
                }
                let connection = self.build(serial, self.dials[&route].near, &hello)?;
                session.wire.send(&self.addresses(&connection));
                session.stage = Stage::Built(connection);
            }
            (
                Stage::Built(_) | Stage::Resolving(..) | Stage::Linked,
                Message::GuardAddresses(addresses),
            ) => {
                session.addresses = Some(addresses);
            }
            (Stage::Built(connection), Message::Scout(number)) => {
                let scout = session.scout.take().map_or_else(|| self.scout(connection), Ok)?;
                scout.connect(&self.local, connection, number)?;
                session.wire.send(&match session.dialled {
                    true => Message::Scout(scout.number()),
                    false => Message::Numbers(connection.numbers()),
                });
                session.scout = Some(scout);
            }
            (Stage::Built(connection), Message::Numbers(numbers)) => {
                connection.connect(&self.local, &numbers)?;
                if session.dialled {
                    let context = connection.near.context(&self.local);
                    let sent = session.scout.as_ref().ok_or(Cause::Protocol)?.set_out();
                    sent.map_err(|error| context.fault("posting sends", &error))?;
                    session.stage = Stage::Scouting(session.take_connection());
                    self.scouting.push(serial);
                } else {
                    self.hand_over(session);
                    session.wire.send(&Message::Ready);
                    self.ready(serial, session)?;
                }
            }
            (Stage::Built(_), Message::Listening(address)) if session.dialled => {
                self.resolve(serial, session, address)?;
            }
            (Stage::Linked, Message::Ready) => self.ready(serial, session)?,
            (stage, Message::Ping) if stage.has_proof() => session.wire.send(&Message::Pong),
            (Stage::Linked, Message::Pong) => {}
            // With RDMA CM the other end can have the link, and close it, before this one has it.
            (stage, Message::Taken(frames)) if stage.has_proof() => {
                self.notify(Notice::Taken(serial, frames));
            }
            _ => return Err(Cause::Protocol.into()),
        }
        Ok(())
    }

    fn answer(
        &mut self,
        serial: Serial,
        session: &mut Session,
        hello: &Hello,
        challenge: &Challenge,
    ) -> Result<(), Stop> {
        if hello.to != self.local.identity {
            return Err(Fault::new(Cause::Died, "another engine has its address now").into());
        }
        let (far, _) = Endpoint::read_from_prefix(&hello.extra).map_err(|_| Cause::Protocol)?;
        let route = hello.route();
        if self.arbiter.incoming(route) == Verdict::Crossed {
            session.wire.send(&Message::Crossed);
            return Err(Stop::Crossed);
        }
        session.route = Some(route);
        self.give_way(route);

        let near = LocalEnd::new(&self.local, Path::from_id(route.path, hello.to, hello.from))?;
        let connection = self.build(serial, near, hello)?;
        session.wire.send(&self.hello(route, hello.ticket, hello.name, &near, challenge));
        session.wire.send(&self.addresses(&connection));
        if far.wants_rdma_cm() {
            session.wire.send(&Message::Listening(self.cm_address(&near)?));
            session.stage = Stage::Resolving(connection, 0);
            self.awaiting_cm.insert(hello.name, serial);
        } else {
            let scout = session.scout.insert(self.scout(&connection)?);
            session.wire.send(&Message::Scout(scout.number()));
            session.stage = Stage::Built(connection);
        }
        Ok(())
    }

    fn hello(
        &self,
        route: Route,
        ticket: Ticket,
        name: u64,
        near: &LocalEnd,
        challenge: &Challenge,
    ) -> Message {
        let context = near.context(&self.local);
        let hello = Hello {
            from: self.local.identity,
            to: route.peer,
            ticket,
            path: route.path,
            name,
            eager_limit: context.settings.eager_limit.bytes() as u32,
            queues: context.sizes.offer(),
            address: self.local.section.encode(),
            extra: near.endpoint.as_bytes().to_vec(),
        };
        Message::Hello(hello.seal(&self.local.key, challenge))
    }

    fn addresses(&self, connection: &Connection) -> Message {
        Message::GuardAddresses(connection.flags.ours(connection.near.context(&self.local)))
    }

    fn build(
        &mut self,
        serial: Serial,
        near: LocalEnd,
        hello: &Hello,
    ) -> Result<Box<Connection>, Fault> {
        let budget = &mut self.budgets[near.port(&self.local).adapter];
        Connection::new(&self.local, budget, serial, near, hello).map(Box::new)
    }

    /// Gives the session's connected queue pairs to the engine.
    pub(super) fn hand_over(&mut self, session: &mut Session) {
        let connection = session.take_connection();
        (session.stage, session.scout) = (Stage::Linked, None);
        let route = session.route.expect("a session with queue pairs has a route");
        self.arbiter.linked(route);
        self.dials.remove(&route);
        self.accepting.remove(&route);
        self.notify(Notice::Up(connection));
    }

    /// Lets a link send, which ends its handshake.
    pub(super) fn ready(&mut self, serial: Serial, session: &Session) -> Result<(), Cause> {
        let addresses = session.addresses.ok_or(Cause::Protocol)?;
        if self.deadlines.remove(serial) {
            self.notify(Notice::Ready(serial, addresses));
        }
        Ok(())
    }
}

impl Session {
    /// Takes the queue pairs out of a stage that has them. The caller sets the next stage.
    pub(super) fn take_connection(&mut self) -> Box<Connection> {
        match mem::replace(&mut self.stage, Stage::Accepted) {
            Stage::Built(connection)
            | Stage::Scouting(connection)
            | Stage::Resolving(connection, _) => connection,
            _ => unreachable!("the session has no queue pairs"),
        }
    }

    /// Why a handshake that has run out of time is given up.
    pub(super) fn lateness(&self, local: &Local) -> Fault {
        match &self.stage {
            Stage::Scouting(connection) => connection.no_answer(local),
            Stage::Built(connection) if self.scout.is_some() => connection.no_answer(local),
            _ => Fault::new(Cause::TimedOut, "the verbs handshake was not answered"),
        }
    }
}

fn dialled_route(session: &Session) -> Route {
    session.route.expect("a dial has a route")
}

/// Answers a challenge of another wire version with our own, so that both ends can name the two.
fn refuse(session: &mut Session, fault: Fault) -> Stop {
    if matches!((&session.stage, fault.cause()), (Stage::Accepted, Cause::WireVersion { .. })) {
        session.wire.send(&Message::Challenge(random()));
    }
    Stop::Told(fault)
}
