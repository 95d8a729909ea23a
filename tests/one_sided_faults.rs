//! One-sided operations in simulation, with a fault at every step of the fabric.

use std::collections::HashMap;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tickwire::sim::{self, Fabric, Mishap, Model};
use tickwire::{
    Allow, Completion, Config, Context, Denial, Engine, Error, Options, Region, RemoteWindow,
    Request, Source, Tag, Window,
};
use tickwire_components::remote::Atomics;
use tickwire_components::window::WindowKeyExt;

const NOTES: Context = Context(1);
const ROUNDS: u8 = 4;
/// The window is a word of counters, and then this many bytes.
const LEN: usize = 700;

/// What happens at the chosen step.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// A rail fails, and with `true` can be dialled again at once.
    Cut(u8, bool),
    KillOwner,
    KillInitiator,
    Close,
}

/// The owner of a window, and an initiator.
struct Scene {
    fabric: Fabric,
    owner: Engine,
    initiator: Engine,
    /// The rounds whose notifications the owner has had.
    notified: Vec<u8>,
    window: Option<Window>,
    remote: RemoteWindow,
}

impl Scene {
    fn new(seed: u64, [owner, initiator]: [Model; 2], config: &Config, allow: Allow) -> Self {
        let fabric = Fabric::new(seed);
        let [mut owner, mut initiator] =
            [owner, initiator].map(|model| sim::engine(&fabric, config, model).unwrap());
        let window = owner.open_window(Region::new(8 + LEN).into_buffer(), allow).unwrap();
        let remote = RemoteWindow::new(initiator.connect(&owner.address()), window.key().clone());
        for _ in 0..ROUNDS {
            owner.recv(Source::Any, Options::any_tag().context(NOTES), vec![0u64; 2], 0).unwrap();
        }
        initiator.dial(remote.peer()).unwrap();
        let mut scene =
            Self { fabric, owner, initiator, notified: Vec::new(), window: Some(window), remote };
        scene.settle();
        scene
    }

    /// Ticks only the engines that would be awake, so that a lost wake-up shows as a hang.
    fn step(&mut self) {
        let mut idle = true;
        for engine in [&mut self.owner, &mut self.initiator] {
            if self.fabric.is_alive(sim::identity(engine)) && !sim::would_sleep(engine) {
                engine.tick();
                idle = false;
            }
        }
        let pause = match self.fabric.next_arrival() {
            _ if !idle => Duration::from_nanos(100),
            Some(due) => due - self.fabric.now(),
            None => Duration::from_millis(20),
        };
        self.fabric.advance(pause);
    }

    /// Each must find its round's bytes in the window, or a later round's.
    fn take_notifications(&mut self) {
        while let Some(done) = self.owner.next_completion() {
            let Ok(status) = done.result else { continue };
            let mut bytes = [u8::MAX; LEN];
            self.window.iter().for_each(|window| window.read(8, &mut bytes).unwrap());
            let round = status.tag.0 as u8;
            assert!(bytes.iter().all(|&byte| byte >= round), "a notification overtook its data");
            self.notified.push(round);
        }
    }

    fn settle(&mut self) {
        for _ in 0..100_000 {
            self.step();
            if self.fabric.next_arrival().is_none()
                && [&mut self.owner, &mut self.initiator].into_iter().all(sim::would_sleep)
            {
                return;
            }
        }
        panic!("the fabric never comes to rest");
    }

    fn wait(&mut self, request: Request) -> Completion {
        for _ in 0..100_000 {
            self.step();
            if let Some(done) = self.initiator.test(request).unwrap() {
                return done;
            }
        }
        panic!("a request never completes");
    }
}

/// Each round overwrites the last one's bytes, reads them back and bumps a counter of its own.
fn post_rounds(Scene { initiator, remote, .. }: &mut Scene) -> Request {
    for round in 1..=ROUNDS {
        let token = |kind: u64| kind << 8 | u64::from(round);
        initiator
            .put_notify(
                remote,
                8,
                vec![round; LEN],
                Options::new(Tag(round.into())).context(NOTES),
                token(0),
            )
            .unwrap();
        initiator.fetch_add(remote, 0, 1 << (8 * round), token(1)).unwrap();
        initiator.fence(remote.peer()).unwrap();
        initiator.get(remote, 8, vec![0u8; LEN], token(2)).unwrap();
        initiator.fence(remote.peer()).unwrap();
    }
    initiator.flush(remote.peer(), u64::MAX).unwrap()
}

