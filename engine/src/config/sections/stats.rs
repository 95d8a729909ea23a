//! The `stats.*` parameters.

use std::time::Duration;

use crate::config::parameters;

parameters! {
    /// The periodic report of statistics, on standard error.
    pub struct StatsSettings in stats {
        /// How often an engine that is ticking or waiting reports.
        period: Option<Duration> = "none", range "1ms"..="168h", level 2;
        /// Whether each report counts from the last one, and not from the engine's start.
        relative: bool = "false", level 2;
    }
}
