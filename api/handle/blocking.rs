//! A handle's calls that wait: they spin, and then sleep, as the `wait.*` parameters say.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tickwire_components::memory::fallible;
use tickwire_engine::Backoff;
use zerocopy::IntoBytes;

use crate::engine::blocking::{STAND_IN, copy_out, deadline, has_repeat};
use crate::{Completion, Error, Event, Handle, Options, Peer, Plain, Request, Source, Status};

/// Polls between looks at the clock.
const POLLS_PER_LOOK: u32 = 512;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Handle {
    /// As [`Engine::wait`](crate::Engine::wait). If the thread ends, the completion has the error.
    #[inline]
    pub fn wait(&mut self, request: Request) -> Result<Completion, Error> {
        self.block(None, |handle| handle.test(request).transpose())?
    }

    /// As [`Engine::wait_all`](crate::Engine::wait_all).
    pub fn wait_all(&mut self, requests: &[Request]) -> Result<Vec<Completion>, Error> {
        if has_repeat(requests) {
            return Err(Error::StaleRequest);
        }
        requests.iter().try_for_each(|&request| self.ledger.is_done(request).map(drop))?;
        requests.iter().map(|&request| self.wait(request)).collect()
    }

    /// Waits for this handle's next completion. Fails with [`Error::TimedOut`] after `timeout`, if
    /// there is one, and with [`Error::Stopped`] once the thread has ended and no completion is left.
    #[inline(always)]
    pub fn wait_completion(&mut self, timeout: Option<Duration>) -> Result<Completion, Error> {
        self.await_completion(timeout)?;
        Ok(self.take_completion())
    }

    #[inline(never)]
    fn await_completion(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        self.block(deadline(timeout), |handle| handle.has_completion().then_some(()))
    }

    /// Like [`wait_completion`](Self::wait_completion), for a completion or a peer event.
    pub fn wait_event(&mut self, timeout: Option<Duration>) -> Result<Event, Error> {
        self.block(deadline(timeout), Self::next_event)
    }

    /// As [`Engine::send_blocking`](crate::Engine::send_blocking). It sends a copy.
    pub fn send_blocking<T: Plain>(
        &mut self,
        peer: Peer,
        options: impl Into<Options>,
        data: &[T],
    ) -> Result<(), Error> {
        let (options, mut copy) =
            (options.into(), fallible::copied(data.as_bytes(), STAND_IN)?.into());
        let deadline = deadline(options.timeout);
        loop {
            let options = deadline.map_or(options, |deadline| options.deadline(deadline));
            match self.send(peer, options, copy, 0) {
                Ok(request) => return self.wait(request)?.result.map(drop),
                Err(refused) if refused.error == Error::TryAgain(peer) => copy = refused.buffer,
                Err(refused) => return Err(refused.error),
            }
            self.await_queue(peer, deadline)?;
        }
    }

    /// As [`Engine::recv_blocking`](crate::Engine::recv_blocking). It receives into a buffer of its
    /// own, and copies from that.
    pub fn recv_blocking<T: Plain>(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
        data: &mut [T],
    ) -> Result<Status, Error> {
        let data = data.as_mut_bytes();
        let request =
            self.recv(source, options, fallible::zeroed::<u8>(data.len(), STAND_IN)?, 0)?;
        self.wait(request).and_then(|done| copy_out(done, data))
    }

    /// As [`Engine::flush_blocking`](crate::Engine::flush_blocking).
    pub fn flush_blocking(&mut self, peer: Peer) -> Result<(), Error> {
        loop {
            match self.flush(peer, 0) {
                Err(Error::TryAgain(_)) => self.await_queue(peer, None)?,
                posted => return self.wait(posted?)?.result.map(drop),
            }
        }
    }

    /// As [`Engine::probe_blocking`](crate::Engine::probe_blocking).
    pub fn probe_blocking(
        &mut self,
        source: impl Into<Source>,
        options: impl Into<Options>,
    ) -> Result<Status, Error> {
        let options = options.into();
        let pattern = options.pattern(source.into())?;
        self.run(move |server, desk| {
            let (desk, engine) = server.at(desk);
            desk.probe = Some(pattern);
            desk.try_probe(engine);
        })?;
        match self.await_answer(deadline(options.timeout)) {
            Err(Error::TimedOut) => {
                // The probe gets one answer, whichever comes first.
                let _ = self.run(|server, desk| server.at(desk).0.end_probe(Err(Error::TimedOut)));
                self.await_answer(None)?
            }
            answer => answer?,
        }
    }

    /// Waits until the ring has room for a command.
    #[inline(always)]
    pub(super) fn make_room(&mut self) -> Result<(), Error> {
        if self.line.has_room() && !self.is_shut_out() { Ok(()) } else { self.await_room() }
    }

    #[cold]
    fn await_room(&mut self) -> Result<(), Error> {
        self.block(None, |handle| match handle.is_shut_out() {
            true => Some(Err(handle.hub.absence())),
            false => handle.line.has_room().then_some(Ok(())),
        })?
    }

    /// Waits until a peer's queue no longer says to try again.
    fn await_queue(&mut self, peer: Peer, deadline: Option<Instant>) -> Result<(), Error> {
        self.block(deadline, |handle| {
            // The event that wakes this thread must find room in the ring.
            while handle.absorb() {}
            (handle.check_bars(peer) != Err(Error::TryAgain(peer))).then_some(())
        })
    }

    pub(super) fn await_answer<T: 'static>(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<T, Error> {
        let answer = self.block(deadline, |handle| {
            while handle.answer.is_none() && handle.absorb() {}
            handle.answer.take()
        })?;
        Ok(*answer.downcast().expect("a call gets its own answer"))
    }

    /// Polls until `done` gives a value, the deadline passes or the thread has ended.
    #[inline(always)]
    fn block<T>(
        &mut self,
        deadline: Option<Instant>,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Error> {
        let (mut polls, mut patience, mut registered) = (0, Backoff::default(), false);
        loop {
            if let Some(value) = done(self) {
                return Ok(value);
            }
            polls += 1;
            if polls > POLLS_PER_LOOK || registered {
                polls = 0;
                registered = self.pace(deadline, &mut patience, registered)?;
            }
        }
    }

    /// Sleeps if the caller has looked for work since it `registered`. Otherwise it says whether it
    /// has now registered, which it does once patience is spent.
    #[inline(never)]
    fn pace(
        &mut self,
        deadline: Option<Instant>,
        patience: &mut Backoff,
        registered: bool,
    ) -> Result<bool, Error> {
        let now = Instant::now();
        match deadline.map(|deadline| deadline.saturating_duration_since(now)) {
            _ if self.stopped => return Err(self.hub.absence()),
            Some(Duration::ZERO) => return Err(Error::TimedOut),
            Some(left) if registered => thread::park_timeout(left),
            None if registered => thread::park(),
            _ if patience.is_spent(&self.hub.wait, now, 0) => {
                self.line.sleeper().register(&Waker::from(Arc::new(Unpark(thread::current()))));
                return Ok(true);
            }
            _ => {}
        }
        Ok(false)
    }
}
