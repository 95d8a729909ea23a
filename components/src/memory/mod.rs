//! Handles to memory, and copies between them, behind safe interfaces.

mod buffer;
mod exposed;
mod frame;
mod payload;
mod region;
mod vbufs;
pub mod vector;

pub use buffer::{Buffer, BufferSource, Lease, Recycle, SharedBuffer};
pub use exposed::{Exposed, WORD, apply};
pub use frame::{BULK_BYTES, BulkCopy, Incoming, Outgoing};
pub use payload::{Payload, Plain};
pub use region::{Region, RegionId, RegionInfo, Span};
pub use vbufs::{PoolLimits, Staging, Vbufs};
