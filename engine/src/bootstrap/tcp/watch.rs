//! What stays of a TCP meeting while the job runs: it ends this process when another rank aborts or
//! fails, as a launcher would.
//!
//! Silence means nothing here. A rank that is stopped in a debugger keeps its place for any time.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::caller::Caller;
use super::wire::Message;
use crate::bootstrap::{BootstrapError, deadline_after, exit_at_once};
use crate::housekeeping::{Housekeeper, Next, Port, Service};

/// How long rank 0 has to answer a rank that is giving up, failing or aborting.
pub(super) const LAST_WORD_TIME: Duration = Duration::from_secs(5);

/// How long this rank may run on after another has failed, to fail in its own words. It is more than
/// `tickwire run` takes to end a job, so that its `SIGTERM` and the time to handle that come first.
const FAILURE_GRACE: Duration = Duration::from_secs(5);

/// A rank's connection to rank 0, and the thread that listens on it.
pub(super) struct Watch {
    /// On rank 0 it also runs the root's service.
    _housekeeper: Housekeeper,
    port: Port,
    /// What that thread is to tell rank 0.
    outbox: Sender<Message>,
    rank: u32,
    /// Disconnects once rank 0 has passed on a failure, or has gone.
    passed_on: Receiver<()>,
    /// Disconnects once rank 0 has gone.
    root_gone: Receiver<()>,
}

impl Watch {
    pub(super) fn start(housekeeper: Housekeeper, root: Caller, rank: u32) -> io::Result<Self> {
        let (port, (outbox, to_send)) = (housekeeper.port(), channel());
        let ((no_failure, passed_on), (root_present, root_gone)) = (channel(), channel());
        port.watch(&root, 0, EventFlags::IN)?;
        port.serve(Watcher {
            port: port.clone(),
            own_rank: rank,
            to_send,
            root: Some((root, root_present)),
            no_failure: Some(no_failure),
            failure: None,
        });
        Ok(Self { _housekeeper: housekeeper, port, outbox, rank, passed_on, root_gone })
    }

    /// Has every rank ended at once.
    pub(super) fn abort(&self, code: u8) {
        self.send(Message::Abort { rank: self.rank, code });
        // Rank 0 must not exit before it has told the others. Its echo ends this wait, and the process.
        let _ = self.root_gone.recv_timeout(LAST_WORD_TIME);
    }

    /// Has the other ranks ended, since this one is exiting with `status`.
    pub(super) fn fail(self, status: u8) {
        self.send(Message::Failed { rank: self.rank, status });
        // Rank 0 hears last, so once it has, it may exit.
        let _ = self.passed_on.recv_timeout(LAST_WORD_TIME);
    }

    fn send(&self, message: Message) {
        // The watcher ends only with the thread.
        let _ = self.outbox.send(message);
        self.port.nudge();
    }
}

struct Failure {
    rank: u32,
    status: u8,
    /// When this process follows it.
    deadline: Instant,
}

struct Watcher {
    port: Port,
    own_rank: u32,
    to_send: Receiver<Message>,
    root: Option<(Caller, Sender<()>)>,
    no_failure: Option<Sender<()>>,
    failure: Option<Failure>,
}

impl Watcher {
    fn listen(&mut self) {
        while let Some((root, _)) = &mut self.root {
            self.to_send.try_iter().for_each(|message| root.send(&message));
            match root.receive(Instant::now()) {
                Ok(None) => return,
                Ok(Some(Message::Abort { rank, code })) if rank == self.own_rank => {
                    exit_at_once(code)
                }
                Ok(Some(Message::Abort { rank, code })) => obey_abort(rank, code),
                Ok(Some(Message::Failed { rank, status })) => {
                    let deadline = deadline_after(FAILURE_GRACE);
                    self.failure.get_or_insert(Failure { rank, status, deadline });
                }
                _ => {
                    self.port.unwatch(&*root);
                    self.root = None;
                }
            }
            self.no_failure = None;
        }
    }
}

impl Service for Watcher {
    fn run(&mut self, _: &[u32]) -> Next {
        self.listen();
        match self.failure {
            Some(Failure { rank, status, deadline }) if deadline <= Instant::now() => {
                exit_saying(&BootstrapError::RankFailed { rank, status }.to_string(), status)
            }
            Some(Failure { deadline, .. }) => Next::At(deadline),
            None => Next::Idle,
        }
    }
}

pub(super) fn obey_abort(rank: u32, code: u8) -> ! {
    exit_saying(&format!("rank {rank} aborted the job with status {code}"), code)
}

fn exit_saying(why: &str, code: u8) -> ! {
    crate::stderr::write(&format!("tickwire: {why}\n"));
    exit_at_once(code)
}
