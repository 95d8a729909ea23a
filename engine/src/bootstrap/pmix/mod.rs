//! The store of a PMIx launcher: Open MPI's `mpirun`, or `srun --mpi=pmix`.

mod library;
mod worker;

use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use self::library::{Client, RANK_WILDCARD, Status};
use self::worker::{Worker, wait};
use super::store::{CHUNK_MAX_BYTES, ROLL_CALL_TIME, Store};
use super::{BootstrapError, MissingRanks, Place, RANKS_MAX, deadline_after, hex};

/// How long an aborting rank waits for the launcher to take note.
const ABORT_WAIT: Duration = Duration::from_secs(5);

/// The name under which rank 0 stores [`Pmix::program`].
const PROGRAM: &str = "program";

/// The name of the mark that a rank commits before a fence, for the roll call, and its two values.
const MARK: &str = "fence";
const WAITING: &str = "waiting";
const PASSED: &str = "passed";

/// A session with the launcher.
pub(super) struct Pmix {
    client: Client,
    worker: Worker,
    size: u32,
    timeout: Duration,
    /// How many fences have completed.
    fences: u32,
    /// A random word in the name of every value that is stored after the first fence.
    ///
    /// The store still holds what earlier programs of the launch put there. The first get from a rank
    /// copies all of that into the library's cache, which a later fence does not refresh.
    program: String,
}

impl Pmix {
    /// Connects to the launcher, which says where in the job this process is.
    pub(super) fn connect(timeout: Duration) -> Result<(Self, Place), BootstrapError> {
        // The library has one connection and one cache for the whole process.
        static JOINED: AtomicBool = AtomicBool::new(false);
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(failure("a launched process can join its job only once".into()));
        }
        let mut worker = Worker::start().map_err(BootstrapError::Resources)?;
        let client = worker
            .call(timeout, Client::connect)
            .ok_or_else(|| overdue("connecting", timeout))?
            .map_err(failure)?;
        let mut session =
            Self { client, worker, size: 0, timeout, fences: 0, program: String::new() };
        let rank = client.rank();
        let size = session.call("reading the job's size", |client| {
            client.number(RANK_WILDCARD, c"pmix.job.size")
        })?;
        if rank >= size || size > RANKS_MAX {
            return Err(failure(format!("it calls this process rank {rank} of {size}")));
        }
        session.size = size;
        let local_rank = session.call("reading the local rank", move |client| {
            Ok(client.number(rank, c"pmix.lrank").ok())
        })?;
        if rank == 0 {
            session.put(PROGRAM, &hex(&crate::key::random::<8>()))?;
        }
        Ok((session, Place { rank, size, local_rank }))
    }

    /// Makes a blocking call, and waits `job.timeout` for it.
    fn call<T: Send + 'static>(
        &mut self,
        doing: &str,
        call: impl FnOnce(Client) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, BootstrapError> {
        let client = self.client;
        let result = self.worker.call(self.timeout, move || call(client));
        result.ok_or_else(|| overdue(doing, self.timeout))?.map_err(refusal(&client, doing))
    }

    /// The key of a value that is stored once `fences` fences have completed.
    fn key(&self, name: &str, fences: u32) -> Result<CString, BootstrapError> {
        match fences {
            0 => c_string(&format!("tickwire.{name}")),
            _ => c_string(&format!("tickwire.{}.{name}", self.program)),
        }
    }

    fn store(&mut self, key: CString, value: &str) -> Result<(), BootstrapError> {
        let value = c_string(value)?;
        self.call("storing a value", move |client| client.put(&key, &value))
    }

    /// Waits for every rank to commit.
    fn collect(&mut self) -> Result<(), BootstrapError> {
        self.call("committing", |client| client.commit())?;
        let (sender, done) = channel();
        self.client.start_fence(sender);
        let outcome = wait(&done, self.timeout);
        if outcome == Some(Ok(())) {
            return Ok(());
        }
        let missing = self.call_roll()?;
        // The last rank may have arrived during the roll call.
        match outcome.or_else(|| done.try_recv().ok()) {
            Some(Ok(())) => Ok(()),
            Some(Err(status)) => {
                Err(refusal(&self.client, &format!("waiting for {missing}"))(status))
            }
            None => Err(BootstrapError::Timeout { timeout: self.timeout, missing }),
        }
    }

    /// Asks for each rank's mark. One that is absent never answers, or still has an earlier program's.
    fn call_roll(&self) -> Result<MissingRanks, BootstrapError> {
        let (sender, answers) = channel();
        let key = self.key(MARK, self.fences)?;
        (0..self.size).for_each(|rank| self.client.start_get(rank, key.clone(), sender.clone()));
        // With our own sender gone, the loop below ends as soon as every rank has answered.
        drop(sender);
        let mut present = vec![false; self.size as usize];
        let deadline = deadline_after(ROLL_CALL_TIME);
        while let Ok((rank, mark)) =
            answers.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            present[rank as usize] = mark.as_deref() == Ok(WAITING);
        }
        Ok((0..self.size).filter(|&rank| !present[rank as usize]).collect())
    }
}

impl Store for Pmix {
    const PROTOCOL: &'static str = "PMIx";

    fn value_max_bytes(&self) -> usize {
        CHUNK_MAX_BYTES
    }

    fn put(&mut self, name: &str, value: &str) -> Result<(), BootstrapError> {
        self.store(self.key(name, self.fences)?, value)
    }

    fn fence(&mut self) -> Result<(), BootstrapError> {
        self.put(MARK, WAITING)?;
        self.collect()?;
        self.fences += 1;
        if self.fences == 1 {
            self.program = self.get(0, PROGRAM)?;
            // The next program's first roll call will ask for this mark. The next fence commits it.
            self.store(self.key(MARK, 0)?, PASSED)?;
        }
        Ok(())
    }

    fn get(&mut self, rank: u32, name: &str) -> Result<String, BootstrapError> {
        let (sender, answer) = channel();
        self.client.start_get(rank, self.key(name, self.fences.saturating_sub(1))?, sender);
        let doing = format!("fetching {name} of rank {rank}");
        let (_, value) =
            wait(&answer, self.timeout).ok_or_else(|| overdue(&doing, self.timeout))?;
        value.map_err(refusal(&self.client, &doing))
    }

    fn abort(&mut self, code: u8) {
        let client = self.client;
        self.worker.call(ABORT_WAIT, move || client.abort(code));
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        self.call("finalizing", |client| client.finalize())
    }
}

fn overdue(doing: &str, timeout: Duration) -> BootstrapError {
    failure(format!(
        "{doing} took over {timeout:?} (job.timeout): is the launcher stopped or overloaded?"
    ))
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
