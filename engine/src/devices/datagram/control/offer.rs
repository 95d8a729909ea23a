//! What each end offers in the handshake, and the terms that follow from two offers.

use std::time::Duration;

use tickwire_components::ids::Identity;
use tickwire_components::link::{LinkInfo, PathId, QueueLimits, Ticket};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Name;
use crate::config::Settings;
use crate::devices::datagram::ports::Capacity;
use crate::devices::datagram::reliable::{
    HEADER_BYTES, MAX_DATAGRAM_BYTES, MIN_DATAGRAM_BYTES, Terms, Token,
};
use crate::handshake::Hello;
use crate::key::JobKey;

const PRIORITY_CREDITS: u32 = 256;
const PRIORITY_RESERVE: u32 = 16;

/// The most datagrams in a bulk frame: as many as the kernel cuts from one buffer.
const MAX_FRAGMENTS: usize = 64;

/// The part of a `Hello` that is the datagram devices' own.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Extra {
    datagram_bytes: U32,
    buffer_bytes: U32,
    checksum: u8,
}

/// A link whose handshake has succeeded.
pub struct Established {
    /// Its speed and whether it can be replaced are for the device to fill in.
    pub info: LinkInfo,
    pub terms: Terms,
    /// Marks the datagrams that the peer sends.
    pub receive_token: Token,
}

/// This engine's side of every handshake.
pub struct Offer {
    pub identity: Identity,
    pub key: JobKey,
    pub peer_timeout: Duration,
    address: Vec<u8>,
    eager_limit: usize,
    settings: crate::config::sections::datagram::DatagramSettings,
}

impl Offer {
    /// The offer of a device with this address section and eager limit.
    pub fn new(
        identity: Identity,
        key: &JobKey,
        settings: &Settings,
        address: Vec<u8>,
        eager_limit: usize,
    ) -> Self {
        let (peer_timeout, settings) = (settings.peer.timeout, settings.datagram.clone());
        Self { identity, key: key.clone(), peer_timeout, address, eager_limit, settings }
    }

    /// Our `Hello` for a link on which we have this capacity.
    pub fn hello(
        &self,
        to: Identity,
        name: Name,
        (path, ticket): (PathId, Ticket),
        capacity: Capacity,
    ) -> Hello {
        let datagram_bytes = capacity.datagram_bytes.clamp(MIN_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES);
        let extra = Extra {
            datagram_bytes: (datagram_bytes as u32).into(),
            buffer_bytes: u32::try_from(capacity.buffer_bytes).unwrap_or(u32::MAX).into(),
            checksum: self.settings.checksum.into(),
        };
        Hello {
            from: self.identity,
            to,
            ticket,
            path,
            name: name.0,
            eager_limit: self.eager_limit as u32,
            queues: self.queues(datagram_bytes).into_iter().collect(),
            address: self.address.clone(),
            extra: extra.as_bytes().to_vec(),
        }
    }

    fn queues(&self, datagram_bytes: usize) -> [QueueLimits; 2] {
        let queue = |frame_bytes: usize, credits: u32, reserve| QueueLimits {
            frame_bytes: frame_bytes as u32,
            credits,
            window: credits.div_ceil(4),
            repost_batch: 1,
            reserve,
        };
        // A full frame is a whole number of full datagrams, which can leave in one piece.
        let fragments = (MAX_DATAGRAM_BYTES / datagram_bytes).min(MAX_FRAGMENTS);
        let bulk_bytes = fragments * (datagram_bytes - HEADER_BYTES);
        let bulk_credits = (self.settings.window.bytes() / bulk_bytes) as u32;
        [
            queue(self.settings.priority_limit.bytes(), PRIORITY_CREDITS, PRIORITY_RESERVE),
            queue(bulk_bytes, bulk_credits, 0),
        ]
    }

    /// The link that two `Hello`s make, unless theirs makes no sense.
    pub fn agree(&self, ours: &Hello, theirs: &Hello) -> Option<Established> {
        let [our_extra, their_extra] = [ours, theirs].map(|end| Extra::read_from_bytes(&end.extra));
        let (our_extra, their_extra) = (our_extra.ok()?, their_extra.ok()?);
        let least = |ours: U32, theirs: U32| ours.get().min(theirs.get()) as usize;
        let datagram_bytes = least(our_extra.datagram_bytes, their_extra.datagram_bytes);
        let fits = |queue: &QueueLimits| queue.frame_bytes <= u16::MAX.into();
        let sound = theirs.queues.len() == ours.queues.len()
            && theirs.queues.iter().all(fits)
            && datagram_bytes >= MIN_DATAGRAM_BYTES
            && (theirs.from, theirs.to, theirs.name) == (ours.to, ours.from, ours.name);
        if !sound {
            return None;
        }
        let link = theirs.link(&ours.queues, self.eager_limit);
        let info = LinkInfo { path: ours.path, ticket: ours.ticket, ..link };
        let terms = Terms {
            send_token: self.token(ours),
            datagram_bytes,
            max_flight_bytes: least(our_extra.buffer_bytes, their_extra.buffer_bytes).max(1),
            checksum: our_extra.checksum | their_extra.checksum != 0,
            retransmit_timeout: self.settings.retransmit_timeout,
            receive: [ours.queues[0], ours.queues[1]],
        };
        Some(Established { info, terms, receive_token: self.token(theirs) })
    }

    /// The token on the datagrams of the end that said `hello`.
    fn token(&self, hello: &Hello) -> Token {
        let link = [hello.from.0, hello.to.0, hello.name].map(u64::to_le_bytes);
        Token(u128::from_le_bytes(self.key.prove(&[b"token", link.as_flattened()])) as u64)
    }
}
