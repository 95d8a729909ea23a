//! A device's links, and the work lists that keep a tick's cost to those that are active.

use hashbrown::HashMap;
use tickwire_components::completions::{Completions, DeviceEvent};
use tickwire_components::error::Fault;
use tickwire_components::ids::{Id, LinkId};
use tickwire_components::memory::Incoming;
use tickwire_components::time::Time;

use super::carrier::{Carrier, Sent};
use super::control::{DialOrder, Name};
use super::reliable::{
    Buffers, Channel, Connection, Content, Counters, Frame, HEADER_BYTES, Packet, Reception, Token,
};
use crate::handshake::Route;

/// How far a link is on its way out.
pub enum Phase {
    Open,
    /// It has ended. `Down` waits for the frames that arrived before, for this many polls at most.
    Failing(Fault, u32),
    /// `Down` has been reported.
    Down,
    /// The engine has closed it, and frames are unacknowledged. A dial of its route waits for that.
    Lingering(Option<DialOrder>),
    /// `Closed` is to be reported.
    Closed,
}

/// One end of a link.
pub struct Link<R> {
    /// Nothing, until the engine has heard of it.
    pub id: Option<LinkId>,
    pub name: Name,
    pub route: Route,
    pub receive_token: Token,
    /// Nothing, once there is nobody to send to.
    pub destination: Option<R>,
    pub connection: Connection,
    pub phase: Phase,
    /// Why a lingering close left frames undelivered, to report before `Closed`.
    pub undelivered: Option<Fault>,
    pub listed: Listed,
}

impl<R> Link<R> {
    /// Whether it has unacknowledged frames that may yet arrive.
    pub fn is_delivering(&self) -> bool {
        self.destination.is_some() && !self.connection.is_drained()
    }

    /// Whether the engine takes its frames.
    fn is_wanted(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Failing(..))
    }
}

/// Which work lists a link is on.
#[derive(Default)]
pub struct Listed {
    touched: bool,
    timed: bool,
    complete: bool,
}

/// Every link of a device.
pub struct Links<C: Carrier> {
    by_name: HashMap<Name, Box<Link<C::Route>>>,
    by_token: HashMap<Token, Name>,
    by_row: Vec<Option<(LinkId, Name)>>,
    /// Links that may have something to send.
    touched: Vec<Name>,
    /// Links that may have a deadline, none of which is before `deadline`.
    timed: Vec<Name>,
    deadline: Option<Time>,
    /// Links that may have complete frames.
    complete: Vec<Name>,
    /// Reassembled frames that the engine is reading.
    reported: Vec<Frame>,
    pub buffers: Buffers,
    pub counters: Counters,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    pub joined_receives: u64,
    pub strays: u64,
}

fn enlist(list: &mut Vec<Name>, listed: &mut bool, name: Name) {
    if !std::mem::replace(listed, true) {
        list.push(name);
    }
}

impl<C: Carrier> Links<C> {
    pub fn new() -> Self {
        let (by_name, by_token, by_row, touched, timed, complete, reported) = Default::default();
        Self {
            by_name,
            by_token,
            by_row,
            touched,
            timed,
            deadline: None,
            complete,
            reported,
            buffers: Buffers::default(),
            counters: Counters::default(),
            datagrams_sent: 0,
            datagrams_received: 0,
            joined_receives: 0,
            strays: 0,
        }
    }

    pub fn insert(&mut self, link: Link<C::Route>) {
        self.by_token.insert(link.receive_token, link.name);
        self.by_name.insert(link.name, Box::new(link));
    }

    /// Gives a link the id by which the engine knows it.
    pub fn assign(&mut self, name: Name, id: LinkId) {
        if self.by_row.len() <= id.row() {
            self.by_row.resize(id.row() + 1, None);
        }
        self.by_row[id.row()] = Some((id, name));
        if let Some(link) = self.get(name) {
            link.id = Some(id);
        }
    }

