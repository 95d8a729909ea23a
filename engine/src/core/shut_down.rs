//! Closing an engine, and dropping one.

use std::time::Duration;

use tickwire_components::error::Error;
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::link::Closing;
use tickwire_components::memory::Carried;
use tickwire_components::tables::endpoints::Standing;
use tickwire_components::tables::requests::Report;
use tickwire_systems::operations;
use tickwire_systems::protocol::depart;
use tickwire_systems::protocol::one_sided::window;

use super::Core;

impl Core {
    /// Disconnects every peer in good order, for `timeout` at most. The error is that of the first
    /// peer that may not have had all that was accepted for it.
    pub fn close(&mut self, timeout: Duration) -> Result<(), Error> {
        let present = self.peers_in_use();
        // Links that the housekeeping thread has accepted deserve a farewell too.
        self.tick();
        let mut result =
            present.into_iter().find_map(|peer| self.loss_of(peer)).map_or(Ok(()), Err);
        let mut waiting = self.disconnect_all(Closing::Linger);
        let closed = self.block(self.clock.deadline(timeout), |core| {
            while let Some(&request) = waiting.last() {
                let completion = operations::test(&mut core.world, request).ok()??;
                result = std::mem::replace(&mut result, Ok(())).and(completion.result.map(drop));
                waiting.pop();
            }
            core.has_no_closing_link().then_some(())
        });
        result.and(closed.ok_or(Error::TimedOut))
    }

    /// Disconnects every peer at once, and waits briefly for them to lose access to our memory.
    pub fn abort(&mut self) {
        self.disconnect_all(Closing::Abort);
        let patience = match self.clock.can_wait() {
            true => self.settings.peer.cancel_timeout,
            false => Duration::ZERO,
        };
        self.block(self.clock.deadline(patience), |core| core.has_no_closing_link().then_some(()));
    }

    /// Messages to the engine itself have nobody left to receive them, so that link is aborted.
    fn disconnect_all(&mut self, how: Closing) -> Vec<Request> {
        let peers = self.peers_in_use();
        let world = &mut self.world;
        let mut requests = Vec::new();
        for peer in peers {
            let own = world.endpoints.identity[peer.row()] == world.identity;
            let (how, report) = match how {
                Closing::Linger if !own => (how, Report::Private),
                _ => (Closing::Abort, Report::Nobody),
            };
            let request = depart::disconnect(world, &mut self.devices, (peer, how), report, 0);
            requests.extend(request.ok().filter(|_| report == Report::Private));
        }
        requests
    }

    /// The peers that have been used, and have not left.
    fn peers_in_use(&self) -> Vec<Peer> {
        let endpoints = &self.world.endpoints;
        let in_use = |peer: &Peer| {
            let outbox = &endpoints.outbox[peer.row()];
            outbox.standing != Standing::Gone
                && (!outbox.queue.is_empty() || endpoints.session[peer.row()].is_some())
        };
        endpoints.slots.iter().filter(in_use).collect()
    }

    /// Why a message that was accepted for a peer may not have arrived.
    fn loss_of(&self, peer: Peer) -> Option<Error> {
        self.world.endpoints.session_of(peer)?.loss.clone()
    }

    fn has_no_closing_link(&self) -> bool {
        let sessions = &self.world.endpoints.session;
        self.world.work.draining.is_empty()
            && sessions.iter().flatten().all(|session| session.closing.is_empty())
    }
}

impl Drop for Core {
    /// Makes a brief attempt at an orderly close.
    fn drop(&mut self) {
        let leaving = Leaving(self);
        if !std::thread::panicking() && !leaving.0.poisoned {
            if leaving.0.clock.can_wait() {
                let _ = leaving.0.close(leaving.0.settings.peer.cancel_timeout);
            }
            leaving.0.abort();
        }
    }
}

/// Leaks the buffers that a peer may still reach, even if the last ticks panic.
struct Leaving<'a>(&'a mut Core);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        let Core { world, devices, .. } = &mut *self.0;
        let requests = &mut world.requests;
        let mut staged = false;
        for (payload, transfer) in requests.payload.iter_mut().zip(&requests.transfer) {
            if transfer.as_ref().is_some_and(|transfer| transfer.exposures > 0) {
                staged |= payload.is_staged();
                std::mem::forget(std::mem::take(payload));
            }
        }
        if staged {
            world.vbufs.leak();
        }
        window::end_all(world, devices);
    }
}
