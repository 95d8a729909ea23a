//! The thread that makes the blocking calls of `libpmix`.
//!
//! They take no time-out, so the caller waits for this thread instead. The threads that the library
//! starts inherit its signal mask, and so leave the program's signals alone.

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use crate::shortage;

/// Into how many parts a wait is cut.
const SLICES: u32 = 16;

type Call = Box<dyn FnOnce() + Send>;

/// Dropping it lets the thread end, without waiting: it may be stuck in a call.
pub(super) struct Worker {
    /// `None` once a call has run out of time, since the next would only queue behind it.
    calls: Option<Sender<Call>>,
}

impl Worker {
    pub(super) fn start() -> io::Result<Self> {
        let (calls, queue) = channel::<Call>();
        shortage::spawn("tickwire-pmix", move || queue.into_iter().for_each(|call| call()))?;
        Ok(Self { calls: Some(calls) })
    }

    /// What `call` returns, or `None` if it or an earlier one took longer than it was given.
    pub(super) fn call<T: Send + 'static>(
        &mut self,
        timeout: Duration,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (calls, (sender, result)) = (self.calls.take()?, channel());
        calls.send(Box::new(move || _ = sender.send(call()))).ok()?;
        wait(&result, timeout).inspect(|_| self.calls = Some(calls))
    }
}

/// Waits for another thread of this process. A debugger stops that thread too, so a stop uses up only
/// one slice of the time, however long it lasts.
pub(super) fn wait<T>(answer: &Receiver<T>, timeout: Duration) -> Option<T> {
    (0..SLICES)
        .map(|_| answer.recv_timeout(timeout / SLICES))
        .find(|outcome| !matches!(outcome, Err(RecvTimeoutError::Timeout)))?
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_call_times_out_and_no_later_one_waits_behind_it() {
        let (mut worker, (_release, stuck)) = (Worker::start().unwrap(), channel::<()>());
        let day = Duration::from_secs(24 * 3600);
        assert_eq!(worker.call(day, || 7), Some(7));
        assert_eq!(worker.call(Duration::from_millis(20), move || stuck.recv()), None);
        assert_eq!(worker.call(day, || 7), None);
    }
}
