//! The `tickwire` command.

mod config;
mod ranks;
mod run;

use clap::{Parser, Subcommand};
use std::io::ErrorKind;
use std::process::ExitCode;

/// What a subcommand returns. `main` prints an error and exits with 1.
type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

/// Tagged messages and one-sided operations over shared memory, RDMA verbs and UDP.
#[derive(Parser)]
#[command(name = "tickwire", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show, check or import parameters
    Config(config::Args),
    /// Start pinned ranks of a program on this host
    Run(run::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Config(args) => config::run(args),
        Command::Run(args) => run::run(args),
    };
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` may leave early, which needs no message.
        let cause = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        if cause != Some(ErrorKind::BrokenPipe) {
            eprintln!("tickwire: {error}");
        }
        ExitCode::FAILURE
    })
}
