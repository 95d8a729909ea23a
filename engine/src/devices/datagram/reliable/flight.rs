//! The packets that are on their way, and the judgement of which are lost.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tickwire_components::time::Time;

use super::wire::{FIRST_NUMBER, Fragment, HEADER_BYTES};
use crate::trim::Trim;

/// A packet is lost once one this many numbers later has arrived.
const REORDERING_PACKETS: u64 = 3;

#[derive(Clone, Copy)]
enum PacketState {
    Carrying(Fragment),
    Pinging { repeated: bool },
    Settled,
}

/// The window of packet numbers from the oldest unsettled one on.
pub struct Flight {
    packets: VecDeque<(Time, PacketState)>,
    first: u64,
    /// One past the highest number acknowledged.
    acknowledged_end: u64,
    bytes: usize,
}

/// What a fragment takes of the congestion window.
pub fn cost(fragment: &Fragment) -> usize {
    HEADER_BYTES + usize::from(fragment.len)
}

impl Flight {
    pub fn new() -> Self {
        Self { packets: VecDeque::new(), first: FIRST_NUMBER, acknowledged_end: 0, bytes: 0 }
    }

    /// The number that the next packet gets.
    pub fn next_number(&self) -> u64 {
        self.first + self.packets.len() as u64
    }

    /// The bytes in flight.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn trim(&mut self) {
        self.packets.trim();
    }

    /// Numbers a packet of data.
    pub fn send(&mut self, fragment: Fragment, now: Time) -> u64 {
        self.bytes += cost(&fragment);
        self.packets.push_back((now, PacketState::Carrying(fragment)));
        self.next_number() - 1
    }

    /// Numbers a ping. Pings in a row share a number, so a silent peer costs no more memory.
    pub fn ping(&mut self, now: Time) -> u64 {
        match self.packets.back_mut() {
            Some((_, PacketState::Pinging { repeated })) => *repeated = true,
            _ => self.packets.push_back((now, PacketState::Pinging { repeated: false })),
        }
        self.next_number() - 1
    }

    /// Settles packets that have arrived, and gives the sending time of the last, if any is news.
    /// With it comes whether that was a repeated ping, of which any copy may have been answered.
    pub fn acknowledge(
        &mut self,
        numbers: Range<u64>,
        mut arrived: impl FnMut(&Fragment),
    ) -> Option<(Time, bool)> {
        // A range that ends beyond what was sent is damaged or forged, and none of it is believed.
        if numbers.is_empty() || numbers.end <= self.first || numbers.end > self.next_number() {
            return None;
        }
        self.acknowledged_end = self.acknowledged_end.max(numbers.end);
        let rows =
            numbers.start.saturating_sub(self.first) as usize..(numbers.end - self.first) as usize;
        let mut latest = None;
        for (sent, state) in self.packets.range_mut(rows) {
            let repeated = match std::mem::replace(state, PacketState::Settled) {
                PacketState::Settled => continue,
                PacketState::Pinging { repeated } => repeated,
                PacketState::Carrying(fragment) => {
                    self.bytes -= cost(&fragment);
                    arrived(&fragment);
                    false
                }
            };
            latest = Some((*sent, repeated));
        }
        latest
    }

    /// Gives up packets that were overtaken by several others, or by one and `allowance` after they
    /// left. Returns when to look again, if one is overtaken but may yet arrive.
    pub fn detect_losses(
        &mut self,
        now: Time,
        allowance: Duration,
        mut lost: impl FnMut(Fragment),
    ) -> Option<Time> {
        while self.first < self.acknowledged_end {
            if let (sent, PacketState::Carrying(fragment)) = self.packets[0] {
                let overtakers = self.acknowledged_end - 1 - self.first;
                if overtakers < REORDERING_PACKETS && now < sent + allowance {
                    return Some(sent + allowance);
                }
                self.bytes -= cost(&fragment);
                lost(fragment);
            }
            self.packets.pop_front();
            self.first += 1;
        }
        None
    }
}
