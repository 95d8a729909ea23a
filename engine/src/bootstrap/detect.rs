//! Reads from the environment who started this process.

use std::os::fd::RawFd;

use super::nesting::{Lineage, Protocol, ThisProcess, innermost};
use super::{BootstrapError, Place};

/// The variable that gives a process its rank when there is no launcher.
pub const RANK_VARIABLE: &str = "TICKWIRE_RANK";
/// The variable that gives the number of ranks when there is no launcher.
pub const SIZE_VARIABLE: &str = "TICKWIRE_SIZE";
/// The variable that gives rank 0's `host:port` when there is no launcher.
pub const ROOT_VARIABLE: &str = "TICKWIRE_ROOT";

/// The most ranks a job may have: a mistyped size must not exhaust memory.
pub const RANKS_MAX: u32 = 1 << 24;

/// Task counts that launchers set even when they offer no store, each with the way to get one.
/// `SLURM_NTASKS` is not among them: a batch script has it too, and is one process.
const TASK_COUNTS: [(&str, &str); 3] = [
    (
        "PMI_SIZE",
        "the launcher must pass PMI_FD (with Hydra, leave out -pmi-port), or set TICKWIRE_RANK, TICKWIRE_SIZE, TICKWIRE_ROOT and TICKWIRE_JOB_KEY",
    ),
    (
        "OMPI_COMM_WORLD_SIZE",
        "use an mpirun that offers PMIx (Open MPI 2 or later) and keep its PMIX_ variables, or set TICKWIRE_RANK, TICKWIRE_SIZE, TICKWIRE_ROOT and TICKWIRE_JOB_KEY",
    ),
    (
        "SLURM_STEP_NUM_TASKS",
        "start it with `srun --mpi=pmi2` or `srun --mpi=pmix`, or set TICKWIRE_RANK, TICKWIRE_SIZE, TICKWIRE_ROOT and TICKWIRE_JOB_KEY",
    ),
];

/// How the ranks of this job find each other.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Launcher {
    /// Nobody else was started.
    Alone,
    /// Rank 0 listens on `root`.
    Variables { place: Place, root: String },
    /// The launcher speaks PMI-1 on an inherited socket.
    Pmi1 { place: Place, descriptor: RawFd },
    /// The launcher runs a PMIx server, which knows the rest.
    Pmix,
}

/// Whether a launcher started this process, or tried to: if so, it must not start ranks of its own.
pub fn is_launched() -> bool {
    !matches!(Launcher::from_env(), Ok(Launcher::Alone))
}

impl Launcher {
    pub(super) fn from_env() -> Result<Self, BootstrapError> {
        let get =
            |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        Self::detect(&Variables(&get), &ThisProcess)
    }

    pub(crate) fn detect(
        variables: &Variables<'_>,
        lineage: &impl Lineage,
    ) -> Result<Self, BootstrapError> {
        match innermost(variables, lineage) {
            Some(Protocol::Tcp) => Self::from_variables(variables),
            Some(Protocol::Pmi1) => Self::pmi1(variables),
            Some(Protocol::Pmix) => Ok(Self::Pmix),
            None => Self::alone(variables),
        }
    }

    fn from_variables(variables: &Variables<'_>) -> Result<Self, BootstrapError> {
        let given = [RANK_VARIABLE, SIZE_VARIABLE].into_iter().find(|name| variables.has(name));
        let given = given.unwrap_or(ROOT_VARIABLE);
        let mut place = variables.place(RANK_VARIABLE, SIZE_VARIABLE, given)?;
        let root = variables.text(ROOT_VARIABLE, given)?;
        let endpoint = super::tcp::Endpoint::parse(&root)
            .map_err(|error| invalid(ROOT_VARIABLE, error.to_string()))?;
        if endpoint.port() == 0 {
            return Err(invalid(
                ROOT_VARIABLE,
                format!("is {root:?}, but the other ranks cannot guess port 0"),
            ));
        }
        // Ranks that can reach rank 0 on loopback are all on its host.
        place.local_rank = endpoint.is_loopback().then_some(place.rank);
        Ok(Self::Variables { place, root })
    }

    fn pmi1(variables: &Variables<'_>) -> Result<Self, BootstrapError> {
        let descriptor = RawFd::try_from(variables.number("PMI_FD", "PMI_FD")?)
            .map_err(|_| invalid("PMI_FD", "is too large for a descriptor".into()))?;
        let mut place = variables.place("PMI_RANK", "PMI_SIZE", "PMI_FD")?;
        place.local_rank = ["MPI_LOCALRANKID", "SLURM_LOCALID"]
            .into_iter()
            .find_map(|name| variables.optional_number(name));
        Ok(Self::Pmi1 { place, descriptor })
    }

