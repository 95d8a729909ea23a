//! The `window.*` parameters.

use crate::config::{Size, parameters};

parameters! {
    /// One-sided operations. One that travels as a message needs its target to tick.
    pub struct WindowSettings in window {
        /// Lets devices reach windows without their owner's help. Without it, this engine's
        /// operations, and all operations on its windows, travel as messages.
        native: bool = "true", level 4;
        /// Puts shorter than this travel as messages.
        put_threshold: Size = "0", range "0"..="1024G", level 5;
        /// Gets shorter than this travel as messages.
        get_threshold: Size = "0", range "0"..="1024G", level 5;
    }
}
