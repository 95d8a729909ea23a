//! The progress thread's loop: commands in, one tick, completions and events out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Instant;

use tickwire_components::error::FaultExt;
use tickwire_components::ids::Id;
use tickwire_components::tables::completion_queue::Notice;
use tickwire_components::tables::requests::Kind;
use tickwire_engine::Backoff;
use tickwire_systems::device::Rest;
use tickwire_systems::operations;
use tickwire_systems::operations::completion;
use tickwire_systems::protocol::give_back::Forsaken;
use tickwire_systems::protocol::losses;

use super::awaited::Futures;
use super::desk::{Desk, ONE_MESSAGE};
use super::protocol::{Owner, Reply};
use super::{Ended, Ending, Errand, Hub, Outcome};
use crate::handle::Remnant;
use crate::{Cause, Completion, Engine, Error, Fault, Peer, Status};

/// The most commands of one handle between two ticks, so that it holds up no other.
pub(super) const BATCH: u32 = 128;

/// Idle turns between looks at the clock.
const TURNS_PER_LOOK: u32 = 128;

/// Its fields are dropped in order. So after a panic every waiter hears before the engine goes, and a
/// drop that finds the hub closed also finds all that it was ever sent.
pub struct Server {
    desks: Vec<Option<Desk>>,
    pub futures: Futures,
    hub: Open,
    pub(super) ending: Option<Ending>,
    pub engine: Engine,
}

/// A hub that takes errands until this is dropped.
struct Open(Arc<Hub>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.newcomers.close();
        self.0.errands.close().into_iter().for_each(|errand| self.0.refuse(errand));
    }
}

impl Server {
    pub(super) fn new(engine: Engine, hub: Arc<Hub>) -> Self {
        let (desks, futures) = Default::default();
        Self { hub: Open(hub), desks, futures, ending: None, engine }
    }

    pub(super) fn run(mut self) -> Ended {
        let waker = self.engine.core.wake.waker();
        let (mut idle_turns, mut busy_turns, mut patience) = (0, 0, Backoff::default());
        loop {
            // A command that ends a lull is acted on before the next is even looked for.
            if self.turn(if idle_turns == 0 { BATCH } else { 1 }) {
                (idle_turns, busy_turns) = (0, busy_turns + 1);
            } else if idle_turns < TURNS_PER_LOOK {
                idle_turns += 1;
            } else {
                let activity = self.engine.core.activity() + busy_turns;
                idle_turns = 1;
                if patience.is_spent(&self.hub.0.wait, Instant::now(), activity) {
                    self.sleep(&waker);
                    // If the wake-up brought nothing, a few turns show that.
                    idle_turns = TURNS_PER_LOOK - 4;
                }
            }
            if let Some(ending) = self.ending {
                return self.end(ending);
            }
        }
    }

    /// Says whether a command or errand came.
    #[inline(never)]
    pub(super) fn turn(&mut self, batch: u32) -> bool {
        let mut busy = self.hub.0.errands.has_mail();
        if busy {
            self.run_errands();
        }
        for index in 0..self.desks.len() {
            let mut budget = batch;
            while let Some(Some(desk)) = self.desks.get_mut(index)
                && desk.line.has_commands()
                && let Some(call) =
                    desk.serve(&mut self.engine, (index, &self.hub.0.has_drops), &mut budget)
            {
                call(self, index);
            }
            if budget < batch
                && let Some(Some(desk)) = self.desks.get(index)
            {
                desk.line.prepare(batch - budget);
                busy = true;
            }
        }
        if busy {
            self.engine.core.send_now();
        }
        self.engine.tick();
        self.report_quickly();
        for desk in self.desks.iter_mut().flatten() {
            desk.review(&mut self.engine);
        }
        busy
    }

