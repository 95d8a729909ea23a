//! What the two ends of a `host:port` say, inside the connection manager's messages.

use serde::{Deserialize, Serialize};
use tickwire_components::ids::Identity;

/// Who listens on every `host:port`. A caller knows it by its port alone.
pub const LISTENER: Identity = Identity(0);

/// What an end says that it is, in its hello.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Caller,
    /// Rank 0.
    Root,
    /// A listening engine, and its address.
    Server(String),
}

/// What ranks and rank 0 say once the key is proved.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// A rank's claim to its place.
    Join {
        rank: u32,
        size: u32,
        address: String,
    },
    DuplicateRank,
    SizeMismatch {
        size: u32,
    },
    /// The next rank's address.
    Address(String),
    /// A rank has waited long enough, and asks who is missing.
    Expired,
    /// The first few of the ranks that are missing, and how many are.
    Missing {
        named: Vec<u32>,
        count: u32,
    },
    /// A rank has every address.
    Received,
    Abort {
        rank: u32,
        code: u8,
    },
    /// A rank's process is exiting with a status other than 0.
    Failed {
        rank: u32,
        status: u8,
    },
}
