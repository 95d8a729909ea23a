//! `tickwire config`: show, check and import parameters.

pub mod import;
mod show;

use crate::Outcome;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tickwire::Config;
use tickwire_engine::config::check_everywhere;

/// The arguments of `tickwire config`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the parameters, each with its value, where that came from, and help
    Show(show::Args),
    /// Check names, values and the rules between them, and report all that is wrong
    Check {
        /// A configuration or profile file to check on its own [default: all that a job would read]
        file: Option<PathBuf>,
    },
    /// Translate Open MPI's, MVAPICH's and UCX's settings into a configuration file on standard output
    Import {
        /// Job scripts, parameter files, adapter INI files or lists of variables [default: the environment]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

/// Runs `tickwire config`.
pub fn run(args: Args) -> Outcome {
    match args.command {
        Command::Show(args) => show::run(&args),
        Command::Check { file } => check(file.as_deref()),
        Command::Import { files } => import::run(&files),
    }
}

fn check(file: Option<&Path>) -> Outcome {
    let config = file.map_or_else(Config::load, |file| Config::new().file(file))?;
    for warning in check_everywhere(&config)?.warnings() {
        eprintln!("warning: {warning}");
    }
    let subject = file.map_or("the configuration".into(), Path::to_string_lossy);
    writeln!(std::io::stdout(), "{subject} is valid")?;
    Ok(ExitCode::SUCCESS)
}
