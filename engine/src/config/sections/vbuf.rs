//! The `vbuf.*` parameters.

use crate::config::{Findings, Settings, Size, parameters};

parameters! {
    /// The engine's vbufs: fixed-size buffers that hold copied messages until they leave.
    pub struct VbufSettings in vbuf, rules = rules {
        /// The size of a vbuf, which is also the longest message that `send_copy` takes.
        size: Size = "16K", range "64"..="1M", level 4;
        /// Vbufs at the start.
        initial: usize = "16", range "10"..="1048576", level 6;
        /// Vbufs added when all are in use.
        increment: usize = "32", range "1"..="1048576", level 6;
        /// The most vbufs. Past it, copying sends are refused until messages have left.
        max: Option<usize> = "none", range "10"..="1073741824", level 4;
    }
}

fn rules(settings: &Settings, findings: &mut Findings) {
    if settings.vbuf.max.is_some_and(|max| max < settings.vbuf.initial) {
        findings.warning(&["vbuf.initial", "vbuf.max"], "the table starts at its maximum");
    }
}
