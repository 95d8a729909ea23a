//! The guard that lets a window close while peers use it without its owner's help.
//!
//! An initiator names the window on its link, makes a full fence, and looks the window up. The owner
//! strikes the window out, makes a full fence, and looks at every link. So either the initiator stays
//! out or the owner waits. There is no count for a killed initiator to leave wrong: its link ends.
//!
//! "Every link" is only those that may have an initiator, or closing would cost more with each peer. The
//! owner stops looking at a link that it finds empty, and the next initiator there rings first.

use tickwire_components::remote::{RemoteKey, Rights, Verb};

use super::signals::{Doorbell, Watch};
use crate::sync::{AtomicU64, Ordering, fence};

const READ: u64 = 1;
const WRITE: u64 = 2;
const ATOMIC: u64 = 4;

/// One window. Its key publishes the rest, which stays as it is while any initiator is in.
#[derive(Default)]
#[repr(C)]
pub struct Row {
    key: AtomicU64,
    base: AtomicU64,
    len: AtomicU64,
    rights: AtomicU64,
}

/// An engine's open windows, each in the row that its key's low bits give.
#[repr(transparent)]
pub struct Directory<const ROWS: usize>(pub(super) [Row; ROWS]);

impl<const ROWS: usize> Directory<ROWS> {
    #[inline]
    fn row(&self, key: u64) -> &Row {
        &self.0[key as usize % ROWS]
    }

    /// Lets initiators in. The key is not zero, and its row is free.
    pub fn open(&self, remote: RemoteKey, len: usize, rights: Rights) {
        let row = self.row(remote.key);
        let rights = (u64::from(rights.read) * READ)
            | (u64::from(rights.write) * WRITE)
            | (u64::from(rights.atomic) * ATOMIC);
        row.base.store(remote.address, Ordering::Relaxed);
        row.len.store(len as u64, Ordering::Relaxed);
        row.rights.store(rights, Ordering::Relaxed);
        row.key.store(remote.key, Ordering::Release);
    }

    /// Lets no further access begin.
    pub fn shut(&self, key: u64) {
        self.row(key).key.store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether an initiator may do `verb` to the `len` bytes that an untrusted key names. It has
    /// [announced](Presence::announce) itself, and made a full fence since. The key is not zero.
    #[inline]
    pub fn admits(&self, remote: RemoteKey, len: usize, verb: Verb) -> bool {
        let row = self.row(remote.key);
        if row.key.load(Ordering::Acquire) != remote.key {
            return false;
        }
        let needs = match verb {
            Verb::Read => READ,
            Verb::Write => WRITE,
            _ => ATOMIC,
        };
        let offset = remote.address.checked_sub(row.base.load(Ordering::Relaxed));
        let room = offset.and_then(|offset| row.len.load(Ordering::Relaxed).checked_sub(offset));
        room.is_some_and(|room| len as u64 <= room)
            && row.rights.load(Ordering::Relaxed) & needs != 0
    }
}

/// Which of one end's windows the other end is in.
#[derive(Default)]
#[repr(C)]
pub struct Presence {
    key: AtomicU64,
    /// Set while the owner does not look here.
    unwatched: Watch,
}

impl Presence {
    /// Names the window that is about to be accessed.
    #[inline]
    pub fn announce(&self, key: u64) {
        self.key.store(key, Ordering::Release);
    }

    /// Makes sure that the owner looks here. It comes after `announce` and a full fence, and before
    /// the window is looked up.
    #[inline]
    pub fn be_seen<const WORDS: usize>(&self, initiators: &Doorbell<WORDS>, slot: u32) {
        if self.unwatched.is_set() {
            std::hint::cold_path();
            self.unwatched.clear();
            // Ringing ends in a full fence: the owner hears it, or we see the window struck out.
            let _ = initiators.ring(slot);
        }
    }

    /// Ends the access.
    #[inline]
    pub fn leave(&self) {
        self.key.store(0, Ordering::Release);
    }

    /// Whether the initiator may still be in a window that has been shut.
    pub fn is_in(&self, key: u64) -> bool {
        self.key.load(Ordering::Acquire) == key
    }

    /// Has the next initiator ring, unless one is in. Says whether the owner may stop looking here.
    pub fn stop_watching(&self) -> bool {
        self.unwatched.set();
        self.key.load(Ordering::Acquire) == 0
    }
}
