//! Connects two engines that one thread drives.

use tickwire::{Engine, Peer};

/// Each engine's peer for the other, once both have the link.
pub fn connect(one: &mut Engine, other: &mut Engine) -> (Peer, Peer) {
    let peers = (one.connect(&other.address()), other.connect(&one.address()));
    one.dial(peers.0).unwrap();
    while one.device(peers.0).is_none() || other.device(peers.1).is_none() {
        one.tick();
        other.tick();
        std::thread::yield_now();
    }
    peers
}
