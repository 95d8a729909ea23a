//! Ranks that share a network namespace and little else.

use std::process::Child;

use tickwire::{Error, Job, Tag};

use crate::hosts::Host;
use crate::job::job_support::{as_rank, rank_command, text};

/// Each rank swaps a short and a long message with every other, over shared memory.
fn greet_all(long: usize) -> Result<(), Error> {
    let mut job = Job::from_env()?;
    let own = job.rank();
    let others = (0..job.size()).filter(|&rank| rank != own);
    let peers = Vec::from_iter(others.map(|rank| job.peer(rank)));
    for len in [8, long] {
        for &peer in &peers {
            job.send(peer, Tag(1), vec![7u8; len], 0).unwrap();
            job.recv(peer, Tag(1), vec![0u8; len], 0).unwrap();
        }
        for _ in 0..2 * peers.len() {
            let done = job.wait_completion(None).unwrap();
            done.result?;
            assert!(done.buffer.bytes() == Some(&vec![7; len]));
        }
    }
    assert!(peers.iter().all(|&peer| job.device(peer) == Some("shm")));
    job.barrier()?;
    job.finish()
}

/// Runs a job with one rank behind each of these commands.
fn run(wrappers: &[String]) {
    Host::new().enter();
    let start = |(rank, wrapper): (usize, &String)| -> Child {
        let mut command = rank_command(wrapper, "");
        command.env("TICKWIRE_RANK", rank.to_string());
        command.env("TICKWIRE_SIZE", wrappers.len().to_string());
        command.env("TICKWIRE_ROOT", "127.0.0.1:7000").env("TICKWIRE_JOB_KEY", "a key");
        // Another user cannot look for profiles in our home.
        command.env("TICKWIRE_PROFILES", "");
        command.env("TICKWIRE_DEVICE_INCLUDE", "shm,udp").spawn().unwrap()
    };
    let children = Vec::from_iter(wrappers.iter().enumerate().map(start));
    let outputs = children.into_iter().map(|child| child.wait_with_output().unwrap());
    let failed = wrappers.iter().zip(outputs).filter(|(_, output)| !output.status.success());
    let failed =
        Vec::from_iter(failed.map(|(wrapper, output)| format!("{wrapper}: {}", text(&output))));
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

/// Runs a command as a user whose only privilege is to read the test's program, wherever that is.
fn as_user(id: u32) -> String {
    let reading = "--inh-caps +dac_read_search --ambient-caps +dac_read_search";
    format!("setpriv --reuid {id} --regid {id} --clear-groups {reading}")
}

#[test]
#[ignore = "needs root: run .ci/network"]
fn ranks_share_memory_whatever_their_containers_hide() {
    as_rank(|_| greet_all(1 << 20));
    let folder = tempfile::tempdir().unwrap();
    let after = |name: &str, script: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, format!("set -e; {script}; exec \"$@\"")).unwrap();
        format!("unshare --mount sh {}", path.display())
    };
    let boot_id = "/proc/sys/kernel/random/boot_id";
    let no_proc = after("no-proc", "mount -t tmpfs none /proc");
    run(&[
        String::new(),
        "unshare --pid --fork --kill-child --mount-proc".into(),
        "unshare --pid --fork --kill-child".into(),
        "unshare --ipc --cgroup --user --map-root-user".into(),
        as_user(54321),
        after("masked", &format!("mount --bind /dev/null {boot_id}")),
        after("faked", &format!("echo other >$0.id; mount --bind $0.id {boot_id}")),
        no_proc.clone(),
        format!("unshare --pid --fork --kill-child --uts {}", after("named", "hostname other")),
        format!("unshare --pid --fork --kill-child --ipc {no_proc} {}", as_user(54322)),
    ]);
}

#[test]
#[ignore = "needs root: run .ci/network"]
fn an_ordinary_user_with_1024_descriptors_shares_memory_among_64_ranks() {
    as_rank(|_| greet_all(8));
    run(&vec![format!("prlimit --nofile=1024 {}", as_user(54323)); 64]);
}
