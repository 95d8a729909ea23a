//! The parts of a progress thread that know nothing of what its commands mean.

mod claims;
mod line;
mod placement;
mod tables;

pub use claims::CoreClaims;
pub use line::{Client, Remains, Service, line};
pub use placement::{Seat, confine_housekeeper};
