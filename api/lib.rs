//! Tagged messages and one-sided operations over shared memory, RDMA verbs and UDP.
//!
//! Start with [`Job`] for ranks that a launcher started, or with [`Engine`] for peers that come and
//! go. An operation owns its buffer and gives it back in its [`Completion`]. [`Config`] sets the
//! parameters.

mod collective;
mod engine;
mod event;
mod future;
mod handle;
mod job;
mod listen;
mod options;
mod progress;
#[doc(hidden)]
pub mod sim;
mod window;

pub use engine::Engine;
pub use event::{Claimed, Event, Refused};
pub use future::{AsyncHandle, Operation};
pub use handle::Handle;
pub use job::{Job, Ranks};
pub use options::{Options, Source};
pub use progress::Progress;
pub use tickwire_components::envelope::{Context, Status, Tag};
pub use tickwire_components::error::{Cause, Error, Fault};
pub use tickwire_components::ids::{Peer, Request};
pub use tickwire_components::memory::{Buffer, Payload, Plain, Region, SharedBuffer};
pub use tickwire_components::window::{Allow, Denial, WindowKey};
pub use tickwire_engine::address::Address;
pub use tickwire_engine::config::{Config, ConfigError};
pub use tickwire_systems::operations::Completion;
pub use window::{ForeignWindow, RemoteWindow, Window};

/// Counters, snapshots and pending operations: see [`Engine::stats`] and [`Engine::pending`].
pub mod stats {
    pub use tickwire_components::counters::*;
    pub use tickwire_engine::stats::{DeviceStats, PeerStats, Pending, Stats, Usage};
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeCompiles;
