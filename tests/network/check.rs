//! `tickwire check` between two hosts, while their links are cut and repaired.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::hosts::Host;

const CUTS: usize = 100;

/// About how long a cut and its repair take.
const CYCLE: Duration = Duration::from_millis(480);

/// How long a check goes on after the last cut. A closing link cannot fail over, so a cut could take
/// its `Bye`.
const CALM: Duration = Duration::from_secs(4);

fn start(host: &Host, rank: usize, seed: usize, span: Duration) -> Child {
    host.enter();
    let mut command = Command::new("timeout");
    command.args(["120", env!("CARGO_BIN_EXE_tickwire"), "check", "--device", "udp", "--json"]);
    command.args(["--seconds", &span.as_secs_f64().to_string(), "--seed", &seed.to_string()]);
    command.env("TICKWIRE_RANK", rank.to_string()).envs([
        ("TICKWIRE_SIZE", "2"),
        ("TICKWIRE_ROOT", "10.0.0.1:7000"),
        ("TICKWIRE_JOB_KEY", "a key"),
        ("TICKWIRE_PROFILES", ""),
        ("TICKWIRE_PEER_TIMEOUT", "2s"),
        ("TICKWIRE_RAILS_POLICY", "round_robin"),
    ]);
    if rank == 0 {
        command.env("TICKWIRE_STATS_PERIOD", "10ms").stderr(Stdio::piped());
    }
    command.stdout(Stdio::piped()).spawn().unwrap()
}

/// Runs one check, and cuts a rail whenever rank 0 reports both. Returns how many it saw fail.
fn check_under_cuts(seed: usize, cutting: Duration) -> usize {
    let hosts = Host::pair(2);
    let last_cut = Instant::now() + cutting;
    let mut ranks = [0, 1].map(|rank| start(&hosts[rank], rank, seed, cutting + CALM));
    let (mut cuts, mut is_cut, mut last_words) = (0, false, String::new());
    for line in BufReader::new(ranks[0].stderr.take().unwrap()).lines().map(Result::unwrap) {
        let (host, rail) = (&hosts[cuts / 2 % 2], cuts % 2);
        if !line.contains(" on udp: messages_sent") {
            last_words = line;
        } else if !is_cut && line.ends_with("rails 2") && Instant::now() < last_cut {
            host.drop_packets(&format!("iifname rail{rail} ip protocol udp"));
            is_cut = true;
        } else if is_cut && line.ends_with("rails 1") {
            host.drop_nothing();
            (cuts, is_cut) = (cuts + 1, false);
        }
    }
    let [first, second] = ranks.map(|rank| rank.wait_with_output().unwrap());
    assert!(first.status.success() && second.status.success(), "seed {seed}: {last_words}");
    let report: serde_json::Value = serde_json::from_slice(&first.stdout).unwrap();
    println!("{cuts} cuts: {report}");
    assert!(report["errors"] == 0 && report["messages"].as_u64() > Some(0), "{report}");
    cuts
}

/// A check's length is fixed beforehand, so checks follow each other until there were enough cuts.
#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn check_passes_through_a_hundred_cuts_and_repairs() {
    let mut cuts = 0;
    for seed in 0.. {
        if cuts >= CUTS {
            break;
        }
        assert!(seed < 20, "only {cuts} cuts were noticed");
        cuts += check_under_cuts(seed, CYCLE * (CUTS - cuts).max(10) as u32);
    }
}
