//! Probes, and the judgement of when a link has ended.
//!
//! A silent link is given the whole of `peer.timeout`, so that a partition loses nothing. But one
//! that stays silent while another rail to the same peer goes on answering is cut, and fails sooner.

use std::cmp::Reverse;
use std::time::Duration;

use tickwire_components::error::{Cause, Fault};
use tickwire_components::time::Time;

use super::dialling::CHALLENGE_SPAN;
use super::message::{Kind, Message};
use super::{Control, ControlPorts, Established, Name, Parting, Report};
use crate::handshake::Route;

/// An answered link is probed this many times in `peer.timeout`.
const PROBES_PER_TIMEOUT: u32 = 40;

/// With few links it is probed at least this often, whatever `peer.timeout` is.
const MAX_INTERVAL: Duration = Duration::from_millis(250);

/// An unanswered one is probed this many times as often.
const RETRIES_PER_PROBE: u32 = 5;

/// With many links the interval grows by this much for each, up to a tenth of `peer.timeout`.
const INTERVAL_PER_LINK: Duration = Duration::from_millis(1);

/// A silent rail fails once other rails have answered in this many intervals.
const MAX_STRIKES: u32 = 4;

/// A link that is up.
pub struct Watched<Remote> {
    route: Route,
    pub remote: Remote,
    /// Our sealed `Hello`, if we accepted the link and the dialler may not know yet.
    pub acceptance: Vec<u8>,
    due: Time,
    last_answer: Time,
    /// The stamps of the latest probe each way that got through. Older ones are replays.
    stamp_answered: u64,
    stamp_probed: u64,
    unanswered: bool,
    port_closed: bool,
    strikes: u32,
    last_strike: Time,
}

impl<P: ControlPorts> Control<P> {
    pub(super) fn probe_interval(&self) -> Duration {
        let timeout = self.offer.peer_timeout;
        let for_many = INTERVAL_PER_LINK * self.links.len() as u32;
        for_many.clamp(timeout / PROBES_PER_TIMEOUT, timeout / 10).min(for_many.max(MAX_INTERVAL))
    }

    /// Reports a new link and starts to probe it.
    pub(super) fn watch(
        &mut self,
        established: Established,
        remote: P::Remote,
        acceptance: Vec<u8>,
        now: Time,
    ) {
        let info = &established.info;
        let route = Route { peer: info.peer, path: info.path, round: info.ticket.round };
        let (name, due) = (Name(info.name), now + self.probe_interval());
        let link = Watched {
            route,
            remote,
            acceptance,
            due,
            last_answer: now,
            stamp_answered: 0,
            stamp_probed: 0,
            unanswered: false,
            port_closed: false,
            strikes: 0,
            last_strike: Time(0),
        };
        self.links.insert(name, link);
        self.rails.entry(route.peer).or_default().push(name);
        self.timers.push(Reverse((due, name)));
        self.reports.push(Report::Up(Box::new(established)));
    }

    fn schedule(&mut self, name: Name, due: Time) {
        if let Some(link) = self.links.get_mut(&name).filter(|link| link.due != due) {
            link.due = due;
            self.timers.push(Reverse((due, name)));
        }
    }

    /// Probes a link, if `due` is the time of its next probe.
    pub(super) fn probe(&mut self, name: Name, due: Time, now: Time) {
        let retry = self.probe_interval() / RETRIES_PER_PROBE;
        let Some(link) = self.links.get_mut(&name).filter(|link| link.due == due) else { return };
        let deadline = link.last_answer + self.offer.peer_timeout;
        if now >= deadline {
            let detail = format!("no answer from {} within peer.timeout", link.remote);
            return self.fail(name, Fault::new(Cause::TimedOut, detail), now);
        }
        link.unanswered = true;
        let (remote, peer) = (link.remote.clone(), link.route.peer);
        self.send(&remote, &self.message(Kind::Probe, peer, name, now.0));
        self.schedule(name, deadline.min(now + retry));
    }

    /// Probes a route's link now: a new dial suggests that the other end has given it up.
    pub(super) fn doubt(&mut self, route: Route, now: Time) {
        let mut rails = self.rails.get(&route.peer).into_iter().flatten();
        if let Some(&name) = rails.find(|name| self.links[*name].route == route) {
            self.schedule(name, now);
        }
    }

