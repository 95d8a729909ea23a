//! Why ranks, or a client and its server, could not meet.

use std::fmt;
use std::io;
use std::time::Duration;

use tickwire_components::error::Error;

use crate::shortage::{Shortage, SystemError};

/// Why ranks, or a client and its server, could not meet.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BootstrapError {
    /// A variable that describes the job is absent or makes no sense.
    #[error("{variable} {problem}")]
    Environment {
        /// The variable's name.
        variable: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// The process is one of several tasks, but its launcher offers them no way to find each other.
    #[error(
        "this process is one of {tasks} tasks (says {variable}) that have no way to meet: {remedy}"
    )]
    NoWayToMeet {
        /// The variable that gave the count.
        variable: &'static str,
        /// How many tasks were started.
        tasks: u32,
        /// How to start the job instead.
        remedy: &'static str,
    },
    /// Ranks that meet without a launcher have nobody to hand them a key.
    #[error(
        "TICKWIRE_RANK is set but there is no job key: give every rank the same secret in TICKWIRE_JOB_KEY"
    )]
    KeyRequired,
    /// The other end holds a different job key.
    #[error(
        "{with} has a different job key: set job.key (TICKWIRE_JOB_KEY) to the same value on both"
    )]
    WrongKey {
        /// The other end.
        with: String,
    },
    /// Another live process has joined under the same rank.
    #[error(
        "another process has already joined the job as rank {rank}: each needs a TICKWIRE_RANK of its own"
    )]
    DuplicateRank {
        /// The rank claimed twice.
        rank: u32,
    },
    /// This rank and rank 0 disagree about the number of ranks.
    #[error("TICKWIRE_SIZE is {ours} here but {theirs} on rank 0")]
    SizeMismatch {
        /// The size given to this process.
        ours: u32,
        /// The size given to rank 0.
        theirs: u32,
    },
    /// Another rank failed before this one had finished starting.
    #[error("rank {rank} exited with status {status}, which ends the job")]
    RankFailed {
        /// The rank that failed.
        rank: u32,
        /// Its exit status.
        status: u8,
    },
    /// Not every rank arrived in time.
    #[error("timed out after {timeout:?} (job.timeout) waiting for {missing}")]
    Timeout {
        /// How long this rank waited.
        timeout: Duration,
        /// Who did not arrive.
        missing: MissingRanks,
    },
    /// Nothing of Tickwire's answered at a `host:port`.
    #[error("no answer from {what} at {endpoint} within {timeout:?} (job.timeout): {source}")]
    Unreachable {
        /// Who was expected there.
        what: &'static str,
        /// The `host:port`.
        endpoint: String,
        /// How long this process kept trying.
        timeout: Duration,
        /// What the last attempt met.
        source: io::Error,
    },
    /// A `host:port` is malformed, or something unexpected answers there.
    #[error("{endpoint:?} {problem}")]
    Endpoint {
        /// The `host:port`.
        endpoint: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A `host:port` could not be listened on.
    #[error("cannot listen on {endpoint}: {source}")]
    Listen {
        /// The `host:port`.
        endpoint: String,
        /// The system's reason.
        source: io::Error,
    },
    /// The process has run out of threads or descriptors.
    #[error("cannot start the thread that watches over the job: {0}")]
    Resources(io::Error),
    /// Rank 0 could never hold a connection from every rank.
    #[error(
        "rank 0 needs a descriptor for each of {size} ranks, and may have only {limit} in all: raise `ulimit -n`"
    )]
    TooManyRanks {
        /// The number of ranks.
        size: u32,
        /// The process's limit on descriptors.
        limit: u64,
    },
    /// The launcher refused a request, went away or broke its protocol.
    #[error("{protocol} launcher: {problem}")]
    Launcher {
        /// `PMI-1` or `PMIx`.
        protocol: &'static str,
        /// What happened.
        problem: String,
    },
    /// An earlier program of the same rank has used up the one session that PMI-1 offers.
    #[error(
        "{evidence}: PMI-1 serves only one program for each rank of a launch, and an earlier one seems to have run here. Start each program with its own `mpiexec` or `srun`, or use a PMIx launcher or `tickwire run`"
    )]
    SecondProgram {
        /// What shows it.
        evidence: &'static str,
    },
    /// A forked child tried to speak to the launcher in its parent's place.
    #[error("a forked child cannot use its parent's job: use the job in the parent only")]
    Forked,
    /// The launcher has been told that this rank is done.
    #[error("this rank has left its job: the process is exiting")]
    Finalized,
    /// An address is too long, or holds characters that launchers cannot carry.
    #[error("an address must be 1 to {} bytes of URL-safe ASCII", super::ADDRESS_MAX_BYTES)]
    UnfitAddress,
    /// A rank outside the job was asked for.
    #[error("there is no rank {rank} in a job of {size}")]
    NoSuchRank {
        /// The rank asked for.
        rank: usize,
        /// The number of ranks.
        size: u32,
    },
}