    fn alone(variables: &Variables<'_>) -> Result<Self, BootstrapError> {
        for (variable, remedy) in TASK_COUNTS {
            if let Some(tasks @ 2..) = variables.optional_number(variable) {
                return Err(BootstrapError::NoWayToMeet { variable, tasks, remedy });
            }
        }
        Ok(Self::Alone)
    }
}

/// An environment in which an empty variable counts as unset.
pub(crate) struct Variables<'a>(pub(crate) &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub(super) fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn optional_number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    fn text(&self, name: &'static str, because_of: &str) -> Result<String, BootstrapError> {
        self.get(name).ok_or_else(|| invalid(name, format!("must be set, since {because_of} is")))
    }

    fn number(&self, name: &'static str, because_of: &str) -> Result<u32, BootstrapError> {
        let text = self.text(name, because_of)?;
        text.parse().map_err(|_| {
            invalid(name, format!("is {text:?}, not a whole number from 0 to {}", u32::MAX))
        })
    }

    fn place(
        &self,
        rank_name: &'static str,
        size_name: &'static str,
        because_of: &str,
    ) -> Result<Place, BootstrapError> {
        let (rank, size) =
            (self.number(rank_name, because_of)?, self.number(size_name, because_of)?);
        if !(1..=RANKS_MAX).contains(&size) {
            return Err(invalid(
                size_name,
                format!("is {size}, but a job has 1 to {RANKS_MAX} ranks"),
            ));
        }
        if rank >= size {
            return Err(invalid(
                rank_name,
                format!("is {rank}, but a job of {size} has ranks 0 to {}", size - 1),
            ));
        }
        Ok(Place { rank, size, local_rank: None })
    }
}

fn invalid(variable: &'static str, problem: String) -> BootstrapError {
    BootstrapError::Environment { variable, problem }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::bootstrap::Given;

    fn detect(environment: &str) -> Result<Launcher, BootstrapError> {
        let get = |name: &str| {
            environment
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Launcher::detect(&Variables(&get), &Given { ancestors: &[], socket_is_open: true })
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=0 PMIX_RANK=0";
        assert_eq!(detect(slurm).unwrap(), Launcher::Pmix);

        let hydra = format!("{slurm} PMI_FD=6 PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1");
        let place = Place { rank: 5, size: 8, local_rank: Some(1) };
        assert_eq!(detect(&hydra).unwrap(), Launcher::Pmi1 { place, descriptor: 6 });

        let own = format!("{hydra} TICKWIRE_RANK=1 TICKWIRE_SIZE=2 TICKWIRE_ROOT=[::1]:7000");
        let place = Place { rank: 1, size: 2, local_rank: Some(1) };
        assert_eq!(detect(&own).unwrap(), Launcher::Variables { place, root: "[::1]:7000".into() });
    }

    #[test]
    fn a_batch_script_or_a_single_task_is_alone() {
        for environment in
            ["", "SLURM_NTASKS=4 SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1", "TICKWIRE_RANK="]
        {
            assert_eq!(detect(environment).unwrap(), Launcher::Alone, "{environment}");
        }
    }

    #[test]
    fn a_bad_environment_names_its_cause() {
        for (environment, expected) in [
            ("SLURM_STEP_NUM_TASKS=4", "srun --mpi=pmi2"),
            ("PMI_SIZE=2 PMI_PORT=x:1", "PMI_FD"),
            ("TICKWIRE_SIZE=2", "TICKWIRE_RANK must be set, since TICKWIRE_SIZE is"),
            ("TICKWIRE_RANK=0 TICKWIRE_SIZE=2", "TICKWIRE_ROOT must be set"),
            ("TICKWIRE_RANK=-1 TICKWIRE_SIZE=2", "TICKWIRE_RANK is \"-1\""),
            ("TICKWIRE_RANK=2 TICKWIRE_SIZE=2", "ranks 0 to 1"),
            ("TICKWIRE_RANK=0 TICKWIRE_SIZE=0", "TICKWIRE_SIZE is 0"),
            ("TICKWIRE_RANK=0 TICKWIRE_SIZE=4000000000", "TICKWIRE_SIZE is 4000000000"),
            ("TICKWIRE_RANK=0 TICKWIRE_SIZE=2 TICKWIRE_ROOT=node1", "host:port"),
            ("TICKWIRE_RANK=0 TICKWIRE_SIZE=2 TICKWIRE_ROOT=node1:0", "port 0"),
            ("PMI_FD=3 PMI_RANK=0", "PMI_SIZE must be set"),
        ] {
            let message = detect(environment).unwrap_err().to_string();
            assert!(message.contains(expected), "{environment}: {message}");
        }
    }
}
