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
    Buffers, Channel, Connection, Content, Counters, Frame, Packet, Reception, Token,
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
    pub id: LinkId,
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

/// Which work lists a link is on.
#[derive(Default)]
pub struct Listed {
    touched: bool,
    timed: bool,
    complete: bool,
}

/// Every link of a device.
pub struct Links<C: Carrier> {
    rows: Vec<Option<Box<Link<C::Route>>>>,
    by_token: HashMap<Token, LinkId>,
    by_name: HashMap<Name, LinkId>,
    /// Links that may have something to send.
    touched: Vec<LinkId>,
    /// Links that may have a deadline, none of which is before `deadline`.
    timed: Vec<LinkId>,
    deadline: Option<Time>,
    /// Links that may have complete frames.
    complete: Vec<LinkId>,
    /// Reassembled frames that the engine is reading.
    reported: Vec<Frame>,
    pub buffers: Buffers,
    pub counters: Counters,
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    pub strays: u64,
}

fn find<R>(rows: &mut [Option<Box<Link<R>>>], id: LinkId) -> Option<&mut Link<R>> {
    rows.get_mut(id.row())?.as_deref_mut().filter(|link| link.id == id)
}

fn enlist(list: &mut Vec<LinkId>, listed: &mut bool, id: LinkId) {
    if !std::mem::replace(listed, true) {
        list.push(id);
    }
}

impl<C: Carrier> Links<C> {
    pub fn new() -> Self {
        let (rows, by_token, by_name, touched, timed, complete, reported) = Default::default();
        Self {
            rows,
            by_token,
            by_name,
            touched,
            timed,
            deadline: None,
            complete,
            reported,
            buffers: Buffers::default(),
            counters: Counters::default(),
            datagrams_sent: 0,
            datagrams_received: 0,
            strays: 0,
        }
    }

    pub fn insert(&mut self, link: Link<C::Route>) {
        self.by_token.insert(link.receive_token, link.id);
        self.by_name.insert(link.name, link.id);
        let row = link.id.row();
        if self.rows.len() <= row {
            self.rows.resize_with(row + 1, || None);
        }
        self.rows[row] = Some(Box::new(link));
    }

    /// Drops a link, and reports it closed.
    pub fn remove(&mut self, id: LinkId, completions: &mut Completions) {
        if let Some(link) = self.rows[id.row()].take() {
            if let Some(fault) = link.undelivered.clone() {
                completions.event(DeviceEvent::Down(id, fault));
            }
            self.by_token.remove(&link.receive_token);
            self.by_name.remove(&link.name);
            completions.event(DeviceEvent::Closed(id));
        }
    }

    pub fn get(&mut self, id: LinkId) -> Option<&mut Link<C::Route>> {
        find(&mut self.rows, id)
    }

    pub fn named(&mut self, name: Name) -> Option<&mut Link<C::Route>> {
        find(&mut self.rows, *self.by_name.get(&name)?)
    }

    /// Queues a frame. A link that is down swallows it.
    pub fn send(&mut self, id: LinkId, channel: Channel, frame: Frame) {
        match find(&mut self.rows, id).filter(|link| link.destination.is_some()) {
            Some(link) => {
                link.connection.send(channel, frame);
                enlist(&mut self.touched, &mut link.listed.touched, id);
            }
            None => self.buffers.give(frame),
        }
    }

    /// Takes in a datagram.
    ///
    /// # Safety
    /// `datagram` stays readable until the engine has read this tick's frames.
    pub unsafe fn receive(&mut self, datagram: &[u8], now: Time, completions: &mut Completions) {
        let known = Packet::parse(datagram).and_then(|packet| {
            Some((packet, find(&mut self.rows, *self.by_token.get(&packet.token)?)?))
        });
        let Some((packet, link)) = known else {
            self.strays += 1;
            return;
        };
        self.datagrams_received += 1;
        if !link.connection.is_intact(datagram, &mut self.counters) {
            return;
        }
        let wanted = matches!(link.phase, Phase::Open | Phase::Failing(..));
        let in_place = !wanted || completions.room() > 0;
        let reception =
            link.connection.receive(&packet, in_place, now, &mut self.buffers, &mut self.counters);
        self.strays += u64::from(reception == Reception::Invalid);
        if let (Reception::Frame, Content::Data(fragment), true) =
            (reception, packet.content, wanted)
        {
            // SAFETY: the body is part of `datagram`, which the caller keeps readable.
            let frame = unsafe { Incoming::new(packet.body.as_ptr(), packet.body.len()) };
            completions.frame(link.id.queue_pair(fragment.channel as usize), frame);
        }
        enlist(&mut self.touched, &mut link.listed.touched, link.id);
        if link.connection.has_frame() {
            enlist(&mut self.complete, &mut link.listed.complete, link.id);
        }
    }

    /// Reports reassembled frames, as far as there is room.
    pub fn report_frames(&mut self, completions: &mut Completions) {
        self.complete.retain(|&id| {
            let Some(link) = find(&mut self.rows, id) else { return false };
            while completions.room() > 0
                && let Some((channel, frame)) = link.connection.take_frame()
            {
                if matches!(link.phase, Phase::Open | Phase::Failing(..)) {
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
    pub fn recycle(&mut self) {
        self.reported.drain(..).for_each(|frame| self.buffers.give(frame));
    }

    /// Whether a poll has frames to report or datagrams to send, whatever arrives.
    pub fn has_work(&self) -> bool {
        !self.complete.is_empty() || !self.touched.is_empty()
    }

    /// No link needs attention before this.
    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    /// Lists the links whose deadline has come. With `hurry`, held acknowledgements are due too.
    pub fn expire(&mut self, now: Time, hurry: bool) {
        if !hurry && self.deadline.is_none_or(|deadline| deadline > now) {
            return;
        }
        self.deadline = None;
        self.timed.retain(|&id| {
            let Some(link) = find(&mut self.rows, id) else { return false };
            if hurry {
                link.connection.hurry();
            }
            let deadline = link.connection.deadline();
            link.listed.timed = deadline.is_some_and(|deadline| deadline > now);
            if link.listed.timed {
                self.deadline = self.deadline.into_iter().chain(deadline).min();
            } else if deadline.is_some() {
                enlist(&mut self.touched, &mut link.listed.touched, id);
            }
            link.listed.timed
        });
    }

    /// Sends a link's held acknowledgement now, since the link is about to go.
    pub fn acknowledge_now(&mut self, id: LinkId, carrier: &mut C, now: Time) {
        if let Some(link) = find(&mut self.rows, id) {
            link.connection.hurry();
            enlist(&mut self.touched, &mut link.listed.touched, id);
            self.transmit(carrier, now);
        }
    }

    /// Sends what is due on the links that were touched.
    pub fn transmit(&mut self, carrier: &mut C, now: Time) {
        self.touched.retain(|&id| {
            let Some(link) = find(&mut self.rows, id) else { return false };
            link.listed.touched = false;
            let Some(destination) = &link.destination else { return false };
            while let Some(deadline) = link.connection.deadline() {
                if deadline > now {
                    self.deadline =
                        Some(self.deadline.map_or(deadline, |other| other.min(deadline)));
                    enlist(&mut self.timed, &mut link.listed.timed, id);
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
