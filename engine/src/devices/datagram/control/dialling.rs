//! Both ends of the handshake.

use std::cmp::Reverse;
use std::time::Duration;

use tickwire_components::error::{Cause, Fault};
use tickwire_components::time::Time;

use super::message::{Kind, Message};
use super::{Control, ControlPorts, DialOrder, Name, Report};
use crate::handshake::{Hello, Verdict};
use crate::key::random;

/// How long a challenge can be answered. An ended link's name is remembered for longer.
pub const CHALLENGE_SPAN: Duration = Duration::from_secs(5);

/// The wait before a dial starts again. It doubles up to the interval between probes.
const FIRST_RETRY: Duration = Duration::from_millis(2);

/// A dial under way.
pub struct Dialling<Remote> {
    order: DialOrder,
    pub remote: Remote,
    /// What we said, once challenged.
    hello: Option<Hello>,
    retry: Duration,
    due: Time,
    pub deadline: Time,
}

impl<P: ControlPorts> Control<P> {
    /// Starts a dial, unless its route has one or a link already.
    pub fn dial(&mut self, order: DialOrder, now: Time) {
        let Some(remote) = self.port.locate(order.peer, &order.address, order.path) else {
            let fault = Fault::new(Cause::Unreachable, "its address has no such path");
            return self.reports.push(Report::DialFailed(order, fault));
        };
        if self.arbiter.dial(order.route()) {
            let deadline = now + self.offer.peer_timeout;
            self.begin(Dialling {
                order,
                remote,
                hello: None,
                retry: FIRST_RETRY,
                due: now,
                deadline,
            });
        }
    }

    fn begin(&mut self, dial: Dialling<P::Remote>) {
        let name = Name(u64::from_le_bytes(random()));
        self.timers.push(Reverse((dial.due, name)));
        self.dial_names.insert(dial.order.route(), name);
        self.dials.insert(name, Dialling { hello: None, ..dial });
    }

    /// Gives a dial a new name, since the listener has a link of the old one behind it.
    pub(super) fn rename(&mut self, name: Name) -> Option<()> {
        self.dials.remove(&name).map(|dial| self.begin(dial))
    }

    /// Knocks, if `due` is the time of the dial's next attempt.
    pub(super) fn redial(&mut self, name: Name, due: Time, now: Time) {
        let longest = self.probe_interval();
        let Some(dial) = self.dials.get_mut(&name).filter(|dial| dial.due == due) else { return };
        if now >= dial.deadline {
            let detail = format!(
                "no answer from {} within peer.timeout: check net.include, and udp.ports against \
                 any firewall",
                dial.remote
            );
            self.refused(name, Fault::new(Cause::TimedOut, detail));
            return;
        }
        dial.due = dial.deadline.min(now + dial.retry);
        dial.retry = longest.min(2 * dial.retry);
        self.timers.push(Reverse((dial.due, name)));
        let (remote, peer) = (dial.remote.clone(), dial.order.peer);
        self.send(&remote, &self.message(Kind::Knock, peer, name, 0));
    }

    /// Fails a dial, if there is one of this name.
    pub(super) fn refused(&mut self, name: Name, fault: Fault) -> Option<()> {
        let order = self.dials.remove(&name)?.order;
        self.dial_names.remove(&order.route());
        self.arbiter.release(order.route());
        self.reports.push(Report::DialFailed(order, fault));
        Some(())
    }

    pub(super) fn fail_dials_to(&mut self, remote: &P::Remote, cause: Cause) {
        while let Some((&name, _)) = self.dials.iter().find(|(_, dial)| dial.remote == *remote) {
            self.refused(name, cause.into());
        }
    }

    pub(super) fn challenged(&mut self, message: &Message<'_>) -> Option<()> {
        let dial = self.dials.get_mut(&message.name)?;
        let DialOrder { peer, path, ticket, .. } = dial.order;
        let hello = dial.hello.get_or_insert_with(|| {
            self.offer.hello(peer, message.name, (path, ticket), self.port.capacity(&dial.remote))
        });
        let (body, remote) = (hello.seal(&self.offer.key, b"request"), dial.remote.clone());
        self.send(&remote, &Message { body: &body, ..message.reply(Kind::Request) });
        Some(())
    }

    pub(super) fn requested(
        &mut self,
        remote: &P::Remote,
        message: &Message<'_>,
        now: Time,
    ) -> Option<()> {
        (now - Time(message.stamp) < CHALLENGE_SPAN).then_some(())?;
        let name = message.name;
        if let Some(&(parting, _)) = self.ended.get(&name) {
            self.send(remote, &Message { stamp: parting as u64, ..message.reply(Kind::Gone) });
            return None;
        }
        if !self.links.contains_key(&name) {
            // The name is the peer's choice, and our dial of that name may yet become a link.
            (!self.dials.contains_key(&name)).then_some(())?;
            let theirs = Hello::open(message.body, &self.offer.key, b"request").ok()?;
            let remote = self.port.locate(theirs.from, &theirs.address, theirs.path)?;
            let capacity = self.port.capacity(&remote);
            let ours = self.offer.hello(theirs.from, name, (theirs.path, theirs.ticket), capacity);
            let established = self.offer.agree(&ours, &theirs)?;
            if self.arbiter.incoming(theirs.route()) == Verdict::Crossed {
                self.doubt(theirs.route(), now);
                return Some(());
            }
            if let Some(own_dial) = self.dial_names.remove(&theirs.route()) {
                self.dials.remove(&own_dial);
            }
            self.watch(established, remote, ours.seal(&self.offer.key, b"accept"), now);
        }
        let link = self.links.get(&name).filter(|link| !link.acceptance.is_empty())?;
        let accept = Message { body: &link.acceptance, ..message.reply(Kind::Accept) };
        self.port.send(&link.remote, &accept.seal(&self.offer.key));
        Some(())
    }

    pub(super) fn accepted(&mut self, message: &Message<'_>, now: Time) -> Option<()> {
        let dial = self.dials.get(&message.name)?;
        let theirs = Hello::open(message.body, &self.offer.key, b"accept").ok()?;
        let established = self.offer.agree(dial.hello.as_ref()?, &theirs)?;
        let dial = self.dials.remove(&message.name)?;
        self.dial_names.remove(&dial.order.route());
        self.arbiter.linked(dial.order.route());
        self.watch(established, dial.remote, Vec::new(), now);
        Some(())
    }
}
