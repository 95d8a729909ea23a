//! The engine's fuzz targets. Those of private parsers are in a `fuzz.rs` beside them.

mod keys;
mod settings;
#[path = "../../../tests/common/fuzz.rs"]
mod target;

pub use self::keys::{proved, unproved};
pub use self::target::*;
use crate::{bootstrap, devices};

/// Every target that this build has.
pub fn targets() -> Vec<Target> {
    let groups = [
        keys::TARGETS,
        settings::TARGETS,
        bootstrap::fuzz::TARGETS,
        devices::shm::fuzz::TARGETS,
        devices::datagram::fuzz::TARGETS,
        #[cfg(feature = "verbs")]
        devices::verbs::fuzz::TARGETS,
    ];
    groups.concat()
}

#[test]
fn every_target_takes_its_seeds_and_survives_damaged_ones() {
    targets().into_iter().for_each(|target| rehearse(target, 200));
}
