//! Handles to memory, and copies between them, behind safe interfaces.

mod buffer;
mod carried;
pub mod fallible;
mod frame;
mod kind;
mod payload;
mod plain;
mod region;
mod vbufs;
pub mod vector;
mod window_memory;

pub use buffer::{Buffer, BufferSource, Lease, Recycle, SharedBuffer};
pub use carried::Carried;
pub use frame::{BULK_BYTES, BulkCopy, Incoming, MAX_FRAME_BYTES, Outgoing};
pub use kind::MemoryKind;
pub use payload::Payload;
pub use plain::{Plain, elements};
pub use region::{Region, RegionId, RegionInfo, Span};
pub use vbufs::{PoolLimits, Staging, Vbufs};
pub use window_memory::{Cells, WORD, WindowMemory};
