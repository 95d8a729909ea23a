//! The traffic on futures, with an executor of the smallest kind.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tickwire::{AsyncHandle, Buffer, Completion, Error, Operation, Options, Peer, Request};
use tickwire_components::ids::Id;

use super::driver::{Driver, Post};

/// Each operation is a task, named by its token and polled only when it has been woken.
pub struct Awaiting {
    wire: AsyncHandle,
    tasks: HashMap<u64, Operation>,
    woken: (Sender<u64>, Receiver<u64>),
}

struct Task(u64, Sender<u64>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        // The executor may have gone, after a breakdown.
        let _ = self.1.send(self.0);
    }
}

impl Awaiting {
    pub fn new(wire: AsyncHandle) -> Self {
        Self { wire, tasks: HashMap::new(), woken: channel() }
    }

    fn waker(&self, token: u64) -> Waker {
        Arc::new(Task(token, self.woken.0.clone())).into()
    }
}

impl Driver for Awaiting {
    fn post(&mut self, post: Post, options: Options, token: u64) -> Result<Option<Request>, Error> {
        let operation = match post {
            Post::Send(peer, buffer) => self.wire.send(peer, options, buffer),
            Post::Copy(peer, bytes) => {
                let bytes = bytes.to_vec();
                let sent =
                    self.wire.with(move |engine| engine.send_buffered(peer, options, &bytes));
                return pollster::block_on(sent)?.map(|()| None);
            }
            Post::Receive(source, buffer) => self.wire.recv(source, options, buffer),
            Post::ReceiveSized(source, len) => self.wire.recv_sized(source, options, len),
        };
        self.tasks.insert(token, operation);
        self.waker(token).wake();
        Ok(Some(Request::from_bits(token)))
    }

    fn wait_completion(&mut self, timeout: Duration) -> Option<Completion> {
        loop {
            let token = self.woken.1.recv_timeout(timeout).ok()?;
            let waker = self.waker(token);
            if let Some(task) = self.tasks.get_mut(&token)
                && let Poll::Ready(mut done) = Pin::new(task).poll(&mut Context::from_waker(&waker))
            {
                self.tasks.remove(&token);
                (done.request, done.token) = (Request::from_bits(token), token);
                return Some(done);
            }
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        pollster::block_on(self.wire.with(move |engine| engine.allocate(len)))?
    }

    fn device(&mut self, peer: Peer) -> Option<&'static str> {
        pollster::block_on(self.wire.with(move |engine| engine.device(peer))).ok()?
    }
}
