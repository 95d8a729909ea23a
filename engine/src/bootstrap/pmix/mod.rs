//! The store of a PMIx launcher: Open MPI's `mpirun`, or `srun --mpi=pmix`.

mod library;

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use self::library::{Client, RANK_WILDCARD, Status};
use super::store::{ROLL_CALL_TIME, Store};
use super::{BootstrapError, MissingRanks, Place, RANKS_MAX, deadline_after};

/// A session with the launcher.
pub(super) struct Pmix {
    client: Client,
    size: u32,
    timeout: Duration,
    fences: u32,
}

impl Pmix {
    /// Connects to the launcher, which says where in the job this process is.
    pub(super) fn connect(timeout: Duration) -> Result<(Self, Place), BootstrapError> {
        // A second session would read the first one's addresses from the store.
        static JOINED: AtomicBool = AtomicBool::new(false);
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(failure("a launched process can join its job only once".into()));
        }
        let client = Client::connect().map_err(failure)?;
        let rank = client.rank();
        let size = client
            .number(RANK_WILDCARD, c"pmix.job.size")
            .map_err(refusal(&client, "reading the job's size"))?;
        if rank >= size || size > RANKS_MAX {
            return Err(failure(format!("it calls this process rank {rank} of {size}")));
        }
        let local_rank = client.number(rank, c"pmix.lrank").ok();
        Ok((Self { client, size, timeout, fences: 0 }, Place { rank, size, local_rank }))
    }

    fn roll_name(&self) -> String {
        format!("fence{}", self.fences)
    }

    /// Asks for the mark that each rank commits before a fence. Those that are absent never answer.
    fn call_roll(&self) -> Result<MissingRanks, BootstrapError> {
        let (sender, answers) = channel();
        let key = key(&self.roll_name())?;
        (0..self.size).for_each(|rank| self.client.start_get(rank, key.clone(), sender.clone()));
        drop(sender);
        let mut present = vec![false; self.size as usize];
        let deadline = deadline_after(ROLL_CALL_TIME);
        while let Ok((rank, mark)) =
            answers.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            present[rank as usize] = mark.is_ok();
        }
        Ok((0..self.size).filter(|&rank| !present[rank as usize]).collect())
    }
}

impl Store for Pmix {
    const PROTOCOL: &'static str = "PMIx";

    fn put(&mut self, name: &str, value: &str) -> Result<(), BootstrapError> {
        self.client
            .put(&key(name)?, &c_string(value)?)
            .map_err(refusal(&self.client, "storing a value"))
    }

    fn fence(&mut self) -> Result<(), BootstrapError> {
        self.fences += 1;
        self.put(&self.roll_name(), "here")?;
        self.client.commit().map_err(refusal(&self.client, "committing"))?;
        let (sender, done) = channel();
        self.client.start_fence(sender);
        let outcome = done.recv_timeout(self.timeout).ok();
        if outcome == Some(Ok(())) {
            return Ok(());
        }
        let missing = self.call_roll()?;
        match outcome.or_else(|| done.try_recv().ok()) {
            Some(Ok(())) => Ok(()),
            Some(Err(status)) => {
                Err(refusal(&self.client, &format!("waiting for {missing}"))(status))
            }
            None => Err(BootstrapError::Timeout { timeout: self.timeout, missing }),
        }
    }

    fn get(&mut self, rank: u32, name: &str) -> Result<String, BootstrapError> {
        let (sender, answer) = channel();
        self.client.start_get(rank, key(name)?, sender);
        let doing = format!("fetching {name} of rank {rank}");
        match answer.recv_timeout(self.timeout) {
            Ok((_, value)) => value.map_err(refusal(&self.client, &doing)),
            Err(_) => Err(failure(format!("{doing} took over {:?} (job.timeout)", self.timeout))),
        }
    }

    fn abort(&mut self, code: u8) {
        self.client.abort(code);
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        self.client.finalize().map_err(refusal(&self.client, "finalizing"))
    }
}

fn key(name: &str) -> Result<CString, BootstrapError> {
    c_string(&format!("tickwire.{name}"))
}

fn c_string(text: &str) -> Result<CString, BootstrapError> {
    CString::new(text).map_err(|_| BootstrapError::UnfitAddress)
}

fn failure(problem: String) -> BootstrapError {
    BootstrapError::Launcher { protocol: Pmix::PROTOCOL, problem }
}

fn refusal(client: &Client, doing: &str) -> impl FnOnce(Status) -> BootstrapError {
    move |status| failure(format!("{doing} failed: {}", client.describe(status)))
}
