//! The `net.*` parameters.

use crate::config::{Findings, Selector, Settings, parameters};

parameters! {
    /// Which IP interfaces an engine listens and sends on.
    pub struct NetSettings in net, rules = rules {
        /// The only interfaces to use: names (`eth0`, `ib*`) or subnets (`10.1.0.0/16`). Empty
        /// means every interface that is up.
        include: Vec<Selector> = "", level 1;
        /// Interfaces not to use, as names or subnets.
        exclude: Vec<Selector> = "", level 1;
    }
}

fn rules(settings: &Settings, findings: &mut Findings) {
    if !settings.net.include.is_empty() && !settings.net.exclude.is_empty() {
        findings.error(&["net.include", "net.exclude"], "set only one of the two");
    }
}
