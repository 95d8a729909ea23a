//! The progress thread's side of one handle: it turns commands into operations, and completions
//! and peer events into replies.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashMap;
use tickwire_components::envelope::{ANY_SOURCE, Ordinal, Pattern};
use tickwire_components::error::costing;
use tickwire_components::ids::Id;
use tickwire_components::tables::completion_queue::Notice;
use tickwire_components::tables::losses::Tally;
use tickwire_engine::progress::Service;
use tickwire_systems::operations;
use tickwire_systems::operations::completion;
use tickwire_systems::protocol::losses;

use super::protocol::{Bar, Bars, Call, Command, Owner, Rare, Reply, take_buffer};
use super::{Outcome, Server};
use crate::handle::EVENTS_KEPT;
use crate::{
    Completion, Context, Engine, Error, Options, Payload, Peer, Refused, Request, Source, Status,
    Tag,
};

pub const ONE_MESSAGE: Tally = Tally { undelivered: 1, unconfirmed: 0, unmatched: 0, accesses: 0 };

/// What the desk knows of a row of the handle's ledger.
#[derive(Clone, Copy)]
struct Row {
    /// The engine's request.
    request: Request,
    /// Once a receive has completed, the place of its message among its sender's.
    ordinal: Option<Ordinal>,
}

pub struct Desk {
    pub line: Service<Command, Reply>,
    pub bars: Arc<Bars>,
    rows: Vec<Row>,
    /// The pieces of a copied message so far.
    pieces: Vec<u8>,
    /// The peers that the handle has been told to try again for, and whether that is for copies only.
    crowded: HashMap<Peer, bool>,
    /// By row, the peers of the sends that the engine had no room for, in case the handle never looks.
    unsent: HashMap<u32, Peer>,
    /// The copies that went to the heap for want of a vbuf, and their lengths.
    spills: Vec<(Request, usize)>,
    /// Whether the handle has been told that the vbufs are used up.
    starved: bool,
    /// Whether the oldest command has let the errands go first.
    has_yielded: bool,
    /// The blocking probe that the handle waits in.
    pub probe: Option<Pattern>,
    notices: usize,
}

impl Desk {
    pub fn new(line: Service<Command, Reply>, bars: Arc<Bars>) -> Self {
        let (rows, pieces, crowded, unsent, spills, starved, has_yielded) = Default::default();
        Self {
            line,
            bars,
            rows,
            pieces,
            crowded,
            unsent,
            spills,
            starved,
            has_yielded,
            probe: None,
            notices: 0,
        }
    }

    /// Serves commands until `budget` is spent, none is left or one is a call.
    #[inline(never)]
    pub fn serve(
        &mut self,
        engine: &mut Engine,
        (desk, has_drops): (usize, &AtomicBool),
        budget: &mut u32,
    ) -> Option<Call> {
        let mut has_yielded = std::mem::take(&mut self.has_yielded);
        while *budget > 0 {
            let front = self.line.front()?;
            // The command's thread may have dropped a receive first, whose message this one must get.
            // Yielding once is enough for that, and keeps other threads' drops from starving it.
            if has_drops.load(Ordering::Relaxed) && !has_yielded {
                self.has_yielded = true;
                return Some(Box::new(|server: &mut Server, _| server.run_errands()));
            }
            has_yielded = false;
            *budget -= 1;
            let row = front.label();
            let token = Owner::Handle { desk, row }.token();
            match *front {
                Command::Send { peer, context, tag, synchronous, .. } => {
                    let mut options = Options::new(tag).context(context);
                    options.synchronous = synchronous;
                    match engine.send(peer, options, take_buffer!(front, Command::Send), token) {
                        Ok(request) => self.note(row, request),
                        Err(refused) => {
                            let Refused { error, buffer } = lose_send(engine, refused);
                            let again = move |engine: &mut Engine, buffer| {
                                engine.send(peer, options, buffer, token)
                            };
                            let is_unsent =
                                matches!(error, Error::PoolFull(_) | Error::OutOfMemory { .. });
                            self.retry(engine, row, (error, buffer), again);
                            self.unsent.extend(is_unsent.then_some((row, peer)));
                        }
                    }
                }
                Command::Receive { source, context, tag, any_tag, .. } => {
                    let options = if any_tag { Options::any_tag() } else { Options::new(tag) };
                    let source = if source == ANY_SOURCE { Source::Any } else { source.into() };
                    let buffer = take_buffer!(front, Command::Receive);
                    match engine.recv(source, options.context(context), buffer, token) {
                        Ok(request) => self.note(row, request),
                        Err(Refused { error, buffer }) => self.refuse(row, error, buffer),
                    }
                }
                Command::Copy { peer, context, tag, len, ref bytes } if self.pieces.is_empty() => {
                    let (world, bytes) = (&mut engine.core.world, &bytes[..len.into()]);
                    match operations::send_copy(world, (peer, context, tag), bytes) {
                        Ok(()) => std::mem::forget(front.take()),
                        Err(_) => _ = self.serve_rare(engine, token),
                    }
                }
                _ => {
                    if let Some(call) = self.serve_rare(engine, token) {
                        return Some(call);
                    }
                }
            }
        }
        None
    }

