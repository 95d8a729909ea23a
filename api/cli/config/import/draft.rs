//! The parameters that a list of foreign settings comes to.

use super::knobs::{self, Rule};
use super::sources::Setting;
use super::{devices, unused};
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use tickwire_engine::config::sections::SECTIONS;
use tickwire_engine::config::text::toml_value;
use tickwire_engine::config::{Parameter, Value};

/// What goes to standard error.
pub struct Report {
    pub notes: Vec<String>,
    pub errors: Vec<String>,
}

/// Why a setting gives no value.
pub enum Skip {
    /// It is valid but means nothing here, for this reason.
    NoEffect(&'static str),
    /// Its value is wrong, in this way.
    Invalid(String),
}

impl From<String> for Skip {
    fn from(cause: String) -> Self {
        Self::Invalid(cause)
    }
}

pub type Translated<T = ()> = Result<T, Skip>;

/// The values so far, and the setting that is being translated.
pub struct Draft<'a> {
    /// By parameter: the value, and the settings that led to it.
    values: BTreeMap<&'static str, (String, Vec<&'a Setting>)>,
    /// The last setting of each canonical name.
    given: HashMap<String, &'a Setting>,
    current: Option<&'a Setting>,
    notes: Vec<String>,
}

impl<'a> Draft<'a> {
    /// Translates `settings`, whose names lack `prefix`. Each ends up in a value or in `report`.
    pub fn translate(settings: &'a [Setting], prefix: &str, report: &mut Report) -> Self {
        let mut draft = Self {
            values: BTreeMap::new(),
            given: HashMap::new(),
            current: None,
            notes: Vec::new(),
        };
        let names = settings.iter().map(|setting| canonical(&format!("{prefix}{}", setting.name)));
        let mut work: Vec<_> =
            names.zip(settings).map(|(name, s)| (knobs::find(&name), name, s)).collect();
        draft.given.extend(work.iter().map(|(_, name, setting)| (name.clone(), *setting)));
        work.sort_by_key(|(found, ..)| {
            found.and_then(|(row, rule)| rule.is_derived().then_some(row))
        });
        for (found, name, setting) in work {
            let last = draft.given[&name];
            draft.current = Some(setting);
            let value = setting.value.trim();
            let reason = match found.map(|(_, rule)| rule) {
                // A script may well pass the same options to several commands.
                _ if !std::ptr::eq(last, setting) && last.value == setting.value => None,
                _ if !std::ptr::eq(last, setting) => Some(format!("{} sets it again", last.place)),
                None => Some(unused::reason(&name)),
                Some(_) if value.is_empty() => Some("it is empty".into()),
                Some(_) if value.contains('$') => {
                    Some(format!("only a run of the script could tell what {value} is"))
                }
                Some(rule) => match draft.apply(rule, value) {
                    Ok(()) => None,
                    Err(Skip::NoEffect(reason)) => Some(reason.into()),
                    Err(Skip::Invalid(cause)) => {
                        report.errors.push(format!("{setting}: {cause}"));
                        None
                    }
                },
            };
            report.notes.append(&mut draft.notes);
            report
                .notes
                .extend(reason.map(|reason| format!("{setting} has no effect here: {reason}")));
        }
        devices::prefer_inclusion(&mut draft);
        report.notes.append(&mut draft.notes);
        draft
    }

    fn apply(&mut self, rule: &Rule, value: &str) -> Translated {
        match *rule {
            Rule::Same(name) => self.set(name, value),
            Rule::Converted(name, convert) => self.set(name, convert(value)?),
            Rule::Custom(translate) | Rule::Derived(translate) => translate(self, value),
        }
    }

    /// Gives a parameter its value. Another knob's different value is reported and dropped.
    pub fn set(&mut self, name: &'static str, value: impl Display) -> Translated {
        let value = value.to_string();
        if let Some((earlier, origins)) = self.values.get_mut(name)
            && *earlier != value
            && let Some(current) = self.current
        {
            self.notes.extend(origins.drain(..).map(|origin| {
                format!(
                    "{origin} has no effect here: {} also sets {name}, to {value}",
                    current.name
                )
            }));
        }
        self.refine(name, value)
    }

    /// Gives a parameter a value that was worked out from its present one.
    pub fn refine(&mut self, name: &'static str, value: impl Display) -> Translated {
        let value = value.to_string();
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Skip::Invalid("the value is not UTF-8".into()));
        }
        Parameter::find(name)?.check(&value).map_err(|cause| format!("{cause} (as {name})"))?;
        let (held, origins) = self.values.entry(name).or_default();
        *held = value;
        origins.extend(self.current);
        Ok(())
    }

    /// Takes a parameter's value back, and reports the settings that gave it.
    pub fn withdraw(&mut self, name: &str, reason: &str) {
        let origins = self.values.remove(name).into_iter().flat_map(|(_, origins)| origins);
        self.notes.extend(origins.map(|origin| format!("{origin} has no effect here: {reason}")));
    }

    /// Says how the translation of the current setting differs from what was asked for.
    pub fn note(&mut self, remark: impl Display) {
        self.notes.extend(self.current.map(|setting| format!("{setting}: {remark}")));
    }

    /// Whether a setting has given the parameter a value.
    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// A parameter's value so far, or its default.
    pub fn get<T: Value>(&self, name: &str) -> Translated<T> {
        let default = Parameter::find(name)?.default;
        Ok(T::parse(self.values.get(name).map_or(default, |(value, _)| value))?)
    }

    /// The value of another knob, if it was given.
    pub fn knob(&self, name: &str) -> Option<&'a str> {
        self.given.get(&canonical(name)).map(|setting| setting.value.trim())
    }

    pub fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, (value, _))| (*name, value.as_str()))
    }

    /// The values by section, each under comments that name the settings it came from.
    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        for section in SECTIONS {
            let mut header = Some(format!("\n[{}]\n", section.name));
            for row in section.parameters {
                let Some((value, origins)) = self.values.get(row.name) else { continue };
                text.extend(header.take());
                for Setting { name, value, place } in origins {
                    let comment = format!("{name} = {value} ({place})");
                    text += &format!("# {}\n", comment.replace(char::is_control, " "));
                }
                text +=
                    &format!("{} = {}\n", &row.name[section.name.len() + 1..], toml_value(value));
            }
        }
        text
    }
}

/// One spelling for a knob, whatever its letter case, its release and where it was set.
pub fn canonical(name: &str) -> String {
    let name = name.trim_matches(['"', '\'']).to_ascii_lowercase().replace('-', "_");
    let name = name.strip_prefix("ompi_mca_").unwrap_or(&name);
    if let Some(rest) = name.strip_prefix("mv2_").or(name.strip_prefix("mvp_")) {
        return format!("MV2_{}", rest.to_ascii_uppercase());
    }
    if let Some(rest) = name.strip_prefix("ucx_") {
        // UCX has two implementations of each InfiniBand transport, and one device stands for both.
        let rest = rest.replacen("_verbs_", "_", 1).replacen("_mlx5_", "_", 1);
        return format!("UCX_{}", rest.to_ascii_uppercase());
    }
    // Open MPI 5 renamed `vader` to `sm`.
    if let Some(rest) = name.strip_prefix("btl_sm_") {
        return format!("btl_vader_{rest}");
    }
    match name.strip_prefix("btl_openib_") {
        Some(rest) => {
            let rest = rest.strip_prefix("ib_").unwrap_or(rest);
            format!("btl_openib_{}", rest.replace("hca_", "device_"))
        }
        None => name.into(),
    }
}
