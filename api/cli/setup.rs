//! What the commands that run ranks of their own have in common.

use indicatif::{ProgressBar, ProgressStyle};
use tickwire::{Config, Error};
use tickwire_engine::config::Resolve;

use crate::Outcome;
use crate::ranks::Launch;

/// The loaded parameters, held to one device if the user named one.
pub fn config(device: Option<&str>) -> Result<Config, Error> {
    let config = Config::load()?;
    Ok(match device {
        Some(device) => config.set("device.exclude", "")?.set("device.include", device)?,
        None => config,
    })
}

/// Starts this command again as `ranks` ranks, which use no interface but loopback unless told to.
pub fn launch(ranks: u32, config: &Config) -> Outcome {
    let (settings, mut launch) = (config.resolve()?, Launch::this_command(ranks)?);
    let adapters = settings.device.include.iter().any(|kind| matches!(kind.name, "verbs" | "ud"));
    if settings.net.include.is_empty() && settings.net.exclude.is_empty() && !adapters {
        launch.environment.push(("TICKWIRE_NET_INCLUDE".into(), "lo".into()));
    }
    launch.run()
}

/// A bar on standard error, if that is a terminal and `shown` is set. It draws only when told to.
pub fn progress(steps: usize, shown: bool) -> ProgressBar {
    let bar = if shown { ProgressBar::new(steps as u64) } else { ProgressBar::hidden() };
    bar.with_style(
        ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("the template is valid"),
    )
}
