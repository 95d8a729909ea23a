//! One end's registrations, and the checks on their use.

use hashbrown::HashMap;
use tickwire_components::memory::{Cells, Span};
use tickwire_components::remote::{Domain, Operation, Registration, RemoteKey, Rights};

/// Set in the key of a window, which peers may go on using after it has closed.
pub const WINDOW: u64 = 1 << 63;

struct Entry {
    span: Span,
    domain: Domain,
    rights: Rights,
    /// How many of the owner's operations use it.
    users: u32,
    is_window: bool,
}

impl Entry {
    fn part(&self, address: u64, len: usize) -> Option<*mut u8> {
        let offset = (address as usize).checked_sub(self.span.start().addr())?;
        (len <= self.span.size().checked_sub(offset)?)
            .then(|| self.span.start().wrapping_add(offset))
    }
}

/// Keys are never reused.
#[derive(Default)]
pub struct Memory {
    entries: HashMap<u64, Entry>,
    keys_made: u64,
}

impl Memory {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn register(&mut self, domain: Domain, span: &Span, rights: Rights) -> Registration {
        assert!(span.size() > 0, "sim: an empty span was registered");
        self.keys_made += 1;
        let key = self.keys_made;
        let entry = Entry { span: span.clone(), domain, rights, users: 0, is_window: false };
        self.entries.insert(key, entry);
        Registration { handle: key, remote: RemoteKey { address: span.start().addr() as u64, key } }
    }

    /// Notes that a registration is of the whole of a window.
    pub fn mark_as_window(&mut self, registration: &mut Registration) {
        self.entries.entry(registration.handle).and_modify(|entry| entry.is_window = true);
        registration.remote.key |= WINDOW;
    }

    pub fn deregister(&mut self, registration: Registration) {
        let entry = self.entries.remove(&registration.handle);
        let entry = entry.expect("sim: a registration was ended twice");
        assert!(entry.users == 0, "sim: a buffer was deregistered in flight");
    }

    /// Notes that an operation has begun to use its local registration.
    pub fn hold(&mut self, operation: &Operation, domain: Domain) {
        let (entry, local) =
            (self.entries.get_mut(&operation.registration.handle), &operation.local);
        let entry = entry.filter(|entry| {
            entry.domain == domain
                && entry.part(local.start().addr() as u64, local.size()).is_some()
        });
        entry.expect("sim: an operation's local span is not registered in its domain").users += 1;
    }

    pub fn let_go(&mut self, operation: &Operation) {
        self.entries.entry(operation.registration.handle).and_modify(|entry| entry.users -= 1);
    }

    /// The bytes that a peer's key names, if it has these rights to them in this domain.
    pub fn resolve(
        &self,
        remote: RemoteKey,
        len: usize,
        domain: Domain,
        needs: Rights,
    ) -> Option<Bytes> {
        let entry = self.entries.get(&(remote.key & !WINDOW))?;
        let allowed = entry.domain == domain
            && (entry.rights.read || !needs.read)
            && (entry.rights.write || !needs.write)
            && (entry.rights.atomic || !needs.atomic);
        entry.part(remote.address, len).filter(|_| allowed).map(|start| Bytes { start, len })
    }

    /// The same for a window, which its owner may be using on another thread: all of it, and where in
    /// it those bytes start.
    pub fn window(
        &self,
        remote: RemoteKey,
        len: usize,
        domain: Domain,
        needs: Rights,
    ) -> Option<(Cells<'_>, usize)> {
        let offset = |bytes: Bytes, span: &Span| bytes.start.addr() - span.start().addr();
        let bytes = self.resolve(remote, len, domain, needs)?;
        let Entry { span, .. } =
            self.entries.get(&(remote.key & !WINDOW)).filter(|entry| entry.is_window)?;
        // SAFETY: a window outlasts its registrations, and this one cannot end while it is borrowed.
        Some((unsafe { Cells::new(span.start(), span.size()) }, offset(bytes, span)))
    }
}

/// A range that is registered, or is the span of an unfinished operation. It is used at once, under
/// the fabric's lock, which its owner needs in order to end either.
pub struct Bytes {
    start: *mut u8,
    len: usize,
}

impl Bytes {
    pub fn of(unfinished: &Operation) -> Self {
        Self { start: unfinished.local.start(), len: unfinished.local.size() }
    }

    pub fn read(&self) -> &[u8] {
        // SAFETY: the range is valid, as the type says, and its owner leaves it alone meanwhile.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Overwrites the start of a range that is the destination of a transfer.
    pub fn write(self, bytes: &[u8]) {
        assert!(bytes.len() <= self.len);
        // SAFETY: the range is valid and long enough, and `bytes` is the fabric's own copy.
        unsafe { self.start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }
}
