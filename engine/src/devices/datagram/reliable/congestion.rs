//! How many bytes a link may have in flight.
//!
//! The window doubles each round trip until the first loss. From then on it shrinks by what is
//! lost, and grows each round trip by an eighth of its square root, counted in datagrams. It thus
//! settles at `1 / (8 × loss rate)²` datagrams: a little random loss costs little, while senders
//! that share a full queue see the same loss rate and so converge on the same window.

/// The window of a new link, in bytes: an eager message of the default size leaves at once.
const INITIAL_BYTES: usize = 96 * 1024;

/// The smallest window, in datagrams: enough for later arrivals to reveal a loss.
const MIN_DATAGRAMS: usize = 4;

/// The congestion window.
pub struct Window {
    bytes: f64,
    max_bytes: f64,
    starting: bool,
}

impl Window {
    /// A window that never grows past `max_bytes`.
    pub fn new(max_bytes: usize) -> Self {
        let bytes = INITIAL_BYTES.min(max_bytes) as f64;
        Self { bytes, max_bytes: max_bytes as f64, starting: true }
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    /// Notes that `bytes` were acknowledged while the window was in full use.
    pub fn grow(&mut self, bytes: usize, datagram_bytes: usize) {
        let gain =
            if self.starting { 1.0 } else { (datagram_bytes as f64 / self.bytes).sqrt() / 8.0 };
        self.bytes = (self.bytes + gain * bytes as f64).min(self.max_bytes);
    }

    /// Notes that `bytes` were lost.
    pub fn shrink(&mut self, bytes: usize, datagram_bytes: usize) {
        let least = ((MIN_DATAGRAMS * datagram_bytes) as f64).min(self.max_bytes);
        self.starting = false;
        self.bytes = (self.bytes - bytes as f64).max(least);
    }
}
