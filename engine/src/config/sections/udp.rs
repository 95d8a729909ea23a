//! The `udp.*` parameters.

use crate::config::{Size, Value, parameters};

parameters! {
    /// The UDP device.
    pub struct UdpSettings in udp {
        /// The longest message that peers send without asking first.
        eager_limit: Size = "64K", range "0"..="64M", level 3;
        /// The ports to bind, such as `7000-7099`, for a firewall's sake. An engine takes two on
        /// each address. `auto` lets the kernel choose.
        ports: Option<PortRange> = "auto", level 2;
        /// The longest IP packet to send or ask for, if that is less than the route's MTU.
        mtu: Option<Size> = "auto", range "576"..="64K", level 4;
        /// The size to ask for each socket's buffers. The kernel grants at most
        /// `net.core.rmem_max` and `net.core.wmem_max`.
        socket_buffer: Size = "4M", range "16K"..="1G", level 4;
        /// Whether the kernel splits and joins runs of datagrams (GSO and GRO), where it can.
        offload: bool = "true", level 5;
    }
}

/// Port numbers from `first` to `last`, inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    /// The lowest, which is not zero.
    pub first: u16,
    /// The highest, which is above `first`.
    pub last: u16,
}

impl Value for PortRange {
    fn syntax() -> String {
        "port range".into()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let port = |text: &str| text.trim().parse::<u16>().ok();
        match text.split_once(['-', ':']).map(|(first, last)| (port(first), port(last))) {
            Some((Some(first), Some(last))) if 0 < first && first < last => {
                Ok(Self { first, last })
            }
            _ => Err(format!(
                "{text:?} is not a range of two or more ports within 1-65535, such as 7000-7099"
            )),
        }
    }

    fn show(&self) -> String {
        format!("{}-{}", self.first, self.last)
    }
}
