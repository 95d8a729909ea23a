//! The `shm.*` parameters.

use crate::config::{Findings, Origin, Settings, Size, parameters};

parameters! {
    /// The shared-memory device. A connection costs each end one ring.
    pub struct ShmSettings in shm, rules = rules {
        /// The longest message that peers send through the ring without asking first.
        eager_limit: Size = "256K", range "0"..="64M", level 3;
        /// The size of the ring that each peer writes to: a power of two. Frames under 8 KiB touch
        /// only its first 64 KiB.
        ring_size: Size = "1M", range "1K"..="1G", level 4;
        /// The longest frame, at most a quarter of the ring. A message with none behind it goes in
        /// frames of about 8 KiB at most, so that the two ends' copies overlap.
        frame_size: Size = "16512", range "128"..="64K", level 5;
        /// How many frames a peer may have in the ring.
        credits: u32 = "512", range "1"..="1048576", level 6;
        /// Whether the kernel copies straight between the two processes, where it allows that. If
        /// not, large messages and accesses go through the ring. Pool buffers never need to.
        single_copy: bool = "true", level 3;
    }
}

fn rules(settings: &Settings, findings: &mut Findings) {
    let ring = settings.shm.ring_size.bytes();
    if !ring.is_power_of_two() {
        findings.error(&["shm.ring_size"], "the size must be a power of two");
    }
    let is_chosen = *settings.origin("shm.frame_size") != Origin::Default;
    if is_chosen && settings.shm.frame_size.bytes() > ring / 4 {
        findings.error(&["shm.frame_size", "shm.ring_size"], "the ring must hold four frames");
    }
}
