//! The `pool.*` parameters.

use std::time::Duration;

use crate::config::{Size, parameters};

parameters! {
    /// The engine's buffer pool, which peers on the host can map. Pages cost memory once touched.
    pub struct PoolSettings in pool {
        /// The size of the first segment, which is mapped on first use and kept while it is idle.
        initial: Size = "4M", range "4K"..="1024G", level 5;
        /// The least that the pool grows by.
        increment: Size = "16M", range "4K"..="1024G", level 5;
        /// The pool's greatest size. There, allocation is refused, and receives that size
        /// themselves wait for buffers to be dropped.
        max: Option<Size> = "none", range "4K"..="65536G", level 3;
        /// Memory beyond the first segment goes back to the system once it has been free for between
        /// one and two times this long.
        idle_timeout: Option<Duration> = "2s", range "1ms"..="168h", level 5;
    }
}