    pub(super) fn probed(&mut self, remote: &P::Remote, message: &Message<'_>) -> Option<()> {
        if let Some(link) = self.links.get_mut(&message.name) {
            (message.stamp > link.stamp_probed).then(|| link.stamp_probed = message.stamp)?;
            link.acceptance = Vec::new();
            self.send(remote, &message.reply(Kind::Alive));
        } else if !self.dials.contains_key(&message.name) {
            let parting = self.ended.get(&message.name).map_or(Parting::Failed, |ended| ended.0);
            self.send(remote, &Message { stamp: parting as u64, ..message.reply(Kind::Gone) });
            return None;
        }
        Some(())
    }

    pub(super) fn answered(&mut self, message: &Message<'_>, now: Time) -> Option<()> {
        let interval = self.probe_interval();
        let link = self.links.get_mut(&message.name)?;
        (message.stamp > link.stamp_answered).then(|| link.stamp_answered = message.stamp)?;
        (link.last_answer, link.unanswered, link.port_closed, link.strikes) =
            (now, false, false, 0);
        let peer = link.route.peer;
        self.schedule(message.name, now + interval);
        for name in self.rails[&peer].clone() {
            let rail = self.links.get_mut(&name)?;
            if rail.unanswered && now - rail.last_strike >= interval {
                (rail.strikes, rail.last_strike) = (rail.strikes + 1, now);
                if rail.strikes >= MAX_STRIKES {
                    let detail = format!("no answer from {}, unlike on other rails", rail.remote);
                    self.fail(name, Fault::new(Cause::LinkFailed, detail), now);
                }
            }
        }
        Some(())
    }

    pub(super) fn gone(&mut self, message: &Message<'_>, now: Time) -> Option<()> {
        if self.forget(message.name, Parting::Failed, now).is_some() {
            self.reports.push(Report::Down(message.name, Parting::cause(message.stamp).into()));
            return Some(());
        }
        self.rename(message.name)
    }

    /// Notes that nothing listens at a link's far end. If that is so on every rail, the peer has
    /// died; on some only, a firewall is rejecting them.
    pub(super) fn port_closed(&mut self, name: Name, now: Time) {
        let Some(link) = self.links.get_mut(&name).filter(|link| !link.port_closed) else { return };
        link.port_closed = true;
        let rails = self.rails[&link.route.peer].clone();
        let dead = rails.iter().all(|rail| self.links[rail].port_closed);
        for rail in rails {
            if dead {
                self.fail(rail, Fault::new(Cause::Died, "its ports are closed"), now);
            } else if !self.links[&rail].port_closed {
                self.schedule(rail, now);
            }
        }
    }

    fn fail(&mut self, name: Name, fault: Fault, now: Time) {
        self.close(name, Parting::Failed, now);
        self.reports.push(Report::Down(name, fault));
    }

    /// Ends a link and tells its other end. If that is lost, the next probe has the same answer.
    pub fn close(&mut self, name: Name, parting: Parting, now: Time) {
        if let Some(link) = self.forget(name, parting, now) {
            self.send(
                &link.remote,
                &self.message(Kind::Gone, link.route.peer, name, parting as u64),
            );
        }
    }

    /// Aborts every link.
    pub fn close_all(&mut self, now: Time) {
        for name in self.links.keys().copied().collect::<Vec<_>>() {
            self.close(name, Parting::Aborted, now);
        }
    }

    fn forget(&mut self, name: Name, parting: Parting, now: Time) -> Option<Watched<P::Remote>> {
        let link = self.links.remove(&name)?;
        self.arbiter.release(link.route);
        let rails = self.rails.get_mut(&link.route.peer)?;
        rails.retain(|rail| *rail != name);
        if rails.is_empty() {
            self.rails.remove(&link.route.peer);
        }
        let until = now + 2 * CHALLENGE_SPAN;
        self.ended.insert(name, (parting, until));
        self.timers.push(Reverse((until, name)));
        Some(link)
    }

    /// Holds no peer's silence against it for a span in which this process did not run, as when a
    /// whole job is suspended.
    pub fn excuse(&mut self, pause: Duration) {
        if pause > self.probe_interval() {
            self.links.values_mut().for_each(|link| link.last_answer = link.last_answer + pause);
            self.dials.values_mut().for_each(|dial| dial.deadline = dial.deadline + pause);
        }
    }
}
