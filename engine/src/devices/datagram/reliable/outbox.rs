//! The frames of one channel, from when they are committed until every byte is acknowledged.

use std::collections::VecDeque;

use super::buffers::{Buffers, Frame};
use super::wire::{Channel, FIRST_NUMBER, Fragment};
use crate::trim::Trim;

struct Unacknowledged {
    frame: Frame,
    /// Its fragments that are unsent, in flight or lost. Each byte is in exactly one fragment.
    fragments: u32,
}

/// The sending half of a channel.
pub struct Outbox {
    channel: Channel,
    frames: VecDeque<Unacknowledged>,
    first: u64,
    unsent: VecDeque<Fragment>,
    lost: VecDeque<Fragment>,
    /// The peer closed with frames that it had acknowledged but not yet delivered.
    dropped: bool,
}

impl Outbox {
    pub fn new(channel: Channel) -> Self {
        let (frames, unsent, lost) = Default::default();
        Self { channel, frames, first: FIRST_NUMBER, unsent, lost, dropped: false }
    }

    /// Queues a frame that is shorter than 64 KiB.
    pub fn push(&mut self, frame: Frame) {
        let len = u16::try_from(frame.bytes().len()).expect("a frame is within its queue's limit");
        let (channel, number) = (self.channel, self.first + self.frames.len() as u64);
        self.unsent.push_back(Fragment { channel, frame: number, frame_len: len, offset: 0, len });
        self.frames.push_back(Unacknowledged { frame, fragments: 1 });
    }

    /// Whether every frame has been acknowledged, and the peer has not dropped one since.
    pub fn is_delivered(&self) -> bool {
        self.frames.is_empty() && !self.dropped
    }

    /// The frames that are not yet acknowledged, unless the peer has dropped earlier ones too.
    pub fn undelivered(&self) -> Option<impl Iterator<Item = &[u8]>> {
        (!self.dropped).then(|| self.frames.iter().map(|kept| kept.frame.bytes()))
    }

    /// Takes in that the peer has closed, having delivered just the frames before number `taken`.
    /// The rest stay here. None of their fragments may be sent or acknowledged afterwards.
    pub fn close(&mut self, taken: u64, buffers: &mut Buffers) {
        self.dropped |= taken < self.first;
        while self.first < taken
            && let Some(kept) = self.frames.pop_front()
        {
            buffers.give(kept.frame);
            self.first += 1;
        }
    }

    pub fn trim(&mut self) {
        self.frames.trim();
        self.unsent.trim();
        self.lost.trim();
    }

    /// Whether there is something to send.
    pub fn has_waiting(&self) -> bool {
        !self.unsent.is_empty() || !self.lost.is_empty()
    }

    /// Cuts off the next fragment of up to `limit` bytes, and says whether it was sent before.
    pub fn next(&mut self, limit: u16) -> Option<(Fragment, bool)> {
        // Repairs go first, since the receiver can deliver nothing behind a gap. A lost fragment
        // may be cut again, if datagrams have become shorter since.
        let again = !self.lost.is_empty();
        let queue = if again { &mut self.lost } else { &mut self.unsent };
        let rest = queue.front_mut()?;
        let fragment = Fragment { len: rest.len.min(limit), ..*rest };
        if fragment.len == rest.len {
            queue.pop_front();
        } else {
            (rest.offset, rest.len) = (rest.offset + limit, rest.len - limit);
            self.frames[(fragment.frame - self.first) as usize].fragments += 1;
        }
        Some((fragment, again))
    }

    /// The bytes of a fragment that is not yet acknowledged.
    pub fn bytes(&self, fragment: &Fragment) -> &[u8] {
        &self.frames[(fragment.frame - self.first) as usize].frame.bytes()[fragment.bytes()]
    }

    /// Queues a fragment that was in flight to be sent again.
    pub fn lose(&mut self, fragment: Fragment) {
        self.lost.push_back(fragment);
    }

    /// Retires a fragment that was in flight.
    pub fn acknowledge(&mut self, fragment: &Fragment, buffers: &mut Buffers) {
        self.frames[(fragment.frame - self.first) as usize].fragments -= 1;
        while let Some(kept) = self.frames.pop_front_if(|kept| kept.fragments == 0) {
            buffers.give(kept.frame);
            self.first += 1;
        }
    }
}
