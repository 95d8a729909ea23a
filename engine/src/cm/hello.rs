//! What each end says of itself in a handshake, and the link that two devices make of it.

use arrayvec::ArrayVec;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tickwire_components::ids::{Identity, MAX_QUEUES};
use tickwire_components::link::{LinkInfo, PathId, QueueLayout, QueueLimits, Ticket};

/// What there is at most one link for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Route {
    /// The other engine.
    pub peer: Identity,
    /// The path to it.
    pub path: PathId,
    /// The round of the dial's ticket.
    pub round: u64,
}

impl Route {
    /// Every route to `peer`, as a range of keys.
    pub(super) fn all_to(peer: Identity) -> std::ops::RangeInclusive<Self> {
        Self { peer, path: PathId(0), round: 0 }..=Self {
            peer,
            path: PathId(u64::MAX),
            round: u64::MAX,
        }
    }
}

/// One end's introduction. The two of a connection differ only in their direction and their offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello<O> {
    /// The engine that speaks.
    pub from: Identity,
    /// The engine that it speaks to.
    pub to: Identity,
    /// The dial's ticket.
    pub ticket: Ticket,
    /// The dial's path.
    pub path: PathId,
    /// A random number chosen by the dialler, which becomes the link's name.
    pub name: u64,
    /// What the speaker's device brings to the link.
    pub offer: O,
}

impl<O> Hello<O> {
    /// What the receiver knows this link by.
    pub fn route(&self) -> Route {
        Route { peer: self.from, path: self.path, round: self.ticket.round }
    }

    /// The other end's hello, if it makes this offer.
    pub fn answer(&self, offer: O) -> Self {
        Self { from: self.to, to: self.from, offer, ..*self }
    }
}

/// What a device brings to a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer<X> {
    /// The longest message that the speaker takes eagerly.
    pub eager_limit: u32,
    /// The speaker's receive queues. An offer is refused unless they are [`QueueLimits::usable`].
    #[serde(serialize_with = "write_queues", deserialize_with = "read_queues")]
    pub queues: ArrayVec<QueueLimits, MAX_QUEUES>,
    /// The speaker's address section for this device, up to 255 bytes.
    #[serde(deserialize_with = "read_address")]
    pub address: Vec<u8>,
    /// Whatever else this kind of device must say.
    pub extra: X,
}

impl<X> Hello<Offer<X>> {
    /// The link to the speaker, for the end that offered `ours`. It has no remote access and the
    /// least speed, until its device says otherwise.
    pub fn link(&self, ours: &Offer<X>) -> LinkInfo {
        let theirs = &self.offer;
        let queue = |offer: &Offer<X>, index: usize| offer.queues.get(index).copied();
        let layout = |index| QueueLayout {
            send: queue(theirs, index).unwrap_or_default(),
            receive: queue(ours, index).unwrap_or_default(),
            gated: false,
        };
        LinkInfo {
            peer: self.from,
            address: theirs.address.clone(),
            path: self.path,
            ticket: self.ticket,
            name: self.name,
            send_eager_limit: theirs.eager_limit as usize,
            receive_eager_limit: ours.eager_limit as usize,
            queues: (0..ours.queues.len().max(theirs.queues.len())).map(layout).collect(),
            remote: Default::default(),
            local_domain: Default::default(),
            remote_domain: Default::default(),
            replaceable: false,
            megabits_per_second: 1,
        }
    }
}

fn write_queues<S: Serializer>(queues: &[QueueLimits], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(queues.iter().map(|queue| {
        [queue.frame_bytes, queue.credits, queue.window, queue.repost_batch, queue.reserve]
    }))
}

fn read_queues<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<ArrayVec<QueueLimits, MAX_QUEUES>, D::Error> {
    let queue = |[frame_bytes, credits, window, repost_batch, reserve]: [u32; 5]| QueueLimits {
        frame_bytes,
        credits,
        window,
        repost_batch,
        reserve,
    };
    let queues: Vec<_> = Vec::deserialize(from)?.into_iter().map(queue).collect();
    match QueueLimits::usable(&queues) {
        true => Ok(queues.into_iter().collect()),
        false => Err(D::Error::custom("unusable queues")),
    }
}

fn read_address<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
    let address = Vec::deserialize(from)?;
    u8::try_from(address.len()).map(|_| address).map_err(D::Error::custom)
}
