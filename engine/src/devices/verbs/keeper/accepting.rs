//! Taking calls, with a bound on what callers can cost before they have proved the key.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tickwire_components::error::{Cause, Fault};

use super::{FIRST_LISTENER, Keeper, Session};

/// The most callers that may hold a descriptor before they have proved the key.
const MAX_STRANGERS: usize = 256;

/// With that many, those that have had this long make way.
const STRANGERS_GRACE: Duration = Duration::from_secs(1);

/// How long to stop accepting when there are that many, or the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

impl Keeper {
    pub(super) fn watch_listeners(&self, events: EventFlags) -> io::Result<()> {
        let mut listeners = (FIRST_LISTENER..).zip(&self.listeners);
        listeners.try_for_each(|(token, listener)| self.port.watch(listener, token, events))
    }

    pub(super) fn accept(&mut self, listener: usize) {
        let accepted = (self.count_strangers()..MAX_STRANGERS).try_for_each(|_| {
            let (stream, _) = self.listeners[listener].accept()?;
            self.open_session(stream, None, Instant::now() + self.local.timeout).map(drop)
        });
        match accepted {
            Ok(()) => {}
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted => return,
                _ => tracing::warn!("verbs cannot accept a connection: {error}"),
            },
        }
        let _ = self.watch_listeners(EventFlags::empty());
        self.resume_accepting = Some(Instant::now() + ACCEPT_PAUSE);
    }

    /// Counts the callers that have yet to prove the key, after hanging up on the slow ones if they
    /// would keep others out.
    fn count_strangers(&mut self) -> usize {
        let is_stranger = |session: &Session| !session.dialled && !session.stage.has_proof();
        let shaking = self.deadlines.iter().map(|(&serial, &deadline)| (serial, deadline));
        let mut strangers: Vec<_> = shaking
            .filter(|(serial, _)| self.sessions.get(serial).is_some_and(is_stranger))
            .collect();
        if strangers.len() >= MAX_STRANGERS {
            let fresh_deadline = Instant::now() + self.local.timeout;
            let slow = |&mut (_, deadline): &mut (_, Instant)| {
                deadline + STRANGERS_GRACE <= fresh_deadline
            };
            for (serial, _) in strangers.extract_if(.., slow) {
                let why = "too many callers are waiting to prove the key";
                self.advance(serial, |_, _| Err(Fault::new(Cause::Exhausted, why).into()));
            }
        }
        strangers.len()
    }
}
