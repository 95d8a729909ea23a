//! What can be wrong with a configuration, and where it came from.

use super::Settings;
use super::sections::SECTIONS;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A line of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The file, as it was named.
    pub path: Arc<Path>,
    /// Counted from 1.
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.path.display(), self.line)
    }
}

/// Where a value came from. Each kind overrides those before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The table.
    Default,
    /// A profile. The user's override those built in, and then the more specific one wins.
    Profile {
        /// The profile's name.
        name: String,
        /// What it says about where its values come from.
        source: String,
        /// `None` if it is built in.
        place: Option<Place>,
        /// Higher for narrower conditions.
        specificity: u8,
    },
    /// A configuration file.
    File(Place),
    /// The environment variable of this name.
    Environment(String),
    /// [`Config::set`](super::Config::set).
    Code,
}

impl Origin {
    pub(super) fn precedence(&self) -> (u8, u8) {
        match *self {
            Self::Default => (0, 0),
            Self::Profile { place: None, specificity, .. } => (1, specificity),
            Self::Profile { place: Some(_), specificity, .. } => (2, specificity),
            Self::File(_) => (3, 0),
            Self::Environment(_) => (4, 0),
            Self::Code => (5, 0),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(formatter, "default"),
            Self::Profile { name, source, place, .. } => {
                match place {
                    Some(place) => write!(formatter, "profile {name:?} at {place}")?,
                    None => write!(formatter, "built-in profile {name:?}")?,
                }
                if source.is_empty() { Ok(()) } else { write!(formatter, ", {source}") }
            }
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

    pub(super) fn new(problem: String) -> Self {
        Self { problems: vec![problem] }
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

/// A [`ConfigError`] in the making.
#[derive(Default)]
pub(super) struct Problems {
    lines: Vec<String>,
    /// Parameters whose value was refused. A rule that names one was checked on the wrong value.
    distrusted: Vec<String>,
}

impl Problems {
    /// More than this means the wrong file, not a list of slips.
    const MOST: usize = 100;

    pub fn add(&mut self, problem: String) {
        if self.is_full() || self.lines.contains(&problem) {
            return;
        }
        self.lines.push(problem);
        if self.lines.len() == Self::MOST - 1 {
            self.lines.push("too many problems: the rest was not checked".into());
        }
    }

    pub fn distrust(&mut self, name: &str) {
        self.distrusted.push(name.into());
    }

    pub fn add_broken_rules(&mut self, settings: &Settings) {
        for finding in Findings::of(settings).errors {
            if !finding.names.iter().any(|name| self.distrusted.contains(name)) {
                self.add(finding.describe(settings));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.lines.len() >= Self::MOST
    }

    pub fn into_result(self) -> Result<(), ConfigError> {
        if self.is_empty() { Ok(()) } else { Err(ConfigError { problems: self.lines }) }
    }
}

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

impl From<ConfigError> for tickwire_components::error::Error {
    fn from(error: ConfigError) -> Self {
        Self::Config(error.to_string().into())
    }
}
