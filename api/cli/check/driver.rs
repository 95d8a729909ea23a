//! The ways of driving an engine that the traffic can run under.

use std::time::Duration;

use tickwire::{
    Buffer, Completion, Config, Engine, Error, Job, Options, Payload, Peer, Request, Source,
};

use super::traffic::{Ending, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Drive {
    /// The rank's own thread ticks
    Inline,
    /// The same, but it sleeps whenever it is idle
    Sleep,
}

impl Drive {
    /// Adds the parameters that the drive needs.
    pub fn configure(self, config: Config) -> Result<Config, Error> {
        Ok(match self {
            Self::Inline => config,
            Self::Sleep => config.set("wait.sleep", true)?.set("wait.spin", "0s")?,
        })
    }

    /// Runs the traffic on the job's engine, and gives the job back.
    pub fn run(self, mut job: Job, traffic: Traffic) -> Result<(Job, Ending), Error> {
        let ending = match self {
            Self::Inline | Self::Sleep => traffic.run(&mut *job),
        };
        Ok((job, ending))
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

impl Driver for Engine {
    fn post(&mut self, post: Post, options: Options, token: u64) -> Result<Option<Request>, Error> {
        Ok(Some(match post {
            Post::Send(peer, buffer) => self.send(peer, options, buffer, token)?,
            Post::Copy(peer, bytes) => {
                return self.send_buffered(peer, options, bytes).map(|()| None);
            }
            Post::Receive(source, buffer) => self.recv(source, options, buffer, token)?,
            Post::ReceiveSized(source, len) => self.recv_sized(source, options, len, token)?,
        }))
    }

    fn wait_completion(&mut self, timeout: Duration) -> Option<Completion> {
        Engine::wait_completion(self, Some(timeout))
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        Engine::allocate(self, len)
    }

    fn device(&mut self, peer: Peer) -> Option<&'static str> {
        Engine::device(self, peer)
    }
}
