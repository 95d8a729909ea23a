//! The devices, and what each is given when it opens.

mod any;
pub mod datagram;
pub mod loopback;
mod registry;
#[cfg(all(test, not(loom)))]
mod rig;
pub mod shm;
pub mod sim;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
pub mod verbs;

#[cfg(feature = "verbs")]
use datagram::ud;
#[cfg(not(feature = "verbs"))]
use verbs as ud;

use tickwire_components::ids::{DeviceIndex, Identity};
use tickwire_components::link::DeviceKind;
use tickwire_systems::device::Device;

pub use self::any::AnyDevice;
use crate::config::Settings;
use crate::housekeeping::Housekeeper;
use crate::key::JobKey;
use crate::wake::WakeSet;

/// What a device is opened with.
pub struct Setup<'a> {
    /// Every parameter.
    pub settings: &'a Settings,
    /// The engine's identity.
    pub identity: Identity,
    /// The job key.
    pub key: &'a JobKey,
    /// The device's place in the engine, for `Completions::link_up` and `WakeSet::signal`.
    pub index: DeviceIndex,
    /// The descriptors that the engine sleeps on.
    pub wake: &'a WakeSet,
    /// The engine's housekeeping thread. It is stopped after the devices are dropped.
    pub housekeeper: &'a Housekeeper,
}

/// Opens a device, or says in a sentence why it cannot be used here.
pub type Open = fn(&Setup<'_>) -> Result<Box<dyn Device>, String>;

/// The devices that reach other hosts, best first.
pub const NETWORK_DEVICES: &[(DeviceKind, Open)] = &[
    (DeviceKind::Verbs, verbs::open),
    (DeviceKind::Ud, ud::open),
    (DeviceKind::Udp, datagram::udp::open),
];
