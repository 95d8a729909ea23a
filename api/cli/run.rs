//! `tickwire run`: starts the ranks of a job on this host.

use std::ffi::OsString;
use std::num::NonZeroUsize;

use tickwire_engine::bootstrap::RANKS_MAX;

use crate::Outcome;
use crate::ranks::Launch;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS_MAX)))]
    ranks: u32,
    /// How many cores each rank is pinned to; ranks share cores once those allowed run out
    #[arg(long, value_name = "K", default_value = "1")]
    cores_per_rank: NonZeroUsize,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    let mut command = args.command.into_iter();
    let launch = Launch {
        cores_per_rank: args.cores_per_rank,
        program: command.next().ok_or("no program was given")?,
        arguments: command.collect(),
        pass_input: true,
        ..Launch::this_command(args.ranks)?
    };
    launch.run()
}