/// Plays the rounds with a fault, and checks them. Returns how many steps there were, and how many
/// atomic operations had an unknown fate.
fn play(mut scene: Scene, fault: Fault, step: u64) -> (u64, usize) {
    let (first, fabric) = (scene.fabric.steps(), scene.fabric.clone());
    let [owner, initiator] = [&scene.owner, &scene.initiator].map(sim::identity);
    let mishaps = match fault {
        Fault::Cut(rail, false) => vec![Mishap::Cut(owner, rail)],
        Fault::Cut(rail, true) => {
            vec![Mishap::Cut(initiator, rail), Mishap::Restore(initiator, rail)]
        }
        Fault::KillOwner => vec![Mishap::Kill(owner)],
        Fault::KillInitiator => vec![Mishap::Kill(initiator)],
        Fault::Close => vec![],
    };
    mishaps.into_iter().for_each(|mishap| fabric.inflict_at(first + step, mishap));
    post_rounds(&mut scene);

    let (mut done, mut close, mut when_closed) = (HashMap::new(), None, None);
    for turn in 0.. {
        assert!(turn < 100_000, "it hangs: {:?}", scene.initiator.pending());
        scene.step();
        let due = fabric.steps() >= first + step;
        if let Some(window) =
            scene.window.take_if(|_| due && matches!(fault, Fault::Close | Fault::KillInitiator))
        {
            close = Some(scene.owner.close_window(window, 0).unwrap());
        }
        if let Some(closed) = close.and_then(|close| scene.owner.test(close).unwrap()) {
            let buffer = closed.buffer.into_buffer().unwrap();
            (close, when_closed) = (None, Some((buffer.to_vec(), buffer)));
        }
        scene.take_notifications();
        while let Some(completion) = scene.initiator.next_completion() {
            assert!(done.insert(completion.token, completion).is_none());
        }
        if close.is_none()
            && (done.len() == 3 * usize::from(ROUNDS) + 1 || !fabric.is_alive(initiator))
        {
            break;
        }
    }
    let steps = fabric.steps() - first;
    let mut contents = vec![0u8; 8 + LEN];
    if let Some(window) = &scene.window {
        window.read(0, &mut contents).unwrap();
    }
    (0..200).for_each(|_| scene.step());
    scene.take_notifications();
    match (&scene.window, when_closed) {
        (Some(window), _) if fabric.is_alive(owner) && fabric.is_alive(initiator) => {
            let mut later = vec![0u8; 8 + LEN];
            window.read(0, &mut later).unwrap();
            assert_eq!(later, contents, "an access landed after the flush");
        }
        (None, Some((bytes, buffer))) => {
            assert_eq!(*buffer, bytes, "an access landed after the window had closed");
            contents = bytes;
        }
        _ => {}
    }
    let unknown =
        if fabric.is_alive(initiator) { judge(&scene, fault, &done, &contents) } else { 0 };
    (steps, unknown)
}

fn judge(scene: &Scene, fault: Fault, done: &HashMap<u64, Completion>, contents: &[u8]) -> usize {
    let (counters, mut unknown) = (u64::from_ne_bytes(contents[..8].try_into().unwrap()), 0);
    let excused = |error: &Error| match fault {
        Fault::KillOwner => matches!(error, Error::PeerGone(..)),
        Fault::Close => matches!(error, Error::Denied(Denial::Closed) | Error::Indeterminate(_)),
        _ => false,
    };
    for round in 1..=ROUNDS {
        let [put, add, get] = [0, 1, 2].map(|kind| &done[&(kind << 8 | u64::from(round))]);
        for copy in [put, get] {
            assert!(copy.result.as_ref().err().is_none_or(excused), "{copy:?}");
            assert_eq!(copy.buffer.len(), LEN);
        }
        if put.result.is_ok() && get.result.is_ok() {
            assert_eq!(get.buffer.bytes().unwrap(), [round; LEN]);
        }
        let applied = (counters >> (8 * round)) as u8;
        match &add.result {
            Ok(_) => assert_eq!(applied, 1),
            Err(Error::Indeterminate(_)) => unknown += 1,
            Err(error) => {
                assert!(excused(error) && (applied == 0 || fault == Fault::KillOwner), "{error}")
            }
        }
        assert!(applied <= 1, "an atomic operation was applied twice");
        let notifications = scene.notified.iter().filter(|&&heard| heard == round).count();
        assert!(notifications == usize::from(put.result.is_ok()) || fault == Fault::KillOwner);
    }
    assert!(
        done[&u64::MAX]
            .result
            .as_ref()
            .err()
            .is_none_or(|error| fault == Fault::KillOwner && excused(error))
    );
    assert!(!matches!(fault, Fault::Cut(..)) || contents[8..] == [ROUNDS; LEN]);
    unknown
}

/// Names the run that a panic interrupts.
struct Replay(u64, Fault, u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}, {:?} at step {}", self.0, self.1, self.2);
        }
    }
}

