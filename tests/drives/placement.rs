//! Which cores the threads run on. Each case has a process of its own, and shares the cores out only with
//! the processes that it starts.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use rustix::process::Pid;
use rustix::thread::{CpuSet, gettid, sched_getaffinity};
use tickwire::{Engine, Error, Progress};

use crate::{alone, config, engine, until};

const ROLE: &str = "TICKWIRE_TEST_ISOLATED";

/// Runs the calling test again, behind the words of `launcher`.
fn this_test(launcher: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(launcher).arg(std::env::current_exe().unwrap());
    command
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(ROLE, role);
    command
}

fn isolated(case: fn()) {
    match std::env::var(ROLE).as_deref() {
        Ok("neighbour") => return be_a_neighbour(),
        Ok(_) => return case(),
        Err(_) => {}
    }
    let scope = gettid().to_string();
    let output = this_test(&[], "case").env("TICKWIRE_TEST_CORE_SCOPE", scope).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{output:?}");
}

fn be_a_neighbour() {
    let (progress, _) = alone(&[]);
    println!("\npinned to {:?}", progress.core());
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

/// Calls `meanwhile` with the core of another process's progress thread, and then kills that process.
fn beside_a_neighbour(launcher: &[&str], meanwhile: impl FnOnce(usize)) {
    let mut command = this_test(launcher, "neighbour");
    let mut neighbour = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(neighbour.stdout.take().unwrap()).lines().map(Result::unwrap);
    let line = lines.find(|line| line.starts_with("pinned to")).unwrap();
    meanwhile(line.trim_matches(|letter: char| !letter.is_ascii_digit()).parse().expect(&line));
    neighbour.kill().unwrap();
    neighbour.wait().unwrap();
}

fn cores_of(thread: Option<Pid>) -> Vec<usize> {
    let set = sched_getaffinity(thread).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

fn cores_of_progress(progress: &Progress) -> Vec<usize> {
    progress.handle().with(|_| cores_of(None)).unwrap()
}

fn await_housekeeper_on(cores: &[usize]) {
    until(|| {
        let mut tasks = std::fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
        let housekeeper = tasks.find(|task| {
            std::fs::read_to_string(task.path().join("comm"))
                .is_ok_and(|name| name.contains("tickwire-house"))
        })?;
        let housekeeper = Pid::from_raw(housekeeper.file_name().to_str()?.parse().ok()?);
        (cores_of(housekeeper) == cores).then_some(())
    });
}

#[test]
fn each_engine_takes_a_core_of_its_own_while_there_is_one() {
    isolated(|| {
        let allowed = cores_of(None);
        let mut engines: Vec<_> = allowed.iter().map(|_| alone(&[]).0).collect();
        for (progress, &core) in engines.iter().zip(allowed.iter().rev()) {
            assert_eq!((progress.core(), cores_of_progress(progress)), (Some(core), vec![core]));
        }
        let extra = alone(&[]).0;
        assert_eq!((extra.core(), cores_of_progress(&extra)), (None, allowed.clone()));
        drop(engines.remove(0));
        assert_eq!(alone(&[]).0.core(), allowed.last().copied());
    });
}

#[test]
fn another_processs_core_is_avoided_until_it_dies() {
    isolated(|| {
        let allowed = cores_of(None);
        beside_a_neighbour(&[], |theirs| {
            assert_eq!(Some(&theirs), allowed.last());
            assert_eq!(alone(&[]).0.core(), allowed.iter().rev().nth(1).copied());
        });
        assert_eq!(alone(&[]).0.core(), allowed.last().copied());
    });
}

#[test]
#[cfg(feature = "cli")]
fn a_jobs_cores_are_for_the_progress_threads_of_its_ranks_only() {
    isolated(|| {
        let allowed = cores_of(None);
        let all = allowed.len().to_string();
        let run = [env!("CARGO_BIN_EXE_tickwire"), "run", "-n", "1", "--cores-per-rank", &all];
        beside_a_neighbour(&run, |theirs| {
            assert_eq!(Some(&theirs), allowed.last());
            assert_eq!(alone(&[]).0.core(), None);
        });
    });
}

#[test]
fn a_named_core_is_used_and_the_housekeeper_leaves_it() {
    isolated(|| {
        let allowed = cores_of(None);
        let (progress, _) = alone(&[("thread.core", &allowed[0].to_string())]);
        assert_eq!(cores_of_progress(&progress), allowed[..1]);
        await_housekeeper_on(if allowed.len() > 1 { &allowed[1..] } else { &allowed });
    });
}

#[test]
fn pinning_can_be_turned_off_and_the_housekeeper_placed() {
    isolated(|| {
        let allowed = cores_of(None);
        let first = allowed[0].to_string();
        let (progress, _) = alone(&[("thread.pin", "no"), ("thread.housekeeping_cores", &first)]);
        assert_eq!((progress.core(), cores_of_progress(&progress)), (None, allowed.clone()));
        await_housekeeper_on(&allowed[..1]);
    });
}

#[test]
fn a_core_outside_the_allowed_set_is_an_error_that_lists_the_set() {
    let allowed = cores_of(None);
    let outside = (allowed.last().unwrap() + 1).to_string();
    let errors = [
        Progress::start(engine(&[("thread.core", &outside)])).unwrap_err(),
        Engine::with_config(&config(&[("thread.housekeeping_cores", &outside)])).unwrap_err(),
    ];
    for error in errors {
        let expected = format!("names core {outside}, but the allowed cores are {allowed:?}");
        assert!(matches!(&error, Error::Config(text) if text.ends_with(&expected)), "{error}");
    }
}
