//! A peer on `shm` that scribbles on all that it shares with an engine, in the midst of traffic of
//! every protocol: both rings, their cursors and flags, shared reads, doorbells, window directories
//! and pools.
//!
//! `TICKWIRE_TEST_SCRIBBLES` gives the number of rounds. With it, every other round also has a
//! thread that scribbles while the engines tick.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tickwire::{Allow, Cause, Config, Engine, RemoteWindow, Tag};

use super::user::{Lengths, User, call};
use crate::common::{LONG, Plan, assert_received, pattern, wait_limit};
use crate::denied::deny;

const LENGTHS: Lengths = [0, 8, 200, 900, 3000, 5000, 40_000, LONG];
const STEPS: usize = 150;

/// Of a doorbell's file or a pool, this much is in use for more than payloads.
const WATCHED_BYTES: usize = 8192;
/// A link's file starts with a page of flags and cursors.
const FLAG_BYTES: usize = 4096;

/// A view of a memory file that outlasts the engines' own.
struct View {
    words: &'static [AtomicU32],
    is_link: bool,
    /// Its start, when it was last looked at.
    seen: Vec<u32>,
}

/// The memory files that this process has mapped: by inode, a mapping's name, start and length.
fn mappings() -> BTreeMap<String, (String, usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mapping = |line: &str| {
        let [range, _, "00000000", _, inode, name, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        Some((inode.into(), (name.strip_prefix("/memfd:tickwire-")?.into(), start, end - start)))
    };
    maps.lines().filter_map(mapping).collect()
}

impl View {
    fn new((name, start, len): (String, usize, usize)) -> Self {
        // SAFETY: with an old length of zero the call maps the same pages once more, and changes no
        // mapping. Any bytes are atomics, and the view is unmapped only when it is dropped.
        let words = unsafe {
            let start =
                libc::mremap(ptr::without_provenance_mut(start), 0, len, libc::MREMAP_MAYMOVE);
            assert_ne!(start, libc::MAP_FAILED);
            std::slice::from_raw_parts(start.cast(), len / 4)
        };
        let is_link = name == "link";
        Self { words, is_link, seen: vec![0; if is_link { len } else { WATCHED_BYTES } / 4] }
    }

    /// The words that have changed since the last call: those are the ones that will be read.
    fn changes(&mut self) -> Vec<usize> {
        let watched = 0..self.seen.len();
        let changed = |&at: &usize| {
            let now = self.words[at].load(Relaxed);
            std::mem::replace(&mut self.seen[at], now) != now
        };
        watched.filter(changed).collect()
    }

    fn scribble(&mut self, random: &mut SmallRng) {
        let anywhere = |bytes: usize, random: &mut SmallRng| random.random_range(0..bytes / 4);
        let at = match random.random_range(0..8) {
            0 => anywhere(4 * self.words.len(), random),
            1 | 2 => anywhere(FLAG_BYTES, random),
            _ => self.changes().choose(random).copied().unwrap_or(0),
        };
        let (old, other) = (self.words[at].load(Relaxed), self.seen.choose(random).copied());
        let values = [
            0,
            u32::MAX,
            random.random(),
            random.random_range(1..40),
            old ^ 1 << random.random_range(0..32),
            old.wrapping_add_signed(random.random_range(-64..64)),
            other.unwrap(),
        ];
        self.words[at].store(*values.choose(random).unwrap(), Relaxed);
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the mapping is this view's own, and its words are not borrowed beyond it.
        unsafe { libc::munmap(self.words.as_ptr().cast_mut().cast(), size_of_val(self.words)) };
    }
}

fn engine(round: u64) -> Engine {
    let parameters = [
        ("device.include", "shm"),
        ("shm.ring_size", "4K"),
        ("shm.eager_limit", "3000"),
        ("peer.cancel_timeout", "1ms"),
        ("rendezvous.protocol", ["auto", "rget", "rput", "r3"][round as usize / 2 % 4]),
    ];
    let set = |config: Config, (name, value)| config.set(name, value).unwrap();
    Engine::with_config(&parameters.into_iter().fold(Config::new(), set)).unwrap()
}

fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + wait_limit();
    while !done() {
        assert!(Instant::now() < deadline, "the condition never came true");
        std::thread::yield_now();
    }
}

