//! The `coalesce.*` parameters.

use crate::config::{Size, parameters};

parameters! {
    /// Packing queued messages into frames. Nothing is ever held back to be packed.
    pub struct CoalesceSettings in coalesce {
        /// The most messages in a frame. One turns coalescing off.
        max_messages: u32 = "255", range "1"..="65536", level 5;
        /// A tick stops packing for a peer after this many bytes, and goes on in the next.
        budget: Size = "64K", range "1"..="1G", level 5;
    }
}
