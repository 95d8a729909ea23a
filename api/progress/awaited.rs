//! The progress thread's side of futures, and what becomes of those that are dropped.
//!
//! A message whose receive was dropped after it had matched is an *orphan*. It goes to the next
//! receive future that matches it, ahead of the messages that came after it.

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Instant;

use hashbrown::HashMap;
use tickwire_components::ids::Id;
use tickwire_components::memory::Carried;
use tickwire_engine::rings::{Giver, Taker};

use super::protocol::Owner;
use crate::{
    Claimed, Completion, Engine, Error, Options, Payload, Refused, Request, Source, Status,
};

/// The reserved context in which receives wait for an orphan that is still arriving. No message has
/// it, but deadlines, cancels and the peer's leaving act there as anywhere.
const WAITING_ROOM: u8 = u8::MAX;

/// A receive's arguments, which have been checked.
#[derive(Clone, Copy)]
pub struct Receive {
    pub source: Source,
    pub options: Options,
    pub deadline: Option<Instant>,
    /// The most that it takes, if it sizes itself.
    pub max_len: Option<usize>,
}

impl Receive {
    fn takes(&self, message: &Status) -> bool {
        self.options.pattern(self.source).is_ok_and(|pattern| pattern.matches(message))
    }
}

/// A call that posts an operation, given its buffer and token.
pub trait PostOnce:
    FnOnce(&mut Engine, Payload, u64) -> Result<Request, Refused> + Send + 'static
{
}

impl<F> PostOnce for F where
    F: FnOnce(&mut Engine, Payload, u64) -> Result<Request, Refused> + Send + 'static
{
}

pub enum Intent {
    Receive(Receive),
    /// The receive describes the message.
    Claimed(Claimed, Receive),
    Other(Box<dyn PostOnce>),
}

/// A future's operation, on its way to the thread.
pub struct Awaited {
    pub serial: u64,
    pub intent: Intent,
    pub buffer: Payload,
    pub giver: Giver<Completion>,
}

impl Awaited {
    pub fn refuse(self, error: Error) {
        self.giver.give(Completion::new(Request::NONE, 0, Err(error), self.buffer));
    }
}

struct Posted {
    request: Request,
    receive: Option<Receive>,
    /// Whether it is in the [`WAITING_ROOM`].
    held: bool,
    /// `None` once the future has been dropped.
    giver: Option<Giver<Completion>>,
}

struct Orphan {
    status: Status,
    /// As much as the dropped receive took, once that has completed.
    bytes: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Futures {
    posted: HashMap<u64, Posted>,
    /// By the serial of the receive that first matched each, which orders those of one sender. A
    /// completion's token carries that serial, in case the message is orphaned again.
    orphans: BTreeMap<u64, Orphan>,
}

impl Futures {
    pub fn start(&mut self, engine: &mut Engine, operation: Awaited) {
        let Awaited { serial, intent, buffer, giver } = operation;
        let token = Owner::Future { serial }.token();
        let (posted, receive, held) = match intent {
            // Each operation has a future that waits for it, which bounds them.
            Intent::Other(post) => {
                (engine.unbounded(|engine| post(engine, buffer, token)), None, false)
            }
            Intent::Claimed(message, receive) => {
                (engine.recv_claimed(message, buffer, token), Some(receive), false)
            }
            Intent::Receive(receive) => {
                let orphan = self.orphans.iter().find(|(_, orphan)| receive.takes(&orphan.status));
                if let Some((&rank, Orphan { status, bytes: Some(bytes) })) = orphan {
                    let done = adopt(engine, &receive, buffer, (rank, *status, bytes));
                    if has_message(&done).is_some() {
                        self.orphans.remove(&rank);
                    }
                    return giver.give(done);
                }
                let held = orphan.is_some();
                (post_receive(engine, &receive, held, buffer, token), Some(receive), held)
            }
        };
        match posted {
            Ok(request) => {
                self.posted.insert(serial, Posted { request, receive, held, giver: Some(giver) });
            }
            Err(Refused { error, buffer }) => {
                giver.give(Completion::new(Request::NONE, 0, Err(error), buffer));
            }
        }
    }

    #[inline(never)]
    pub fn complete(&mut self, engine: &mut Engine, serial: u64, mut done: Completion) {
        let ours = self.posted.get(&serial).is_some_and(|posted| posted.request == done.request);
        let Some(posted) = ours.then(|| self.posted.remove(&serial)).flatten() else { return };
        done.token = serial;
        match posted.giver {
            Some(giver) => giver.give(done),
            None if posted.receive.is_some() => self.salvage(engine, &done),
            None => {}
        }
    }

