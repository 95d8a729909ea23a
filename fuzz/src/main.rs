//! Runs the target that `FUZZ_TARGET` names under libFuzzer, after writing its seeds to the
//! directory `FUZZ_CORPUS`. Without a name, it lists the targets.
//!
//! The targets live among the tests, where `cargo test` builds and runs them too.

#![no_main]

#[path = "../../api/cli/config"]
pub mod config {
    pub mod import;
}
#[path = "../../tests/faults/hostile"]
mod hostile {
    mod cable;
    pub mod frames;
    mod user;
}
#[path = "../../tests/fuzz/import.rs"]
mod import;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use tickwire_engine::fuzz::{self, Target};

/// As in the command, a module of which is built here.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let mut all = fuzz::targets();
    all.extend([import::TARGET, hostile::frames::TARGET]);
    let Ok(name) = std::env::var("FUZZ_TARGET") else {
        all.iter().for_each(|target| println!("{}", target.name));
        std::process::exit(0);
    };
    all.into_iter().find(|target| target.name == name).expect("FUZZ_TARGET names no target")
});

fn sow(target: &Target) {
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (index, seed) in (target.seeds)().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), seed).expect("a seed is not written");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(&TARGET), |input: &[u8]| {
    (TARGET.run)(input);
});
