//! One thread's way to an engine on a progress thread: its peers, and taking its completions.

mod blocking;
mod ledger;
mod one_sided;
mod post;
mod remnant;

use std::any::Any;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use hashbrown::{HashMap, HashSet};
use tickwire_components::envelope::StatusExt;
use tickwire_components::ids::Id;
use tickwire_components::tables::completion_queue::Notice;
use tickwire_engine::progress::Client;
use tickwire_systems::operations::completion;
use tickwire_systems::protocol::streams;

use self::ledger::Ledger;
pub(crate) use self::remnant::Remnant;
use crate::progress::protocol::{Bars, Command, Rare, Reply, take_buffer};
use crate::progress::{Errand, Hub, Server};
use crate::stats::{Counters, Pending, Stats};
use crate::{Address, Buffer, Completion, Engine, Error, Event, Peer, Request, Status};

/// How many peer events wait for a handle that takes none. Older ones are dropped.
pub(crate) const EVENTS_KEPT: usize = 1 << 16;

/// How many departed peers a handle remembers, to refuse sends to them without asking the thread.
const DEPARTED_KEPT: usize = 1024;

/// One thread's use of an engine that a [`Progress`](crate::Progress) thread drives.
///
/// It has the methods of [`Engine`], less `tick`, `arm`, `close` and the batch calls. They mean the
/// same, with these differences.
///
/// - A completion goes to the handle that posted the operation, and a [`Request`] is good for that
///   handle only. Peer events go to every handle, and [`Event::Room`] to those that were refused.
/// - Posting returns once the command is in the handle's ring, and waits while that is full. Bad
///   arguments are refused at once. A refusal that only the engine can give, such as for a peer
///   that has just left, comes as the operation's completion.
/// - A peer's queue can pass `peer.max_queued`, and copies `vbuf.max`, by one ring of commands for
///   each handle.
/// - Any call can fail with [`Error::Stopped`].
///
/// A clone is a new handle, with nothing posted. Dropping a handle never blocks, and loses nothing:
/// its sends carry on, and the messages that its receives had matched, and it had not taken, go to the
/// next receives that match them.
///
/// ```
/// use tickwire::{Config, Engine, Error, Options, Progress, Source, Tag};
///
/// let config = Config::new().set("device.include", "shm")?;
/// let server = Progress::start(Engine::with_config(&config)?)?;
/// let mut handle = server.handle();
/// let endpoint = handle.listen("127.0.0.1:0")?;
/// let worker = std::thread::spawn(move || -> Result<(), Error> {
///     let request = handle.recv_sized(Source::Any, Options::any_tag(), 1 << 20, 0)?;
///     let call = handle.wait(request)?;
///     let (status, sum) = (call.status()?, call.received::<u64>()?.iter().sum::<u64>());
///     handle.send_copy(status.source, status.tag, &[sum])
/// });
///
/// let mut client = Engine::with_config(&config)?;
/// let (peer, mut sum) = (client.connect_to(endpoint)?, [0u64]);
/// client.send_blocking(peer, Tag(1), &[40u64, 2])?;
/// client.recv_blocking(peer, Tag(1), &mut sum)?;
/// assert_eq!(sum, [42]);
/// worker.join().unwrap()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Handle {
    line: Client<Command, Reply>,
    ledger: Ledger,
    hub: Arc<Hub>,
    bars: Arc<Bars>,
    /// The peers that sends are refused for, and with what.
    barred: HashMap<Peer, Error>,
    /// The peers that only copies are refused for.
    copies_crowded: HashSet<Peer>,
    /// What copies are refused with, while the vbufs are used up.
    copies_barred: Option<Error>,
    answer: Option<Box<dyn Any + Send>>,
    /// By row, the cost of the messages of a receive of many that were taken since the thread heard.
    consumed: HashMap<u32, (Request, usize)>,
    /// Whether the thread has ended, and every operation has its completion in the ledger.
    stopped: bool,
}

impl Handle {
    pub(crate) fn new(hub: Arc<Hub>, line: Client<Command, Reply>, bars: Arc<Bars>) -> Self {
        let (ledger, barred, copies_crowded, copies_barred, answer, consumed) = Default::default();
        Self {
            line,
            ledger,
            hub,
            bars,
            barred,
            copies_crowded,
            copies_barred,
            answer,
            consumed,
            stopped: false,
        }
    }

