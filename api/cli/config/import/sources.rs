//! Finds Open MPI's and MVAPICH's settings in the environment and in files.

use std::fmt;
use std::path::Path;
use tickwire_engine::config::text::{self, Statement};

/// One assignment, as its author wrote it.
pub struct Setting {
    pub name: String,
    pub value: String,
    /// "FILE:LINE", or "environment".
    pub place: String,
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.place, self.name)
    }
}

/// A `[section]` of one of Open MPI's adapter files.
pub struct AdapterSection {
    pub name: String,
    pub place: String,
    pub settings: Vec<Setting>,
}

/// All that was found, in order.
#[derive(Default)]
pub struct Sources {
    pub settings: Vec<Setting>,
    pub adapters: Vec<AdapterSection>,
    pub errors: Vec<String>,
}

impl Sources {
    pub fn read_environment(&mut self) {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        variables.sort();
        for (name, value) in variables {
            let name = name.to_string_lossy().into_owned();
            if !has_prefix(&name, &["MV2_", "MVP_", "OMPI_MCA_"]) {
                continue;
            }
            match value.into_string() {
                Ok(value) => {
                    self.settings.push(Setting { name, value, place: "environment".into() })
                }
                Err(_) => self.errors.push(format!("environment: {name}: the value is not UTF-8")),
            }
        }
    }

    pub fn read_file(&mut self, path: &Path) {
        match text::read(path) {
            Ok(text) => self.read_text(&text, path),
            Err(cause) => self.errors.push(format!("{}: {cause}", path.display())),
        }
    }

    /// The kind of file shows in its lines, so its name does not matter.
    pub fn read_text(&mut self, text: &str, path: &Path) {
        let earlier_sections = self.adapters.len();
        for (line, statement) in text::statements(text) {
            let place = format!("{}:{line}", path.display());
            let pairs = match statement {
                Statement::Header(name) => {
                    // The name is only a label, so bytes that are not UTF-8 need not stop the import.
                    let name = name.replace(char::REPLACEMENT_CHARACTER, "?");
                    self.adapters.push(AdapterSection { name, place, settings: Vec::new() });
                    continue;
                }
                Statement::Pair(name, value) => assignment(&name, value),
                Statement::Words(words) => command(&words),
                Statement::Malformed(cause) => Err(cause),
            };
            let pairs = pairs.unwrap_or_else(|cause| {
                self.errors.push(format!("{place}: {cause}"));
                Vec::new()
            });
            for (name, value) in pairs {
                let is_global = has_prefix(&name, &["MV2_", "MVP_", "OMPI_MCA_", "btl", "pml"]);
                let list = match self.adapters[earlier_sections..].last_mut() {
                    Some(section) if !is_global => &mut section.settings,
                    _ => &mut self.settings,
                };
                list.push(Setting { name, value, place: place.clone() });
            }
        }
    }
}

fn has_prefix(name: &str, prefixes: &[&str]) -> bool {
    let starts =
        |prefix: &&str| name.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix));
    prefixes.iter().any(starts)
}

/// Words that may stand before `NAME=value` in a shell's or a launcher's line.
fn is_introducer(word: &str) -> bool {
    ["export", "declare", "env", "-x"].iter().any(|known| word.eq_ignore_ascii_case(known))
}

fn assignment(before: &str, value: String) -> Result<Vec<(String, String)>, String> {
    let words: Vec<_> = before.split_whitespace().skip_while(|word| is_introducer(word)).collect();
    let holds_more = value.split_whitespace().skip(1).any(|word| word.contains('='));
    match words[..] {
        [name] if !holds_more => Ok(vec![(name.into(), value)]),
        _ => command(&format!("{before}={value}")),
    }
}

/// Reads a line of `--mca name value`, `setenv NAME value` and `NAME=value`.
fn command(line: &str) -> Result<Vec<(String, String)>, String> {
    let mut words = line.split_whitespace().filter(|word| !is_introducer(word));
    let mut pairs = Vec::new();
    while let Some(word) = words.next() {
        let pair = match word.to_ascii_lowercase().as_str() {
            "--mca" | "-mca" | "setenv" => words.next().zip(words.next()),
            _ => word.split_once('=').filter(|(name, _)| !name.is_empty()),
        };
        let (name, value) =
            pair.ok_or("expected `name = value`, `--mca name value` or `[adapter]`")?;
        pairs.push((name.into(), value.trim_matches(['"', '\'']).into()));
    }
    Ok(pairs)
}
