//! How the ranks of a job find each other: they agree on a key and exchange their engines' addresses.
//!
//! [`Bootstrap::start`] finds the launcher and settles the key, which an engine needs before it has an
//! address; [`Bootstrap::exchange`] then publishes that address. Addresses are opaque text here.

pub(crate) mod detect;
mod error;
pub(crate) mod nesting;
pub(crate) mod pmi1;
mod pmix;
mod session;
mod socket;
pub(crate) mod store;
pub(crate) mod tcp;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::detect::Launcher;
pub use self::detect::{RANK_VARIABLE, RANKS_MAX, ROOT_VARIABLE, SIZE_VARIABLE, is_launched};
pub use self::error::{BootstrapError, MissingRanks};
pub use self::nesting::{OUTER_LAUNCHER_VARIABLES, RUN_VARIABLE};
use self::session::Session;
pub use self::tcp::{Offer, ReservedPort, look_up};

/// The longest address that can be exchanged.
pub const ADDRESS_MAX_BYTES: usize = 1400;

/// Where a process stands in its job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// Its number, below `size`.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// Its number among the ranks on its host, if the launcher says.
    pub local_rank: Option<u32>,
}

/// One way of exchanging addresses. See the methods of [`Bootstrap`].
pub(crate) trait Meeting: Send {
    fn exchange(&mut self, address: &str) -> Result<(), BootstrapError>;
    fn address(&mut self, rank: u32) -> Result<String, BootstrapError>;
    fn abort(&mut self, code: u8);
    /// This process is exiting with `status`, not 0. Ends the other ranks too, but gives them a moment
    /// in which to fail in their own words.
    fn fail(&mut self, status: u8);
    fn finalize(&mut self) -> Result<(), BootstrapError>;
}

/// This process's membership of a job.
///
/// Until [`finalize`](Self::finalize), the process's exit status decides what the launcher hears: any but
/// 0 ends the job, and 0 after a drop is a success. A forked child's copy tells the launcher nothing.
pub struct Bootstrap {
    place: Place,
    key: String,
    session: Arc<Session>,
}

impl Bootstrap {
    /// Finds the launcher and settles the job key: `key` if given, or else one that rank 0 draws.
    /// Each wait for the other ranks, here and later, ends after `timeout`.
    pub fn start(key: Option<&str>, timeout: Duration) -> Result<Self, BootstrapError> {
        match Launcher::from_env()? {
            Launcher::Alone => {
                let place = Place { rank: 0, size: 1, local_rank: Some(0) };
                let key = key.map_or_else(random_key, str::to_owned);
                Ok(Self { place, key, session: Session::open(Alone::default(), place) })
            }
            Launcher::Variables { place, root } => {
                let key = key.ok_or(BootstrapError::KeyRequired)?;
                Session::finalize_those_left();
                let session = Session::open(tcp::Member::new(place, &root, key, timeout)?, place);
                Ok(Self { place, key: key.to_owned(), session })
            }
            Launcher::Pmi1 { place, descriptor } => {
                Self::through(pmi1::Pmi1::inherit(descriptor, place, timeout)?, place, key)
            }
            Launcher::Pmix => {
                let (store, place) = pmix::Pmix::connect(timeout)?;
                Self::through(store, place, key)
            }
        }
    }

    fn through(
        mut store: impl store::Store + 'static,
        place: Place,
        key: Option<&str>,
    ) -> Result<Self, BootstrapError> {
        let shared = store::share_key(&mut store, place, key);
        // Also after a failure, so that the exit which follows it ends the ranks that wait for this one.
        let session = Session::open(store, place);
        let mut bootstrap = Self { place, key: String::new(), session };
        bootstrap.key = shared?;
        Ok(bootstrap)
    }

    /// Where this process stands in the job.
    pub fn place(&self) -> Place {
        self.place
    }

    /// The job key, the same on every rank.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Publishes this rank's address and waits until every rank has. Called once.
    pub fn exchange(&mut self, address: &str) -> Result<(), BootstrapError> {
        check_address(address)?;
        self.session.with(|meeting| meeting.exchange(address))
    }

    /// Fetches a rank's address, after [`exchange`](Self::exchange). May ask the launcher, and wait for it.
    pub fn address(&self, rank: usize) -> Result<String, BootstrapError> {
        if rank >= self.place.size as usize {
            return Err(BootstrapError::NoSuchRank { rank, size: self.place.size });
        }
        self.session.with(|meeting| meeting.address(rank as u32))
    }

    /// Ends every rank, this one included, with exit status `code`. Zero becomes 1, since launchers
    /// would report it as success. In a forked child it ends only the child.
    pub fn abort(&self, code: u8) -> ! {
        // This returns only if the launcher is not ours to tell: in a forked child, or after
        // `finalize`.
        let _ = self.session.with::<()>(|meeting| abort(meeting, code));
        abort_alone(code)
    }

    /// Tells the launcher that this rank is leaving in good order. Does not wait for the others.
    pub fn finalize(self) -> Result<(), BootstrapError> {
        self.session.finalize()
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        self.session.leave();
    }
}

/// Like [`Bootstrap::abort`], for a process that has no launcher to end the other ranks.
pub fn abort_alone(code: u8) -> ! {
    abort(&mut Alone::default(), code)
}

fn abort(meeting: &mut dyn Meeting, code: u8) -> ! {
    let code = code.max(1);
    // No exit handler runs after this, and the output may say why the rank aborts.
    let _ = std::io::stdout().flush();
    meeting.abort(code);
    exit_at_once(code)
}

/// The meeting of a job of one.
#[derive(Default)]
struct Alone {
    address: String,
}

impl Meeting for Alone {
    fn exchange(&mut self, address: &str) -> Result<(), BootstrapError> {
        address.clone_into(&mut self.address);
        Ok(())
    }

    fn address(&mut self, _: u32) -> Result<String, BootstrapError> {
        Ok(self.address.clone())
    }

    fn abort(&mut self, _: u8) {}

    fn fail(&mut self, _: u8) {}

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        Ok(())
    }
}

/// A fresh job key of 256 random bits, as text.
pub fn random_key() -> String {
    hex(&crate::key::random::<32>())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// PMI-1 has no quoting, so an address may hold nothing that separates its words.
fn check_address(address: &str) -> Result<(), BootstrapError> {
    let fits = (1..=ADDRESS_MAX_BYTES).contains(&address.len())
        && address.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=');
    if fits { Ok(()) } else { Err(BootstrapError::UnfitAddress) }
}

fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout
}

/// Exits as a killed process would: exit handlers are unsafe to run while other threads go on.
fn exit_at_once(code: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}
