//! Finds the innermost launcher, where one has started another and the variables of both have come down.

use std::fs;
use std::os::fd::RawFd;

use super::detect::{RANK_VARIABLE, ROOT_VARIABLE, SIZE_VARIABLE, Variables};

/// `tickwire run` repeats its `TICKWIRE_ROOT` here, to show that it set the variables and the user did
/// not. The name is outside `TICKWIRE_*`, so that no version of the library takes it for a parameter.
pub const RUN_VARIABLE: &str = "_TICKWIRE_RUN";

/// The variables that reveal PMI-1 and PMIx. `tickwire run` keeps an outer launcher's from its ranks.
pub const OUTER_LAUNCHER_VARIABLES: [&str; 2] = ["PMI_FD", "PMIX_RANK"];

/// A way to meet that the environment can offer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Tcp,
    Pmi1,
    Pmix,
}

impl Protocol {
    fn is_offered(self, variables: &Variables<'_>) -> bool {
        match self {
            Self::Tcp => self.variables().iter().any(|name| variables.has(name)),
            Self::Pmi1 => variables.has("PMI_FD"),
            Self::Pmix => variables.has("PMIX_RANK"),
        }
    }

    /// Those that tell one launch, and one rank of it, from another.
    fn variables(self) -> &'static [&'static str] {
        match self {
            Self::Tcp => &[RANK_VARIABLE, SIZE_VARIABLE, ROOT_VARIABLE],
            Self::Pmi1 => &["PMI_FD", "PMI_RANK", "PMI_SIZE"],
            Self::Pmix => &["PMIX_RANK", "PMIX_NAMESPACE"],
        }
    }

    fn started_one_task(self, variables: &Variables<'_>) -> bool {
        let count = match self {
            Self::Tcp => SIZE_VARIABLE,
            Self::Pmi1 => "PMI_SIZE",
            Self::Pmix => "OMPI_COMM_WORLD_SIZE",
        };
        variables.optional_number(count) == Some(1)
    }
}

/// What can be learnt of how a process was started, besides its variables.
pub(crate) trait Lineage {
    /// The environments of its parent, that one's parent and so on, as far as they can be read. Each
    /// is a list of `name=value` that zeroes separate.
    fn ancestors(&self) -> impl Iterator<Item = String>;
    /// Whether it inherited a socket under this number.
    fn inherited(&self, descriptor: RawFd) -> bool;
}

/// The protocol of the launcher that is nearest to the process, if there is any.
pub(super) fn innermost(variables: &Variables<'_>, lineage: &impl Lineage) -> Option<Protocol> {
    use Protocol::*;
    let mut offered = vec![Tcp, Pmi1, Pmix];
    offered.retain(|protocol| protocol.is_offered(variables));
    // `tickwire run` hides the launchers outside it, so any other is inside it.
    let set_by_run =
        variables.get(RUN_VARIABLE).is_some_and(|root| Some(root) == variables.get(ROOT_VARIABLE));
    if set_by_run && offered.len() > 1 {
        offered.retain(|&protocol| protocol != Tcp);
    }
    if offered.len() <= 1 {
        return offered.pop();
    }
    let set_by_user = offered.contains(&Tcp);

    // A launcher's own process has the outer one's variables just as we do, and not yet its own.
    let newest = lineage.ancestors().find_map(|environment| {
        let get = |name: &str| {
            environment
                .split('\0')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        let differs = |name: &&str| Variables(&get).get(name) != variables.get(name);
        let mut newest = offered.clone();
        newest.retain(|protocol| protocol.variables().iter().any(differs));
        (!newest.is_empty()).then_some(newest)
    });
    // A daemon on another host hands over all variables at once. The socket does not travel so.
    let socket = variables.get("PMI_FD").and_then(|number| number.parse().ok());
    let nearest = match newest.as_ref().unwrap_or(&offered)[..] {
        [Pmi1, Pmix] if !socket.is_some_and(|socket| lineage.inherited(socket)) => Pmix,
        ref tied => tied[0],
    };
    // A launcher that starts one task with the user's variables is only a way to start that rank.
    Some(if set_by_user && nearest.started_one_task(variables) { Tcp } else { nearest })
}

/// The lineage of the calling process.
pub(super) struct ThisProcess;

impl Lineage for ThisProcess {
    fn ancestors(&self) -> impl Iterator<Item = String> {
        let parent_of = |process: &String| {
            let status = fs::read(format!("/proc/{process}/status")).ok()?;
            let status = String::from_utf8_lossy(&status);
            Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
        };
        std::iter::successors(Some("self".to_owned()), parent_of)
            .skip(1)
            .map_while(|process| fs::read(format!("/proc/{process}/environ")).ok())
            .map(|environment| String::from_utf8_lossy(&environment).into_owned())
    }

    fn inherited(&self, descriptor: RawFd) -> bool {
        super::pmi1::was_inherited(descriptor)
    }
}

#[cfg(test)]
mod tests {
    use super::Protocol::*;
    use super::*;
    use crate::fuzz::bootstrap::Given;

    const USER: &str = "TICKWIRE_RANK=0 TICKWIRE_SIZE=1 TICKWIRE_ROOT=a:1";
    const RUN: &str = "TICKWIRE_RANK=0 TICKWIRE_SIZE=1 TICKWIRE_ROOT=a:1 _TICKWIRE_RUN=a:1";
    const HYDRA: &str = "PMI_FD=9 PMI_RANK=0 PMI_SIZE=2";
    const MPIRUN: &str = "PMIX_RANK=0 PMIX_NAMESPACE=a OMPI_COMM_WORLD_SIZE=2";

    fn choose(own: [&str; 2], ancestors: &[&str], socket_is_open: bool) -> Protocol {
        let own = own.join(" ");
        let get = |name: &str| {
            own.split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        innermost(&Variables(&get), &Given { ancestors, socket_is_open }).unwrap()
    }

    #[test]
    fn the_launcher_whose_variables_came_last_wins() {
        let launchers = [(USER, Tcp), (HYDRA, Pmi1), (MPIRUN, Pmix)];
        for (outer, _) in launchers {
            for (inner, expected) in launchers.into_iter().filter(|&(inner, _)| inner != outer) {
                // A wrapper may have closed the socket. That is an error, and no reason to join the outer job.
                for open in [false, true] {
                    let wrapper = format!("{outer} {inner}");
                    let chosen = choose([outer, inner], &[&wrapper, outer, ""], open);
                    assert_eq!(chosen, expected, "{inner} inside {outer}");
                }
            }
        }
    }

    #[test]
    fn on_another_host_the_ancestors_say_nothing() {
        for ancestors in [&[][..], &[""]] {
            assert_eq!(choose([RUN, HYDRA], ancestors, true), Pmi1);
            assert_eq!(choose([RUN, MPIRUN], ancestors, false), Pmix);
            assert_eq!(choose([MPIRUN, HYDRA], ancestors, true), Pmi1);
            assert_eq!(choose([MPIRUN, HYDRA], ancestors, false), Pmix);
            assert_eq!(choose([USER, HYDRA], ancestors, true), Tcp);
        }
    }

    #[test]
    fn a_launcher_of_one_task_may_start_a_rank_that_the_user_has_numbered() {
        let one = "PMI_FD=9 PMI_RANK=0 PMI_SIZE=1";
        assert_eq!(choose([USER, one], &[USER], true), Tcp);
        assert_eq!(choose([RUN, one], &[RUN], true), Pmi1);
    }
}
