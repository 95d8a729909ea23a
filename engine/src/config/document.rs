//! A configuration file: an optional `version`, parameters by section, and `[[profile]]` tables.

use super::problem::Problems;
use super::text::{self, Statement, normal_name};
use super::{Parameter, Place, Profile, Value};
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

/// The format that this release writes. A file without `version` is taken to have this one.
pub const FORMAT_VERSION: u32 = 1;

/// Each profile is checked against a copy of all the other values.
const MOST_PROFILES: usize = 1024;

/// What a file says. Every value has been checked against its own row.
#[derive(Default)]
pub(super) struct Document {
    pub values: Vec<(&'static Parameter, String, Place)>,
    pub profiles: Vec<Profile>,
}

impl Document {
    /// Reads all that is right, and adds the rest to `problems`.
    pub fn read(path: &Path, problems: &mut Problems) -> Self {
        match text::read(path) {
            Ok(text) => Self::parse(&text, path.into(), problems),
            Err(cause) => {
                problems.add(format!("{}: {cause}", path.display()));
                Self::default()
            }
        }
    }

    pub fn parse(text: &str, path: Arc<Path>, problems: &mut Problems) -> Self {
        let mut reader = Reader::default();
        for (line, statement) in text::statements(text) {
            let place = Place { path: path.clone(), line };
            let result = match statement {
                Statement::Header(name) => reader.enter(&normal_name(&name), &place),
                Statement::Pair(name, value) => reader.pair(&name, &value, &place, problems),
                Statement::Words(_) => Err("expected `name = value` or `[section]`".into()),
                Statement::Malformed(cause) => Err(cause),
            };
            if let Err(cause) = result {
                problems.add(format!("{place}: {cause}"));
            }
            if reader.has_given_up || problems.is_full() {
                break;
            }
        }
        for profile in &reader.document.profiles {
            if let Err(problem) = profile.check_conditions() {
                problems.add(problem);
            }
        }
        reader.document
    }
}

#[derive(Default)]
struct Reader {
    document: Document,
    /// What the last header puts before each name.
    prefix: String,
    in_profile: bool,
    /// The rest of the file is not read.
    has_given_up: bool,
    /// The line and value of each name so far, by the number of its profile.
    seen: HashMap<(Option<usize>, String), (usize, String)>,
}

impl Reader {
    fn enter(&mut self, header: &str, place: &Place) -> Result<(), String> {
        self.in_profile = false;
        self.prefix = format!("{header}.");
        if header == "profile" {
            if self.document.profiles.len() == MOST_PROFILES {
                self.has_given_up = true;
                return Err(format!("a file has at most {MOST_PROFILES} profiles"));
            }
            self.document.profiles.push(Profile::starting_at(place.clone()));
        }
        if let Some(section) = self.prefix.strip_prefix("profile.") {
            if self.document.profiles.is_empty() {
                return Err(format!("[{header}] needs a [[profile]] before it"));
            }
            self.in_profile = true;
            self.prefix = section.to_owned();
        }
        Ok(())
    }

    fn pair(
        &mut self,
        name: &str,
        value: &str,
        place: &Place,
        problems: &mut Problems,
    ) -> Result<(), String> {
        let name = format!("{}{}", self.prefix, normal_name(name));
        self.take(&name, value, place).map_err(|cause| {
            problems.distrust(&name);
            format!("{name}: {cause}")
        })
    }

    fn take(&mut self, name: &str, value: &str, place: &Place) -> Result<(), String> {
        let scope = self.in_profile.then_some(self.document.profiles.len());
        if let Some((line, earlier)) =
            self.seen.insert((scope, name.into()), (place.line, value.into()))
            && earlier != value
        {
            return Err(format!("ambiguous: line {line} gives it another value"));
        }
        if self.in_profile
            && let Some(profile) = self.document.profiles.last_mut()
        {
            return profile.read_pair(name, value, place);
        }
        if name == "version" {
            // In a format that we do not know, every further line could give a false error.
            self.has_given_up = u32::parse(value)? != FORMAT_VERSION;
            if self.has_given_up {
                return Err(format!("this release reads format {FORMAT_VERSION}, not {value}"));
            }
            return Ok(());
        }
        let parameter = Parameter::find(name)?;
        parameter.check(value)?;
        self.document.values.push((parameter, value.into(), place.clone()));
        Ok(())
    }
}
