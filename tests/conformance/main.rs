//! What the API promises, checked on every device. `common` says how to choose one.

#[path = "../common/mod.rs"]
pub mod common;

mod batches;
mod buffers;
mod collectives;
mod completion;
mod giving_up;
mod limits;
mod matching;
mod one_sided;
mod peers;
mod sends;
mod sized;
mod waking;
mod windows;