    /// Serves the oldest command, which is no plain send or receive, unless it is a call.
    #[inline(never)]
    fn serve_rare(&mut self, engine: &mut Engine, token: u64) -> Option<Call> {
        let front = self.line.front()?;
        let row = front.label();
        match front.take() {
            Command::Send { .. } | Command::Receive { .. } => unreachable!("they are not rare"),
            Command::Piece { len, bytes } => self.pieces.extend_from_slice(&bytes[..len.into()]),
            Command::Copy { peer, context, tag, len, bytes } => {
                let mut whole = std::mem::take(&mut self.pieces);
                whole.extend_from_slice(&bytes[..len.into()]);
                self.copy(engine, (peer, context, tag), &whole);
                whole.clear();
                self.pieces = whole;
            }
            Command::Post(mut deferred) => {
                let buffer = std::mem::take(&mut deferred.buffer);
                let post = |engine: &mut Engine, buffer| (deferred.post)(engine, buffer, token);
                match post(engine, buffer) {
                    Ok(request) => self.note(row, request),
                    Err(Refused { error, buffer }) => {
                        self.retry(engine, row, (error, buffer), post)
                    }
                }
            }
            Command::Run(call) => return Some(call),
        }
        None
    }

    /// Overdraws for an operation that was told to try again, and completes any other with its refusal.
    #[cold]
    #[inline(never)]
    fn retry(
        &mut self,
        engine: &mut Engine,
        row: u32,
        (error, buffer): (Error, Payload),
        post: impl FnOnce(&mut Engine, Payload) -> Result<Request, Refused>,
    ) {
        let Error::TryAgain(peer) = error else { return self.refuse(row, error, buffer) };
        let posted = self.overdraw(engine, peer, |engine| post(engine, buffer));
        self.record(row, posted);
    }

    /// Notes an operation's request, or completes it with its refusal.
    pub fn record(&mut self, row: u32, posted: Result<Request, Refused>) {
        match posted {
            Ok(request) => self.note(row, request),
            Err(Refused { error, buffer }) => self.refuse(row, error, buffer),
        }
    }

    #[inline(always)]
    fn note(&mut self, row: u32, request: Request) {
        match self.rows.get_mut(row as usize) {
            Some(place) => place.request = request,
            None => self.note_new_row(row, request),
        }
    }

    #[cold]
    fn note_new_row(&mut self, row: u32, request: Request) {
        self.rows.resize(row as usize, Row { request: Request::NONE, ordinal: None });
        self.rows.push(Row { request, ordinal: None });
    }

    #[cold]
    #[inline(never)]
    fn refuse(&mut self, row: u32, error: Error, buffer: Payload) {
        self.line.reply(row, completion(Request::NONE, 0, Err(error), buffer).into());
        self.note(row, Request::NONE);
        self.unsent.remove(&row);
    }

    /// The handle has accepted the operation, so it goes past the limit, and the next is refused.
    #[cold]
    fn overdraw<T>(
        &mut self,
        engine: &mut Engine,
        peer: Peer,
        post: impl FnOnce(&mut Engine) -> T,
    ) -> T {
        self.crowd(peer);
        engine.unbounded(post)
    }

