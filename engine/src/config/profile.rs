//! Profiles: defaults that hold for some adapters, some CPUs, or both.

use super::document::{Document, FORMAT_VERSION};
use super::problem::Problems;
use super::text::{toml_string, toml_value};
use super::{ConfigError, Origin, Parameter, Place, Settings, Value, cpu_name};
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Whether a parameter is read once per adapter. The rest are fixed before any adapter is known.
fn is_per_adapter(name: &str) -> bool {
    (name.starts_with("verbs.") || name.starts_with("ud."))
        && !["verbs.max_ports", "verbs.fork_support"].contains(&name)
}

/// A model of adapter, as `ibv_devinfo` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterId {
    /// `vendor_id`.
    pub vendor: u32,
    /// `vendor_part_id`.
    pub part: u32,
}

/// Values, and the hardware that they are for. `Display` gives its `[[profile]]` table.
///
/// ```no_run
/// # use tickwire_engine::config::{Profile, cpu_name};
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let mut profile = Profile::new("tuned", "measured by tickwire tune");
/// profile.cpu = Some(cpu_name().into());
/// profile.set("job.timeout", "90s")?;
/// profile.write(&profile.default_path().ok_or("no home directory")?)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// What reports call it.
    pub name: String,
    /// Where its values come from, and whether they were measured.
    pub source: String,
    /// The adapters' vendors. Without any, it holds whatever the adapter.
    pub vendor_ids: Vec<u32>,
    /// The adapters' models. Without any, it holds for all of those vendors'.
    pub part_ids: Vec<u32>,
    /// Text that [`cpu_name`] must contain, in either letter case.
    pub cpu: Option<String>,
    values: Vec<(&'static Parameter, String, Option<Place>)>,
    place: Option<Place>,
    is_built_in: bool,
}

impl Profile {
    /// A profile with no values that holds everywhere.
    pub fn new(name: impl Into<String>, source: impl Into<String>) -> Self {
        Self { name: name.into(), source: source.into(), ..Self::default() }
    }

    /// Checks and sets a value. Name the adapters first: their profiles take `verbs.*` and `ud.*` only.
    pub fn set(&mut self, name: &str, value: impl Display) -> Result<(), ConfigError> {
        self.put(name, &value.to_string(), None)
            .and_then(|()| self.check_conditions())
            .map_err(|cause| ConfigError::new(format!("{name}: {cause}")))
    }

    /// Where [`Config::load`](super::Config::load) looks for it, unless `TICKWIRE_PROFILES` is set.
    ///
    /// The file is named after profile and hardware, since unlike hosts may share a home directory.
    pub fn default_path(&self) -> Option<PathBuf> {
        let ids = self.vendor_ids.iter().chain(&self.part_ids).take(2).map(|id| format!("{id:x}"));
        let words: Vec<_> =
            [self.name.clone()].into_iter().chain(ids).chain(self.cpu.clone()).collect();
        let words = words.iter().flat_map(|word| word.split(|c: char| !c.is_ascii_alphanumeric()));
        let stem = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        Some(default_directory()?.join(stem.to_ascii_lowercase() + ".toml"))
    }

