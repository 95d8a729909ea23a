//! What an adapter says about one of its ports.

use std::net::{IpAddr, Ipv6Addr};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::{Adapter, ffi, status};

/// A path's largest packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// The MTU with this InfiniBand code, from 1 for 256 bytes to 5 for 4,096.
    pub fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code))
    }

    /// The largest MTU of at most `bytes`, or else the smallest.
    pub fn at_most(bytes: usize) -> Self {
        Self(bytes.clamp(256, 4096).ilog2() as u8 - 7)
    }

    /// Its InfiniBand code.
    pub fn code(self) -> u8 {
        self.0
    }

    /// Its size.
    pub fn bytes(self) -> usize {
        128 << self.0
    }
}

/// The kind of network that a GID is an address in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GidKind {
    /// InfiniBand, where packets go by LID.
    InfiniBand,
    /// RoCE over UDP, which can be routed.
    RoceV2,
    /// RoCE straight over Ethernet.
    RoceV1,
}

/// A port's global address. It travels as an IP address, which for most RoCE ports is shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(GidKind, IpAddr)", into = "(GidKind, IpAddr)")]
pub struct Gid {
    /// Its network's kind.
    pub kind: GidKind,
    /// The address itself.
    pub raw: [u8; 16],
}

impl Gid {
    /// The address in IP's form. On RoCE it is one of an interface's.
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.raw).to_canonical()
    }
}

impl From<(GidKind, IpAddr)> for Gid {
    fn from((kind, ip): (GidKind, IpAddr)) -> Self {
        let ip = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { kind, raw: ip.octets() }
    }
}

impl From<Gid> for (GidKind, IpAddr) {
    fn from(gid: Gid) -> Self {
        (gid.kind, gid.ip())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV2 => "RoCE v2",
            GidKind::RoceV1 => "RoCE v1",
        };
        write!(f, "{kind} {}", self.ip())
    }
}

/// A port as it is at one moment.
#[derive(Clone, Debug)]
pub struct PortState {
    /// Whether it can carry traffic.
    pub active: bool,
    /// Its first LID. Zero on RoCE.
    pub lid: u16,
    /// It has two to this power LIDs.
    pub lid_bits: u8,
    /// Its MTU.
    pub mtu: Mtu,
    /// The longest message that one work request can move.
    pub max_message: u32,
    /// Its nominal speed.
    pub megabits_per_second: u32,
    /// Whether packets need a global header even within an InfiniBand subnet.
    pub needs_global_header: bool,
    /// The entries of its GID table that are set, with their indexes.
    pub gids: Vec<(u8, Gid)>,
    partitions: u16,
}

impl Adapter {
    /// Asks about a port.
    pub fn port(&self, port: u8) -> io::Result<PortState> {
        const GLOBAL_HEADER_REQUIRED: u8 = 1;
        let mut raw = ffi::ibv_port_attr::default();
        // SAFETY: the call fills the older structure, which the newer one starts with.
        status(unsafe { ffi::ibv_query_port(self.context(), port, (&raw mut raw).cast()) })?;
        let indexes = (0..=u8::MAX).take(raw.gid_tbl_len.max(0) as usize);
        Ok(PortState {
            active: raw.state == ffi::ibv_port_state::IBV_PORT_ACTIVE,
            lid: raw.lid,
            lid_bits: raw.lmc.min(7),
            mtu: Mtu::from_code(raw.active_mtu as u8).unwrap_or(Mtu(1)),
            max_message: raw.max_msg_sz,
            megabits_per_second: megabits_per_second(raw.active_width, raw.active_speed),
            needs_global_header: raw.flags & GLOBAL_HEADER_REQUIRED != 0,
            gids: self.gids(port, indexes),
            partitions: raw.pkey_tbl_len,
        })
    }

    fn gids(&self, port: u8, indexes: impl Iterator<Item = u8>) -> Vec<(u8, Gid)> {
        // The kernel fills a table from the front, and a query for each of 1,024 entries is slow.
        const LONGEST_GAP: u8 = 16;
        let mut gids: Vec<(u8, Gid)> = Vec::new();
        for index in indexes {
            if index - gids.last().map_or(0, |last| last.0) > LONGEST_GAP {
                break;
            }
            gids.extend(self.gid(port, index).map(|gid| (index, gid)));
        }
        gids
    }

    /// One entry of a port's GID table, if it is set.
    pub fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut entry = ffi::ibv_gid_entry::default();
        let (context, size) = (self.context(), size_of_val(&entry));
        // SAFETY: the entry has the size given, and any bytes are a GID.
        let raw = unsafe {
            status(ffi::_ibv_query_gid_ex(context, port.into(), index.into(), &mut entry, 0, size))
                .ok()?;
            entry.gid.raw
        };
        let kind = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
        let kind = *kind.get(entry.gid_type as usize)?;
        (raw[8..] != [0; 8]).then_some(Gid { kind, raw })
    }

    /// The index of a partition in a port's table. The membership bit is not compared.
    pub fn partition_index(&self, port: u8, state: &PortState, key: u16) -> Option<u16> {
        (0..state.partitions).find(|&index| {
            let mut found = 0;
            // SAFETY: the call writes only `found`.
            let code =
                unsafe { ffi::ibv_query_pkey(self.context(), port, index.into(), &mut found) };
            code == 0 && found != 0 && (u16::from_be(found) ^ key) & 0x7fff == 0
        })
    }
}

/// Width and speed are each coded as one bit.
fn megabits_per_second(width: u8, speed: u8) -> u32 {
    let lanes = [1, 4, 8, 12, 2].get(width.trailing_zeros() as usize).unwrap_or(&1);
    let speeds = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    lanes * speeds.get(speed.trailing_zeros() as usize).unwrap_or(&2_500)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_read_as_infiniband_defines_them() {
        assert_eq!([100, 1500, 9000].map(|bytes| Mtu::at_most(bytes).bytes()), [256, 1024, 4096]);
        assert_eq!(Mtu::at_most(2048).code(), 4);
        assert_eq!(megabits_per_second(2, 32), 100_000, "4X EDR");
        assert_eq!(megabits_per_second(16, 64), 100_000, "2X HDR");
    }
}
