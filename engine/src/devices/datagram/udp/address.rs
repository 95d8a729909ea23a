//! The `udp` section of an address, and the paths between two of them.

use std::net::{IpAddr, SocketAddr};

use tickwire_components::ids::Identity;
use tickwire_components::link::PathId;

use crate::net::IpNet;

/// The most addresses that an engine listens on. Their section fits in 255 bytes.
pub const MAX_BINDINGS: usize = 10;

/// The most pairs of addresses that are tried when none shares a subnet.
const MAX_ROUTED_PATHS: usize = 8;

/// One address that an engine listens on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// Addresses with the same number, which is below 128, are on the same interface.
    pub interface: u8,
    pub network: IpNet,
    pub data_port: u16,
    pub control_port: u16,
}

impl Binding {
    pub fn data(&self) -> SocketAddr {
        SocketAddr::new(self.network.addr(), self.data_port)
    }

    pub fn control(&self) -> SocketAddr {
        SocketAddr::new(self.network.addr(), self.control_port)
    }

    fn is_loopback(&self) -> bool {
        self.network.addr().is_loopback()
    }

    fn has_family_of(&self, other: &Binding) -> bool {
        self.network.addr().is_ipv4() == other.network.addr().is_ipv4()
    }
}

/// Where an engine listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    /// Tells network namespaces and hosts apart, and so says whose loopback an address is.
    pub stack: u32,
    /// Best first.
    pub bindings: Vec<Binding>,
}

impl Section {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.stack.to_le_bytes().to_vec();
        for binding in &self.bindings {
            let address = binding.network.addr();
            bytes.push(binding.interface << 1 | u8::from(address.is_ipv6()));
            bytes.push(binding.network.prefix_len());
            bytes.extend([binding.data_port, binding.control_port].map(u16::to_le_bytes).concat());
            match address {
                IpAddr::V4(address) => bytes.extend(address.octets()),
                IpAddr::V6(address) => bytes.extend(address.octets()),
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (stack, mut rest) = bytes.split_first_chunk()?;
        let mut bindings = Vec::new();
        while !rest.is_empty() && bindings.len() < MAX_BINDINGS {
            let (&[tag, prefix, data_low, data_high, control_low, control_high], after) =
                rest.split_first_chunk()?;
            let address;
            (address, rest) = if tag & 1 == 0 {
                after.split_first_chunk::<4>().map(|(octets, rest)| ((*octets).into(), rest))?
            } else {
                after.split_first_chunk::<16>().map(|(octets, rest)| ((*octets).into(), rest))?
            };
            bindings.push(Binding {
                interface: tag >> 1,
                network: IpNet::new(address, prefix).ok()?,
                data_port: u16::from_le_bytes([data_low, data_high]),
                control_port: u16::from_le_bytes([control_low, control_high]),
            });
        }
        rest.is_empty().then_some(Self { stack: u32::from_le_bytes(*stack), bindings })
    }

    fn has(&self, address: IpAddr) -> bool {
        self.bindings.iter().any(|binding| binding.network.addr() == address)
    }

    /// Hosts cloned from one snapshot have the same `stack`, but not the same outer addresses.
    fn shares_stack(&self, other: &Section) -> bool {
        let only_loopback = |section: &Section| section.bindings.iter().all(Binding::is_loopback);
        let shared = |ours: &Binding| !ours.is_loopback() && other.has(ours.network.addr());
        self.stack == other.stack
            && (only_loopback(self) || only_loopback(other) || self.bindings.iter().any(shared))
    }

    /// The pairs of indices, ours and theirs, that may carry traffic.
    fn pairs(&self, other: &Section) -> Vec<(usize, usize)> {
        let ends = |&(ours, theirs): &(usize, usize)| (self.bindings[ours], other.bindings[theirs]);
        let mut all: Vec<_> = (0..self.bindings.len())
            .flat_map(|ours| (0..other.bindings.len()).map(move |theirs| (ours, theirs)))
            .filter(|&(ours, theirs)| self.bindings[ours].has_family_of(&other.bindings[theirs]))
            .collect();
        if self.shares_stack(other) {
            // Within one stack every pair is the same wire, so one is enough, and loopback is the
            // one that cannot go down.
            let outer_ends = |pair: &_| <[_; 2]>::from(ends(pair)).map(|end| !end.is_loopback());
            let best = all
                .into_iter()
                .min_by_key(|pair| outer_ends(pair).map(u8::from).iter().sum::<u8>());
            return best.into_iter().collect();
        }
        // An address that both hosts have, like that of a container bridge, leads back home.
        all.retain(|pair| {
            let (ours, theirs) = ends(pair);
            let leads_out =
                |end: Binding, from: &Section| !end.is_loopback() && !from.has(end.network.addr());
            leads_out(ours, other) && leads_out(theirs, self)
        });
        // Two addresses of one interface share a cable, so each interface gives at most one rail.
        let mut direct: Vec<(usize, usize)> = Vec::new();
        for pair in &all {
            let (ours, theirs) = ends(pair);
            let taken = direct.iter().map(ends).any(|(our_used, their_used)| {
                our_used.interface == ours.interface || their_used.interface == theirs.interface
            });
            if !taken && ours.network.trunc() == theirs.network.trunc() {
                direct.push(*pair);
            }
        }
        // With no common subnet any pair may be routed. Hosts of a cluster tend to list their
        // interfaces alike, so pairs in like places are tried first.
        all.sort_by_key(|&(ours, theirs)| ours.abs_diff(theirs));
        all.truncate(MAX_ROUTED_PATHS);
        if direct.is_empty() { all } else { direct }
    }
}

/// This engine's section, and its identity, which says which half of a path's number is its own.
#[derive(Clone)]
pub struct LocalAddress {
    pub identity: Identity,
    pub section: Section,
}

impl LocalAddress {
    /// The paths to a peer. Both ends work out the same list.
    pub fn paths(&self, peer: Identity, theirs: &Section) -> Vec<PathId> {
        let ours = &self.section;
        // The choice of pairs is not symmetric, so both ends make it as the lower identity would.
        let pairs = if self.identity < peer { ours.pairs(theirs) } else { theirs.pairs(ours) };
        pairs.into_iter().map(|(low, high)| PathId((low << 8 | high) as u64)).collect()
    }