    /// Calls `work` on the progress thread, after this handle's earlier commands, and waits for its
    /// result. It reaches whatever an [`Engine`] offers and a handle does not.
    ///
    /// Nothing moves meanwhile, so `work` should be brief. It must not use a handle of this engine,
    /// take completions or post operations that have them. If it panics, the thread ends.
    pub fn with<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.run(|server, desk| {
            let (desk, engine) = server.at(desk);
            desk.answer(work(engine));
        })?;
        self.await_answer(None)
    }

    /// As [`Engine::address`].
    pub fn address(&self) -> Address {
        self.hub.address.clone()
    }

    /// As [`Engine::connect`]. Every handle of the engine can use the peer.
    pub fn connect(&mut self, address: &Address) -> Result<Peer, Error> {
        let address = address.clone();
        self.with(move |engine| engine.connect(&address))
    }

    /// As [`Engine::dial`].
    pub fn dial(&mut self, peer: Peer) -> Result<(), Error> {
        self.with(move |engine| engine.dial(peer))?
    }

    /// As [`Engine::abort_peer`].
    pub fn abort_peer(&mut self, peer: Peer) -> Result<(), Error> {
        self.with(move |engine| engine.abort_peer(peer))?
    }

    /// As [`Engine::allocate`].
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        self.with(move |engine| engine.allocate(len))?
    }

    /// As [`Engine::device`].
    pub fn device(&mut self, peer: Peer) -> Result<Option<&'static str>, Error> {
        self.with(move |engine| engine.device(peer))
    }

    /// A copy of [`Engine::counters`].
    pub fn counters(&mut self) -> Result<Counters, Error> {
        self.with(|engine| engine.counters().clone())
    }

    /// As [`Engine::stats`].
    pub fn stats(&mut self) -> Result<Stats, Error> {
        self.with(|engine| engine.stats())
    }

    /// As [`Engine::pending`], for every handle and future. The requests and tokens that it names
    /// are the thread's own, and not those of the handles.
    pub fn pending(&mut self) -> Result<Vec<Pending>, Error> {
        self.with(|engine| engine.pending())
    }

    /// As [`Engine::cancel`].
    pub fn cancel(&mut self, request: Request) -> Result<(), Error> {
        if self.ledger.is_done(request)? {
            return Err(Error::TooLate);
        }
        self.run(move |server, desk| {
            let (desk, engine) = server.at(desk);
            let result = desk.cancel(engine, request.row() as u32);
            desk.answer(result);
        })?;
        self.await_answer(None)?
    }

    /// As [`Engine::discard`].
    pub fn discard(&mut self, request: Request) -> Result<(), Error> {
        if self.test(request)?.is_some() {
            return Ok(());
        }
        self.run(move |server, desk| {
            let (desk, engine) = server.at(desk);
            let result = desk.discard(engine, request.row() as u32);
            desk.answer(result);
        })?;
        let result: Result<(), Error> = self.await_answer(None)?;
        if self.test(request)?.is_none() {
            result?;
            self.ledger.release(request.row() as u32);
        }
        Ok(())
    }

    /// Takes this handle's oldest completion, leaving peers' events queued.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        if self.has_completion() { Some(self.take_completion()) } else { None }
    }

    /// Whether the ledger has a completion, or else a plain success is first in the ring.
    #[inline(always)]
    fn has_completion(&mut self) -> bool {
        while !self.ledger.has_completions() {
            match self.line.front().map(|front| matches!(*front, Reply::Done { .. })) {
                Some(true) => break,
                Some(false) => self.absorb_rare(),
                None if self.notice_stop() => {}
                None => return false,
            }
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn absorb_rare(&mut self) {
        self.absorb();
    }

    /// Takes the completion that [`has_completion`](Self::has_completion) has found.
    #[inline(always)]
    fn take_completion(&mut self) -> Completion {
        if !self.ledger.has_completions()
            && let Some(front) = self.line.front()
            && let Reply::Done { source, context, tag, len, .. } = *front
        {
            let (request, token) = self.ledger.release(front.label());
            let status = Status::new(source, context, tag, len as usize);
            return completion(request, token, Ok(status), take_buffer!(front, Reply::Done));
        }
        std::hint::cold_path();
        self.take_filed().expect("a completion was found")
    }

    /// Takes the ledger's oldest completion. The thread hears of a receive of many's now and then,
    /// and holds further messages back until it has.
    fn take_filed(&mut self) -> Option<Completion> {
        let (done, stream) = self.ledger.next_completion()?;
        let Some(stream) = stream else { return Some(done) };
        let has_bytes = matches!(done.result, Ok(_) | Err(Error::Truncated(_)));
        let unheard = self.consumed.entry(done.request.row() as u32).or_insert((stream, 0));
        let earlier = if unheard.0 == stream { unheard.1 } else { 0 };
        let cost = earlier + streams::cost(if has_bytes { done.buffer.len() } else { 0 });
        let is_due = cost >= self.hub.stream_window;
        *unheard = (stream, if is_due { 0 } else { cost });
        if is_due {
            self.hub
                .run(move |server| streams::consumed(&mut server.engine.core.world, stream, cost));
        }
        Some(done)
    }

    /// Takes this handle's oldest completion or peer event.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = self.ledger.next_notice();
            if let Some(event) = event.or_else(|| self.take_filed().map(Event::Completed)) {
                return Some(event);
            }
            if !self.absorb() {
                return None;
            }
        }
    }

    /// Waits for the next completion or peer event, on any executor. Dropping the future loses nothing.
    pub async fn event(&mut self) -> Result<Event, Error> {
        poll_fn(|task| {
            let event = self.next_event().or_else(|| {
                self.line.sleeper().register(task.waker());
                self.next_event()
            });
            match event {
                None if !self.stopped => Poll::Pending,
                event => Poll::Ready(event.ok_or_else(|| self.hub.absence())),
            }
        })
        .await
    }

    /// Takes a request's final completion, if it has come.
    #[inline]
    pub fn test(&mut self, request: Request) -> Result<Option<Completion>, Error> {
        while !self.ledger.is_done(request)? {
            if !self.absorb() {
                return Ok(None);
            }
        }
        Ok(self.ledger.take(request))
    }

    /// Files one reply, or the thread's end, and says whether there was any.
    #[inline(always)]
    fn absorb(&mut self) -> bool {
        match self.line.receive() {
            Some((row, reply)) => self.file(row, reply),
            None => return self.notice_stop(),
        }
        true
    }

    fn file(&mut self, row: u32, reply: Reply) {
        match self.ledger.file(row, reply) {
            Some(Rare::Answer(answer)) => self.answer = Some(answer),
            Some(Rare::Notice(peer, notice)) => {
                if let Notice::Left(fault) = &notice {
                    self.bar(peer, Error::PeerGone(peer, fault.clone()));
                }
                self.ledger.note(Event::from_notice((peer, notice)));
            }
            _ => {}
        }
    }

    fn bar(&mut self, peer: Peer, error: Error) {
        if self.barred.len().is_multiple_of(DEPARTED_KEPT) {
            self.barred.retain(|_, error| matches!(error, Error::TryAgain(_)));
        }
        self.copies_crowded.remove(&peer);
        self.barred.insert(peer, error);
    }

    /// Whether the thread has ended, or is the parent's of a forked process.
    #[inline(always)]
    fn is_cut_off(&self) -> bool {
        self.line.is_closed() || self.hub.origin.is_forked()
    }

    /// Whether the thread takes no more commands.
    #[inline(always)]
    fn is_shut_out(&self) -> bool {
        self.line.is_shut() || self.hub.origin.is_forked()
    }

    /// Says, once, that the thread has ended.
    #[inline(always)]
    fn notice_stop(&mut self) -> bool {
        let news = self.is_cut_off() && !self.stopped;
        if news {
            self.wind_up();
        }
        news
    }

    /// Completes every operation: as the thread did if it got that far, and else with an error.
    #[cold]
    fn wind_up(&mut self) {
        self.stopped = true;
        if self.hub.origin.is_forked() {
            return self.ledger.end_all(&Error::Forked);
        }
        let remains = self.line.remains().expect("a closed line has remains");
        remains.replies.into_iter().for_each(|(row, reply)| self.file(row, reply));
        let copies = remains.commands.iter().filter(|(label, command)| command.is_copy(*label));
        self.hub.report_unserved(copies.count());
        for (row, command) in remains.commands {
            if let Some(buffer) = command.into_buffer() {
                self.ledger.end(row, Err(Error::Stopped), buffer);
            }
        }
        self.ledger.end_all(&Error::Stopped);
    }

    /// Has the thread call `work` with this handle's desk.
    fn run(&mut self, work: impl FnOnce(&mut Server, usize) + Send + 'static) -> Result<(), Error> {
        self.run_labelled(0, work)
    }

    fn run_labelled(
        &mut self,
        label: u32,
        work: impl FnOnce(&mut Server, usize) + Send + 'static,
    ) -> Result<(), Error> {
        self.make_room()?;
        self.line.send(label, || Command::Run(Box::new(work)));
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (line, ledger) = (self.line.take(), std::mem::take(&mut self.ledger));
        let remnant = Remnant { line, ledger, bars: self.bars.clone() };
        self.hub.submit(Errand::Vacate(Box::new(remnant)));
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.hub.handle()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&self.hub.address).finish()
    }
}
