//! What every device's handshake has in common, free of I/O.
//!
//! Each end sends a [`Hello`], sealed over a fresh challenge from the other end. The [`Arbiter`]
//! settles which link survives when both ends dial at once.

mod arbiter;
mod hello;

pub use crate::cm::Route;
pub use arbiter::{Arbiter, Verdict};
pub use hello::{Hello, PREAMBLE, check_preamble};
