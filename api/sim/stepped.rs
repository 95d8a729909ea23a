//! The progress thread's loop with no thread.

use std::fmt;

use tickwire_engine::progress::{Ending, EventLoop};

use crate::{AsyncHandle, Engine, Error, Handle};

/// A [`Progress`](crate::Progress) whose turns the caller takes.
///
/// Nothing is served between turns, so a handle's call that waits for an answer, or for room in its
/// ring, would never return. The calls that consume it tick, and belong in a `sim::Call`.
pub struct Stepped(EventLoop);

impl Stepped {
    /// As `Progress::start`, for an engine that owes no completion.
    pub fn start(engine: Engine) -> Self {
        Self(EventLoop::new(engine.worker).expect("the engine owes no completion"))
    }

    /// A new handle.
    pub fn handle(&self) -> Handle {
        Handle { client: self.0.shared().client() }
    }

    /// As `Progress::async_handle`.
    pub fn async_handle(&self) -> AsyncHandle {
        AsyncHandle { shared: self.0.shared().clone() }
    }

    /// Takes commands in, ticks and gives completions out. Says whether a command came.
    pub fn turn(&mut self) -> bool {
        self.0.core.refresh();
        self.0.turn()
    }

    /// The engine, between turns.
    pub fn engine(&self) -> &Engine {
        // SAFETY: an engine is a transparent wrapper of its worker.
        unsafe { &*std::ptr::from_ref(self.0.core.worker()).cast() }
    }

    /// The engine, for what `Handle::with` may do with it.
    ///
    /// # Safety
    /// The engine is not replaced.
    pub unsafe fn engine_mut(&mut self) -> &mut Engine {
        // SAFETY: the caller's promise.
        Engine::around(unsafe { self.0.core.worker_mut() })
    }

    /// As `Progress::close`.
    pub fn close(self) -> Result<(), Error> {
        self.0.end(Ending::Close).closed
    }

    /// As dropping a `Progress`.
    pub fn let_go(self) {
        drop(self.0.end(Ending::Drop { is_panicking: false }));
    }

    /// As `Progress::into_engine`.
    pub fn into_engine(self) -> Engine {
        Engine { worker: self.0.end(Ending::Keep).worker }
    }
}

impl fmt::Debug for Stepped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stepped").field(&self.0.shared().address).finish()
    }
}
