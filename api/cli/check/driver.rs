//! The ways of driving an engine that the traffic can run under.

use std::time::Duration;

use tickwire::{
    Buffer, Completion, Config, Engine, Error, Handle, Job, Options, Payload, Peer, Progress,
    Request, Source,
};

use super::awaiting::Awaiting;
use super::traffic::{Ending, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Drive {
    /// The rank's own thread ticks
    Inline,
    /// The same, but it sleeps whenever it is idle
    Sleep,
    /// A progress thread ticks, and the rank uses a handle
    Thread,
    /// A progress thread ticks, and each operation is a future
    Async,
}

impl Drive {
    /// Adds the parameters that the drive needs.
    pub fn configure(self, config: Config) -> Result<Config, Error> {
        Ok(match self {
            Self::Inline | Self::Thread | Self::Async => config,
            Self::Sleep => config.set("wait.sleep", true)?.set("wait.spin", "0s")?,
        })
    }

    /// Runs the traffic on the job's engine, and gives the job back.
    pub fn run(self, mut job: Job, traffic: Traffic) -> Result<(Job, Ending), Error> {
        if matches!(self, Self::Inline | Self::Sleep) {
            let ending = traffic.run(&mut *job);
            return Ok((job, ending));
        }
        let (engine, ranks) = job.into_parts()?;
        let progress = Progress::start(engine)?;
        let ending = match self {
            Self::Async => traffic.run(&mut Awaiting::new(progress.async_handle())),
            _ => traffic.run(&mut progress.handle()),
        };
        Ok((Job::from_parts(progress.into_engine()?, ranks)?, ending))
    }
}

/// An operation to post.
pub enum Post<'a> {
    Send(Peer, Payload),
    /// A buffered send, which has no completion.
    Copy(Peer, &'a [u8]),
    Receive(Source, Payload),
    /// A receive that sizes itself, up to this length.
    ReceiveSized(Source, usize),
}

/// What the traffic needs of an engine.
pub trait Driver {
    /// Posts an operation, and returns its request if it has one.
    fn post(&mut self, post: Post, options: Options, token: u64) -> Result<Option<Request>, Error>;

    fn wait_completion(&mut self, timeout: Duration) -> Option<Completion>;

    fn allocate(&mut self, len: usize) -> Result<Buffer, Error>;

    fn device(&mut self, peer: Peer) -> Option<&'static str>;
}

/// Engines and handles post by the same names.
macro_rules! post {
    () => {
        fn post(
            &mut self,
            post: Post,
            options: Options,
            token: u64,
        ) -> Result<Option<Request>, Error> {
            Ok(Some(match post {
                Post::Send(peer, buffer) => self.send(peer, options, buffer, token)?,
                Post::Copy(peer, bytes) => {
                    return self.send_buffered(peer, options, bytes).map(|()| None);
                }
                Post::Receive(source, buffer) => self.recv(source, options, buffer, token)?,
                Post::ReceiveSized(source, len) => self.recv_sized(source, options, len, token)?,
            }))
        }
    };
}

impl Driver for Engine {
    post!();

    fn wait_completion(&mut self, timeout: Duration) -> Option<Completion> {
        Engine::wait_completion(self, Some(timeout)).ok()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        Engine::allocate(self, len)
    }

    fn device(&mut self, peer: Peer) -> Option<&'static str> {
        Engine::device(self, peer)
    }
}

impl Driver for Handle {
    post!();

    fn wait_completion(&mut self, timeout: Duration) -> Option<Completion> {
        Handle::wait_completion(self, Some(timeout)).ok()
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        Handle::allocate(self, len)
    }

    fn device(&mut self, peer: Peer) -> Option<&'static str> {
        Handle::device(self, peer).ok()?
    }
}