    /// Makes a call that takes no buffer, overdrawing if it is told to try again.
    pub fn insist<T>(
        &mut self,
        engine: &mut Engine,
        post: impl Fn(&mut Engine) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match post(engine) {
            Err(Error::TryAgain(peer)) => self.overdraw(engine, peer, post),
            posted => posted,
        }
    }

    fn crowd(&mut self, peer: Peer) {
        if self.crowded.insert(peer, false) != Some(false) {
            self.bar(peer, Some(Error::TryAgain(peer)));
        }
    }

    /// Other sends go on: the copies may wait for a receive that waits for one of those.
    fn crowd_copies(&mut self, peer: Peer) {
        if self.crowded.try_insert(peer, true).is_ok() {
            self.tell(Bar::CopiesTo(peer));
        }
    }

    fn bar(&self, peer: Peer, error: Option<Error>) {
        self.tell(Bar::Peer(peer, error));
    }

    fn tell(&self, bar: Bar) {
        assert!(self.bars.post(bar).is_ok(), "it is never closed");
    }

    /// Sends a copy, which can no longer be refused unless its peer has gone.
    pub fn copy(&mut self, engine: &mut Engine, to: (Peer, Context, Tag), bytes: &[u8]) {
        if let Err(error) = operations::send_copy(&mut engine.core.world, to, bytes) {
            self.copy_anyway(engine, to, bytes.to_vec(), error);
        }
    }

    /// The same for a copy that is longer than a vbuf, which is sent as it is.
    pub fn copy_long(&mut self, engine: &mut Engine, to: (Peer, Context, Tag), bytes: Vec<u8>) {
        match operations::admit_copy(&mut engine.core.world, to.0) {
            Ok(()) => _ = engine.core.force_copy(to, bytes, false),
            Err(error) => self.copy_anyway(engine, to, bytes, error),
        }
    }

    #[cold]
    fn copy_anyway(
        &mut self,
        engine: &mut Engine,
        to: (Peer, Context, Tag),
        bytes: Vec<u8>,
        error: Error,
    ) {
        match error {
            Error::PoolFull("vbuf.max") | Error::OutOfMemory { purpose: "vbufs", .. } => {
                let len = bytes.len();
                self.spills.push((engine.core.force_copy(to, bytes, false), len));
                if !std::mem::replace(&mut self.starved, true) {
                    self.tell(Bar::Copies(Some(error)));
                }
            }
            Error::TryAgain(_) | Error::PoolFull(_) | Error::OutOfMemory { .. } => {
                match operations::is_full(&engine.core.world, to.0) {
                    true => self.crowd(to.0),
                    false => self.crowd_copies(to.0),
                }
                engine.core.force_copy(to, bytes, true);
            }
            _ => self.lose(engine, to.0, ONE_MESSAGE, error),
        }
    }

    /// Lets the handle send copies again, once a vbuf would be free even if the spills were in vbufs.
    #[cold]
    fn relieve(&mut self, engine: &Engine) {
        let world = &engine.core.world;
        let free = world.vbufs.total() - world.vbufs.in_use();
        if free > 0 {
            self.spills.retain(|(copy, _)| world.requests.get(*copy).is_some());
            let spilled: usize = self.spills.iter().map(|(_, len)| len).sum();
            if spilled.div_ceil(world.vbufs.size()) < free {
                self.starved = false;
                self.tell(Bar::Copies(None));
            }
        }
    }

    /// Follows up on a tick.
    #[inline(always)]
    pub fn review(&mut self, engine: &mut Engine) {
        self.try_probe(engine);
        if self.starved {
            self.relieve(engine);
        }
        self.line.flush();
    }

    /// Notes that the engine has refused a copy, for the next flush or close.
    pub fn lose(&mut self, engine: &mut Engine, peer: Peer, lost: Tally, error: Error) {
        if matches!(error, Error::PeerGone(..)) {
            self.bar(peer, Some(error.clone()));
        }
        losses::refused(&mut engine.core.world, peer, lost, error, true);
    }

