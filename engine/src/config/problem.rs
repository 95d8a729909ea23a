//! What can be wrong with a configuration, and where it came from.

use super::Settings;
use super::sections::SECTIONS;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A file, and a line of it unless the whole file is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The file, as it was named.
    pub path: Arc<Path>,
    /// Counted from 1.
    pub line: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.path.display())?;
        self.line.map_or(Ok(()), |line| write!(formatter, ":{line}"))
    }
}

/// Where a value came from. Each kind overrides those before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The table.
    Default,
    /// A configuration file.
    File(Place),
    /// The environment variable of this name.
    Environment(String),
    /// [`Config::set`](super::Config::set).
    Code,
}

impl Origin {
    pub(super) fn precedence(&self) -> u8 {
        match self {
            Self::Default => 0,
            Self::File(_) => 2,
            Self::Environment(_) => 3,
            Self::Code => 4,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(formatter, "default"),
            Self::File(place) => write!(formatter, "{place}"),
            Self::Environment(variable) => write!(formatter, "environment variable {variable}"),
            Self::Code => write!(formatter, "code"),
        }
    }
}

/// A configuration that cannot be used, with everything that is wrong with it.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    problems: Vec<String>,
}

impl ConfigError {
    /// One line for each problem: where it is, which parameter, and the cause.
    pub fn problems(&self) -> impl ExactSizeIterator<Item = &str> {
        self.problems.iter().map(String::as_str)
    }

    pub(super) fn unless_empty(problems: Vec<String>) -> Result<(), Self> {
        if problems.is_empty() { Ok(()) } else { Err(Self { problems }) }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [problem] = self.problems.as_slice() {
            return formatter.write_str(problem);
        }
        write!(formatter, "{} problems in the configuration:", self.problems.len())?;
        self.problems.iter().try_for_each(|problem| write!(formatter, "\n  {problem}"))
    }
}

/// As `Display`, since this is what a `main` that returns the error prints.
impl fmt::Debug for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for ConfigError {}

/// Collects what the sections' rules have to say about a set of values.
#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    errors: Vec<Finding>,
    warnings: Vec<Finding>,
}

#[derive(Debug, PartialEq)]
struct Finding {
    names: Vec<String>,
    message: String,
}

impl Findings {
    /// Refuses the configuration. The report adds the value and origin of each of `names`.
    pub fn error(&mut self, names: &[&str], message: impl fmt::Display) {
        self.errors.push(Finding::new(names, message));
    }

    /// Points out something legal but unwise, in the same way.
    pub fn warning(&mut self, names: &[&str], message: impl fmt::Display) {
        self.warnings.push(Finding::new(names, message));
    }

    pub(super) fn of(settings: &Settings) -> Self {
        let mut findings = Self::default();
        for rules in SECTIONS.iter().filter_map(|section| section.rules) {
            rules(settings, &mut findings);
        }
        findings
    }

    pub(super) fn errors(&self, settings: &Settings) -> Vec<String> {
        self.errors.iter().map(|finding| finding.describe(settings)).collect()
    }

    pub(super) fn warnings(&self, settings: &Settings) -> Vec<String> {
        self.warnings.iter().map(|finding| finding.describe(settings)).collect()
    }
}

impl Finding {
    fn new(names: &[&str], message: impl fmt::Display) -> Self {
        Self {
            names: names.iter().map(|&name| name.into()).collect(),
            message: message.to_string(),
        }
    }

    fn describe(&self, settings: &Settings) -> String {
        let values = self.names.iter().map(|name| match super::Parameter::find(name) {
            Ok(row) => format!("{name} = {} ({})", row.value(settings), settings.origin(name)),
            Err(cause) => unreachable!("a rule names {name}: {cause}"),
        });
        format!("{}: {}", values.collect::<Vec<_>>().join(", "), self.message)
    }
}
