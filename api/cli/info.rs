//! `tickwire info`: the devices that an engine here would use, and why not the others.

use std::io::{self, Write};
use std::process::ExitCode;

use tickwire::{Config, Error};
use tickwire_components::version::WIRE_VERSION;
use tickwire_engine::config::{Resolve, cpu_name};
use tickwire_engine::{Core, kinds};

use crate::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Info {
    version: &'static str,
    wire_version: u16,
    cpu: &'static str,
    /// Best first.
    devices: Vec<Row>,
}

#[derive(serde::Serialize)]
struct Row {
    name: &'static str,
    used: bool,
    /// What it found or, if it is not used, why.
    details: Vec<String>,
}

pub fn run(args: Args) -> Outcome {
    let settings = Config::load().and_then(|config| config.resolve()).map_err(Error::from)?;
    let core = Core::open(settings)?;
    let mut rows: Vec<_> = core.device_reports().filter(|row| row.0 != kinds::LOOPBACK).collect();
    rows.sort_by_key(|row| row.0);
    let devices = rows
        .into_iter()
        .map(|(kind, used, details)| Row { name: kind.name, used, details })
        .collect();
    let info = Info {
        version: env!("CARGO_PKG_VERSION"),
        wire_version: WIRE_VERSION,
        cpu: cpu_name(),
        devices,
    };

    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&info)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    writeln!(
        out,
        "Tickwire {}, wire version {}, on {}",
        info.version, info.wire_version, info.cpu
    )?;
    writeln!(out, "Each peer gets the first device in use that reaches it.")?;
    for row in info.devices {
        writeln!(out, "\n{}: {}", row.name, if row.used { "in use" } else { "not used" })?;
        row.details.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
