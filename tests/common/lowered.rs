//! Lowering one of the process's limits for a while.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A soft limit that is lowered until this is dropped.
#[must_use]
pub struct Lowered(Resource, Rlimit);

impl Lowered {
    pub fn to(resource: Resource, limit: u64) -> Self {
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
        Self(resource, before)
    }
}

impl Drop for Lowered {
    fn drop(&mut self) {
        setrlimit(self.0, self.1).unwrap();
    }
}