/// Makes a call, or a send and its receive, and ticks one end.
fn work(users: &mut [User; 2], random: &mut SmallRng) {
    let (side, size, flags) = (random.random_range(0..2), random.random(), random.random());
    let call = random.random_range(0..2 * call::CLOSE_WINDOW);
    if call < call::CLOSE_WINDOW {
        users[side].call([call, size, flags]);
    } else {
        users[side].call([call::SEND, size, flags]);
        users[1 - side].call([call::RECEIVE, size, flags]);
    }
    users[side].tick();
}

/// Lets a peer scribble, and returns the cause for which the engine lost it meanwhile, if it did.
fn round(round: u64, racing: bool) -> Option<Cause> {
    let (earlier, mut random) = (mappings(), SmallRng::seed_from_u64(round));
    let (mut one, mut other) = (engine(round), engine(round));
    let (there, back) = (one.connect(&other.address()), other.connect(&one.address()));
    let mut users = User::pair([(one, there), (other, back)], LENGTHS);
    users[0].call([call::FLUSH, 0, 0]);
    until(|| users.each_mut().map(|user| (user.tick(), user.is_settled()).1) == [true; 2]);
    (0..20).for_each(|_| work(&mut users, &mut random));

    let views = || -> Vec<View> {
        let new = mappings().into_iter().filter(|(inode, _)| !earlier.contains_key(inode));
        new.map(|(_, mapping)| View::new(mapping)).collect()
    };
    let (mut racers, mut views) = (if racing { views() } else { Vec::new() }, views());
    assert_eq!(views.len(), 5, "a link, two doorbells and two pools");
    let link = views.iter().position(|view| view.is_link).unwrap();
    let over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut random, deadline) =
                (SmallRng::seed_from_u64(!round), Instant::now() + wait_limit());
            while racing && !over.load(Relaxed) && Instant::now() < deadline {
                racers[random.random_range(0..5)].scribble(&mut random);
            }
        });
        for _ in 0..STEPS {
            let chosen = if random.random() { link } else { random.random_range(0..5) };
            views[chosen].changes();
            work(&mut users, &mut random);
            views[chosen].scribble(&mut random);
            if users.iter().all(|user| user.parting.is_some()) {
                break;
            }
        }
        over.store(true, Relaxed);
    });

    // A flag that says "I am copying" would hold up the scribbler's own exit for a second.
    views[link].words[..FLAG_BYTES / 4].iter().for_each(|word| word.store(0, Relaxed));
    let [mut victim, scribbler] = users;
    let parting = victim.parting;
    drop(scribbler);
    victim.give_up();
    until(|| (victim.tick(), victim.is_settled()).1);
    serves_another(&mut victim.engine, &mut engine(round));
    parting
}

/// Checks that an honest peer gets a message and a window's word from the engine.
fn serves_another(engine: &mut Engine, guest: &mut Engine) {
    let (there, back) = (engine.connect(&guest.address()), guest.connect(&engine.address()));
    let buffer = engine.allocate(64).unwrap();
    let window = engine.open_window(buffer, Allow::ALL).unwrap();
    window.swap(0, 42).unwrap();
    engine.send(there, Tag(9), pattern(1, 40_000), 0).unwrap();
    let requests = [
        guest.recv(back, Tag(9), vec![0u8; 40_000], 0).unwrap(),
        guest.fetch_add(&RemoteWindow::new(back, window.key().clone()), 0, 1, 0).unwrap(),
    ];
    let [message, word] = requests.map(|request| {
        let mut done = None;
        until(|| {
            engine.tick();
            guest.tick();
            done = guest.test(request).unwrap();
            done.is_some()
        });
        done.unwrap()
    });
    assert_received(&message, 1, 40_000);
    assert_eq!(word.fetched(), Ok(42));
}

#[test]
fn a_scribbling_peer_costs_an_engine_no_more_than_that_peer() {
    let long = std::env::var("TICKWIRE_TEST_SCRIBBLES").ok().map(|text| text.parse().unwrap());
    Plan::shm().ranks(1).run(move |node| {
        // An engine writes wherever in a peer that peer asks it to, and here the two share a process.
        deny(&[libc::SYS_process_vm_writev], libc::EPERM);
        let (rounds, mut caught) = (long.unwrap_or(40), 0);
        for number in 0..rounds {
            let racing = long.is_some() && number % 2 == 1;
            caught += u64::from(round(number, racing) == Some(Cause::Protocol));
            node.meet();
        }
        assert!(caught > 0, "no scribble reached anything");
        if long.is_some() {
            eprintln!("the engine failed the scribbler in {caught} of {rounds} rounds");
        }
    });
}
