//! The `device.*` parameters.

use tickwire_components::link::DeviceKind;

use crate::config::{Findings, Settings, choice, parameters};

choice!(DeviceKind { Loopback = "self", Sim = "sim", Shm = "shm", Verbs = "verbs", Ud = "ud", Udp = "udp" });

parameters! {
    /// Which devices an engine opens. Each peer gets the best one that reaches it.
    pub struct DeviceSettings in device, rules = rules {
        /// The only devices to open; one that cannot be opened is an error. Empty means `shm`,
        /// `verbs` and `udp`, as far as the host has them. An engine always reaches itself.
        include: Vec<DeviceKind> = "", level 1;
        /// Devices not to open.
        exclude: Vec<DeviceKind> = "", level 1;
    }
}

fn rules(settings: &Settings, findings: &mut Findings) {
    if !settings.device.include.is_empty() && !settings.device.exclude.is_empty() {
        findings.error(&["device.include", "device.exclude"], "set only one of the two");
    }
}
