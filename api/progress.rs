//! An engine on a thread of its own.

mod awaited;
mod desk;
mod hub;
pub(crate) mod protocol;
mod server;
#[cfg(feature = "sim")]
mod stepped;

use std::fmt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use tickwire_engine::progress::Seat;
use tickwire_engine::shortage;
use tickwire_engine::sync::lock;

pub(crate) use self::awaited::{Awaited, Outcome, PostOnce};
pub(crate) use self::desk::{Desk, lose_send};
pub(crate) use self::hub::{Errand, Hub};
pub(crate) use self::server::Server;
#[cfg(feature = "sim")]
pub use self::stepped::Stepped;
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
    hub: Arc<Hub>,
    /// Made before the thread started, so that it has missed no peer event.
    first: Mutex<Option<Handle>>,
    core: Option<usize>,
    thread: Option<JoinHandle<Option<Ended>>>,
}

/// The engine, and how closing it went.
type Ended = (Engine, Result<(), Error>);

impl Progress {
    /// Moves an engine to a new thread. For a [`Job`](crate::Job), see
    /// [`into_parts`](crate::Job::into_parts).
    ///
    /// Fails, dropping the engine, if `thread.core` is not among the cores that the calling thread
    /// may use, or if a completion of the engine's has yet to be taken.
    pub fn start(engine: Engine) -> Result<Self, Error> {
        engine.core.check_origin()?;
        if engine.core.owed().next().is_some() {
            return Err(Error::Invalid(
                "an engine moves to a progress thread only once every completion has been taken",
            ));
        }
        let seat = Seat::claim(&engine.core)?;
        let (hub, core) = (Arc::new(Hub::new(&engine)), seat.as_ref().map(Seat::core));
        let first = Mutex::new(Some(hub.handle()));
        let (server, (report, pinned)) = (Server::new(engine, hub.clone()), mpsc::channel());
        let serve = move || {
            let result = seat.as_ref().map_or(Ok(()), Seat::occupy);
            report.send(result.clone()).ok().and(result.ok()).map(|()| server.run())
        };
        let thread = shortage::spawn("tickwire-engine", serve)
            .map_err(|error| shortage::refusal("starting the progress thread", error))?;
        let progress = Self { hub, first, core, thread: Some(thread) };
        pinned.recv().unwrap_or(Err(Error::Stopped)).map(|()| progress)
    }

    /// A handle for one thread. The first gets every peer event that the engine had not yet given
    /// out, and each later one those that happen once it is made.
    pub fn handle(&self) -> Handle {
        lock(&self.first).take().unwrap_or_else(|| self.hub.handle())
    }

    /// A handle whose operations are futures.
    pub fn async_handle(&self) -> AsyncHandle {
        AsyncHandle::new(self.hub.clone())
    }

    /// The core that the thread is pinned to.
    pub fn core(&self) -> Option<usize> {
        self.core
    }

    /// Serves what handles have posted so far, [closes](Engine::close) the engine and stops the
    /// thread. Fails with [`Error::Stopped`] if the thread has panicked.
    pub fn close(mut self) -> Result<(), Error> {
        self.stop(Ending::Close)?.1
    }

    /// Stops the thread and gives the engine back, with its peers still connected. It waits for no
    /// peer, and loses no message: unfinished operations complete with [`Error::Stopped`], but sends
    /// carry on in the engine, and what receives had matched goes to its next receives.
    pub fn into_engine(mut self) -> Result<Engine, Error> {
        Ok(self.stop(Ending::Keep)?.0)
    }

    fn stop(&mut self, ending: Ending) -> Result<Ended, Error> {
        if self.hub.origin.is_forked() {
            std::mem::forget(self.thread.take());
            return Err(Error::Forked);
        }
        self.hub.run(move |server| server.ending = Some(ending));
        // A closure on the thread itself may be the last owner.
        let other = self.thread.take().filter(|ours| ours.thread().id() != thread::current().id());
        other.and_then(|thread| thread.join().ok()?).ok_or(Error::Stopped)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let _ = self.stop(Ending::Drop { is_panicking: thread::panicking() });
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Progress");
        f.field("address", &self.hub.address).field("core", &self.core).finish_non_exhaustive()
    }
}

/// What becomes of the engine when its thread stops.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Close,
    Drop { is_panicking: bool },
    Keep,
}
