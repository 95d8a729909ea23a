//! How close `tickwire tune`, started from a bad setting, comes to the best of a sweep on `shm`.
//!
//! Each setting is timed in a fresh job of two pinned ranks, by code that shares nothing with the
//! tuner. The sweep's fastest are then timed again, in turn with the tuned profile, since the least
//! of many noisy figures flatters its setting.

use std::process::Command;
use std::time::{Duration, Instant};

use tickwire::{Job, Payload, Tag};

/// None of them is a size that the tuner times.
const SIZES: [usize; 6] = [3 << 9, 6 << 10, 24 << 10, 96 << 10, 384 << 10, 3 << 19];
/// One on each side of every size.
const EAGER_LIMITS: [&str; 7] = ["0", "4K", "16K", "64K", "256K", "1M", "2M"];
const WINDOW: usize = 16;
const SPAN: Duration = Duration::from_millis(2);
const FINALISTS: usize = 3;
const ROUNDS: usize = 9;

/// Environment variables.
type Setting = Vec<(&'static str, String)>;

fn setting(eager_limit: &str, protocol: &str, single_copy: bool) -> Setting {
    vec![
        ("TICKWIRE_SHM_EAGER_LIMIT", eager_limit.into()),
        ("TICKWIRE_RENDEZVOUS_PROTOCOL", protocol.into()),
        ("TICKWIRE_SHM_SINGLE_COPY", single_copy.to_string()),
    ]
}

fn tickwire(setting: &Setting, arguments: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tickwire"));
    command.envs([("TICKWIRE_DEVICE_INCLUDE", "shm"), ("TICKWIRE_NET_INCLUDE", "lo")]);
    command.env("TICKWIRE_PROFILES", "").envs(setting.iter().cloned());
    let output = command.args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The geometric mean of the latencies and streaming times, in nanoseconds.
fn cost(setting: &Setting) -> f64 {
    let this = std::env::current_exe().unwrap();
    tickwire(setting, &["run", "-n", "2", this.to_str().unwrap()]).trim().parse().unwrap()
}

fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

/// The median time of a round, in nanoseconds.
fn time(job: &mut Job, mut round: impl FnMut(&mut Job)) -> f64 {
    let mut timed = |job: &mut Job, rounds: u64| {
        job.barrier().unwrap();
        let start = Instant::now();
        (0..rounds).for_each(|_| round(job));
        start.elapsed().as_nanos() as f64 / rounds as f64
    };
    let guess = timed(job, 2).min(timed(job, 2));
    let mut rounds = [(SPAN.as_nanos() as f64 / guess).ceil() as u64];
    job.broadcast(0, &mut rounds).unwrap();
    median(&mut [(); 5].map(|()| timed(job, rounds[0])))
}

/// Moves every buffer from one rank to the other.
fn transfer(job: &mut Job, from: usize, buffers: &mut Vec<Payload>) {
    let (peer, sends, count) = (job.peer(1 - job.rank()), job.rank() == from, buffers.len());
    for buffer in buffers.drain(..) {
        if sends { job.send(peer, Tag(0), buffer, 0) } else { job.recv(peer, Tag(0), buffer, 0) }
            .unwrap();
    }
    for _ in 0..count {
        let done = job.wait_completion(None).unwrap();
        assert!(done.result.is_ok());
        buffers.push(done.buffer);
    }
}

fn rank() {
    let mut job = Job::from_env().unwrap();
    let buffers = |count, size| Vec::from_iter((0..count).map(|_| vec![1u8; size].into()));
    let logarithms = SIZES.map(|size| {
        let (mut there, mut back) = (buffers(1, size), buffers(1, size));
        let trip = time(&mut job, |job| {
            transfer(job, 0, &mut there);
            transfer(job, 1, &mut back);
        });
        let (mut window, mut acknowledgement) = (buffers(WINDOW, size), buffers(1, 0));
        let stream = time(&mut job, |job| {
            transfer(job, 0, &mut window);
            transfer(job, 1, &mut acknowledgement);
        });
        (trip / 2.0 * stream / WINDOW as f64).sqrt().ln()
    });
    if job.rank() == 0 {
        println!("{}", (logarithms.iter().sum::<f64>() / SIZES.len() as f64).exp());
    }
    job.finish().unwrap();
}

fn main() {
    if std::env::var_os("TICKWIRE_RANK").is_some() {
        return rank();
    }
    let folder = tempfile::tempdir().unwrap();
    let profile = folder.path().join("tuned.toml").display().to_string();
    let (bad, start) = (setting("0", "r3", false), Instant::now());
    print!("{}", tickwire(&bad, &["tune", "--output", &profile]));
    println!("Tuning took {:.1?}.\n", start.elapsed());

    let ways = [("auto", true), ("rget", true), ("rput", true), ("r3", true), ("auto", false)];
    let mut swept = Vec::new();
    for limit in EAGER_LIMITS {
        for (protocol, single_copy) in ways {
            let setting = setting(limit, protocol, single_copy);
            let name = format!("eager to {limit}, {protocol}, single copy {single_copy}");
            swept.push((cost(&setting), name, setting));
        }
    }
    swept.sort_by(|one, other| one.0.total_cmp(&other.0));
    let mut field = Vec::from_iter(swept.drain(..FINALISTS).map(|entry| (entry.1, entry.2)));
    field.push(("tuned".into(), vec![("TICKWIRE_PROFILES", profile)]));
    field.extend([("defaults".into(), Vec::new()), ("the bad start".into(), bad)]);

    let round = |_| Vec::from_iter(field.iter().map(|(_, setting)| cost(setting)));
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let against = |index: usize, other: usize| {
        median(&mut Vec::from_iter(rounds.iter().map(|costs| costs[index] / costs[other])))
    };
    let best = (0..FINALISTS).min_by(|&one, &other| against(one, 0).total_cmp(&against(other, 0)));
    println!("| Setting | Cost, ns | Against the sweep's best |\n|---|---|---|");
    for (index, (name, _)) in field.iter().enumerate() {
        let cost = median(&mut Vec::from_iter(rounds.iter().map(|costs| costs[index])));
        println!("| {name} | {cost:.0} | {:.2} |", against(index, best.unwrap()));
    }
}
