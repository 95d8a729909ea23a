//! The progress thread's server with no thread, for simulations.

use std::fmt;
use std::sync::Arc;

use super::server::BATCH;
use super::{Ending, Hub, Server};
use crate::{AsyncHandle, Engine, Error, Handle};

/// A [`Progress`](crate::Progress) whose turns the caller takes. This is not a stable API.
///
/// Nothing is served between turns, so a handle's call that waits for an answer, or for room in its
/// ring, would never return. The calls that consume it tick, and belong in a `sim::Call`.
pub struct Stepped {
    hub: Arc<Hub>,
    server: Server,
}

impl Stepped {
    /// As `Progress::start`, for an engine that owes no completion.
    pub fn start(engine: Engine) -> Self {
        assert!(engine.core.owed().next().is_none(), "a completion has yet to be taken");
        let hub = Arc::new(Hub::new(&engine));
        Self { server: Server::new(engine, hub.clone()), hub }
    }

    /// A new handle.
    pub fn handle(&self) -> Handle {
        self.hub.handle()
    }

    /// As `Progress::async_handle`.
    pub fn async_handle(&self) -> AsyncHandle {
        AsyncHandle::new(self.hub.clone())
    }

    /// Takes commands in, ticks and gives completions out. Says whether a command came.
    pub fn turn(&mut self) -> bool {
        self.server.turn(BATCH)
    }

    /// The engine, between turns.
    pub fn engine(&self) -> &Engine {
        &self.server.engine
    }

    /// The engine, for what `Handle::with` may do with it.
    pub fn engine_mut(&mut self) -> &mut Engine {
        &mut self.server.engine
    }

    /// As `Progress::close`.
    pub fn close(self) -> Result<(), Error> {
        self.server.end(Ending::Close).1
    }

    /// As dropping a `Progress`.
    pub fn let_go(self) {
        drop(self.server.end(Ending::Drop { is_panicking: false }));
    }

    /// As `Progress::into_engine`.
    pub fn into_engine(self) -> Engine {
        self.server.end(Ending::Keep).0
    }
}

impl fmt::Debug for Stepped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stepped").field(&self.hub.address).finish()
    }
}