    /// Cancels an operation whose final completion the handle has not seen.
    pub fn cancel(&self, engine: &mut Engine, row: u32) -> Result<(), Error> {
        engine.cancel(self.rows[row as usize].request).map_err(|_| Error::TooLate)
    }

    /// Has such an operation throw its message away. It is stale if its completion is on its way.
    pub fn discard(&self, engine: &mut Engine, row: u32) -> Result<(), Error> {
        engine.discard(self.rows[row as usize].request)
    }

    /// Passes a completion on, unless it is for an earlier handle at this desk.
    pub fn complete(&mut self, row: u32, (done, ordinal): Outcome) {
        if self.expect(row, done.request, ordinal) {
            let reply = if done.more { Rare::OneOfMany(done, ordinal).into() } else { done.into() };
            self.line.reply(row, reply);
        }
    }

    /// Whether a request is the one of the handle's row. If so, remembers its message's place.
    #[inline(always)]
    pub fn expect(&mut self, row: u32, request: Request, ordinal: Option<Ordinal>) -> bool {
        let row = self.rows.get_mut(row as usize).filter(|row| row.request == request);
        row.map(|row| row.ordinal = ordinal).is_some()
    }

    /// By row, the peers of the sends whose latest completions say that the engine had no room.
    pub fn take_unsent(&mut self) -> HashMap<u32, Peer> {
        self.unsent.retain(|&row, _| self.rows[row as usize].request == Request::NONE);
        std::mem::take(&mut self.unsent)
    }

    /// The engine's requests for the handle. Some have ended.
    pub fn requests(&self) -> impl Iterator<Item = Request> + '_ {
        self.rows.iter().map(|row| row.request)
    }

    /// Passes a peer event on, and returns how many old ones were dropped for a handle that takes none.
    pub fn notify(&mut self, peer: Peer, notice: &Notice) -> usize {
        match notice {
            Notice::Room if self.crowded.remove(&peer).is_some() => self.bar(peer, None),
            Notice::Room => return 0,
            Notice::Left(fault) if self.crowded.remove(&peer).is_some() => {
                self.bar(peer, Some(Error::PeerGone(peer, fault.clone())));
            }
            _ => {}
        }
        self.line.reply(0, Rare::Notice(peer, notice.clone()).into());
        self.notices += 1;
        if !self.notices.is_multiple_of(EVENTS_KEPT / 4) {
            return 0;
        }
        self.line.shed(
            EVENTS_KEPT,
            |reply| matches!(reply, Reply::Rare(rare) if matches!(**rare, Rare::Notice(..))),
        )
    }

    /// Ends the call that the handle waits in.
    pub fn answer(&mut self, answer: impl Any + Send) {
        self.line.reply(0, Rare::Answer(Box::new(answer)).into());
    }

    /// Ends the blocking probe, if there is one.
    pub fn end_probe(&mut self, result: Result<Status, Error>) {
        if self.probe.take().is_some() {
            self.answer(result);
        }
    }

    /// Ends it if its message has come, or never can.
    #[inline(always)]
    pub fn try_probe(&mut self, engine: &mut Engine) {
        if let Some(pattern) = self.probe
            && let Some(found) = operations::probe(&mut engine.core.world, pattern).transpose()
        {
            self.end_probe(found);
        }
    }
}

impl Drop for Desk {
    /// The handle needs these to give back the messages that it never looks at.
    fn drop(&mut self) {
        let ordinals = self.rows.iter().map(|row| row.ordinal).collect();
        self.line.reply(0, Rare::Ordinals(ordinals).into());
    }
}

/// Counts a send that a handle had accepted, if its peer has gone. Its completion has the count too,
/// in case that is dropped unread.
#[cold]
pub fn lose_send(engine: &mut Engine, mut refused: Refused) -> Refused {
    if let Error::PeerGone(peer, fault) = refused.error.clone() {
        let counted = Error::PeerGone(peer, costing(fault, ONE_MESSAGE));
        let error = std::mem::replace(&mut refused.error, counted);
        losses::refused(&mut engine.core.world, peer, ONE_MESSAGE, error, false);
    }
    refused
}
