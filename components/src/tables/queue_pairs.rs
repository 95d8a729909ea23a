//! The queue-pair table, and the links that queue pairs come in.

use std::collections::VecDeque;
use std::ops::Range;

use crate::ids::{DeviceIndex, Id, LinkId, MAX_QUEUES, Peer, QueuePairId};
use crate::link::{LinkInfo, PathId};
use crate::memory::{Payload, Staging};
use crate::remote::{Capabilities, Domain};
use crate::time::Time;
use crate::wire::FIRST_COUNT;

/// Both directions of a queue pair's credits. All counts are cumulative, and wrap.
#[derive(Clone, Copy, Debug)]
#[repr(align(64))]
pub struct Flow {
    /// The peer at the other end, or `Peer::NONE` once the engine has closed the link.
    pub peer: Peer,
    /// The device.
    pub device: DeviceIndex,
    /// Whether frames may be sent on it now.
    pub open: bool,
    /// Whether sent frames are kept until their credits are back.
    pub retain: bool,
    /// Whether it is on the list of queue pairs that owe a window of credits.
    pub owing: bool,
    /// The longest frame that the peer takes.
    pub frame_bytes: u32,
    /// The longest frame for a message that is alone in the outbox, and no longer than that.
    pub fragment_bytes: u32,
    /// How many frames the peer lets us have in flight.
    pub credits: u32,
    /// Frames sent.
    pub sent: u32,
    /// Credits that the peer has returned.
    pub regained: u32,
    /// Frames consumed whose buffers are yet to be reposted.
    pub spent: u32,
    /// Credits that the peer has earned, by their buffers being reposted.
    pub earned: u32,
    /// Credits that we have returned.
    pub returned: u32,
    /// Owed credits get a frame of their own at this many.
    pub window: u32,
    /// Buffers are reposted this many at a time.
    pub repost_batch: u32,
}

impl Flow {
    const UNUSED: Flow = Flow {
        peer: Peer::NONE,
        device: DeviceIndex(0),
        open: false,
        retain: false,
        owing: false,
        frame_bytes: 0,
        fragment_bytes: 0,
        credits: 0,
        sent: FIRST_COUNT,
        regained: FIRST_COUNT,
        spent: 0,
        earned: FIRST_COUNT,
        returned: FIRST_COUNT,
        window: 1,
        repost_batch: 1,
    };

    /// Frames whose credits are not back yet.
    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.sent.wrapping_sub(self.regained)
    }

    /// Whether a frame may be sent.
    #[inline]
    pub fn can_send(&self) -> bool {
        self.open && self.in_flight() < self.credits
    }

    /// Credits earned and not yet returned.
    #[inline]
    pub fn owed(&self) -> u32 {
        self.earned.wrapping_sub(self.returned)
    }
}

/// A link's count of credit-only frames, in both directions. Cumulative, and wrapping.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reserve {
    /// How many we may have in flight.
    pub limit: u16,
    /// How many we have sent.
    pub sent: u16,
    /// How many of those the peer has consumed.
    pub regained: u16,
    /// How many of the peer's we have consumed and reposted.
    pub earned: u16,
    /// How many of those we have told the peer of.
    pub returned: u16,
    /// The queue that ours travel on.
    pub queue: u8,
    /// How many queue pairs the link has.
    pub queues: u8,
}

/// What the engine knows of a link.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the undocumented fields are those of `LinkInfo`")]
pub struct Link {
    /// The peer, or `Peer::NONE` for a link that was refused.
    pub peer: Peer,
    pub device: DeviceIndex,
    pub path: PathId,
    pub name: u64,
    pub remote: Capabilities,
    pub local_domain: Domain,
    pub remote_domain: Domain,
    /// The longest frame that any of its queue pairs sends.
    pub frame_bytes: usize,
    /// Bytes a nanosecond: nominal at first, then measured.
    pub speed: f64,
    /// How many stripes have been timed.
    pub timed: u32,
    /// Bytes of stripes that are on their way.
    pub load: usize,
    /// When the last stripe ended.
    pub last_stripe: Time,
    /// Whether the device was told to linger over its closing, and not yet to abort that.
    pub lingering: bool,
    /// How many frames the peer can have on their way on it.
    pub receive_credits: usize,
}

