//! Stepping through a blocking call, such as a close or a drop, one tick at a time.
//!
//! The call needs a stack of its own, so it gets a thread. That thread runs only while the simulation
//! waits for it, so the seed still fixes everything.

use std::cell::OnceCell;
use std::panic::resume_unwind;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use tickwire_components::time::Time;
use tickwire_systems::device::Rest;

use super::Fabric;
use crate::clock::VirtualClock;

thread_local! {
    /// On a call's thread: where it says that it has paused, and where it is told to go on.
    static BATON: OnceCell<(Sender<Rest>, Receiver<()>)> = const { OnceCell::new() };
}

/// A blocking call on an engine whose clock is a [`Fabric`]'s. Dropping it unwinds the call.
pub struct Call<T> {
    resume: Option<Sender<()>>,
    pauses: Receiver<Rest>,
    thread: Option<JoinHandle<T>>,
    rest: Rest,
}

impl<T: Send + 'static> Call<T> {
    /// Prepares the call. Nothing happens until the first [`step`](Self::step).
    pub fn new(call: impl FnOnce() -> T + Send + 'static) -> Self {
        let ((resume, resumed), (paused, pauses)) = (channel(), channel());
        let thread = thread::spawn(move || {
            await_turn(&resumed);
            BATON.with(|baton| _ = baton.set((paused, resumed)));
            call()
        });
        Self { resume: Some(resume), pauses, thread: Some(thread), rest: Rest::Busy }
    }

    /// Lets the call tick once more, and gives its result if it returns. Its panic is passed on.
    pub fn step(&mut self) -> Option<T> {
        let resumed = self.resume.as_ref().is_some_and(|resume| resume.send(()).is_ok());
        assert!(resumed, "sim: a call was stepped after it had returned");
        // The baton is dropped when the thread ends, in whichever way.
        if let Ok(rest) = self.pauses.recv() {
            self.rest = rest;
            return None;
        }
        Some(self.thread.take()?.join().unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// How long the engine would have slept after its last tick.
    pub fn rest(&self) -> Rest {
        self.rest
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        self.resume = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn await_turn(resumed: &Receiver<()>) {
    if resumed.recv().is_err() {
        // Unlike a panic, this prints nothing.
        resume_unwind(Box::new("the simulation has given up the call"));
    }
}

impl VirtualClock for Fabric {
    fn now(&self) -> Time {
        Fabric::now(self)
    }

    fn is_stepped(&self) -> bool {
        !thread::panicking() && BATON.with(|baton| baton.get().is_some())
    }

    fn pause(&self, rest: Rest) {
        BATON.with(|baton| {
            let (paused, resumed) = baton.get().expect("only a call that is stepped pauses");
            let _ = paused.send(rest);
            await_turn(resumed);
        });
    }
}
