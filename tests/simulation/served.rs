//! An application whose engine is on a server: its handles and futures.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use rand::Rng;
use tickwire::sim::Stepped;
use tickwire::{AsyncHandle, Error, Event, Handle, Operation};

use crate::actor::{Actor, Origin, Purpose};
use crate::drive::Drive;
use crate::history::{Fate, History};

/// Well below `thread.ring`, since a handle whose ring is full would wait for a turn that never comes.
const MAX_UNSERVED_ENTRIES: usize = 512;
/// A copied message takes an entry of the ring for each so many bytes, or more.
const BYTES_PER_ENTRY: usize = 32;

/// What an operation is posted through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Handle(usize),
    Futures,
}

pub struct Clients {
    /// It takes the peers' events, and is never dropped.
    watcher: Handle,
    handles: [Handle; 2],
    futures: AsyncHandle,
    /// The last route, and at most how many of its entries have yet to be served.
    unserved: (Route, usize),
}

impl Clients {
    pub fn new(server: &Stepped) -> Self {
        Self {
            watcher: server.handle(),
            handles: [server.handle(), server.handle()],
            futures: server.async_handle(),
            unserved: (Route::Futures, 0),
        }
    }

    pub fn through_handle(
        &mut self,
        index: usize,
        post: impl FnOnce(&mut Handle) -> Result<tickwire::Request, Error>,
    ) -> Result<Origin, Error> {
        post(self.handle(index)).map(|request| Origin::Handle(index, request))
    }

    pub fn handle(&mut self, index: usize) -> &mut Handle {
        &mut self.handles[index]
    }

    pub fn as_future(&self, post: impl FnOnce(&AsyncHandle) -> Operation) -> Result<Origin, Error> {
        Ok(Origin::Future(post(&self.futures)))
    }
}

impl Actor {
    /// Chooses the route of an operation that copies `len` bytes, if the engine is on a server.
    pub fn route(&mut self, may_be_future: bool, len: usize) -> Option<(Route, &mut Clients)> {
        let (Some(clients), Drive::Served(server)) = (&mut self.clients, &mut self.engine) else {
            return None;
        };
        let (last, entries) = clients.unserved;
        let route = match self.random.random_range(0..8) {
            0 => Route::Handle(0),
            1 => Route::Handle(1),
            2..4 => Route::Futures,
            _ => last,
        };
        let route = if may_be_future || route != Route::Futures { route } else { Route::Handle(0) };
        // Only one route's operations have an order, and the reference matcher needs one for all.
        if entries > 0 && (route != last || entries > MAX_UNSERVED_ENTRIES) {
            while server.turn() {}
            clients.unserved.1 = 0;
        }
        clients.unserved = (route, clients.unserved.1 + 1 + len / BYTES_PER_ENTRY);
        Some((route, clients))
    }

    /// Takes a turn of the server, and says whether a command came.
    pub fn turn(&mut self) -> bool {
        let (Some(clients), Drive::Served(server)) = (&mut self.clients, &mut self.engine) else {
            return false;
        };
        let busy = server.turn();
        if !busy {
            clients.unserved.1 = 0;
        }
        busy
    }

    /// Takes what the handles have been told, and polls every future. Says whether there was anything.
    pub fn take_replies(&mut self, history: &mut History) -> bool {
        let Some(clients) = &mut self.clients else { return false };
        let mut events: Vec<_> = std::iter::from_fn(|| clients.watcher.next_event()).collect();
        for handle in &mut clients.handles {
            let all = std::iter::from_fn(|| handle.next_event());
            events.extend(all.filter(|event| matches!(event, Event::Completed(_))));
        }
        for (&token, open) in &mut self.open {
            if let Origin::Future(future) = &mut open.origin
                && let Poll::Ready(mut done) =
                    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
            {
                done.token = token;
                events.push(Event::Completed(done));
            }
        }
        let any = !events.is_empty();
        events.into_iter().for_each(|event| self.take_event(history, event));
        any
    }

    /// Drops a handle, with whatever it has posted or not yet read, and makes another in its place.
    pub fn drop_handle(&mut self, history: &mut History, index: usize) {
        if self.trace {
            println!("engine {} drops handle {index}", self.index);
        }
        let clients = self.clients.as_mut().expect("a handle has a server");
        clients.handles[index] = clients.futures.handle();
        let posted = self
            .open
            .iter()
            .filter(|(_, open)| matches!(open.origin, Origin::Handle(by, _) if by == index));
        for token in posted.map(|(&token, _)| token).collect::<Vec<_>>() {
            self.discard(history, token);
        }
        // The new handle is another route, whose commands must not pass those that the old one left.
        let clients = self.clients.as_mut().expect("a handle has a server");
        if clients.unserved.0 == Route::Handle(index) {
            clients.unserved.1 *= MAX_UNSERVED_ENTRIES + 1;
        }
    }

    /// Drops a future, which cancels it if it can be.
    pub fn drop_future(&mut self, history: &mut History, token: u64) {
        if self.trace {
            println!("engine {} drops future {token}", self.index);
        }
        self.open[&token].purpose.revoke(history);
        self.discard(history, token);
    }

    fn discard(&mut self, history: &mut History, token: u64) {
        // Whoever drops a flush ignores its answer, as if that had been an error.
        if let Purpose::Vouch { peer, before, .. } = self.open[&token].purpose {
            history.tell((self.index, Some(peer)), before, Fate::Reported);
        }
        self.forsake(history, token);
    }
}
