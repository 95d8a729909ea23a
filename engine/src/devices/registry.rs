//! Registrations for devices that copy with the processor: a table to check keys against.

use tickwire_components::memory::Span;
use tickwire_components::remote::{Registration, RemoteKey, Rights};

/// Set in a key whose address is an offset in its owner's pool file, not a virtual address.
pub(super) const IN_POOL: u64 = 1 << 63;

/// A table with more rows than this is given back when its last registration ends.
const KEPT_ROWS: usize = 1024;

struct Entry {
    span: Span,
    rights: Rights,
    remote: RemoteKey,
}

/// A key is a row in its low half, and above that a serial number that tells occupants apart.
#[derive(Default)]
pub(super) struct Registry {
    entries: Vec<Option<Entry>>,
    free: Vec<u32>,
    serial: u32,
}

impl Registry {
    /// Registers a span, which lies at `pool_offset` in the pool's file if that is given.
    pub(super) fn insert(
        &mut self,
        span: &Span,
        rights: Rights,
        pool_offset: Option<u64>,
    ) -> Registration {
        let row = self.free.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() as u32 - 1
        });
        self.serial = (self.serial + 1) & (u32::MAX >> 1);
        let key = u64::from(self.serial) << 32 | u64::from(row);
        let remote = match pool_offset {
            Some(address) => RemoteKey { address, key: key | IN_POOL },
            None => RemoteKey { address: span.start().expose_provenance() as u64, key },
        };
        self.entries[row as usize] = Some(Entry { span: span.clone(), rights, remote });
        Registration { handle: row.into(), remote }
    }

    pub(super) fn remove(&mut self, registration: Registration) {
        let entry = self.entries[registration.handle as usize].take();
        debug_assert!(entry.is_some_and(|entry| entry.remote.key == registration.remote.key));
        self.free.push(registration.handle as u32);
        // A key names its row, so rows cannot move. The serial number keeps old keys from matching.
        if self.entries.len() > KEPT_ROWS && self.free.len() == self.entries.len() {
            (self.entries, self.free) = Default::default();
        }
    }

    /// The key for a span, if it lies within this registration.
    pub(super) fn key_of(&self, registration: Registration, span: &Span) -> Option<RemoteKey> {
        let entry = self.entries.get(registration.handle as usize)?.as_ref()?;
        let key = entry.remote.at(span.start().addr().checked_sub(entry.span.start().addr())?);
        self.resolve(key, span.size(), Rights::LOCAL).map(|_| key)
    }

    /// The `len` bytes that an untrusted key names, if they are registered with these rights.
    pub(super) fn resolve(&self, remote: RemoteKey, len: usize, needs: Rights) -> Option<*mut u8> {
        let entry = self.entries.get(remote.key as u32 as usize)?.as_ref()?;
        let offset = usize::try_from(remote.address.checked_sub(entry.remote.address)?).ok()?;
        let allowed = entry.remote.key == remote.key
            && (entry.rights.read || !needs.read)
            && (entry.rights.write || !needs.write)
            && len <= entry.span.size().checked_sub(offset)?;
        allowed.then(|| entry.span.start().wrapping_add(offset))
    }
}