/// Plays each seed's scene with the fault at each of its steps. Returns how many atomic operations
/// had an unknown fate.
fn at_every_step(rails: usize, fault: Fault) -> usize {
    let seeds = std::env::var("TICKWIRE_TEST_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
    let mut unknown = 0;
    for seed in 0..seeds {
        let mut random = SmallRng::seed_from_u64(seed);
        let tame = Model {
            rails: vec![100_000; rails],
            jitter: Duration::from_micros(2),
            ..Model::default()
        };
        let models = [(); 2].map(|()| match seed {
            0..4 => tame.clone(),
            _ => Model { replaceable: true, ..Model::random(&mut random, rails) },
        });
        let threshold = if seed % 4 == 3 { "1M" } else { "0" };
        let policy = if seed % 2 == 0 { "first" } else { "round_robin" };
        let config = Config::new().set("window.put_threshold", threshold).unwrap();
        let threshold = if seed % 4 == 2 { "1M" } else { "0" };
        let config = config.set("window.get_threshold", threshold).unwrap();
        let config =
            config.set("rails.policy", policy).unwrap().set("pool.initial", "64K").unwrap();
        for step in 1.. {
            let _replay = Replay(seed, fault, step);
            let scene = Scene::new(seed << 16 | step, models.clone(), &config, Allow::ALL);
            let (steps, found) = play(scene, fault, step);
            unknown += found;
            if steps < step {
                break;
            }
        }
    }
    unknown
}

#[test]
fn a_lost_rail_loses_no_put_or_get_and_repeats_no_atomic_operation() {
    assert!(at_every_step(2, Fault::Cut(0, false)) > 0, "no atomic operation was caught in flight");
    at_every_step(2, Fault::Cut(1, true));
}

#[test]
fn the_only_rail_is_dialled_again() {
    assert!(at_every_step(1, Fault::Cut(0, true)) > 0, "no atomic operation was caught in flight");
}

#[test]
fn a_window_closes_cleanly_at_any_step() {
    at_every_step(1, Fault::Close);
    at_every_step(2, Fault::Close);
}

#[test]
fn either_end_can_die_at_any_step() {
    at_every_step(2, Fault::KillOwner);
    at_every_step(2, Fault::KillInitiator);
}

fn adapter(atomics: Atomics) -> Model {
    Model { atomics, rails: vec![100_000; 2], ..Model::default() }
}

#[test]
fn atomic_operations_take_the_one_route_that_the_owner_chose() {
    use Atomics::{Domain, Global};
    let config = Config::new().set("rails.policy", "round_robin").unwrap();
    for (atomics, allow, native, own) in [
        (Global, Allow::ATOMIC, true, true),
        (Global, Allow::ADAPTER_ATOMIC, true, true),
        (Domain, Allow::ATOMIC, false, true),
        (Domain, Allow::ADAPTER_ATOMIC, true, false),
        (Atomics::None, Allow::ADAPTER_ATOMIC, false, true),
    ] {
        let mut scene = Scene::new(1, [adapter(atomics), adapter(Global)], &config, allow);
        for earlier in 0..4 {
            // A message moves the turn on to the other rail.
            scene.initiator.send_copy(scene.remote.peer(), Tag(0), b"x").unwrap();
            let add = scene.initiator.fetch_add(&scene.remote, 0, 1, 0).unwrap();
            assert_eq!(scene.wait(add).fetched(), Ok(earlier));
        }
        assert_eq!(scene.owner.counters().window.served, if native { 0 } else { 4 });
        let by_owner = scene.window.as_ref().unwrap().fetch_add(0, 1);
        assert_eq!(by_owner, if own { Ok(4) } else { Err(Error::Denied(Denial::Route)) });
    }
}

#[test]
fn an_atomic_operation_that_cannot_reach_the_chosen_adapter_is_refused() {
    for (atomics, cut) in [(Atomics::None, false), (Atomics::Domain, true)] {
        let models = [adapter(Atomics::Domain), adapter(atomics)];
        let mut scene = Scene::new(1, models, &Config::new(), Allow::ADAPTER_ATOMIC);
        if cut {
            scene.fabric.inflict(Mishap::Cut(sim::identity(&scene.owner), 0));
            scene.settle();
        }
        let add = scene.initiator.fetch_add(&scene.remote, 0, 1, 0).unwrap();
        assert_eq!(scene.wait(add).fetched(), Err(Error::Denied(Denial::Route)));
        assert_eq!(scene.window.as_ref().unwrap().load(0), Ok(0));
    }
}

#[test]
fn the_target_checks_a_message_whatever_its_key_says() {
    let config = Config::new().set("window.native", "false").unwrap();
    let mut scene = Scene::new(1, [(); 2].map(|()| Model::default()), &config, Allow::PUT);
    let true_key = scene.remote.key();
    let names = (true_key.owner(), true_key.id());
    let key = tickwire::WindowKey::new(names, 1 << 20, Allow::ALL, Default::default());
    let generous = RemoteWindow::new(scene.remote.peer(), key);
    let requests = [
        (scene.initiator.put(&generous, 8, vec![1u8; 100_000], 0).unwrap(), Denial::OutOfBounds),
        (scene.initiator.get(&generous, 0, vec![0u8; 8], 0).unwrap(), Denial::NotAllowed),
        (scene.initiator.swap(&generous, 0, 1, 0).unwrap(), Denial::NotAllowed),
    ];
    for (request, denial) in requests {
        assert_eq!(scene.wait(request).result, Err(Error::Denied(denial)));
    }
    let mut contents = [1u8; 8 + LEN];
    scene.window.as_ref().unwrap().read(0, &mut contents).unwrap();
    assert_eq!(contents, [0; 8 + LEN]);
}
