//! Puts one channel's fragments together, and its frames in order.

use std::collections::VecDeque;

use super::buffers::{Buffers, Frame};
use super::ranges::Ranges;
use super::wire::{FIRST_NUMBER, Fragment, widen};
use crate::trim::Trim;

/// What became of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reception {
    /// Its body is the channel's next frame, whole, which the caller must deliver.
    Frame,
    /// Whatever it brought has been taken in.
    Accepted,
    /// It had arrived before.
    Duplicate,
    /// It breaks the limits that the sender was given, and was dropped.
    Invalid,
    /// There is no memory for it. It counts as lost, and so comes again.
    NoMemory,
    /// This end has closed, and will tell the sender so.
    Refused,
}

struct Assembly {
    frame: Frame,
    filled: Ranges,
}

impl Assembly {
    fn is_complete(&self) -> bool {
        self.filled.as_slice().first() == Some(&(0..self.frame.bytes().len() as u64))
    }
}

/// The receiving half of a channel.
pub struct Inbox {
    /// The frames from number `first` on.
    frames: VecDeque<Option<Assembly>>,
    first: u64,
    max_frames: u32,
    max_frame_bytes: u32,
}

impl Inbox {
    /// An inbox for a sender whose credits keep it within `max_frames` of the next to be delivered.
    pub fn new(max_frames: u32, max_frame_bytes: u32) -> Self {
        Self { frames: VecDeque::new(), first: FIRST_NUMBER, max_frames, max_frame_bytes }
    }

    /// Takes in a fragment. With `in_place`, the caller can deliver a frame from the datagram.
    pub fn insert(
        &mut self,
        fragment: &Fragment,
        body: &[u8],
        in_place: bool,
        buffers: &mut Buffers,
    ) -> Reception {
        let Some(ahead) = widen(fragment.frame, self.first).checked_sub(self.first) else {
            return Reception::Duplicate;
        };
        if ahead >= self.max_frames.into() || u32::from(fragment.frame_len) > self.max_frame_bytes {
            return Reception::Invalid;
        }
        let (ahead, frame_len) = (ahead as usize, usize::from(fragment.frame_len));
        // The usual case, the next frame in one datagram, needs no buffer and no copy.
        if in_place && ahead == 0 && body.len() == frame_len {
            self.frames.pop_front();
            self.first += 1;
            return Reception::Frame;
        }
        if self.frames.len() <= ahead {
            self.frames.resize_with(ahead + 1, || None);
        }
        let place = &mut self.frames[ahead];
        if place.is_none() {
            let filled = Ranges::default();
            // The next frame may use the heap's margin: until it is complete, none behind it can be
            // delivered and give its memory back.
            *place = buffers.take(frame_len, || ahead == 0).map(|frame| Assembly { frame, filled });
        }
        let Some(assembly) = place else { return Reception::NoMemory };
        let bytes = fragment.bytes();
        if assembly.frame.bytes().len() != frame_len {
            Reception::Invalid
        } else if assembly.filled.insert(bytes.start as u64..bytes.end as u64) {
            assembly.frame.bytes_mut()[bytes].copy_from_slice(body);
            Reception::Accepted
        } else {
            Reception::Duplicate
        }
    }

    /// Drops the frames that have not been taken, and gives the number of the first.
    pub fn close(&mut self, buffers: &mut Buffers) -> u64 {
        let kept = std::mem::take(&mut self.frames).into_iter().flatten();
        kept.for_each(|assembly| buffers.give(assembly.frame));
        self.first
    }

    pub fn trim(&mut self) {
        self.frames.trim();
    }

    /// Whether the next frame is complete.
    pub fn has_frame(&self) -> bool {
        matches!(self.frames.front(), Some(Some(assembly)) if assembly.is_complete())
    }

    /// The next frame, if it is complete.
    pub fn take(&mut self) -> Option<Frame> {
        self.has_frame().then(|| self.first += 1)?;
        Some(self.frames.pop_front()??.frame)
    }
}
