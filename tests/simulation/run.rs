//! Plays a scenario, brings it to rest, and checks that nothing is stuck, lost or leaked.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tickwire::Address;
use tickwire::sim::{self, Fabric, Identity, Mishap};
use tickwire_components::counters::Counters;
use tickwire_components::ids::Id;
use tickwire_components::tables::endpoints::Standing;

use crate::actor::{Actor, Purpose};
use crate::credits;
use crate::inspect::Inspect;
use crate::ledger::{Fate, Ledger, Message};
use crate::program::{Action, CONTEXTS, Envelope, LONGEST, Scenario, Step, Target};

/// A run that is still busy after this many rounds never will come to rest.
const MAX_ROUNDS: u32 = 300_000;

pub struct Run {
    pub fabric: Fabric,
    pub identities: Vec<Identity>,
    /// How many steps the fabric had taken when every message had been received.
    pub steps_before_parting: u64,
    ledger: Ledger,
    /// An engine that has died is dropped.
    actors: Vec<Option<Actor>>,
    addresses: Vec<Address>,
    rails: u8,
    random: SmallRng,
    /// Engines tick only when they would not sleep, which shows any lost wake-up.
    sleepy: bool,
    partings: bool,
    garbled: bool,
    trace: bool,
}

impl Run {
    pub fn new(scenario: &Scenario) -> Self {
        let (fabric, partings) = (Fabric::new(scenario.seed), scenario.partings);
        let make =
            |(index, machine)| Actor::new(&fabric, index, machine, (scenario.bounds, partings));
        let actors: Vec<_> = scenario.machines.iter().enumerate().map(make).collect();
        let mut random = SmallRng::seed_from_u64(!scenario.seed);
        let trace = std::env::var_os("SIMULATION_TRACE").is_some();
        if trace {
            scenario.machines.iter().for_each(|machine| println!("{machine:?}"));
        }
        Self {
            identities: actors.iter().map(|actor| sim::identity(&actor.engine)).collect(),
            addresses: actors.iter().map(|actor| actor.engine.address()).collect(),
            actors: actors.into_iter().map(Some).collect(),
            rails: scenario.machines[0].model.rails.len() as u8,
            steps_before_parting: 0,
            ledger: Ledger::default(),
            sleepy: random.random(),
            fabric,
            random,
            partings,
            garbled: false,
            trace,
        }
    }

    /// Plays the steps to their end, and returns the surviving engines' counters.
    pub fn play(&mut self, steps: &[Step]) -> Vec<Counters> {
        steps.iter().for_each(|step| self.step(step));
        self.drain();
        self.steps_before_parting = self.fabric.steps();
        self.part();
        self.ledger.check();
        self.ledger.windows.check();
        self.actors.iter().flatten().map(|actor| actor.engine.counters().clone()).collect()
    }

    /// Plays the steps with damaged frames. Anything may be delivered, but no engine may panic or
    /// spin, and each must be able to part from its peers and end every request.
    pub fn play_garbled(&mut self, steps: &[Step]) {
        self.fabric.garble(0.03);
        self.garbled = true;
        self.each(|actor, _| actor.expect_nonsense());
        steps.iter().for_each(|step| self.step(step));
        self.each(|actor, ledger| {
            let pattern = (None, Envelope { context: 0, tag: 0 }, 0);
            actor.receive(ledger, pattern, (LONGEST, Target::Many), None);
        });
        self.settle();
        self.cancel_receives();
        self.each(|actor, _| {
            for &peer in actor.peers.iter().chain(&actor.present) {
                let _ = actor.engine.abort_peer(peer);
            }
        });
        self.each(Actor::close_window);
        self.settle_fully();
        assert!(self.open() == 0, "stuck: {}", self.describe());
    }

