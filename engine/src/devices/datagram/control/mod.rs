//! Handshakes and liveness probes, on ports of their own, so that they go on while the engine does
//! not tick.
//!
//! A dial is `Knock`, `Challenge`, `Request`, `Accept`. The listener keeps nothing until a `Request`
//! proves the key over a recent challenge, which also shows that the path works both ways. From
//! then on each end probes the other. [`Control`] is told the time and does its I/O through a
//! [`ControlPorts`], so it runs under simulation; [`service`] puts it on the housekeeping thread.

mod dialling;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod liveness;
mod message;
mod offer;
pub mod service;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;
use smallvec::SmallVec;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::Identity;
use tickwire_components::link::{PathId, Ticket};
use tickwire_components::time::Time;

use super::ports::{ControlPorts, Notice};
use super::reliable::MIN_DATAGRAM_BYTES;
use crate::handshake::{Arbiter, PREAMBLE, Route};
use crate::trim::Trim;
use dialling::Dialling;
use liveness::Watched;
use message::{Kind, Message, is_proved};
pub use message::{Name, Parting};
pub use offer::{Established, Offer};

/// The most notices that one run takes, so that a flood cannot hold up the timers.
const MAX_NOTICES: usize = 256;

/// A request to connect.
#[derive(Clone, Debug)]
pub struct DialOrder {
    pub peer: Identity,
    pub address: Vec<u8>,
    pub path: PathId,
    pub ticket: Ticket,
}

impl DialOrder {
    /// What there is at most one link for.
    pub fn route(&self) -> Route {
        Route { peer: self.peer, path: self.path, round: self.ticket.round }
    }
}

/// What the device is told.
pub enum Report {
    Up(Box<Established>),
    DialFailed(DialOrder, Fault),
    Down(Name, Fault),
}

/// The state of one device's dials and links.
pub struct Control<P: ControlPorts> {
    port: P,
    offer: Offer,
    arbiter: Arbiter,
    dials: HashMap<Name, Dialling<P::Remote>>,
    dial_names: HashMap<Route, Name>,
    links: HashMap<Name, Watched<P::Remote>>,
    rails: HashMap<Identity, SmallVec<[Name; 2]>>,
    /// Links that have ended, until no challenge from their time can be used any more.
    ended: HashMap<Name, (Parting, Time)>,
    /// An entry counts only if it has the time that its dial, link or ending is due.
    timers: BinaryHeap<Reverse<(Time, Name)>>,
    /// What has happened since the caller last emptied this.
    pub reports: Vec<Report>,
    /// Messages that were malformed, wrongly keyed, stale or meant for another engine.
    pub rejected: u64,
}

impl<P: ControlPorts> Control<P> {
    pub fn new(port: P, offer: Offer) -> Self {
        let arbiter = Arbiter::new(offer.identity);
        let (dials, dial_names, links, rails, ended, timers, reports) = Default::default();
        Self {
            port,
            offer,
            arbiter,
            dials,
            dial_names,
            links,
            rails,
            ended,
            timers,
            reports,
            rejected: 0,
        }
    }

    /// Deals with what has arrived and what is due, and says when to run again at the latest.
    pub fn run(&mut self, now: Time) -> Option<Time> {
        let mut buffer = [0; MIN_DATAGRAM_BYTES];
        let drained = (0..MAX_NOTICES).any(|_| {
            match self.port.receive(&mut buffer) {
                Some(Notice::Message(remote, len)) => {
                    self.rejected += u64::from(self.hear(&remote, &buffer[..len], now).is_none());
                }
                Some(Notice::Bounced(len)) => self.bounced(&buffer[..len], now),
                None => return true,
            }
            false
        });
        while let Some(&Reverse((due, name))) = self.timers.peek().filter(|next| next.0.0 <= now) {
            self.timers.pop();
            self.redial(name, due, now);
            self.probe(name, due, now);
            if self.ended.get(&name).is_some_and(|(_, until)| *until <= now) {
                self.ended.remove(&name);
            }
        }
        // A burst of short links must not cost memory for ever.
        self.timers.trim();
        self.ended.trim();
        self.dials.trim();
        self.dial_names.trim();
        self.links.trim();
        self.rails.trim();
        if drained { self.timers.peek().map(|next| next.0.0) } else { Some(now) }
    }

    /// Acts on a message. Gives nothing if it is rejected.
    fn hear(&mut self, remote: &P::Remote, bytes: &[u8], now: Time) -> Option<()> {
        let message = match Message::parse(bytes) {
            Ok(message) => message,
            Err(cause @ Cause::WireVersion { .. }) if bytes.len() == PREAMBLE.len() => {
                self.fail_dials_to(remote, cause);
                return None;
            }
            Err(Cause::WireVersion { .. }) => {
                self.port.send(remote, &PREAMBLE);
                return None;
            }
            Err(_) => return None,
        };
        let for_us = message.to == self.offer.identity;
        let proved = for_us && is_proved(bytes, &self.offer.key);
        let dialling = for_us && self.dials.contains_key(&message.name);
        match message.kind {
            Kind::WrongKey if dialling => self.refused(message.name, Cause::WrongKey.into()),
            Kind::Knock if !proved => {
                let refusal = if for_us { Kind::WrongKey } else { Kind::WrongEngine };
                self.send(remote, &message.reply(refusal));
                None
            }
            Kind::WrongEngine if dialling => {
                let detail = format!("another engine than the one meant answers at {remote}");
                self.refused(message.name, Fault::new(Cause::Unreachable, detail))
            }
            Kind::Knock => {
                self.send(remote, &Message { stamp: now.0, ..message.reply(Kind::Challenge) });
                Some(())
            }
            Kind::Challenge if proved => self.challenged(&message),
            Kind::Request if proved => self.requested(remote, &message, now),
            Kind::Accept if proved => self.accepted(&message, now),
            Kind::Probe if proved => self.probed(remote, &message),
            Kind::Alive if proved => self.answered(&message, now),
            Kind::Gone if proved => self.gone(&message, now),
            _ => None,
        }
    }

    fn bounced(&mut self, bytes: &[u8], now: Time) {
        let Some(message) =
            Message::parse(bytes).ok().filter(|_| is_proved(bytes, &self.offer.key))
        else {
            return;
        };
        if let Some(dial) = self.dials.get(&message.name) {
            let detail = format!("nothing listens at {}: has the peer exited?", dial.remote);
            self.refused(message.name, Fault::new(Cause::Unreachable, detail));
        } else {
            self.port_closed(message.name, now);
        }
    }

    fn send(&mut self, remote: &P::Remote, message: &Message<'_>) {
        self.port.send(remote, &message.seal(&self.offer.key));
    }

    fn message(&self, kind: Kind, to: Identity, name: Name, stamp: u64) -> Message<'static> {
        Message { kind, from: self.offer.identity, to, name, stamp, body: &[] }
    }
}
