//! `datagram.retransmit_timeout`. The section's other parameters are tested with the device.

use std::time::{Duration, Instant};

use tickwire::Tag;

use crate::common::patience;
use crate::duo::{Duo, device_counter};

#[test]
fn no_time_out_comes_before_the_least() {
    let start = Instant::now();
    let mut duo = Duo::shm(&[("device.include", "udp"), ("datagram.retransmit_timeout", "500ms")]);
    duo.sender.send_copy(duo.to, Tag(1), b"never acknowledged").unwrap();
    while device_counter(&duo.sender, "timeouts") == 0 {
        assert!(start.elapsed() < patience(), "it never timed out");
        duo.sender.wait_completion(Some(Duration::from_millis(5)));
    }
    assert!(start.elapsed() >= Duration::from_millis(500));
}