#[doc(hidden)]
impl From<BootstrapError> for Error {
    fn from(error: BootstrapError) -> Self {
        use BootstrapError::*;
        match error {
            Environment { .. }
            | NoWayToMeet { .. }
            | KeyRequired
            | WrongKey { .. }
            | DuplicateRank { .. }
            | SecondProgram { .. }
            | SizeMismatch { .. } => Self::Config(error.to_string().into()),
            // An error with no number of its own has said its remedy already.
            Unreachable { ref source, .. } | Listen { ref source, .. } | Resources(ref source)
                if source.raw_os_error().is_some() =>
            {
                SystemError::new(&error).because_of(Shortage::of(source)).into()
            }
            _ => Self::System(error.to_string().into()),
        }
    }
}

/// The ranks that did not arrive, as far as the launcher can tell.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MissingRanks {
    named: Vec<u32>,
    count: u32,
    /// How many more may be missing, since there was no time to ask after them.
    unchecked: u32,
}

impl MissingRanks {
    /// How many ranks a message names before it only counts.
    pub(super) const NAMED_MAX: usize = 16;

    pub(crate) fn new(named: Vec<u32>, count: u32) -> Self {
        Self { named, count, unchecked: 0 }
    }

    /// Marks the list as leaving out `unchecked` ranks, of which nothing is known.
    pub(super) fn with_unchecked(self, unchecked: u32) -> Self {
        Self { unchecked, ..self }
    }

    /// The first few missing ranks. Empty if the launcher cannot tell.
    pub fn named(&self) -> &[u32] {
        &self.named
    }

    /// How many ranks are known to be missing.
    pub fn count(&self) -> u32 {
        self.count
    }
}

impl FromIterator<u32> for MissingRanks {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut ranks = ranks.into_iter();
        let named: Vec<u32> = ranks.by_ref().take(Self::NAMED_MAX).collect();
        let count = (named.len() + ranks.count()) as u32;
        Self::new(named, count)
    }
}

impl fmt::Display for MissingRanks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.named.iter().map(u32::to_string).collect();
        match (names.as_slice(), self.count.saturating_sub(names.len() as u32)) {
            ([], _) => {
                return write!(out, "the other ranks; the launcher cannot say which are missing");
            }
            ([only], 0) => write!(out, "rank {only}"),
            (_, 0) => write!(out, "ranks {}", names.join(", ")),
            (_, more) => write!(out, "ranks {} and {more} more", names.join(", ")),
        }?;
        match self.unchecked {
            0 => Ok(()),
            unchecked => write!(
                out,
                ", and perhaps for some of the last {unchecked} ranks, which the launcher had no time to look up"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_of_missing_ranks_is_cut_short() {
        assert_eq!(MissingRanks::from_iter([3]).to_string(), "rank 3");
        assert_eq!(MissingRanks::from_iter([3, 5]).to_string(), "ranks 3, 5");
        assert!(MissingRanks::from_iter(0..100).to_string().ends_with("14, 15 and 84 more"));
    }
}
