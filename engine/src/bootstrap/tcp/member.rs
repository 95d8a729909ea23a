//! A rank's side of meeting at rank 0's `host:port`.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use super::Endpoint;
use super::caller::{Callee, Caller, Purpose, Setback, out_of_turn};
use super::listener::{Host, serve};
use super::root::Root;
use super::watch::{LAST_WORD_TIME, Watch, obey_abort};
use super::wire::Message;
use crate::bootstrap::{BootstrapError, Meeting, MissingRanks, Place, deadline_after};
use crate::housekeeping::Housekeeper;
use crate::key::JobKey;
use crate::shortage::descriptor_limit;

/// The fewest descriptors that rank 0 has besides its callers': its engine's, and the meeting's own.
const OTHER_DESCRIPTORS: u64 = 16;

pub(in crate::bootstrap) struct Member {
    place: Place,
    root: Callee,
    /// Every rank's, so that nothing is needed of rank 0 later.
    addresses: Vec<String>,
    watch: Option<Watch>,
}

impl Member {
    pub(in crate::bootstrap) fn new(
        place: Place,
        root: &str,
        key: &str,
        timeout: Duration,
    ) -> Result<Self, BootstrapError> {
        let root = Callee {
            endpoint: Endpoint::parse(root)?,
            purpose: Purpose::Root,
            key: JobKey::new(key.as_bytes()),
            timeout,
        };
        Ok(Self { place, root, addresses: Vec::new(), watch: None })
    }

    /// Starts rank 0's service, and from then on calls it by an address that is sure to be local.
    fn open_root(&mut self, housekeeper: &Housekeeper) -> Result<(), BootstrapError> {
        let (size, limit) = (self.place.size, descriptor_limit());
        if u64::from(size) + OTHER_DESCRIPTORS > limit {
            return Err(BootstrapError::TooManyRanks { size, limit });
        }
        let listener = self.root.endpoint.listen_as_root()?;
        let cannot_listen = |source| self.root.endpoint.cannot_listen(source);
        let mut local = listener.local_addr().map_err(cannot_listen)?;
        serve(housekeeper, listener, self.root.key.clone(), Host::Root(Root::new(size)))
            .map_err(cannot_listen)?;
        if local.ip().is_unspecified() {
            local.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
        }
        self.root.endpoint = local.into();
        Ok(())
    }

    fn join(
        &self,
        root: &mut Caller,
        address: &str,
        mut deadline: Instant,
    ) -> Result<Vec<String>, Setback> {
        let Place { rank, size, .. } = self.place;
        root.send(&Message::Join { rank, size, address: address.to_owned() });
        let mut addresses = Vec::new();
        while addresses.len() < size as usize {
            let message = match root.receive(deadline)? {
                Some(message) => message,
                None => {
                    root.send(&Message::Expired);
                    deadline = deadline_after(LAST_WORD_TIME);
                    root.expect(deadline)?
                }
            };
            let refusal = match message {
                Message::Address(address) => {
                    addresses.push(address);
                    continue;
                }
                Message::Missing { mut named, count } => {
                    named.truncate(MissingRanks::NAMED_MAX);
                    let missing = MissingRanks::new(named, count);
                    BootstrapError::Timeout { timeout: self.root.timeout, missing }
                }
                Message::DuplicateRank => BootstrapError::DuplicateRank { rank },
                Message::SizeMismatch { size: theirs } => {
                    BootstrapError::SizeMismatch { ours: size, theirs }
                }
                Message::Abort { rank, code } => obey_abort(rank, code),
                // Rank 0 gets the table last, so it may hear first that a quicker rank has failed.
                Message::Failed { rank, status } => BootstrapError::RankFailed { rank, status },
                _ => return Err(out_of_turn()),
            };
            return Err(Setback::Final(refusal));
        }
        root.send(&Message::Received);
        Ok(addresses)
    }
}

impl Meeting for Member {
    fn exchange(&mut self, address: &str) -> Result<(), BootstrapError> {
        let housekeeper = Housekeeper::start().map_err(BootstrapError::Resources)?;
        if self.place.rank == 0 {
            self.open_root(&housekeeper)?;
        }
        let (addresses, root) = self
            .root
            .call(|mut root, deadline| Ok((self.join(&mut root, address, deadline)?, root)))?;
        self.addresses = addresses;
        let watch = Watch::start(housekeeper, root, self.place.rank);
        self.watch = Some(watch.map_err(BootstrapError::Resources)?);
        Ok(())
    }

    fn address(&mut self, rank: u32) -> Result<String, BootstrapError> {
        let rank = rank as usize;
        self.addresses
            .get(rank)
            .cloned()
            .ok_or(BootstrapError::NoSuchRank { rank, size: self.place.size })
    }

    fn abort(&mut self, code: u8) {
        if let Some(watch) = &self.watch {
            watch.abort(code);
        }
    }

    fn fail(&mut self, status: u8) {
        if let Some(watch) = self.watch.take() {
            watch.fail(status);
        }
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        self.watch = None;
        Ok(())
    }
}
