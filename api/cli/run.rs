//! `tickwire run`: starts the ranks of a job on this host.

use std::ffi::OsString;
use std::num::NonZeroUsize;

use tickwire_engine::bootstrap::RANKS_MAX;

use crate::Outcome;
use crate::ranks::Launch;

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start; `-np N` works too
    #[arg(short = 'n', long, alias = "np", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS_MAX)))]
    ranks: u32,
    /// How many cores each rank is pinned to; ranks share cores once those allowed run out
    #[arg(long, value_name = "K", default_value = "1")]
    cores_per_rank: NonZeroUsize,
    /// Leave the ranks free to run on every allowed core
    #[arg(long, conflicts_with = "cores_per_rank")]
    no_pin: bool,
    /// Start each line of output with its rank, as in `[2] text`
    #[arg(short, long)]
    label: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Respells `mpirun`'s `-np` among the options of `run` in a command line. Clap would read it as `-n p`.
pub fn respell_np(mut words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|command| command != "run") {
        return words;
    }
    let mut rest = words.iter_mut().skip(2);
    while let Some(word) = rest.next() {
        if word == "-np" {
            *word = "--np".into();
        }
        match word.to_str() {
            Some("-n" | "-ln" | "--np" | "--ranks" | "--cores-per-rank") => _ = rest.next(),
            Some(option) if option.starts_with('-') && option != "--" => {}
            // From here on the words are the program's.
            _ => break,
        }
    }
    words
}

pub fn run(args: Args) -> Outcome {
    let mut command = args.command.into_iter();
    let launch = Launch {
        cores_per_rank: (!args.no_pin).then_some(args.cores_per_rank),
        label: args.label,
        program: command.next().ok_or("no program was given")?,
        arguments: command.collect(),
        pass_input: true,
        ..Launch::this_command(args.ranks)?
    };
    launch.run()
}
