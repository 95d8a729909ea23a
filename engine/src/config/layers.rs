//! [`Config`]: values gathered in layers, and their resolution into [`Settings`].

use super::table::nearest;
use super::{ConfigError, Findings, Origin, Parameter, Place, Settings};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::Path;

/// `TICKWIRE_*` variables that are not parameters.
const OTHER_VARIABLES: [&str; 4] =
    ["TICKWIRE_CONFIG", "TICKWIRE_RANK", "TICKWIRE_ROOT", "TICKWIRE_SIZE"];

/// Where each value of a [`Settings`] came from.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    origins: BTreeMap<&'static str, Origin>,
}

impl Settings {
    /// Where the value of the parameter `name` came from.
    pub fn origin(&self, name: &str) -> &Origin {
        self.provenance.origins.get(name).unwrap_or(&Origin::Default)
    }

    /// What is legal but unwise in these values.
    pub fn warnings(&self) -> Vec<String> {
        Findings::of(self).warnings(self)
    }

    /// Checks `text`, and takes it unless a higher layer has set the parameter.
    fn assign(&mut self, parameter: &Parameter, text: &str, origin: Origin) -> Result<(), String> {
        if origin.precedence() < self.origin(parameter.name).precedence() {
            return (parameter.store)(&mut self.clone(), text);
        }
        (parameter.store)(self, text)?;
        self.provenance.origins.insert(parameter.name, origin);
        Ok(())
    }
}

/// The parameters of an engine.
#[derive(Clone, Debug, Default)]
pub struct Config {
    settings: Settings,
}

impl Config {
    /// The defaults. Reads neither files nor the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, then the file that `TICKWIRE_CONFIG` names, then `TICKWIRE_*` variables.
    pub fn load() -> Result<Self, ConfigError> {
        let mut config = Self::new();
        let mut problems = Vec::new();
        if let Some(path) = std::env::var_os("TICKWIRE_CONFIG").filter(|path| !path.is_empty()) {
            config.read_file(path.as_ref(), &mut problems);
        }
        config.read_environment(std::env::vars_os(), &mut problems);
        ConfigError::unless_empty(problems).map(|()| config)
    }

    /// Sets a parameter, overriding files and the environment.
    pub fn set(mut self, name: &str, value: impl Display) -> Result<Self, ConfigError> {
        let problem = Parameter::find(name)
            .and_then(|row| self.settings.assign(row, &value.to_string(), Origin::Code))
            .map_err(|cause| format!("{name}: {cause}"));
        ConfigError::unless_empty(problem.err().into_iter().collect()).map(|()| self)
    }

    /// Reads a configuration file.
    pub fn file(mut self, path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let mut problems = Vec::new();
        self.read_file(path.as_ref(), &mut problems);
        ConfigError::unless_empty(problems).map(|()| self)
    }

    /// The value of a parameter as text, or `None` if there is no such parameter. A secret is masked.
    pub fn get(&self, name: &str) -> Option<String> {
        Parameter::find(name).ok().map(|parameter| parameter.value(&self.settings))
    }

    /// Checks the rules between parameters. For the engine: not part of the public API.
    #[doc(hidden)]
    pub fn resolve(&self) -> Result<Settings, ConfigError> {
        let findings = Findings::of(&self.settings);
        ConfigError::unless_empty(findings.errors(&self.settings))?;
        for warning in findings.warnings(&self.settings) {
            tracing::warn!("{warning}");
        }
        Ok(self.settings.clone())
    }

    fn read_file(&mut self, path: &Path, problems: &mut Vec<String>) {
        let origin = Origin::File(Place { path: path.into(), line: None });
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        let table = text.and_then(|text| text.parse::<toml::Table>().map_err(|e| e.to_string()));
        let table = match table {
            Ok(table) => table,
            Err(cause) => return problems.push(format!("{origin}: {cause}")),
        };
        for (section, rows) in table {
            let Some(rows) = rows.as_table() else {
                problems.push(format!("{origin}: {section} is not a section"));
                continue;
            };
            for (name, value) in rows {
                let name = format!("{section}.{name}");
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                let result = Parameter::find(&name)
                    .and_then(|row| self.settings.assign(row, &text, origin.clone()));
                problems.extend(result.err().map(|cause| format!("{origin}: {name}: {cause}")));
            }
        }
    }

    fn read_environment(
        &mut self,
        variables: impl Iterator<Item = (OsString, OsString)>,
        problems: &mut Vec<String>,
    ) {
        for (name, value) in variables.collect::<BTreeMap<_, _>>() {
            let name = name.to_string_lossy();
            let ours = name.starts_with("TICKWIRE_") && !name.starts_with("TICKWIRE_TEST_");
            if !ours || OTHER_VARIABLES.contains(&&*name) {
                continue;
            }
            let origin = Origin::Environment(name.to_string());
            let result = match (Parameter::all().find(|row| row.variable() == name), value.to_str())
            {
                (Some(row), Some(text)) => self.settings.assign(row, text, origin.clone()),
                (Some(_), None) => Err("the value is not UTF-8".into()),
                (None, _) => {
                    let known = Parameter::all().map(Parameter::variable);
                    let nearest = nearest(&name, known.chain(OTHER_VARIABLES.map(String::from)));
                    Err(format!("no such parameter; the nearest is {nearest}"))
                }
            };
            problems.extend(result.err().map(|cause| format!("{origin}: {cause}")));
        }
    }
}
