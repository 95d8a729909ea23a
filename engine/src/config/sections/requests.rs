//! The `requests.*` parameters.

use crate::config::{Findings, Settings, parameters};

parameters! {
    /// The request table: a row of about 150 bytes for each operation whose completion is not yet taken.
    pub struct RequestsSettings in requests, rules = rules {
        /// Rows at the start.
        initial: usize = "256", range "1"..="1073741824", level 6;
        /// Rows added when all are in use.
        increment: usize = "256", range "1"..="1073741824", level 6;
        /// The most rows. Past it, operations are refused until completions are taken.
        max: Option<usize> = "none", range "1"..="1073741824", level 4;
    }
}

fn rules(settings: &Settings, findings: &mut Findings) {
    if settings.requests.max.is_some_and(|max| max < settings.requests.initial) {
        findings.warning(&["requests.initial", "requests.max"], "the table starts at its maximum");
    }
}
