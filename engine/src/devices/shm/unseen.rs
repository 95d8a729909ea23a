//! The links that a peer may be using, and that the device has yet to hear of.
//!
//! A peer's handshake ends before ours does, and it may be in one of our windows by then. Closing a
//! window looks at these links too, and waits for no handshake, since its peer may be stopped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::layout::{End, Shared};
use super::link::Slot;

/// Our end of each such link.
#[derive(Clone, Default)]
pub struct Unseen(Arc<Mutex<BTreeMap<Slot, Shared<End>>>>);

/// Lists a link until it is dropped.
pub struct Listing(Unseen, Slot);

impl Unseen {
    fn ends(&self) -> MutexGuard<'_, BTreeMap<Slot, Shared<End>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lists a link, before the message that lets its peer use it is sent.
    pub fn list(&self, slot: Slot, ours: Shared<End>) -> Listing {
        self.ends().insert(slot, ours);
        Listing(self.clone(), slot)
    }

    /// Whether a peer may be in the window of ours that has this key.
    pub fn is_accessing(&self, key: u64) -> bool {
        self.ends().values().any(|ours| ours.presence.0.is_in(key))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.ends().remove(&self.1);
    }
}
