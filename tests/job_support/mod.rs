//! Runs a test's own code as the ranks of a job, by starting the test binary again.

use std::process::{Command, Output, Stdio};

use tickwire::Error;

const ROLE: &str = "TICKWIRE_TEST_ROLE";

/// In a process that [`rank_command`] started, runs `body` with its role and exits. Otherwise does nothing.
pub fn as_rank(body: impl FnOnce(&str) -> Result<(), Error>) {
    let Ok(role) = std::env::var(ROLE) else { return };
    if let Err(error) = body(&role) {
        // One write, so that ranks' lines do not mix.
        let line = format!("failed: {error}\n");
        eprint!("{line}");
        std::process::exit(1);
    }
    std::process::exit(0);
}

/// Runs the calling test again, behind the words of `launcher`, for two minutes at most. Ranks use shared
/// memory only.
pub fn rank_command(launcher: &str, role: &str) -> Command {
    let mut command = Command::new("timeout");
    command
        .args(["--kill-after=5", "120"])
        .args(launcher.split_whitespace())
        .arg(std::env::current_exe().unwrap())
        .args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
            "--nocapture",
            "--quiet",
        ])
        .env(ROLE, role)
        .env("TICKWIRE_DEVICE_INCLUDE", "shm")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// All that a process printed.
pub fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}