    /// The index of our end of a path, and the peer's end.
    pub fn ends(&self, peer: Identity, address: &[u8], path: PathId) -> Option<(usize, Binding)> {
        let (low, high) = ((path.0 >> 8) as usize, usize::from(path.0 as u8));
        let (ours, theirs) = if self.identity < peer { (low, high) } else { (high, low) };
        let theirs = *Section::decode(address)?.bindings.get(theirs)?;
        self.section.bindings.get(ours)?.has_family_of(&theirs).then_some((ours, theirs))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Interfaces are separated by commas, and their addresses by spaces.
    fn local(identity: u64, stack: u32, interfaces: &str) -> LocalAddress {
        let mut bindings = Vec::new();
        for (interface, networks) in (0..).zip(interfaces.split(',')) {
            for network in networks.split_whitespace().map(|text| text.parse().unwrap()) {
                bindings.push(Binding { interface, network, data_port: 300, control_port: 400 });
            }
        }
        LocalAddress { identity: Identity(identity), section: Section { stack, bindings } }
    }

    /// The addresses at which the first host reaches the second.
    fn reached(ours: &str, their_stack: u32, theirs: &str) -> String {
        let (ours, theirs) = (local(2, 0, ours), local(1, their_stack, theirs));
        let paths = ours.paths(theirs.identity, &theirs.section);
        assert_eq!(paths, theirs.paths(ours.identity, &ours.section));
        let end = |path| ours.ends(theirs.identity, &theirs.section.encode(), path).unwrap().1;
        let addresses = paths.into_iter().map(|path| end(path).network.addr().to_string());
        addresses.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_pair_of_interfaces_on_a_subnet_is_one_rail() {
        let ours = "10.1.0.1/24 fd01::1/64, fd02::1/64, 10.9.0.1/24, 127.0.0.1/8";
        let theirs = "10.1.0.2/24 fd01::2/64, fd02::2/64, 10.8.0.1/24, 127.0.0.1/8";
        assert_eq!(reached(ours, 1, theirs), "10.1.0.2 fd02::2");
    }

    #[test]
    fn other_subnets_are_tried_but_not_addresses_that_both_hosts_have() {
        let (ours, theirs) =
            ("172.17.0.1/16, 10.1.0.1/24", "172.17.0.1/16, 10.2.0.1/24, 10.3.0.1/24");
        assert_eq!(reached(ours, 1, theirs), "10.2.0.1 10.3.0.1");
    }

    #[test]
    fn loopback_serves_only_within_one_network_stack() {
        let host = "10.1.0.1/24, 127.0.0.1/8 ::1/128";
        assert_eq!(reached(host, 0, host), "127.0.0.1");
        assert_eq!(reached("127.0.0.1/8", 1, host), "");
        assert_eq!(reached("10.1.0.2/24, 127.0.0.1/8", 0, host), "10.1.0.1");
    }

    #[test]
    fn a_damaged_section_gives_no_panic() {
        let ours = local(1, 0, "10.1.0.1/24 fd01::1/64, 127.0.0.1/8");
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..5000 {
            let mut bytes = ours.section.encode();
            let at = random.random_range(0..bytes.len());
            bytes[at] = random.random();
            bytes.truncate(random.random_range(0..2 * bytes.len()));
            let Some(theirs) = Section::decode(&bytes) else { continue };
            for path in ours.paths(Identity(2), &theirs) {
                assert!(ours.ends(Identity(2), &bytes, path).is_some());
            }
            assert!(ours.ends(Identity(2), &bytes, PathId(random.random())).is_none());
        }
    }
}
