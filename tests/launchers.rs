//! Jobs under the launchers of real clusters. `.ci/launchers` installs them and runs these tests.
#![cfg(feature = "cli")]

mod job_support;

use std::fs::{self, File};
use std::io::Write;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use job_support::{as_rank, rank_command, text};
use tickwire::Job;

/// Two names make Hydra start two proxies, as it would on two hosts.
const HYDRA: &str = "mpiexec.hydra -launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1,127.0.0.2";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

/// Names a file for ranks' last words: a launcher that ends a job may drop output that it still has.
const NOTES: &str = "TICKWIRE_TEST_NOTES";

fn note(words: &str) {
    if let Some(path) = std::env::var_os(NOTES) {
        let mut notes = File::options().append(true).open(path).unwrap();
        notes.write_all(format!("{words}\n").as_bytes()).unwrap();
    }
}

/// Runs a job that must fail, and returns its status and its ranks' notes.
#[track_caller]
fn failure(job: &mut Command) -> (ExitStatus, String) {
    let notes = tempfile::NamedTempFile::new().unwrap();
    let output = job.env(NOTES, notes.path()).output().unwrap();
    eprintln!("{}", text(&output));
    assert!(!output.status.success());
    (output.status, fs::read_to_string(notes.path()).unwrap())
}

/// The rank that the launcher gave this process, read without joining the job.
fn given_rank() -> usize {
    ["PMI_RANK", "PMIX_RANK"]
        .iter()
        .find_map(|name| std::env::var(name).ok())
        .unwrap()
        .parse()
        .unwrap()
}

fn act(role: &str) -> Result<(), tickwire::Error> {
    let linger = || std::thread::sleep(Duration::from_secs(100));
    if role == "absent" && given_rank() == 1 {
        linger();
    }
    let mut job = Job::from_env().inspect_err(|error| note(&error.to_string()))?;
    assert_eq!(job.rank(), given_rank());
    assert!(job.local_rank().unwrap() <= job.rank());
    assert!(Job::from_env().unwrap_err().to_string().contains("only once"));
    let ranks = job.all_gather(&[given_rank() as u32])?;
    match (role, job.rank()) {
        ("abort", 1) => {
            note("giving up");
            job.abort(7)
        }
        ("abort", _) => {
            linger();
            note("outlived the abort");
        }
        ("drop", _) => return Ok(()),
        (_, 0) => println!("gathered {ranks:?}"),
        _ => {}
    }
    job.finish()
}

/// `abort_status` is what the launcher exits with after `abort(7)`, where that is certain.
fn try_launcher(launcher: &str, abort_status: Option<i32>) {
    as_rank(act);
    let launch = |ranks: usize, role| rank_command(&format!("{launcher} -n {ranks}"), role);

    for key in ["", "a key of our own"] {
        let output = launch(5, "finish").env("TICKWIRE_JOB_KEY", key).output().unwrap();
        assert!(
            output.status.success() && text(&output).contains("gathered [0, 1, 2, 3, 4]"),
            "{output:?}"
        );
    }

    for device in ["shm", "udp"] {
        let mut check = Command::new("timeout");
        check.env("TICKWIRE_NET_INCLUDE", "lo").arg("120").args(launcher.split(' '));
        check.args(["-n", "3", env!("CARGO_BIN_EXE_tickwire"), "check", "--device", device]);
        let output = check.args(["--seconds", "1", "--json"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(report["ranks"] == 3 && report["errors"] == 0, "{report}");
        assert_eq!(report["devices"], serde_json::json!([device]));
    }

    let output = launch(3, "drop").output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let (status, notes) = failure(&mut launch(3, "abort"));
    assert!(abort_status.is_none_or(|code| status.code() == Some(code)), "{status}");
    assert_eq!(notes, "giving up\n");

    let (_, notes) = failure(launch(4, "absent").env("TICKWIRE_JOB_TIMEOUT", "5s"));
    assert!(notes.contains("(job.timeout) waiting for rank 1\n"), "{notes}");
}

#[test]
#[ignore = "needs Hydra: run .ci/launchers"]
fn hydra() {
    try_launcher(HYDRA, Some(7));
}

#[test]
#[ignore = "needs Open MPI: run .ci/launchers"]
fn open_mpi() {
    try_launcher(OPEN_MPI, Some(7));
}

#[test]
#[ignore = "needs Slurm: run .ci/launchers"]
fn slurm_with_pmi2() {
    try_launcher("srun --mpi=pmi2 --kill-on-bad-exit", None);
}

#[test]
#[ignore = "needs Slurm: run .ci/launchers"]
fn slurm_with_pmix() {
    try_launcher("srun --mpi=pmix --kill-on-bad-exit", None);
}

#[test]
#[ignore = "needs Slurm: run .ci/launchers"]
fn plain_srun_runs_one_task_and_refuses_several() {
    as_rank(|_| Job::from_env()?.finish());
    let one = rank_command("srun -n 1", "").output().unwrap();
    assert!(one.status.success(), "{one:?}");
    let four = rank_command("srun -n 4", "").output().unwrap();
    assert!(
        !four.status.success() && text(&four).contains("start it with `srun --mpi=pmi2`"),
        "{four:?}"
    );
}