    /// Writes a file of this profile alone, making its directory.
    ///
    /// The file is replaced in one step, so a job that starts meanwhile never reads half of it.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let text = format!("version = {FORMAT_VERSION}\n\n{self}");
        // A link or a device such as /dev/stdout is written through, never replaced.
        if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return std::fs::write(path, text);
        }
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
        let written = std::fs::File::create(&partial)
            .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
            .and_then(|()| std::fs::rename(&partial, path));
        written.inspect_err(|_| drop(std::fs::remove_file(&partial)))
    }

    pub(super) fn starting_at(place: Place) -> Self {
        Self { place: Some(place), ..Self::new("unnamed", "") }
    }

    pub(super) fn read_pair(
        &mut self,
        name: &str,
        text: &str,
        place: &Place,
    ) -> Result<(), String> {
        match name {
            "name" => self.name = text.into(),
            "source" => self.source = text.into(),
            "cpu" => self.cpu = Some(text.into()),
            "vendor_id" => self.vendor_ids = parse_ids(text)?,
            "vendor_part_id" => self.part_ids = parse_ids(text)?,
            _ if name.contains('.') => self.put(name, text, Some(place.clone()))?,
            _ => {
                let keys = "name, source, cpu, vendor_id, vendor_part_id";
                return Err(format!("a profile takes {keys} and parameters by their full names"));
            }
        }
        Ok(())
    }

    fn put(&mut self, name: &str, text: &str, place: Option<Place>) -> Result<(), String> {
        let parameter = Parameter::find(name)?;
        if parameter.secret {
            return Err("a secret does not belong in a profile".into());
        }
        parameter.check(text)?;
        self.values.retain(|(earlier, ..)| earlier.name != parameter.name);
        self.values.push((parameter, text.into(), place));
        Ok(())
    }

    /// Refuses conditions under which a value could never take effect.
    pub(super) fn check_conditions(&self) -> Result<(), String> {
        let at =
            |place: &Option<Place>| place.as_ref().map_or(String::new(), |at| format!("{at}: "));
        if self.vendor_ids.is_empty() && !self.part_ids.is_empty() {
            return Err(format!(
                "{}a profile with vendor_part_id needs vendor_id",
                at(&self.place)
            ));
        }
        match self.values.iter().find(|(parameter, ..)| !is_per_adapter(parameter.name)) {
            Some((parameter, _, place)) if self.names_adapters() => Err(format!(
                "{}{} holds for the whole engine, so a profile with vendor_id cannot set it",
                at(place),
                parameter.name
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn names_adapters(&self) -> bool {
        !self.vendor_ids.is_empty()
    }

    pub(super) fn suits_adapter(&self, adapter: AdapterId) -> bool {
        self.vendor_ids.contains(&adapter.vendor)
            && (self.part_ids.is_empty() || self.part_ids.contains(&adapter.part))
    }

    pub(super) fn suits_this_cpu(&self) -> bool {
        let fold =
            |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        self.cpu.as_ref().is_none_or(|cpu| fold(cpu_name()).contains(&fold(cpu)))
    }

    /// Sets the values that no higher layer has set, whether or not the conditions hold.
    pub(super) fn apply(&self, settings: &mut Settings) {
        let specificity = u8::from(self.cpu.is_some())
            + 2 * (u8::from(self.names_adapters()) + u8::from(!self.part_ids.is_empty()));
        for (parameter, text, place) in &self.values {
            let origin = Origin::Profile {
                name: self.name.clone(),
                source: self.source.clone(),
                place: place.clone().filter(|_| !self.is_built_in),
                specificity,
            };
            settings
                .assign(parameter, text, origin)
                .expect("the value was checked when it was set");
        }
    }
}

impl Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "[[profile]]\nname = {}", toml_string(&self.name))?;
        if !self.source.is_empty() {
            writeln!(formatter, "source = {}", toml_string(&self.source))?;
        }
        if self.names_adapters() {
            let ids: Vec<_> = self.vendor_ids.iter().map(|id| format!("{id:#x}")).collect();
            writeln!(formatter, "vendor_id = [{}]", ids.join(", "))?;
        }
        if !self.part_ids.is_empty() {
            writeln!(formatter, "vendor_part_id = {:?}", self.part_ids)?;
        }
        if let Some(cpu) = &self.cpu {
            writeln!(formatter, "cpu = {}", toml_string(cpu))?;
        }
        self.values.iter().try_for_each(|(parameter, text, _)| {
            writeln!(formatter, "{} = {}", parameter.name, toml_value(text))
        })
    }
}

fn parse_ids(text: &str) -> Result<Vec<u32>, String> {
    let ids = Vec::parse(text)?;
    if ids.is_empty() { Err("the list is empty: leave it out to mean all".into()) } else { Ok(ids) }
}

pub(super) fn built_in() -> &'static [Profile] {
    static PROFILES: LazyLock<Vec<Profile>> = LazyLock::new(|| {
        let mut problems = Problems::default();
        let text = include_str!("built_in_profiles.toml");
        let document =
            Document::parse(text, Path::new("built_in_profiles.toml").into(), &mut problems);
        problems.into_result().expect("the built-in profiles parse");
        document
            .profiles
            .into_iter()
            .map(|profile| Profile { is_built_in: true, ..profile })
            .collect()
    });
    &PROFILES
}

fn default_directory() -> Option<PathBuf> {
    let directory =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = directory("XDG_CONFIG_HOME").or_else(|| Some(directory("HOME")?.join(".config")))?;
    Some(base.join("tickwire/profiles"))
}

/// The user's profile files: those that `TICKWIRE_PROFILES` names, or else the default directory's.
pub(super) fn user_files(problems: &mut Problems) -> Vec<PathBuf> {
    let paths: Vec<_> = match std::env::var_os("TICKWIRE_PROFILES") {
        Some(list) => std::env::split_paths(&list).filter(|path| path != Path::new("")).collect(),
        None => default_directory().filter(|directory| directory.is_dir()).into_iter().collect(),
    };
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path);
            continue;
        }
        match toml_files_in(&path) {
            Ok(found) => files.extend(found),
            Err(error) => problems.add(format!("{}: cannot be read: {error}", path.display())),
        }
    }
    files
}

/// Leaves out hidden files, such as editors' locks.
fn toml_files_in(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in directory.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        if name.ends_with(".toml") && !name.starts_with('.') {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Findings;

    #[test]
    fn each_built_in_profile_keeps_the_rules_and_says_whether_it_was_measured() {
        for profile in built_in() {
            // Only `Settings::for_adapter` applies them.
            assert!(profile.names_adapters(), "{}", profile.name);
            assert!(profile.source.contains("measured"), "{}", profile.name);
            let mut settings = Settings::default();
            profile.apply(&mut settings);
            assert_eq!(Findings::of(&settings), Findings::default(), "{}", profile.name);
        }
    }
}
