//! Starts the ranks of a job on this host and sees them out: for `run`, `bench` and `check`.

mod cores;
mod process;
mod supervisor;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::process::{ChildStdin, Command, ExitCode, Stdio};

use tickwire::Config;
use tickwire_engine::bootstrap::{self, ReservedPort};
use tickwire_engine::config::Resolve;

use self::cores::Cores;
use self::process::{Reaper, Signals};
use self::supervisor::Supervisor;
use crate::Outcome;

/// A job to start. A command that is its own rank program does
/// `if !bootstrap::is_launched() { return Launch::this_command(ranks)?.run(); }`.
pub struct Launch {
    pub ranks: u32,
    pub cores_per_rank: NonZeroUsize,
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// Variables to add to each rank's environment.
    pub environment: Vec<(OsString, OsString)>,
    /// Whether rank 0 gets our standard input. The other ranks never do.
    pub pass_input: bool,
}

impl Launch {
    /// This very command line, once for each rank, on a core each.
    pub fn this_command(ranks: u32) -> io::Result<Self> {
        Ok(Self {
            ranks,
            cores_per_rank: NonZeroUsize::MIN,
            program: std::env::current_exe()?.into(),
            arguments: std::env::args_os().skip(1).collect(),
            environment: Vec::new(),
            pass_input: false,
        })
    }

    /// Runs the job to its end. The exit code is that of the first rank to fail, or 128 plus the signal
    /// that ended it.
    ///
    /// Call it on the main thread while there is no other, which would take the signals meant for the ranks.
    pub fn run(&self) -> Outcome {
        let cores = Cores::allowed(self.cores_per_rank)?;
        let settings = Config::load()?.resolve()?;
        let key = settings
            .job
            .key
            .as_ref()
            .map_or_else(bootstrap::random_key, |key| key.expose().to_owned());
        let signals = Signals::intercept()?;
        // The reaper knows process groups by number, so it is dropped before the supervisor frees the numbers.
        let mut supervisor = Supervisor::default();
        let reaper = Reaper::start(self.ranks)?;
        let root = ReservedPort::new().map_err(|error| {
            format!("cannot reserve a loopback port for the ranks to meet on: {error}")
        })?;
        for rank in 0..self.ranks {
            let mut command = Command::new(&self.program);
            command
                .args(&self.arguments)
                .env(bootstrap::RANK_VARIABLE, rank.to_string())
                .env(bootstrap::SIZE_VARIABLE, self.ranks.to_string())
                .env(bootstrap::ROOT_VARIABLE, root.address().to_string())
                .env("TICKWIRE_JOB_KEY", &key)
                .envs(self.environment.iter().cloned())
                .stdin(self.input_of(rank));
            let mut child = process::spawn(command, cores.of_rank(rank), &signals, &reaper)
                .map_err(|error| {
                    format!("cannot start {:?} as rank {rank}: {error}", self.program)
                })?;
            if let Some(input) = child.stdin.take() {
                relay_input(input);
            }
            supervisor.adopt(child);
        }
        Ok(ExitCode::from(supervisor.see_out(&signals)?))
    }

    /// A rank is in a process group of its own, from which reading a terminal would stop it.
    fn input_of(&self, rank: u32) -> Stdio {
        match (self.pass_input && rank == 0, io::stdin().is_terminal()) {
            (false, _) => Stdio::null(),
            (true, false) => Stdio::inherit(),
            (true, true) => Stdio::piped(),
        }
    }
}

fn relay_input(mut rank_zero: ChildStdin) {
    std::thread::spawn(move || io::copy(&mut io::stdin(), &mut rank_zero));
}