    /// Drops a link that the engine knows, and reports it closed.
    pub fn remove(&mut self, name: Name, completions: &mut Completions) {
        let Some(link) = self.by_name.remove(&name) else { return };
        self.by_token.remove(&link.receive_token);
        if let Some(id) = link.id {
            self.by_row[id.row()] = None;
            if let Some(fault) = link.undelivered {
                completions.event(DeviceEvent::Down(id, fault));
            }
            completions.event(DeviceEvent::Closed(id));
        }
    }

    pub fn get(&mut self, name: Name) -> Option<&mut Link<C::Route>> {
        self.by_name.get_mut(&name).map(Box::as_mut)
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn name_of(&self, id: LinkId) -> Option<Name> {
        self.by_row.get(id.row())?.filter(|known| known.0 == id).map(|known| known.1)
    }

    /// A frame to fill for a link, if there is memory for one.
    pub fn frame_for(&mut self, id: LinkId, len: usize) -> Option<Frame> {
        let Self { buffers, by_row, by_name, .. } = self;
        buffers.take(len, || {
            let link = by_row.get(id.row()).and_then(|known| by_name.get(&known.as_ref()?.1));
            link.is_some_and(|link| link.connection.is_drained())
        })
    }

    /// Queues a frame. A link that is down swallows it.
    pub fn send(&mut self, id: LinkId, channel: Channel, frame: Frame) {
        let link = self.name_of(id).and_then(|name| self.by_name.get_mut(&name));
        match link.filter(|link| link.destination.is_some()) {
            Some(link) => {
                link.connection.send(channel, frame);
                enlist(&mut self.touched, &mut link.listed.touched, link.name);
            }
            None => self.buffers.give(frame),
        }
    }

    /// Takes in a datagram, or several that are joined, and keeps their frames for the engine.
    pub fn keep(&mut self, bytes: &[u8], now: Time) {
        // SAFETY: with no completions, nothing refers to the bytes afterwards.
        unsafe { self.receive(bytes, now, None) }
    }

    /// Like [`keep`](Self::keep), but reports whole frames where they lie, as far as `completions`
    /// has room. A stray datagram ends those that it is joined to.
    ///
    /// # Safety
    /// `bytes` stay readable until the engine has read the frames in `completions`.
    pub unsafe fn receive(
        &mut self,
        mut bytes: &[u8],
        now: Time,
        mut completions: Option<&mut Completions>,
    ) {
        let mut joined = false;
        loop {
            let known = Packet::parse(bytes).and_then(|packet| {
                Some((packet, self.by_name.get_mut(self.by_token.get(&packet.token)?)?))
            });
            let Some((packet, link)) = known else {
                self.strays += 1;
                return;
            };
            let datagram;
            (datagram, bytes) = bytes.split_at(HEADER_BYTES + packet.body.len());
            self.datagrams_received += 1;
            if link.connection.is_intact(datagram, &mut self.counters) {
                let reader = link.id.zip(completions.as_deref_mut());
                let reader = reader.filter(|reader| link.is_wanted() && reader.1.room() > 0);
                let in_place = reader.is_some() || !link.is_wanted();
                let (buffers, counters) = (&mut self.buffers, &mut self.counters);
                let reception = link.connection.receive(&packet, in_place, now, buffers, counters);
                self.strays += u64::from(reception == Reception::Invalid);
                if let (Reception::Frame, Content::Data(fragment), Some((id, completions))) =
                    (reception, packet.content, reader)
                {
                    // SAFETY: the body is part of `bytes`, which the caller keeps readable.
                    let frame = unsafe { Incoming::new(packet.body.as_ptr(), packet.body.len()) };
                    completions.frame(id.queue_pair(fragment.channel as usize), frame);
                }
                enlist(&mut self.touched, &mut link.listed.touched, link.name);
                if link.connection.has_frame() {
                    enlist(&mut self.complete, &mut link.listed.complete, link.name);
                }
            }
            if bytes.is_empty() {
                self.joined_receives += u64::from(joined);
                return;
            }
            joined = true;
        }
    }

    /// Reports reassembled frames, as far as there is room.
    pub fn report_frames(&mut self, completions: &mut Completions) {
        if self.complete.is_empty() {
            return;
        }
        self.complete.retain(|name| {
            let Some(link) = self.by_name.get_mut(name) else { return false };
            while let Some(id) = link.id.filter(|_| completions.room() > 0)
                && let Some((channel, frame)) = link.connection.take_frame()
            {
                if link.is_wanted() {
                    let bytes = frame.bytes();
                    // SAFETY: the bytes stay in place in `reported` until the next poll.
                    let bytes = unsafe { Incoming::new(bytes.as_ptr(), bytes.len()) };
                    completions.frame(id.queue_pair(channel as usize), bytes);
                }
                self.reported.push(frame);
            }
            link.listed.complete = link.connection.has_frame();
            link.listed.complete
        });
    }

    /// Reuses the memory of the frames that an earlier tick reported.
    #[inline]
    pub fn recycle(&mut self) {
        while let Some(frame) = self.reported.pop() {
            self.buffers.give(frame);
        }
    }

    /// Whether there may be frames to report.
    pub fn has_frames(&self) -> bool {
        !self.complete.is_empty()
    }

    /// Whether there may be datagrams to send now.
    pub fn has_datagrams(&self) -> bool {
        !self.touched.is_empty()
    }

    /// No link needs attention before this.
    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    /// Lists the links whose deadline has come. With `hurry`, held acknowledgements are due too.
    #[inline]
    pub fn expire(&mut self, now: Time, hurry: bool) {
        if hurry || self.deadline.is_some_and(|deadline| deadline <= now) {
            self.review_deadlines(now, hurry);
        }
    }

    fn review_deadlines(&mut self, now: Time, hurry: bool) {
        self.deadline = None;
        self.timed.retain(|&name| {
            let Some(link) = self.by_name.get_mut(&name) else { return false };
            if hurry {
                link.connection.hurry();
            }
            let deadline = link.connection.deadline();
            link.listed.timed = deadline.is_some_and(|deadline| deadline > now);
            if link.listed.timed {
                self.deadline = self.deadline.into_iter().chain(deadline).min();
            } else if deadline.is_some() {
                enlist(&mut self.touched, &mut link.listed.touched, name);
            }
            link.listed.timed
        });
    }

    /// Sends a link's held acknowledgement now, since the link is about to go.
    pub fn acknowledge_now(&mut self, name: Name, carrier: &mut C, now: Time) {
        if let Some(link) = self.by_name.get_mut(&name) {
            link.connection.hurry();
            enlist(&mut self.touched, &mut link.listed.touched, name);
            self.transmit(carrier, now);
        }
    }

    /// Sends what is due on the links that were touched.
    pub fn transmit(&mut self, carrier: &mut C, now: Time) {
        if self.touched.is_empty() {
            return;
        }
        self.touched.retain(|&name| {
            let Some(link) = self.by_name.get_mut(&name) else { return false };
            link.listed.touched = false;
            let Some(destination) = &link.destination else { return false };
            while let Some(deadline) = link.connection.deadline() {
                if deadline > now {
                    self.deadline =
                        Some(self.deadline.map_or(deadline, |other| other.min(deadline)));
                    enlist(&mut self.timed, &mut link.listed.timed, name);
                    break;
                }
                let room = carrier.room(destination);
                if room < 2 {
                    link.listed.touched = true;
                    break;
                }
                let sent = link.connection.transmit(now, room, &mut self.counters, |datagrams| {
                    self.datagrams_sent += datagrams.len() as u64;
                    carrier.send(destination, datagrams)
                });
                if let Some(Sent::TooLong(bytes)) = sent {
                    link.connection.limit_datagrams(bytes, now, &mut self.counters);
                }
            }
            link.listed.touched
        });
    }
}
