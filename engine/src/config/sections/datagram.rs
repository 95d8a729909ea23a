//! The `datagram.*` parameters.

use std::time::Duration;

use crate::config::{Size, parameters};

parameters! {
    /// The reliability layer under the `udp` and `ud` devices.
    pub struct DatagramSettings in datagram {
        /// How many bytes of large frames a peer may have on their way to this engine, on each
        /// rail. A busy rail can cost each end this much memory; an idle one costs none of it.
        window: Size = "4M", range "64K"..="256M", level 4;
        /// The longest frame that peers send on the priority channel, ahead of bulk data.
        priority_limit: Size = "1K", range "96"..="16K", level 5;
        /// The least wait for an acknowledgement before the peer is asked what it lacks. Above this,
        /// the wait follows the measured round trip.
        retransmit_timeout: Duration = "1ms", range "50us"..="1s", level 5;
        /// Whether datagrams carry a CRC-32 of their own, from memory to memory. A link has it if
        /// either end asks. UDP's own sum misses common damage, such as two swapped words.
        checksum: bool = "true", level 3;
    }
}
