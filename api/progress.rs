//! An engine on a thread of its own.

use std::{fmt, thread};

use tickwire_engine::progress::{Ending, Thread};

use crate::{AsyncHandle, Engine, Error, Handle};

/// An engine that a pinned thread drives, so that transfers go on while the application computes.
///
/// Any number of threads use it, each through a [`Handle`] of its own, and any number of tasks through
/// an [`AsyncHandle`]. The `thread.*` parameters place the thread, and `wait.*` say when it sleeps.
///
/// ```
/// use tickwire::{Config, Engine, Progress, Tag};
///
/// let engine = Engine::with_config(&Config::new().set("device.include", "shm")?)?;
/// let progress = Progress::start(engine)?;
/// let (mut ours, mut theirs) = (progress.handle(), progress.handle());
/// let me = ours.connect(&ours.address())?;
/// let sender = std::thread::spawn(move || theirs.send_blocking(me, Tag(7), &[42u32]));
/// let mut answer = [0u32];
/// ours.recv_blocking(me, Tag(7), &mut answer)?;
/// assert_eq!(answer, [42]);
/// sender.join().unwrap()?;
/// progress.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Dropping it stops the thread, and drops the engine, which still [delivers](Engine). Whenever the thread ends, even by a panic,
/// every unfinished operation completes with an error, and later calls fail with [`Error::Stopped`].
#[must_use = "dropping it stops the thread"]
pub struct Progress {
    thread: Thread,
}

impl Progress {
    /// Moves an engine to a new thread. For a [`Job`](crate::Job), see
    /// [`into_parts`](crate::Job::into_parts).
    ///
    /// Fails, dropping the engine, if `thread.core` is not among the cores that the calling thread
    /// may use, or if a completion of the engine's has yet to be taken.
    pub fn start(engine: Engine) -> Result<Self, Error> {
        Thread::start(engine.worker).map(|thread| Self { thread })
    }

    /// A handle for one thread. The first gets every peer event that the engine had not yet given
    /// out, and each later one those that happen once it is made.
    pub fn handle(&self) -> Handle {
        Handle { client: self.thread.client() }
    }

    /// A handle whose operations are futures.
    pub fn async_handle(&self) -> AsyncHandle {
        AsyncHandle { shared: self.thread.shared().clone() }
    }

    /// The core that the thread is pinned to.
    pub fn core(&self) -> Option<usize> {
        self.thread.pinned_to()
    }

    /// Serves what handles have posted so far, [closes](Engine::close) the engine and stops the
    /// thread. Fails with [`Error::Stopped`] if the thread has panicked.
    pub fn close(mut self) -> Result<(), Error> {
        self.thread.stop(Ending::Close)?.closed
    }

    /// Stops the thread and gives the engine back, with its peers still connected. It waits for no
    /// peer, and loses no message: unfinished operations complete with [`Error::Stopped`], but sends
    /// carry on in the engine, and what receives had matched goes to its next receives.
    pub fn into_engine(mut self) -> Result<Engine, Error> {
        Ok(Engine { worker: self.thread.stop(Ending::Keep)?.worker })
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let _ = self.thread.stop(Ending::Drop { is_panicking: thread::panicking() });
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Progress");
        f.field("address", &self.thread.shared().address)
            .field("core", &self.core())
            .finish_non_exhaustive()
    }
}