    fn step(&mut self, &Step { engine, action, timeout }: &Step) {
        if self.trace {
            println!("{:?} engine {engine}: {action:?} {timeout:?}", self.fabric.now());
        }
        let (ledger, addresses, identity) =
            (&mut self.ledger, &self.addresses, self.identities[engine]);
        let Some(actor) = &mut self.actors[engine] else { return };
        let message = |ledger: &Ledger, actor: &mut Actor, (to, envelope, len): (usize, _, _)| {
            let conversation = (engine, actor.peer(&addresses[to]));
            let (len, fate) = (ledger.distinct(to, envelope, len), Fate::Accepted);
            Message { conversation, to, envelope, len, fate, matched_before: None }
        };
        // Where peers may part, a link that breaks may take its peer with it.
        if self.partings && matches!(action, Action::Cut(_) | Action::CloseWindow) {
            let pairs = (0..addresses.len()).map(|other| [engine.min(other), engine.max(other)]);
            ledger.parted.extend(pairs);
        }
        match action {
            Action::Send { to, envelope, len, mode } => {
                let message = message(ledger, actor, (to, envelope, len));
                actor.send(ledger, message, mode, timeout);
            }
            Action::SendBatch { to, envelope, len, count } => {
                let message = message(ledger, actor, (to, envelope, len));
                actor.send_batch(ledger, message, count);
            }
            Action::ReceiveBatch { from, envelope, capacity, count } => {
                let source = from.map(|from| actor.peer(&addresses[from]));
                actor.receive_batch(ledger, (source, envelope), (capacity, count));
            }
            Action::OpenWindow => ledger.windows.open(engine, &mut actor.engine),
            Action::CloseWindow => actor.close_window(ledger),
            Action::Access { to, verb, len } => {
                let peer = actor.peer(&addresses[to]);
                actor.access(ledger, (to, peer), (verb, len), timeout);
            }
            Action::Fence(other) => {
                let peer = actor.peer(&addresses[other]);
                actor.fence(peer);
            }
            Action::FlushWindows(other) => {
                let peer = actor.peer(&addresses[other]);
                actor.flush_windows(ledger, peer);
            }
            Action::Receive { from, envelope, mask, capacity, target } => {
                let source = from.map(|from| actor.peer(&addresses[from]));
                actor.receive(ledger, (source, envelope, mask), (capacity, target), timeout);
            }
            Action::Flush(other) => {
                let peer = actor.peer(&addresses[other]);
                actor.flush(ledger, peer);
            }
            Action::Cancel(back) => {
                if let Some(&token) = actor.open.keys().nth_back(back) {
                    actor.cancel(ledger, token);
                }
            }
            Action::Disconnect(other) | Action::Abort(other) => {
                let peer = actor.peer(&addresses[other]);
                ledger.parted.push([engine.min(other), engine.max(other)]);
                ledger.hang_ups.push([engine, other]);
                match action {
                    Action::Abort(_) => _ = actor.engine.abort_peer(peer),
                    _ => actor.disconnect(ledger, peer),
                }
            }
            Action::Die => self.fabric.inflict(Mishap::Kill(identity)),
            Action::Cut(rail) => self.fabric.inflict(Mishap::Cut(identity, rail)),
            Action::Restore(rail) => self.fabric.inflict(Mishap::Restore(identity, rail)),
            Action::Pause(rounds) => actor.paused = rounds,
            Action::Run(rounds) => (0..rounds).for_each(|_| _ = self.round()),
            Action::Skip(span) => self.fabric.advance(span),
        }
    }

    /// Lets a little time pass and most engines tick. Says whether any engine may have more to do.
    fn round(&mut self) -> bool {
        self.fabric.advance(Duration::from_nanos(self.random.random_range(0..3000)));
        let mut busy = false;
        for (index, slot) in self.actors.iter_mut().enumerate() {
            if slot
                .take_if(|_| self.partings && !self.fabric.is_alive(self.identities[index]))
                .is_some()
            {
                self.ledger.died(index);
            }
            let Some(actor) = slot else { continue };
            actor.paused = actor.paused.saturating_sub(1);
            if actor.paused > 0 || self.random.random_bool(0.2) {
                busy = true;
                continue;
            }
            let frames = actor.engine.counters().post.batches;
            if !self.sleepy || !sim::would_sleep(&mut actor.engine) {
                actor.engine.tick();
                busy |= self.sleepy || !sim::would_sleep(&mut actor.engine);
            }
            busy |= actor.engine.counters().post.batches != frames;
            // What a killed engine makes of its last tick does not count.
            if (!self.partings || self.fabric.is_alive(self.identities[index]))
                && actor.take_events(&mut self.ledger, self.trace)
            {
                // Dropped pool buffers wake nobody.
                actor.engine.tick();
                busy = true;
            }
        }
        busy
    }

    /// Runs until nothing is in flight and every engine would sleep.
    fn settle(&mut self) {
        for _ in 0..MAX_ROUNDS {
            let busy = self.round();
            let mut actors = self.actors.iter_mut().flatten();
            if !busy && actors.all(|actor| sim::would_sleep(&mut actor.engine)) {
                let Some(next) = self.fabric.next_arrival() else { return };
                self.fabric.advance(next - self.fabric.now());
            }
        }
        panic!("the engines never come to rest: {}", self.describe());
    }

    /// Settles, and then again once every short timer has fired. Then checks the credits.
    fn settle_fully(&mut self) {
        for _ in 0..3 {
            self.settle();
            self.fabric.advance(Duration::from_millis(700));
        }
        self.settle();
        if !self.garbled {
            credits::check(self.actors.iter().flatten().map(|actor| &actor.engine.core().world));
        }
    }

