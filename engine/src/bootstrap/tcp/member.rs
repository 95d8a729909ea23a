//! A rank's side of meeting at rank 0's `host:port`.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::Endpoint;
use super::caller::{Callee, Caller, Setback, out_of_turn};
use super::gate;
use super::root::Root;
use super::wire::{Message, Purpose};
use crate::bootstrap::{BootstrapError, Meeting, Place, deadline_after, exit_at_once};
use crate::housekeeping::{Housekeeper, Next, Port, Service};
use crate::key::JobKey;
use crate::shortage::descriptor_limit;

/// The fewest descriptors that rank 0 has besides its callers': its engine's, and the meeting's own.
const OTHER_DESCRIPTORS: u64 = 14;

/// How long rank 0 has to answer a rank that is giving up or aborting.
const LAST_WORD_TIME: Duration = Duration::from_secs(5);

pub(in crate::bootstrap) struct Member {
    place: Place,
    root: Callee,
    /// Every rank's, so that nothing is needed of rank 0 later.
    addresses: Vec<String>,
    joined: Option<Joined>,
}

/// What stays of the meeting while the job runs, to carry an abort.
struct Joined {
    _housekeeper: Housekeeper,
    root: Caller,
    /// Disconnects when rank 0 does.
    root_gone: Receiver<()>,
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
        Ok(Self { place, root, addresses: Vec::new(), joined: None })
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
        gate::open(housekeeper, listener, self.root.key.clone(), Root::new(self.place.size))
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
        root.send(&Message::Join { rank, size, address: address.to_owned() })?;
        let mut addresses = Vec::new();
        while addresses.len() < size as usize {
            let message = match root.receive(deadline)? {
                Some(message) => message,
                None => {
                    root.send(&Message::Expired)?;
                    deadline = deadline_after(LAST_WORD_TIME);
                    root.expect(deadline)?
                }
            };
            let refusal = match message {
                Message::Address(address) => {
                    addresses.push(address);
                    continue;
                }
                Message::Missing(missing) => {
                    BootstrapError::Timeout { timeout: self.root.timeout, missing }
                }
                Message::DuplicateRank => BootstrapError::DuplicateRank { rank },
                Message::SizeMismatch { size: theirs } => {
                    BootstrapError::SizeMismatch { ours: size, theirs }
                }
                Message::Abort { rank, code } => obey_abort(rank, code),
                _ => return Err(out_of_turn()),
            };
            return Err(Setback::Final(refusal));
        }
        // If rank 0 has gone already, it no longer waits for this.
        let _ = root.send(&Message::Received);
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
        let joined = AbortWatch::start(housekeeper, root, self.place.rank);
        self.joined = Some(joined.map_err(BootstrapError::Resources)?);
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
        if let Some(joined) = &self.joined
            && joined.root.send(&Message::Abort { rank: self.place.rank, code }).is_ok()
        {
            // Rank 0 must not exit before it has told the others. Its echo ends this wait, and the process.
            let _ = joined.root_gone.recv_timeout(LAST_WORD_TIME);
        }
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        self.joined = None;
        Ok(())
    }
}

/// Ends this process when another rank aborts the job, as a launcher would.
struct AbortWatch {
    port: Port,
    root: Caller,
    own_rank: u32,
    _root_present: Sender<()>,
}

impl AbortWatch {
    fn start(housekeeper: Housekeeper, root: Caller, own_rank: u32) -> io::Result<Joined> {
        let (port, sender) = (housekeeper.port(), root.sender()?);
        let (root_present, root_gone) = channel();
        port.watch(&root, 0, EventFlags::IN)?;
        port.serve(Self { port: port.clone(), root, own_rank, _root_present: root_present });
        Ok(Joined { _housekeeper: housekeeper, root: sender, root_gone })
    }
}

impl Service for AbortWatch {
    fn run(&mut self, _: &[u32]) -> Next {
        match self.root.receive(Instant::now()) {
            Ok(None) => Next::Idle,
            Ok(Some(Message::Abort { rank, code })) if rank == self.own_rank => exit_at_once(code),
            Ok(Some(Message::Abort { rank, code })) => obey_abort(rank, code),
            _ => {
                self.port.unwatch(&self.root);
                Next::Done
            }
        }
    }
}

fn obey_abort(rank: u32, code: u8) -> ! {
    let _ = io::stderr().write_all(
        format!("tickwire: rank {rank} aborted the job with status {code}\n").as_bytes(),
    );
    exit_at_once(code)
}
