//! How values are layered into [`Settings`], and how the result is checked.

use super::problem::Problems;
use super::{AdapterId, ConfigError, Findings, Origin, Parameter, Profile, Settings, profile};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Where each value of a [`Settings`] came from, and the profiles that may yet change it.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    origins: BTreeMap<&'static str, Origin>,
    profiles: Arc<Vec<Profile>>,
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

    /// The settings for one adapter: these, with its profiles under the file, environment and code.
    ///
    /// Only `verbs.*` and `ud.*` can differ. Fails if the result breaks a rule.
    pub fn for_adapter(&self, adapter: AdapterId) -> Result<Settings, ConfigError> {
        let mut settings = self.clone();
        for profile in profile::built_in().iter().chain(&*self.provenance.profiles) {
            if profile.suits_adapter(adapter) && profile.suits_this_cpu() {
                profile.apply(&mut settings);
            }
        }
        let mut problems = Problems::default();
        problems.add_broken_rules(&settings);
        problems.into_result().map(|()| settings)
    }

    /// Checks `text`, and takes it unless a higher layer has set the parameter.
    pub(super) fn assign(
        &mut self,
        parameter: &Parameter,
        text: &str,
        origin: Origin,
    ) -> Result<(), String> {
        // A value that is overridden is still checked, or its mistake would show only once the
        // override had been taken away.
        if origin.precedence() < self.origin(parameter.name).precedence() {
            return parameter.check(text);
        }
        (parameter.store)(self, text)?;
        self.provenance.origins.insert(parameter.name, origin);
        Ok(())
    }

    /// Applies a profile now if it needs no adapter, and keeps it for those that come.
    pub(super) fn add_profile(&mut self, profile: Profile) {
        if !profile.names_adapters() && profile.suits_this_cpu() {
            profile.apply(self);
        }
        Arc::make_mut(&mut self.provenance.profiles).push(profile);
    }

    /// Checks the rules as they would stand on the hardware of each of the user's profiles.
    pub(super) fn check_each_profile(&self, problems: &mut Problems) {
        for profile in &*self.provenance.profiles {
            let mut settings = self.clone();
            profile.apply(&mut settings);
            problems.add_broken_rules(&settings);
        }
    }
}
