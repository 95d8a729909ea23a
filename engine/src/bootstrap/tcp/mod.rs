//! Meeting over TCP, with no launcher: ranks at rank 0's `host:port`, or a client at its server's.
//!
//! The connection manager has both ends prove the job key before anything else is said.

mod caller;
mod endpoint;
mod listener;
mod member;
mod offer;
mod root;
#[cfg(test)]
mod tests;
mod watch;
pub(crate) mod wire;

pub(crate) use self::endpoint::Endpoint;
pub use self::endpoint::ReservedPort;
pub(super) use self::member::Member;
pub use self::offer::{Offer, look_up};