    #[inline(never)]
    pub(super) fn run_errands(&mut self) {
        self.hub.0.has_drops.swap(false, Ordering::Acquire);
        for errand in self.hub.0.errands.collect() {
            match errand {
                Errand::Run(work) => work(self),
                Errand::Start(operation) => self.futures.start(&mut self.engine, operation),
                Errand::Forsake(serial, taker) => {
                    self.futures.forsake(&mut self.engine, serial, taker);
                }
                Errand::Vacate(remnant) => self.vacate(*remnant),
            }
        }
    }

    /// Sees a dropped handle off: its sends carry on, and its receives give their messages back.
    fn vacate(&mut self, remnant: Remnant) {
        self.admit_newcomers();
        let is_its = |desk: &Desk| Arc::ptr_eq(&desk.bars, &remnant.bars);
        let Some(index) = self.desks.iter().position(|desk| desk.as_ref().is_some_and(is_its))
        else {
            return;
        };
        // These commands came before the drop, and so before any errand that is yet to run.
        let (no_drops, mut budget) = (AtomicBool::new(false), u32::MAX);
        while let (desk, engine) = self.at(index)
            && let Some(call) = desk.serve(engine, (index, &no_drops), &mut budget)
        {
            call(self, index);
        }
        // The messages of a receive of many cannot be found by its request once they have completed.
        self.report();
        let (mut forsaken, world) = (Forsaken::default(), &mut self.engine.core.world);
        let Some(mut desk) = self.desks[index].take() else { return };
        desk.requests().for_each(|request| _ = forsaken.request(world, request, false));
        let unsent = desk.take_unsent();
        drop(desk);
        for (done, ordinal) in remnant.into_outcomes(&self.hub.0) {
            if let (Some(&peer), Err(error)) =
                (unsent.get(&(done.request.row() as u32)), &done.result)
            {
                let fault =
                    Fault::new(Cause::Exhausted, format_args!("a dropped handle's send: {error}"));
                losses::unsent(world, peer, ONE_MESSAGE, fault);
            }
            forsaken.completion(world, done, ordinal);
        }
        forsaken.finish(world);
        while self.desks.pop_if(|desk| desk.is_none()).is_some() {}
    }

    /// Does what [`report`](Self::report) does, with a short way for handles' plain successes.
    #[inline(never)]
    fn report_quickly(&mut self) {
        if self.engine.core.world.cq.notices() > 0 {
            return self.report();
        }
        while let Some((done, ordinal)) = self.next_outcome() {
            let Completion { request, token, result, buffer, more, .. } = done;
            let result = match result {
                Ok(status) => {
                    if !more
                        && let Ok(len) = u32::try_from(status.len)
                        && let Owner::Handle { desk, row } = Owner::of(token)
                        && let Some(Some(desk)) = self.desks.get_mut(desk)
                        && desk.expect(row, request, ordinal)
                        && desk.line.has_room()
                    {
                        let Status { source, context, tag, .. } = status;
                        let reply = move || Reply::Done { source, context, tag, len, buffer };
                        desk.line.reply_in_room(row, reply);
                        continue;
                    }
                    Ok(status)
                }
                failed => failed,
            };
            let mut done = completion(request, token, result, buffer);
            done.more = more;
            self.deliver((done, ordinal));
            return self.report();
        }
    }

    #[inline(always)]
    fn next_outcome(&mut self) -> Option<Outcome> {
        let world = &mut self.engine.core.world;
        let request = operations::next_ready(world)?;
        let ordinal = operations::ordinal(world, request);
        Some((operations::take(world, request), ordinal))
    }

    /// Gives each completion to whoever posted it, and each peer event to every handle.
    #[inline(never)]
    fn report(&mut self) {
        loop {
            let world = &mut self.engine.core.world;
            if let Some((peer, notice)) = world.cq.next_notice(&world.requests) {
                self.announce(peer, &notice);
            } else if let Some(outcome) = self.next_outcome() {
                self.deliver(outcome);
            } else {
                return;
            }
        }
    }

