//! What threads of one process pass to each other, and how they wake each other.

mod mailbox;
#[cfg(all(test, loom))]
mod models;
mod promise;
mod ring;
mod sleeper;
#[cfg(all(test, not(loom)))]
mod tests;

pub use mailbox::Mailbox;
pub use promise::{Giver, Taker, promise};
pub use ring::{Consumer, Front, Producer, ring};
pub use sleeper::Sleeper;
