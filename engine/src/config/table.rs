//! The one table of parameters, and the macros that fill it.
//!
//! A section is a file in `sections/`, named in the list in `sections/mod.rs`:
//!
//! ```text
//! use crate::config::{Findings, Settings, Size, choice, parameters};
//!
//! choice!(Protocol { Read = "read" | "rget", Write = "write" });
//!
//! parameters! {
//!     /// The shared-memory device.
//!     pub struct ShmSettings in shm, rules = rules {
//!         /// Help for the user.
//!         ring_size: Size = "256K", range "4K"..="1G", level 4;
//!         /// Level 1 is for everyone, 9 for developers. A range is optional.
//!         protocol: Option<Protocol> = "auto", level 5;
//!     }
//! }
//!
//! fn rules(settings: &Settings, findings: &mut Findings) {
//!     if !settings.shm.ring_size.bytes().is_power_of_two() {
//!         findings.error(&["shm.ring_size"], "the size must be a power of two");
//!     }
//! }
//! ```
//!
//! `, rules = ...` is optional. A row's type is any [`Value`]. `cargo test -p tickwire-engine
//! config::` checks that every default and range parses.
//!
//! The reference in `docs/parameters.md` is generated from this table. Regenerate it with
//! `TICKWIRE_TEST_UPDATE=1 cargo test --test config_reference`.

use super::sections::SECTIONS;
use super::{Findings, Settings, Value};

/// A group of parameters whose names share a prefix.
pub struct Section {
    /// The part of the names before the dot.
    pub name: &'static str,
    pub(super) doc: &'static [&'static str],
    /// The rows, in the order of declaration.
    pub parameters: &'static [Parameter],
    pub(super) rules: Option<fn(&Settings, &mut Findings)>,
}

impl Section {
    /// What the section is about, on one line.
    pub fn help(&self) -> String {
        one_line(self.doc)
    }
}

/// One row of the table.
#[derive(Debug)]
pub struct Parameter {
    /// `section.name`.
    pub name: &'static str,
    /// The default, as a user would write it.
    pub default: &'static str,
    /// The least and the greatest value allowed.
    pub range: Option<(&'static str, &'static str)>,
    /// Who it is for: 1 is everyone, 9 is developers.
    pub level: u8,
    /// Whether the value must never be shown.
    pub secret: bool,
    pub(super) doc: &'static [&'static str],
    pub(super) syntax: fn() -> String,
    pub(super) check: fn(&str) -> Result<(), String>,
    pub(super) store: fn(&mut Settings, &str) -> Result<(), String>,
    pub(super) show: fn(&Settings) -> String,
}

impl Parameter {
    /// Every parameter, section by section.
    pub fn all() -> impl Iterator<Item = &'static Parameter> {
        SECTIONS.iter().flat_map(|section| section.parameters)
    }

    /// Looks a name up, in either letter case and with `-` for `_`.
    ///
    /// The error suggests the nearest real name.
    pub fn find(name: &str) -> Result<&'static Parameter, String> {
        let name = super::text::normal_name(name);
        Self::all().find(|parameter| parameter.name == name).ok_or_else(|| {
            let nearest = nearest(&name, Self::all().map(|parameter| parameter.name.to_owned()));
            format!("no such parameter; the nearest is {nearest}")
        })
    }

    /// The environment variable that sets it.
    pub fn variable(&self) -> String {
        format!("TICKWIRE_{}", self.name.to_ascii_uppercase().replace('.', "_"))
    }

    /// What it does, on one line.
    pub fn help(&self) -> String {
        one_line(self.doc)
    }

    /// The kind of value that it takes, such as "size".
    pub fn syntax(&self) -> String {
        (self.syntax)()
    }

    /// Whether it can take the value `text`, and if not, why.
    pub fn check(&self, text: &str) -> Result<(), String> {
        (self.check)(text)
    }

    /// Its value in `settings`, as a user would write it. A secret is masked.
    pub fn value(&self, settings: &Settings) -> String {
        let text = (self.show)(settings);
        // `None` has two spellings; the default shows which of them suits this parameter.
        if text == "none" && self.default == "auto" { self.default.to_owned() } else { text }
    }
}

fn one_line(doc: &[&str]) -> String {
    doc.iter().flat_map(|line| line.split_whitespace()).collect::<Vec<_>>().join(" ")
}

