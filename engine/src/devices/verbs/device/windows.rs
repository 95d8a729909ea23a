//! Opens windows to an adapter, and closes them once the accesses that it serves have ended.

use std::num::NonZeroU8;

use hashbrown::HashMap;
use tickwire_components::error::Fault;
use tickwire_components::memory::Span;
use tickwire_components::remote::{Domain, Registration, Rights};
use tickwire_systems::device::Registrar;

use super::Verbs;
use crate::devices::verbs::cache::domain_of;
use crate::devices::verbs::gate::Gate;
use crate::devices::verbs::work_id::Serial;

/// One adapter's windows, by their registrations' handles.
#[derive(Default)]
pub struct Windows {
    open: HashMap<u64, Gate>,
    /// The flags that were up when the gate was shut, and have not been seen to change.
    closing: HashMap<u64, Vec<(Serial, NonZeroU8)>>,
}

impl Verbs {
    pub(super) fn open_window(
        &mut self,
        domain: Domain,
        span: &Span,
        rights: Rights,
    ) -> Result<Registration, Fault> {
        let window = self.register(domain, &span.without_region(), rights)?;
        let index = usize::from(domain.0);
        let site = &self.local.sites[index];
        let gate =
            Gate::new(site, window.remote).map_err(|error| site.registration_fault(1, &error));
        let gate = gate.inspect_err(|_| self.deregister(window))?;
        let remote = gate.join(window.remote);
        self.stations[index].windows.open.insert(window.handle, gate);
        Ok(Registration { remote, ..window })
    }

    /// Says whether the window's registration has ended.
    pub(super) fn close_window(&mut self, window: Registration) -> bool {
        let domain = domain_of(window);
        let windows = &mut self.stations[domain].windows;
        let mut visitors = match windows.open.remove(&window.handle) {
            Some(gate) => {
                drop(gate);
                let links = self.links.iter().filter(|link| link.domain == domain);
                links.filter_map(|link| Some((link.serial, link.visit()?))).collect()
            }
            None => windows.closing.remove(&window.handle).expect("the window is closing"),
        };
        visitors.retain(|(serial, flag)| {
            self.rows.get(serial).is_some_and(|&row| self.links[row].visit() == Some(*flag))
        });
        if !visitors.is_empty() {
            windows.closing.insert(window.handle, visitors);
            return false;
        }
        self.deregister(window);
        true
    }
}
