//! What happens when things go wrong between real processes, and what traffic costs in memory.
//!
//! Truncation, cancelling and stale requests need no misbehaving peer: the conformance suite has them.

#[path = "../common/mod.rs"]
pub mod common;
#[path = "../common/fuzz.rs"]
pub mod fuzz;

mod allocation;
mod denied;
mod endurance;
mod exhaustion;
mod floods;
mod hostile;
mod huge;
mod kills;
mod mismatches;
mod stalls;
mod stopped;

#[global_allocator]
static HEAP: common::heap::Counting = common::heap::Counting;