/// The candidate most like `name`. One that ends in `name` wins, since a forgotten section is a
/// common slip that is many edits away.
fn nearest(name: &str, candidates: impl Iterator<Item = String>) -> String {
    let tail = name.rsplit('.').next().unwrap_or(name);
    // The distance is quadratic in the lengths, and the name comes from outside.
    let name: String = name.chars().take(100).collect();
    candidates
        .min_by_key(|candidate| {
            let distance = strsim::damerau_levenshtein(&name, candidate);
            let same_tail = candidate.strip_suffix(tail).is_some_and(|s| s.ends_with(['.', '_']));
            (distance > 2 && !same_tail, distance)
        })
        .unwrap_or_default()
}

/// Parses `text` and holds it to `range`.
pub(super) fn parse_within<T: Value>(text: &str, range: Option<(&str, &str)>) -> Result<T, String> {
    let value = T::parse(if T::SECRET { text } else { text.trim() })?;
    if let (Some((least, greatest)), Some(magnitude)) = (range, value.magnitude()) {
        let bound = |text| T::parse(text).ok().and_then(|bound: T| bound.magnitude());
        let (Some(low), Some(high)) = (bound(least), bound(greatest)) else {
            unreachable!("the table's range {least}..={greatest} does not parse");
        };
        if !(low..=high).contains(&magnitude) {
            return Err(format!(
                "{} is out of range: allowed are {least} to {greatest}",
                text.trim()
            ));
        }
    }
    Ok(value)
}

/// Declares a section: a plain struct, and its rows of the table. See this module's example.
macro_rules! parameters {
    (@optional) => { None };
    (@optional $value:expr) => { Some($value) };
    (
        $(#[doc = $section_doc:literal])+
        pub struct $Struct:ident in $section:ident $(, rules = $rules:path)? {
            $(
                $(#[doc = $doc:literal])+
                $field:ident: $Type:ty = $default:literal,
                $(range $least:literal..=$greatest:literal,)? level $level:literal;
            )+
        }
    ) => {
        $(#[doc = $section_doc])+
        #[derive(Clone, Debug)]
        pub struct $Struct {
            $($(#[doc = $doc])+ pub $field: $Type,)+
        }

        impl Default for $Struct {
            fn default() -> Self {
                Self {
                    $($field: <$Type as $crate::config::Value>::parse($default)
                        .expect(concat!("the default of ", stringify!($field), " parses")),)+
                }
            }
        }

        pub(super) const SECTION: $crate::config::Section = $crate::config::Section {
            name: stringify!($section),
            doc: &[$($section_doc),+],
            rules: $crate::config::parameters!(@optional $($rules)?),
            parameters: &[$($crate::config::Parameter {
                name: concat!(stringify!($section), ".", stringify!($field)),
                default: $default,
                range: $crate::config::parameters!(@optional $(($least, $greatest))?),
                level: $level,
                secret: <$Type as $crate::config::Value>::SECRET,
                doc: &[$($doc),+],
                syntax: <$Type as $crate::config::Value>::syntax,
                check: |text| {
                    let range = $crate::config::parameters!(@optional $(($least, $greatest))?);
                    $crate::config::table::parse_within::<$Type>(text, range).map(drop)
                },
                store: |settings, text| {
                    let range = $crate::config::parameters!(@optional $(($least, $greatest))?);
                    settings.$section.$field = $crate::config::table::parse_within(text, range)?;
                    Ok(())
                },
                show: |settings| $crate::config::Value::show(&settings.$section.$field),
            }),+],
        };
    };
}
pub(crate) use parameters;

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn every_row_is_well_formed() {
        let mut variables = HashSet::new();
        for parameter in Parameter::all() {
            let name = parameter.name;
            assert!(variables.insert(parameter.variable()), "{name} shares its variable");
            assert!((1..=9).contains(&parameter.level), "{name}");
            let mut settings = Settings::default();
            let bounds = parameter.range.into_iter().flat_map(<[_; 2]>::from);
            for text in bounds.chain([parameter.default]) {
                assert_eq!((parameter.store)(&mut settings, text), Ok(()), "{name} = {text}");
                let shown = parameter.value(&settings);
                assert_eq!((parameter.store)(&mut settings, &shown), Ok(()), "{name} = {shown}");
                assert_eq!(parameter.value(&settings), shown, "{name} does not read back");
            }
        }
    }

    #[test]
    fn the_defaults_break_no_rule() {
        assert_eq!(Findings::of(&Settings::default()), Findings::default());
    }
}