    fn each(&mut self, mut act: impl FnMut(&mut Actor, &mut Ledger)) {
        self.actors.iter_mut().flatten().for_each(|actor| act(actor, &mut self.ledger));
    }

    fn cancel_receives(&mut self) {
        self.each(|actor, ledger| {
            let receives = actor
                .open
                .iter()
                .filter(|(_, open)| matches!(open.purpose, Purpose::Receive { .. }));
            for token in receives.map(|(&token, _)| token).collect::<Vec<_>>() {
                actor.cancel(ledger, token);
            }
        });
    }

    /// Receives every message that is left, and expects every request to end.
    fn drain(&mut self) {
        if self.trace {
            println!("draining");
        }
        // One context's messages can hold up another's, and a full table may hold just one receive.
        let mut idle_turns = 0;
        for context in (0..CONTEXTS).cycle() {
            let (before, mut posted) = (self.ledger.clock, true);
            self.each(|actor, ledger| {
                let pattern = (None, Envelope { context, tag: 0 }, 0);
                posted &= actor.receive(ledger, pattern, (LONGEST, Target::Many), None);
            });
            self.settle_fully();
            let open = self.open();
            self.cancel_receives();
            self.settle();
            let usual = self.actors.iter().flatten().count();
            let idle = posted && self.ledger.clock == before && open - self.open() == usual;
            idle_turns = if idle { idle_turns + 1 } else { 0 };
            assert!(self.fabric.now().0 < 3_000_000_000_000, "stuck: {}", self.describe());
            if idle_turns == CONTEXTS {
                break;
            }
        }
        assert!(self.open() == 0, "stuck: {}", self.describe());
        self.each(|actor, _| {
            assert!(actor.crowded.is_empty(), "no word of room at {}", actor.index)
        });
        if !self.ledger.windows.sites.is_empty() {
            self.each(Actor::close_window);
            self.settle_fully();
            assert!(self.open() == 0, "a close is stuck: {}", self.describe());
        }
        self.check_leaks(false);
    }

    /// Disconnects everyone, which must work and leave nothing behind.
    fn part(&mut self) {
        for &identity in &self.identities {
            (0..self.rails).for_each(|rail| self.fabric.inflict(Mishap::Restore(identity, rail)));
        }
        self.each(|actor, _| actor.expect_partings());
        while self.actors.iter().flatten().any(|actor| !actor.present.is_empty()) {
            self.each(|actor, ledger| {
                actor.present.clone().into_iter().for_each(|peer| actor.disconnect(ledger, peer));
            });
            self.settle_fully();
            assert!(self.open() == 0, "a disconnect is stuck: {}", self.describe());
        }
        self.check_leaks(true);
    }

    fn check_leaks(&self, parted: bool) {
        for actor in self.actors.iter().flatten() {
            let (core, index) = (actor.engine.core(), actor.index);
            let world = &core.world;
            // Open links keep their last frames for failover.
            let kept: usize = world.queue_pairs.retained.iter().map(|kept| kept.frames.len()).sum();
            let held = [
                ("requests", world.requests.in_use()),
                ("pieces", world.pieces.count()),
                ("unexpected messages", world.unexpected.count()),
                ("pool bytes", core.pool.usage().1),
                ("registrations", self.fabric.registrations(self.identities[index])),
                ("vbufs", world.vbufs.in_use().saturating_sub(kept)),
                ("links", if parted { world.completions.links.live() } else { 0 }),
            ];
            for (what, count) in held {
                assert!(count == 0, "engine {index} leaks {count} {what}: {}", self.describe());
            }
        }
    }

    fn open(&self) -> usize {
        self.actors.iter().flatten().map(|actor| actor.open.len()).sum()
    }

    fn describe(&self) -> String {
        let mut text = String::new();
        for actor in self.actors.iter().flatten() {
            text += &format!("\nengine {}: {:?}", actor.index, actor.open);
            let world = &actor.engine.core().world;
            for row in world.requests.unfinished() {
                let (state, status) = (world.requests.state[row], world.requests.status[row]);
                text +=
                    &format!("\n  {row}: {state:?} {status:?} {:?}", world.requests.transfer[row]);
            }
            let endpoints = &world.endpoints;
            for peer in endpoints.slots.iter().filter(|_| self.trace) {
                let (row, standing) = (peer.row(), endpoints.standing(peer));
                let Some(session) = endpoints.session[row].as_ref() else { continue };
                let other =
                    self.identities.iter().position(|&other| other == endpoints.identity[row]);
                text += &format!(
                    "\n  {peer:?}: engine {other:?}, round {}, {standing:?}",
                    endpoints.round[row]
                );
                if standing != Standing::Gone {
                    text += &format!(
                        " {:?} {:?} {session:?}",
                        endpoints.outbox[row], endpoints.inbox[row]
                    );
                }
            }
        }
        text
    }
}
