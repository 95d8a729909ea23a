//! The `job.*` parameters.

use crate::config::{Secret, parameters};
use std::time::Duration;

parameters! {
    /// How the ranks of a job find and admit each other.
    pub struct JobSettings in job {
        /// The secret that admits a peer: any string, taken verbatim. Empty means not set.
        key: Option<Secret> = "", level 1;
        /// How long ranks wait for each other at the start.
        timeout: Duration = "60s", range "1ms"..="168h", level 2;
        /// A job of up to this many ranks connects them all at the start. Others connect on first use.
        connect_up_to: u32 = "0", range "0"..="65536", level 4;
    }
}