    pub fn cancel(&self, engine: &mut Engine, serial: u64) {
        if let Some(posted) = self.posted.get(&serial) {
            let _ = engine.cancel(posted.request);
        }
    }

    /// Cancels the operation of a future that was dropped. `taker` is there if it is a receive.
    pub fn forsake(&mut self, engine: &mut Engine, serial: u64, taker: Option<Taker<Completion>>) {
        if let Some(posted) = self.posted.get_mut(&serial) {
            posted.giver = None;
            if engine.cancel(posted.request).is_err() && posted.receive.is_some() {
                let status = engine.core.world.requests.status[posted.request.row()];
                self.orphans.insert(serial, Orphan { status, bytes: None });
            }
        } else if let Some(Poll::Ready(Some(done))) = taker.map(|mut taker| taker.try_take())
            && has_message(&done).is_some()
        {
            self.salvage(engine, &done);
        }
    }

    /// Keeps what a dropped receive got, if anything, and starts the receives that this concerns anew.
    fn salvage(&mut self, engine: &mut Engine, done: &Completion) {
        let (expected, status) = (self.orphans.remove(&done.token), has_message(done));
        if let Some(status) = status {
            let mut bytes = vec![0; status.len.min(done.buffer.len())];
            done.buffer.gather(0, bytes.len(), &mut bytes.as_mut_slice().into());
            self.orphans.insert(done.token, Orphan { status, bytes: Some(bytes) });
        } else if expected.is_none() {
            return;
        }
        let concerned = |posted: &Posted| {
            let takes = posted.receive.zip(status).is_some_and(|(it, status)| it.takes(&status));
            posted.giver.is_some() && (posted.held || takes)
        };
        let serials = self.posted.iter().filter(|(_, posted)| concerned(posted));
        let mut serials: Vec<u64> = serials.map(|(&serial, _)| serial).collect();
        serials.sort_unstable();
        for serial in serials {
            if self.posted[&serial].held || self.orphans.contains_key(&done.token) {
                self.restart(engine, serial);
            }
        }
    }

    /// Takes a receive that has not matched out of the engine, and starts it again.
    fn restart(&mut self, engine: &mut Engine, serial: u64) {
        let request = self.posted[&serial].request;
        if let Ok(Some(cancelled)) = engine.cancel(request).and_then(|()| engine.test(request))
            && let Some(Posted { receive: Some(receive), giver: Some(giver), .. }) =
                self.posted.remove(&serial)
        {
            let (intent, buffer) = (Intent::Receive(receive), cancelled.buffer);
            self.start(engine, Awaited { serial, intent, buffer, giver });
        }
    }
}

impl Drop for Futures {
    fn drop(&mut self) {
        if !self.orphans.is_empty() {
            let messages = self.orphans.len();
            tracing::warn!(messages, "messages of dropped receives were never received again");
        }
    }
}

fn has_message(done: &Completion) -> Option<Status> {
    match done.result {
        Ok(status) | Err(Error::Truncated(status)) => Some(status),
        Err(_) => None,
    }
}

fn post_receive(
    engine: &mut Engine,
    receive: &Receive,
    held: bool,
    buffer: Payload,
    token: u64,
) -> Result<Request, Refused> {
    let options = if held { receive.options.reserved(WAITING_ROOM) } else { receive.options };
    let options = receive.deadline.map_or(options, |deadline| options.deadline(deadline));
    match receive.max_len {
        Some(max_len) => (engine.recv_sized(receive.source, options, max_len, token))
            .map_err(|error| Refused { error, buffer }),
        None => engine.recv(receive.source, options, buffer, token),
    }
}

/// Completes a receive with an orphan.
fn adopt(
    engine: &mut Engine,
    receive: &Receive,
    mut buffer: Payload,
    (rank, status, bytes): (u64, Status, &[u8]),
) -> Completion {
    if let Some(max_len) = receive.max_len {
        match engine.allocate(bytes.len().min(max_len)) {
            Ok(pooled) => buffer = pooled.into(),
            Err(error) => return Completion::new(Request::NONE, rank, Err(error), buffer),
        }
    }
    buffer.scatter(0, bytes.into());
    let whole = status.len <= bytes.len().min(buffer.len());
    let result = if whole { Ok(status) } else { Err(Error::Truncated(status)) };
    Completion::new(Request::NONE, rank, result, buffer)
}