/// Frames kept for failover, oldest first.
#[derive(Default)]
pub struct Retained {
    /// The frames, headers included.
    pub frames: VecDeque<Payload>,
    /// The vbuf being filled with them.
    pub staging: Staging,
}

/// The columns. A link's queue pairs are adjacent rows.
#[derive(Default)]
pub struct QueuePairs {
    /// By queue pair.
    pub flow: Vec<Flow>,
    /// By queue pair.
    pub retained: Vec<Retained>,
    /// By link.
    pub reserve: Vec<Reserve>,
    /// By link; present from `Up` until `Closed`.
    pub link: Vec<Option<Link>>,
    /// How many frames can be on their way here, on all links.
    pub receive_credits: usize,
}

impl QueuePairs {
    /// Fills the rows of a new link.
    pub fn insert(
        &mut self,
        id: LinkId,
        peer: Peer,
        (device, fragment_bytes): (DeviceIndex, u32),
        info: &LinkInfo,
        retain: bool,
    ) {
        let links = self.link.len().max(id.row() + 1);
        self.link.resize(links, None);
        self.reserve.resize(links, Reserve::default());
        self.flow.resize(links * MAX_QUEUES, Flow::UNUSED);
        self.retained.resize_with(links * MAX_QUEUES, Retained::default);
        self.flow[id.row() * MAX_QUEUES..][..MAX_QUEUES].fill(Flow::UNUSED);
        for (queue, layout) in info.queues.iter().enumerate() {
            // A sender that has used every credit must be owed a window, whatever is left unposted.
            let credits = layout.receive.credits.max(1);
            let repost_batch = layout.receive.repost_batch.clamp(1, credits);
            self.flow[id.queue_pair(queue).row()] = Flow {
                peer,
                device,
                open: !layout.gated,
                retain,
                frame_bytes: layout.send.frame_bytes,
                fragment_bytes: layout.send.frame_bytes.min(fragment_bytes),
                credits: layout.send.credits,
                window: layout.receive.window.clamp(1, credits - repost_batch + 1),
                repost_batch,
                ..Flow::UNUSED
            };
        }
        let queue = info.queues.iter().position(|layout| layout.send.reserve > 0).unwrap_or(0);
        let first = FIRST_COUNT as u16;
        self.reserve[id.row()] = Reserve {
            limit: info.queues[queue].send.reserve as u16,
            sent: first,
            regained: first,
            earned: first,
            returned: first,
            queue: queue as u8,
            queues: info.queues.len() as u8,
        };
        let ungated = info.queues.iter().filter(|layout| !layout.gated);
        let queues = info.queues.iter().map(|layout| layout.receive);
        let receive_credits = queues.map(|queue| (queue.credits + queue.reserve) as usize).sum();
        self.receive_credits += receive_credits;
        self.link[id.row()] = Some(Link {
            peer,
            device,
            path: info.path,
            name: info.name,
            remote: info.remote,
            local_domain: info.local_domain,
            remote_domain: info.remote_domain,
            frame_bytes: ungated.map(|layout| layout.send.frame_bytes as usize).max().unwrap_or(0),
            speed: f64::from(info.megabits_per_second.max(1)) / 8000.0,
            timed: 0,
            load: 0,
            last_stripe: Time(0),
            lingering: false,
            receive_credits,
        });
    }

    /// Empties the row of a link that is `Closed`.
    pub fn remove(&mut self, id: LinkId) -> Option<Link> {
        let link = self.link[id.row()].take()?;
        self.receive_credits -= link.receive_credits;
        Some(link)
    }

    /// A link that is not yet `Closed`.
    #[inline]
    pub fn link(&self, id: LinkId) -> &Link {
        self.link[id.row()].as_ref().expect("the link is live")
    }

    /// The rows of a link's queue pairs.
    #[inline]
    pub fn rows(&self, link: LinkId) -> Range<usize> {
        let first = link.queue_pair(0).row();
        first..first + usize::from(self.reserve[link.row()].queues)
    }

    /// The ids of a link's queue pairs.
    #[inline]
    pub fn ids(&self, link: LinkId) -> impl Iterator<Item = QueuePairId> + use<> {
        (0..self.rows(link).len()).map(move |queue| link.queue_pair(queue))
    }
}
