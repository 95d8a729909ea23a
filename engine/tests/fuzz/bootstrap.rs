//! Fuzz targets: a launcher's variables and replies, and the messages of a TCP meeting. A host's
//! name is parsed, and never resolved.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::bootstrap::detect::{Launcher, Variables};
use crate::bootstrap::nesting::Lineage;
use crate::bootstrap::pmi1::Pmi1;
use crate::bootstrap::store::share_key;
use crate::bootstrap::tcp::Endpoint;
use crate::bootstrap::tcp::wire::Message;
use crate::bootstrap::{
    ADDRESS_MAX_BYTES, BootstrapError, Meeting, MissingRanks, Place, RANKS_MAX,
};
use crate::cm::MAX_MESSAGE_BYTES;
use crate::cm::message::{decode, encode};
use crate::fuzz::Target;

pub const TARGETS: &[Target] = &[
    Target { name: "launcher-variables", seeds: environments, run: environment },
    Target { name: "host-port", seeds: endpoints, run: endpoint },
    Target { name: "pmi", seeds: pmi_sessions, run: pmi_session },
    Target { name: "meeting", seeds: messages, run: message },
];

/// A made-up lineage, in which spaces separate variables.
pub struct Given<'a> {
    pub ancestors: &'a [&'a str],
    pub socket_is_open: bool,
}

impl Lineage for Given<'_> {
    fn ancestors(&self) -> impl Iterator<Item = String> {
        self.ancestors.iter().map(|environment| environment.replace(' ', "\0"))
    }

    fn inherited(&self, _: RawFd) -> bool {
        self.socket_is_open
    }
}

fn environments() -> Vec<Vec<u8>> {
    let texts = [
        "TICKWIRE_RANK=1\nTICKWIRE_SIZE=2\nTICKWIRE_ROOT=[::1]:7000",
        "PMI_FD=6\nPMI_RANK=5\nPMI_SIZE=8\nMPI_LOCALRANKID=1\nSLURM_LOCALID=0",
        "PMIX_RANK=0",
        "SLURM_STEP_NUM_TASKS=1\nOMPI_COMM_WORLD_SIZE=1",
    ];
    texts.map(Vec::from).into()
}

fn environment(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let get = |name: &str| {
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    let lineage =
        Given { ancestors: &["PMIX_RANK=0"], socket_is_open: input.len().is_multiple_of(2) };
    let launcher = Launcher::detect(&Variables(&get), &lineage);
    if let Ok(Launcher::Variables { place, .. } | Launcher::Pmi1 { place, .. }) = &launcher {
        assert!(place.rank < place.size && place.size <= RANKS_MAX);
    }
    launcher.is_ok()
}

fn endpoints() -> Vec<Vec<u8>> {
    ["node1:7000", "localhost:0", "127.0.0.1:65535", "[fe80::1%2]:7000"].map(Vec::from).into()
}

fn endpoint(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Ok(endpoint) = Endpoint::parse(&text) else { return false };
    let (host, port) = text.rsplit_once(':').expect("it has a port");
    assert_eq!((port.parse(), endpoint.to_string()), (Ok(endpoint.port()), text.to_string()));
    assert!(!endpoint.is_loopback() || host == "localhost" || host.starts_with(['1', '[']));
    true
}

/// All that a launcher says to rank 1, as Hydra and as Slurm.
fn pmi_sessions() -> Vec<Vec<u8>> {
    let session = |success| {
        let (fence, got) = ("cmd=barrier_out", format!("cmd=get_result {success} value"));
        format!(
            "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\ncmd=my_kvsname kvsname=job\n\
             cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024\n\
             {fence}\n{got}=ldrawn.00ff\ncmd=put_result rc=0\n{fence}\n\
             {got}=mtw-\n{got}=lAQ\ncmd=finalize_ack\n"
        )
    };
    ["rc=0 msg=success", "rc=0"].map(session).map(Vec::from).into()
}

fn pmi_session(input: &[u8]) -> bool {
    let (ours, mut launcher) = UnixStream::pair().expect("a socket pair");
    // So much fits the socket's buffer, and then no read waits.
    launcher.write_all(&input[..input.len().min(16 << 10)]).expect("the socket is open");
    launcher.shutdown(Shutdown::Write).expect("the socket is open");
    let place = Place { rank: 1, size: 2, local_rank: None };
    let converse = || {
        let mut session = Pmi1::over(ours, place, Duration::from_secs(60))?;
        share_key(&mut session, place, None)?;
        session.exchange("tw-AQ")?;
        session.address(0)?;
        session.finalize()
    };
    let outcome = converse();
    assert!(matches!(
        outcome,
        Ok(())
            | Err(BootstrapError::Launcher { .. }
                | BootstrapError::WrongKey { .. }
                | BootstrapError::SecondProgram { .. })
    ));
    outcome.is_ok()
}

fn messages() -> Vec<Vec<u8>> {
    let messages = [
        Message::Join { rank: 1, size: 2, address: "a".repeat(ADDRESS_MAX_BYTES) },
        Message::DuplicateRank,
        Message::SizeMismatch { size: 3 },
        Message::Address("b".into()),
        Message::Expired,
        Message::Missing { named: (5..21).collect(), count: 45 },
        Message::Received,
        Message::Abort { rank: 6, code: 7 },
        Message::Failed { rank: 8, status: 9 },
    ];
    messages.iter().map(|message| encode(message).to_vec()).collect()
}

fn message(input: &[u8]) -> bool {
    let input = &input[..input.len().min(MAX_MESSAGE_BYTES)];
    let Ok(message) = decode::<Message>(input) else { return false };
    assert_eq!(decode(&encode(&message)).as_ref(), Ok(&message));
    if let Message::Missing { named, count } = message {
        assert!(MissingRanks::new(named, count).to_string().contains("rank"));
    }
    true
}
