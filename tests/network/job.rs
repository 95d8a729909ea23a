//! A job whose ranks are spread over two hosts.

#[path = "../job_support/mod.rs"]
pub mod job_support;

use job_support::{as_rank, rank_command, text};
use rustix::process::{Signal, getpid, kill_process};
use tickwire::{Error, Job, Tag};

use crate::hosts::Host;

const SIZE: usize = 6;

fn host_of(rank: usize) -> usize {
    rank / 3
}

#[test]
#[ignore = "needs root: run .ci/network"]
fn a_job_spans_hosts_and_its_collectives_notice_a_death_on_either() {
    as_rank(|victim| {
        let mut job = Job::from_env()?;
        let mut data = vec![job.rank() as u64; 50_000];
        job.all_reduce(&mut data, u64::wrapping_add)?;
        assert!(data.iter().all(|&sum| sum == 15));
        assert_eq!(job.all_gather(&[job.rank() as u8])?, [0, 1, 2, 3, 4, 5]);
        let (rank, next) = (job.rank(), (job.rank() + 1) % SIZE);
        let peer = job.peer(next);
        assert_eq!(
            job.device(peer),
            Some(if host_of(next) == host_of(rank) { "shm" } else { "udp" })
        );
        let Ok(victim) = victim.parse::<usize>() else { return job.finish() };
        job.barrier()?;
        let others =
            Vec::from_iter((0..SIZE).filter(|&rank| rank != victim).map(|rank| job.peer(rank)));
        if rank == victim {
            // Its part in that barrier must not die with it.
            others.iter().try_for_each(|&peer| job.flush_blocking(peer))?;
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        let outcome = job.barrier();
        assert!(
            matches!(outcome, Err(Error::Collective { rank, .. }) if rank == victim),
            "{outcome:?}"
        );
        // Nobody leaves before everyone has failed, or a slow rank could blame a survivor.
        others.iter().try_for_each(|&peer| job.send_blocking(peer, Tag(1), &[0u8]))?;
        others.iter().try_for_each(|&peer| job.recv_blocking(peer, Tag(1), &mut [0u8]).map(drop))
    });
    let hosts = Host::pair(1);
    for victim in ["nobody", "0", "4"] {
        let start = |rank: usize| {
            hosts[host_of(rank)].enter();
            // Rank 0 never looks its own name up, and listens on every interface.
            let root = if rank == 0 { "first-host:7000" } else { "10.0.0.1:7000" };
            let mut command = rank_command("", victim);
            command.env("TICKWIRE_RANK", rank.to_string()).env("TICKWIRE_SIZE", SIZE.to_string());
            command.env("TICKWIRE_ROOT", root).env("TICKWIRE_JOB_KEY", "a key");
            // That is how long a dropped job goes on delivering.
            command.env("TICKWIRE_PEER_CANCEL_TIMEOUT", "60s");
            (rank, command.env("TICKWIRE_DEVICE_INCLUDE", "shm,udp").spawn().unwrap())
        };
        for (rank, child) in Vec::from_iter((0..SIZE).rev().map(start)) {
            let output = child.wait_with_output().unwrap();
            assert_eq!(
                output.status.success(),
                rank.to_string() != victim,
                "rank {rank}: {}",
                text(&output)
            );
        }
    }
}
