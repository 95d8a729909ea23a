//! The simulated network: datagrams that meet every mishap, and streams that only delay.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use rand::Rng;
use rand::rngs::SmallRng;
use tickwire_components::time::Time;

use crate::cm::{Carrier, ConnectError, ConnectionId};

/// The longest that anything is on its way, unless its path is cut.
pub const MAX_DELAY: Duration = Duration::from_millis(30);

/// A host that does not exist. What is sent to it is lost.
pub const NOWHERE: usize = 99;

/// The other end of a path, or of one of our streams along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub host: usize,
    pub path: u64,
    pub stream: Option<ConnectionId>,
}

pub enum Act {
    Connect,
    Send(Vec<u8>),
    HangUp,
}

/// A carrier that notes what it is asked to do.
#[derive(Default)]
pub struct Wire<const RELIABLE: bool> {
    pub acts: Vec<(Remote, Act)>,
    pub stopped_hosts: BTreeSet<usize>,
}

impl<const RELIABLE: bool> Carrier for Wire<RELIABLE> {
    type Target = Remote;
    type Channel = Remote;
    const RELIABLE: bool = RELIABLE;

    fn connect(&mut self, id: ConnectionId, target: &Remote) -> Result<Remote, ConnectError> {
        let remote = Remote { stream: RELIABLE.then_some(id), ..*target };
        self.acts.push((remote, Act::Connect));
        Ok(remote)
    }

    fn send(&mut self, remote: &Remote, message: &[u8]) {
        self.acts.push((*remote, Act::Send(message.to_vec())));
    }

    fn describe(&self, remote: &Remote) -> String {
        format!("{remote:?}")
    }

    fn hang_up(&mut self, remote: &Remote) {
        self.acts.push((*remote, Act::HangUp));
    }

    fn may_be_stopped(&self, remote: &Remote) -> bool {
        self.stopped_hosts.contains(&remote.host)
    }
}

/// Two hosts and a path between them, the lower host first.
pub type Cable = (usize, usize, u64);

pub fn cable(host: usize, remote: Remote) -> Cable {
    (host.min(remote.host), host.max(remote.host), remote.path)
}

/// One end of a stream.
pub struct End {
    pub host: usize,
    /// Its far end. That names the stream once this end's manager knows of it.
    pub remote: Remote,
    pub closed: bool,
    /// What is on its way to this end, and when it arrives. `None` is the end of the stream.
    pub inbox: VecDeque<(Time, Option<Vec<u8>>)>,
}

pub struct Datagram {
    pub to: usize,
    pub from: Remote,
    pub bytes: Vec<u8>,
    /// It is the receiver's own, and has come back.
    pub bounced: bool,
}

#[derive(Default)]
pub struct Network {
    /// The chance of each mishap for a datagram.
    pub mishaps: f64,
    pub cuts: Vec<(Cable, Range<Time>)>,
    pub datagrams: BTreeMap<(Time, u64), Datagram>,
    /// The ends of streams. Those of one stream are neighbours, the dialler's at an even number.
    pub ends: BTreeMap<u64, End>,
    by_id: BTreeMap<(usize, ConnectionId), u64>,
    serial: u64,
}

impl Network {
    /// When a cable next carries anything.
    pub fn whole_at(&self, cable: Cable, now: Time) -> Time {
        let cut = self.cuts.iter().filter(|(cut, span)| *cut == cable && span.contains(&now));
        cut.map(|(_, span)| span.end).max().map_or(now, |end| self.whole_at(cable, end))
    }

    /// For how much of `span` a cable was cut, at most.
    pub fn cut_for(&self, cable: Cable, span: Range<Time>) -> Duration {
        let cuts = self.cuts.iter().filter(|(cut, _)| *cut == cable);
        cuts.map(|(_, cut)| cut.end.min(span.end) - cut.start.max(span.start)).sum()
    }

    pub fn post(&mut self, datagram: Datagram, now: Time, random: &mut SmallRng) {
        self.serial += 2;
        self.datagrams.insert((now + delay(random), self.serial), datagram);
    }

    /// Opens a stream from `host`, and returns the number of that end.
    pub fn connect(&mut self, host: usize, remote: Remote) -> u64 {
        self.serial += 2;
        let back = Remote { host, path: remote.path, stream: None };
        for (side, host, remote) in [(0, host, remote), (1, remote.host, back)] {
            let end = End { host, remote, closed: host == NOWHERE, inbox: VecDeque::new() };
            self.ends.insert(self.serial + side, end);
        }
        self.serial
    }

    /// Notes that a manager knows an end by `id`.
    pub fn name(&mut self, number: u64, id: ConnectionId) -> Remote {
        let end = self.ends.get_mut(&number).expect("the end exists");
        end.remote.stream = Some(id);
        self.by_id.insert((end.host, id), number);
        end.remote
    }

    /// Writes to the stream that has this end, or with `None` closes the end.
    pub fn write(&mut self, number: u64, bytes: Option<Vec<u8>>, now: Time, random: &mut SmallRng) {
        let end = self.ends.get_mut(&number).expect("the end exists");
        if bytes.is_none() {
            (end.closed, end.inbox) = (true, VecDeque::new());
            end.remote.stream.and_then(|id| self.by_id.remove(&(end.host, id)));
        }
        let closed = end.closed;
        let far = self.ends.get_mut(&(number ^ 1)).expect("a stream has two ends");
        if !far.closed {
            far.inbox.push_back((now + delay(random), bytes));
        } else if closed {
            self.ends.remove(&number);
            self.ends.remove(&(number ^ 1));
        }
    }

    pub fn carry(
        &mut self,
        host: usize,
        (to, act): (Remote, Act),
        now: Time,
        random: &mut SmallRng,
    ) {
        match (to.stream, act) {
            (Some(id), Act::Connect) => {
                let number = self.connect(host, to);
                self.name(number, id);
            }
            (Some(id), Act::Send(bytes)) => {
                self.write(self.by_id[&(host, id)], Some(bytes), now, random)
            }
            (Some(id), Act::HangUp) => self.write(self.by_id[&(host, id)], None, now, random),
            (None, Act::Send(bytes))
                if to.host != NOWHERE && self.whole_at(cable(host, to), now) == now =>
            {
                let lost = random.random_bool(self.mishaps);
                for _ in 0..usize::from(!lost) + usize::from(random.random_bool(self.mishaps)) {
                    let mut bytes = bytes.clone();
                    if random.random_bool(self.mishaps / 4.0) {
                        let at = random.random_range(0..bytes.len());
                        bytes[at] ^= 1 << random.random_range(0..8);
                    }
                    let from = Remote { host, ..to };
                    self.post(Datagram { to: to.host, from, bytes, bounced: false }, now, random);
                }
            }
            (None, _) => {}
        }
    }

    /// When the next thing reaches an end.
    pub fn arrival(&self, end: &End, now: Time) -> Option<Time> {
        let &(time, _) = end.inbox.front()?;
        Some(self.whole_at(cable(end.host, end.remote), time.max(now)))
    }

    /// How many streams a host's manager holds open.
    pub fn open_streams(&self, host: usize) -> usize {
        self.by_id.range((host, ConnectionId(0))..(host + 1, ConnectionId(0))).count()
    }
}

fn delay(random: &mut SmallRng) -> Duration {
    // Mostly short, so that the long ones are overtaken.
    let most = if random.random_ratio(1, 8) { MAX_DELAY } else { MAX_DELAY / 30 };
    random.random_range(Duration::ZERO..most)
}
