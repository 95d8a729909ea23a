//! The progress thread's side of one handle: it turns commands into operations, and completions
//! and peer events into replies.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use tickwire_components::envelope::{ANY_SOURCE, Pattern};
use tickwire_components::ids::Id;
use tickwire_components::tables::reports::Notice;
use tickwire_components::tables::requests::Phase;
use tickwire_engine::progress::Service;
use tickwire_systems::operations;

use super::protocol::{Bar, Bars, Call, Command, Owner, Rare, Reply, take_buffer};
use crate::handle::EVENTS_KEPT;
use crate::{
    Completion, Context, Engine, Error, Options, Payload, Peer, Refused, Request, Source, Status,
    Tag,
};

/// How many peers that missed a copy are remembered: as many as the engine remembers of those that left.
const LOSSES_KEPT: usize = 1024;

pub struct Desk {
    pub line: Service<Command, Reply>,
    bars: Arc<Bars>,
    /// The engine's request for each row of the handle's ledger.
    requests: Vec<Request>,
    /// The pieces of a copied message so far.
    pieces: Vec<u8>,
    /// The peers that the handle has been told to try again for.
    crowded: Vec<Peer>,
    /// The peers for which the engine refused a copy, so that a flush must fail.
    losses: VecDeque<(Peer, Error)>,
    /// The copies that went to the heap for want of a vbuf, and their lengths.
    spills: Vec<(Request, usize)>,
    /// Whether the handle has been told that the vbufs are used up.
    starved: bool,
    /// The blocking probe that the handle waits in.
    pub probe: Option<Pattern>,
    notices: usize,
}

impl Desk {
    pub fn new(line: Service<Command, Reply>, bars: Arc<Bars>) -> Self {
        let (requests, pieces, crowded, losses, spills, starved) = Default::default();
        Self {
            line,
            bars,
            requests,
            pieces,
            crowded,
            losses,
            spills,
            starved,
            probe: None,
            notices: 0,
        }
    }

    /// Serves commands until `budget` is spent, none is left or one is a call.
    #[inline(never)]
    pub fn serve(&mut self, engine: &mut Engine, desk: usize, budget: &mut u32) -> Option<Call> {
        while *budget > 0 {
            let front = self.line.front()?;
            *budget -= 1;
            let row = front.label();
            let token = Owner::Handle { desk, row }.token();
            match *front {
                Command::Send { peer, context, tag, synchronous, .. } => {
                    let mut options = Options::new(tag).context(context);
                    options.synchronous = synchronous;
                    match engine.send(peer, options, take_buffer!(front, Command::Send), token) {
                        Ok(request) => self.note(row, request),
                        Err(Refused { error, buffer }) => {
                            let again = move |engine: &mut Engine, buffer| {
                                engine.send(peer, options, buffer, token)
                            };
                            self.retry(engine, row, (error, buffer), again);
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
        match self.requests.get_mut(row as usize) {
            Some(place) => *place = request,
            None => self.note_new_row(row, request),
        }
    }

    #[cold]
    fn note_new_row(&mut self, row: u32, request: Request) {
        self.requests.resize(row as usize, Request::NONE);
        self.requests.push(request);
    }

    #[cold]
    #[inline(never)]
    fn refuse(&mut self, row: u32, error: Error, buffer: Payload) {
        self.line.reply(row, Completion::new(Request::NONE, 0, Err(error), buffer).into());
        self.note(row, Request::NONE);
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
        if !self.crowded.contains(&peer) {
            self.crowded.push(peer);
            self.bar(peer, Some(Error::TryAgain(peer)));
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
                self.crowd(to.0);
                engine.core.force_copy(to, bytes, true);
            }
            _ => self.lose(to.0, error),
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

    /// Notes the failure of a copy, for the next flush.
    pub fn lose(&mut self, peer: Peer, error: Error) {
        if self.losses.iter().all(|(lost, _)| *lost != peer) {
            if matches!(error, Error::PeerGone(..)) {
                self.bar(peer, Some(error.clone()));
            }
            self.losses.drain(..self.losses.len().saturating_sub(LOSSES_KEPT));
            self.losses.push_back((peer, error));
        }
    }

    /// Fails if a copy for `peer` has: once or, if the peer has gone, for good.
    pub fn take_loss(&mut self, peer: Peer) -> Result<(), Error> {
        let Some(place) = self.losses.iter().position(|(lost, _)| *lost == peer) else {
            return Ok(());
        };
        let error = self.losses[place].1.clone();
        if !matches!(error, Error::PeerGone(..)) {
            self.losses.remove(place);
        }
        Err(error)
    }

    /// Cancels an operation whose final completion the handle has not seen.
    pub fn cancel(&self, engine: &mut Engine, row: u32) -> Result<(), Error> {
        engine.cancel(self.requests[row as usize]).map_err(|_| Error::TooLate)
    }

    /// Passes a completion on, unless it is for an earlier handle at this desk.
    pub fn complete(&mut self, row: u32, done: Completion) {
        if self.expects(row, done.request) {
            self.line.reply(row, done.into());
        }
    }

    /// Whether a request is the one of the handle's row.
    #[inline(always)]
    pub fn expects(&self, row: u32, request: Request) -> bool {
        self.requests.get(row as usize) == Some(&request)
    }

    /// Passes a peer event on, and returns how many old ones were dropped for a handle that takes none.
    pub fn notify(&mut self, peer: Peer, notice: &Notice) -> usize {
        let place = self.crowded.iter().position(|&crowded| crowded == peer);
        match (notice, place) {
            (Notice::Room, None) => return 0,
            (Notice::Room, Some(place)) => {
                self.crowded.swap_remove(place);
                self.bar(peer, None);
            }
            (Notice::Left(fault), Some(place)) => {
                self.crowded.swap_remove(place);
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
        let world = &mut engine.core.world;
        if let Some(pattern) = self.probe
            && let Some(found) = operations::find(world, pattern).transpose()
        {
            self.end_probe(found.map(|message| world.unexpected.status(message)));
        }
    }

    /// Withdraws the receives of a handle that has gone. Its sends carry on.
    #[cold]
    pub fn vacate(self, engine: &mut Engine) {
        for request in self.requests {
            let state = engine.core.world.requests.get(request);
            if state.is_some_and(|state| state.phase == Phase::Posted) {
                let _ = engine.cancel(request);
            }
        }
    }
}