    #[inline(never)]
    fn deliver(&mut self, outcome: Outcome) {
        match Owner::of(outcome.0.token) {
            Owner::Handle { desk, row } => {
                if let Some(Some(desk)) = self.desks.get_mut(desk) {
                    desk.complete(row, outcome);
                }
            }
            Owner::Future { serial } => self.futures.complete(serial, outcome),
        }
    }

    #[inline(never)]
    fn announce(&mut self, peer: Peer, notice: &Notice) {
        // A handle that was made during this turn may have caused the event.
        self.admit_newcomers();
        let counters = &mut self.engine.core.world.counters;
        for desk in self.desks.iter_mut().flatten() {
            counters.poll.events_dropped += desk.notify(peer, notice) as u64;
        }
    }

    fn sleep(&mut self, waker: &Waker) {
        let Self { hub: Open(hub), desks, engine, .. } = self;
        // Arming forgets earlier wake-ups, so it comes before any is asked for.
        let rest = engine.core.arm();
        if rest == Rest::Busy {
            return;
        }
        hub.sleeper.register(waker);
        let work = hub.errands.has_mail()
            || desks.iter_mut().flatten().any(|desk| desk.line.has_work())
            || engine.core.world.cq.completions() > 0;
        if !work {
            engine.core.rest(rest);
        }
        hub.sleeper.withdraw();
    }

    pub(super) fn end(mut self, ending: Ending) -> Ended {
        for desk in self.hub.0.newcomers.close() {
            self.desks.push(Some(desk));
        }
        self.desks.iter().flatten().for_each(|desk| desk.line.shut());
        // Each handle may have had one more command on its way, which the second turn takes. The
        // handle itself reports one that is later still.
        for _ in 0..2 {
            self.turn(self.hub.0.ring + 1);
        }
        let mut result = Ok(());
        match ending {
            Ending::Close => result = self.engine.core.close(),
            Ending::Drop { is_panicking } => self.engine.core.let_go(is_panicking),
            Ending::Keep => {}
        }
        self.report();
        self.stop_unfinished();
        let Self { desks, futures, hub, engine, .. } = self;
        drop((desks, futures, hub));
        (engine, result)
    }

    /// Completes every unfinished operation at once, and leaves its message with the engine.
    fn stop_unfinished(&mut self) {
        let mut forsaken = Forsaken::default();
        for request in self.engine.core.owed().collect::<Vec<_>>() {
            let world = &mut self.engine.core.world;
            // Such a message goes back with its receive, which has the final completion.
            if world.requests.state[request.row()].kind == Kind::OneOfMany {
                continue;
            }
            let token = world.requests.token[request.row()];
            let buffer = forsaken.request(world, request, true);
            self.deliver((completion(request, token, Err(Error::Stopped), buffer), None));
        }
        forsaken.finish(&mut self.engine.core.world);
    }

    #[inline(never)]
    pub(super) fn admit_newcomers(&mut self) {
        for desk in self.hub.0.newcomers.collect() {
            match self.desks.iter_mut().find(|place| place.is_none()) {
                Some(place) => *place = Some(desk),
                None => self.desks.push(Some(desk)),
            }
        }
    }

    /// The desk whose command is being served, and the engine.
    pub fn at(&mut self, desk: usize) -> (&mut Desk, &mut Engine) {
        (self.desks[desk].as_mut().expect("a desk outlasts its commands"), &mut self.engine)
    }
}

impl Engine {
    /// Posts without regard to the limits on a peer's queue, for a caller that pushes back by other means.
    pub(super) fn unbounded<T>(&mut self, post: impl FnOnce(&mut Self) -> T) -> T {
        let tuning = &mut self.core.world.tuning;
        let limits = (tuning.max_queued, tuning.max_copied);
        (tuning.max_queued, tuning.max_copied) = (usize::MAX, usize::MAX);
        let posted = post(self);
        (self.core.world.tuning.max_queued, self.core.world.tuning.max_copied) = limits;
        posted
    }
}
