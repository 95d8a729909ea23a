//! The `peer.*` parameters.

use std::time::Duration;

use crate::config::{Size, parameters};

parameters! {
    /// Limits and time-outs that apply to each peer.
    pub struct PeerSettings in peer {
        /// How long a peer may leave a connection request or liveness probes unanswered. Its
        /// housekeeping thread answers them, so a peer that merely does not tick never times out.
        timeout: Duration = "10s", range "10ms"..="168h", level 2;
        /// How long a close or a draining disconnect waits for accepted messages to be delivered.
        close_timeout: Duration = "30s", range "1ms"..="168h", level 3;
        /// How long dropping an engine waits for peers that take nothing more.
        drop_timeout: Duration = "3s", range "1ms"..="168h", level 3;
        /// How long an operation that is cancelled or late while under way waits for the peer's
        /// answer, before it completes as abandoned.
        cancel_timeout: Duration = "250ms", range "1ms"..="1h", level 5;
        /// How many sends may wait to leave for one peer. Past it, sends are told to try again.
        max_queued: u32 = "131072", range "1"..="1073741824", level 3;
        /// How many bytes of copied sends may wait for one peer: to leave or, if they were only
        /// announced, to be fetched.
        max_copied: Size = "128M", range "1"..="1024G", level 3;
    }
}
