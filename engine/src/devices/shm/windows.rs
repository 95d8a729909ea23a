//! The owner's list of its windows.

use tickwire_components::error::{Cause, Fault, FaultExt};
use tickwire_components::memory::Span;
use tickwire_components::remote::{Registration, RemoteKey, Rights};

use super::layout::{Shared, WINDOWS, WindowDirectory};
use crate::devices::registry::IN_POOL;

/// Set in a window's key. No registration has a row this high.
const WINDOW: u64 = 1 << 31;

/// Whether a key names a window.
#[inline]
pub fn is_window(remote: RemoteKey) -> bool {
    remote.key & WINDOW != 0
}

/// This engine's windows.
pub struct Windows {
    directory: Shared<WindowDirectory>,
    free: Vec<u64>,
    serial: u64,
}

impl Windows {
    pub fn new(directory: Shared<WindowDirectory>) -> Self {
        Self { directory, free: Vec::new(), serial: 0 }
    }

    /// Lists a span, which lies at `pool_offset` in the pool's file if that is given.
    pub fn open(
        &mut self,
        span: &Span,
        rights: Rights,
        pool_offset: Option<u64>,
    ) -> Result<Registration, Fault> {
        if self.serial == 0 {
            self.free.extend((0..WINDOWS as u64).rev());
        }
        let full = || Fault::new(Cause::Exhausted, format_args!("{WINDOWS} windows are open"));
        let row = self.free.pop().ok_or_else(full)?;
        self.serial += 1;
        let key = self.serial << 32 & !IN_POOL | WINDOW | row;
        let remote = match pool_offset {
            Some(address) => RemoteKey { address, key: key | IN_POOL },
            None => RemoteKey { address: span.start().expose_provenance() as u64, key },
        };
        self.directory.open(remote, span.size(), rights);
        Ok(Registration { handle: row, remote })
    }

    /// Strikes a window out, and forgets it unless it is then still `accessed`.
    pub fn close(&mut self, window: Registration, accessed: impl FnOnce(u64) -> bool) -> bool {
        self.directory.shut(window.remote.key);
        let empty = !accessed(window.remote.key);
        self.free.extend(empty.then_some(window.handle));
        empty
    }
}
