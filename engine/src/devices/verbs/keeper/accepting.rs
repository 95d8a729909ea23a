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
            let serial = self.open_session(stream, None, Instant::now() + self.local.timeout)?;
            self.strangers.push(serial);
            io::Result::Ok(())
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
        let mut strangers = std::mem::take(&mut self.strangers);
        strangers.retain(|serial| self.sessions.get(serial).is_some_and(is_stranger));
        if strangers.len() >= MAX_STRANGERS {
            let fresh_deadline = Instant::now() + self.local.timeout;
            strangers.retain(|&serial| {
                let deadline = self.deadlines.get(serial);
                let slow = deadline.is_some_and(|time| time + STRANGERS_GRACE <= fresh_deadline);
                if slow {
                    let why = "too many callers are waiting to prove the key";
                    self.advance(serial, |_, _| Err(Fault::new(Cause::Exhausted, why).into()));
                }
                !slow
            });
        }
        self.strangers = strangers;
        self.strangers.len()
    }
}
