//! `tickwire config show`.

use crate::Outcome;
use std::io::{self, Write};
use std::process::ExitCode;
use tickwire::Config;
use tickwire_engine::config::text::{normal_name, toml_value};
use tickwire_engine::config::{
    AdapterId, Parameter, Resolve, Settings, Value, cpu_name, unchecked,
};

const HELP_WIDTH: usize = 96;

#[derive(clap::Args)]
pub struct Args {
    /// Only these parameters or sections
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Only parameters up to this level: 1 is for everyone, 9 for developers
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u8).range(1..=9))]
    level: u8,
    /// Apply the profiles for this adapter, by the ids that ibv_devinfo shows
    #[arg(long, value_name = "VENDOR:PART", value_parser = parse_adapter)]
    adapter: Option<AdapterId>,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

fn parse_adapter(text: &str) -> Result<AdapterId, String> {
    let (vendor, part) = text.split_once(':').ok_or("expected two ids, such as 0x2c9:4119")?;
    Ok(AdapterId { vendor: u32::parse(vendor)?, part: u32::parse(part)? })
}

pub fn run(args: &Args) -> Outcome {
    let rows = select(&args.names)?;
    let config = Config::load()?;
    // Values that break a rule are still shown, since that is how their origins are found.
    let checked = match args.adapter {
        Some(adapter) => unchecked(&config).for_adapter(adapter),
        None => config.resolve(),
    };
    let settings = checked.as_ref().unwrap_or(unchecked(&config));
    let mut out = io::stdout().lock();
    if !args.json {
        writeln!(out, "CPU, for profiles: {}", cpu_name())?;
    }
    for row in rows.into_iter().filter(|row| row.level <= args.level) {
        let write = if args.json { write_json } else { write_text };
        write(&mut out, row, settings)?;
    }
    for warning in checked?.warnings() {
        eprintln!("warning: {warning}");
    }
    Ok(ExitCode::SUCCESS)
}

fn select(names: &[String]) -> Result<Vec<&'static Parameter>, String> {
    if names.is_empty() {
        return Ok(Parameter::all().collect());
    }
    let mut rows = Vec::new();
    for name in names {
        let section = format!("{}.", normal_name(name));
        let before = rows.len();
        rows.extend(Parameter::all().filter(|row| row.name.starts_with(&section)));
        if rows.len() == before {
            rows.push(Parameter::find(name).map_err(|cause| format!("{name}: {cause}"))?);
        }
    }
    Ok(rows)
}

fn write_text(out: &mut dyn Write, row: &Parameter, settings: &Settings) -> io::Result<()> {
    let (value, origin) = (toml_value(&row.value(settings)), settings.origin(row.name));
    writeln!(out, "\n{} = {value}  ({origin})", row.name)?;
    let mut line = String::new();
    for word in row.help().split(' ') {
        if line.len() + word.len() >= HELP_WIDTH {
            writeln!(out, "   {}", std::mem::take(&mut line))?;
        }
        line.extend([" ", word]);
    }
    writeln!(out, "   {line}")?;
    let range = row.range.map_or(String::new(), |(low, high)| format!(", {low} to {high}"));
    let (syntax, default) = (row.syntax(), toml_value(row.default));
    writeln!(out, "    [{syntax}{range}; default {default}; level {}]", row.level)
}

fn write_json(out: &mut dyn Write, row: &Parameter, settings: &Settings) -> io::Result<()> {
    let object = serde_json::json!({
        "name": row.name,
        "value": row.value(settings),
        "origin": settings.origin(row.name).to_string(),
        "type": row.syntax(),
        "default": row.default,
        "range": row.range,
        "level": row.level,
        "help": row.help(),
    });
    writeln!(out, "{object}")
}
