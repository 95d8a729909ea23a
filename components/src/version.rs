//! Which engines can talk to each other.

/// The version of the frames and handshakes. Engines with different versions refuse each other.
pub const WIRE_VERSION: u16 = 2;
