//! Waiting for an engine in an event loop of the application's own.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use crate::{Engine, Error};

impl Engine {
    /// Prepares for a wait on the engine's descriptor, with `epoll`, `poll` or the like. If it
    /// returns `false`, do not wait: a tick has work to do, or a completion is queued.
    ///
    /// After `true` the descriptor becomes readable once a tick may have something to do: for a
    /// message, a credit, a timer or a peer's leaving. It may also do so for nothing. Any other call
    /// that takes `&mut self` undoes this one, so make it last, before each wait. Never read from
    /// the descriptor.
    ///
    /// ```
    /// use std::time::Duration;
    /// use rustix::event::{PollFd, PollFlags, poll};
    /// use tickwire::{Config, Engine, Error, Options, Source};
    ///
    /// let mut engine = Engine::with_config(&Config::new().set("device.include", "shm")?)?;
    /// let options = Options::any_tag().timeout(Duration::from_millis(5));
    /// engine.recv(Source::Any, options, vec![0u8; 8], 0)?;
    /// let done = loop {
    ///     engine.tick();
    ///     if let Some(done) = engine.next_completion() {
    ///         break done;
    ///     }
    ///     if engine.arm()? {
    ///         poll(&mut [PollFd::new(&engine, PollFlags::IN)], None)?;
    ///     }
    /// };
    /// assert_eq!(done.result, Err(Error::TimedOut));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn arm(&mut self) -> Result<bool, Error> {
        self.worker.enter().arm_descriptor()
    }
}

/// The descriptor to wait on after [`Engine::arm`]. It is the same for the engine's whole life.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.worker.descriptor()
    }
}

impl AsRawFd for Engine {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
