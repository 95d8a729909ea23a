//! The client against a small launcher in this process. `.ci/launchers` runs the real ones.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::io::FdFlags;

use super::*;
use crate::bootstrap::store::share_key;
use crate::bootstrap::{ADDRESS_MAX_BYTES, Meeting};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Launcher {
    size: u32,
    /// The size of its buffer for a value.
    value_max: usize,
    /// How many look-ups it answers before it falls silent.
    look_ups_left: u32,
    staged: HashMap<String, String>,
    visible: HashMap<String, String>,
    names: HashSet<String>,
    in_barrier: Vec<UnixStream>,
}

impl Launcher {
    fn of(size: u32) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            size,
            value_max: 1024,
            look_ups_left: u32::MAX,
            ..Self::default()
        }))
    }

    fn serve(&mut self, request: &Reply, mut stream: &UnixStream) {
        let field = |name| request.field(name).unwrap().to_owned();
        assert!(request.0.len() < 1024 && request.field("key").is_none_or(|key| key.len() < 64));
        assert!(request.field("value").is_none_or(|value| value.len() < self.value_max));
        let reply = match field("cmd").as_str() {
            "init" => "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_my_kvsname" => "cmd=my_kvsname kvsname=job".into(),
            "get_maxes" => {
                format!("cmd=maxes kvsname_max=256 keylen_max=64 vallen_max={}", self.value_max)
            }
            "put" => format!(
                "cmd=put_result rc={}",
                u8::from(self.staged.insert(field("key"), field("value")).is_some())
            ),
            "get" => match self.visible.get(&field("key")) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=1".into(),
            },
            "publish_name" => {
                format!("cmd=publish_result rc={}", u8::from(!self.names.insert(field("service"))))
            }
            "lookup_name" if self.look_ups_left == 0 => return,
            "lookup_name" => {
                self.look_ups_left -= 1;
                format!(
                    "cmd=lookup_result rc={}",
                    u8::from(!self.names.contains(&field("service")))
                )
            }
            "barrier_in" => return self.enter_barrier(stream),
            other => panic!("unexpected command {other}"),
        };
        writeln!(stream, "{reply}").unwrap();
    }

    fn enter_barrier(&mut self, stream: &UnixStream) {
        self.in_barrier.push(stream.try_clone().unwrap());
        if self.in_barrier.len() == self.size as usize {
            self.visible.extend(self.staged.drain());
            self.in_barrier
                .drain(..)
                .for_each(|mut waiter| writeln!(waiter, "cmd=barrier_out").unwrap());
        }
    }
}

fn start(launcher: &Arc<Mutex<Launcher>>, rank: u32) -> Pmi1 {
    try_start(launcher, rank).unwrap()
}

fn try_start(launcher: &Arc<Mutex<Launcher>>, rank: u32) -> Result<Pmi1, BootstrapError> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let place = Place { rank, size: launcher.lock().unwrap().size, local_rank: None };
    let launcher = Arc::clone(launcher);
    thread::spawn(move || {
        for line in BufReader::new(&theirs).lines().map_while(Result::ok) {
            launcher.lock().unwrap().serve(&Reply(line), &theirs);
        }
    });
    Pmi1::over(ours, place, TIMEOUT)
}

fn on_ranks<T: Send>(
    launcher: &Arc<Mutex<Launcher>>,
    count: u32,
    body: impl Fn(Pmi1, Place) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let run = |session: Pmi1| {
            let (place, body) = (session.place, &body);
            scope.spawn(move || body(session, place))
        };
        let ranks: Vec<_> = (0..count).map(|rank| run(start(launcher, rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn ranks_share_a_drawn_key_and_addresses_of_any_length() {
    let addresses = [1, 512, 513, ADDRESS_MAX_BYTES]
        .map(|length| ('a'..='z').cycle().take(length).collect::<String>());
    for value_max in [1024, 32] {
        let launcher = Launcher::of(4);
        launcher.lock().unwrap().value_max = value_max;
        let keys = on_ranks(&launcher, 4, |mut session, place| {
            let key = share_key(&mut session, place, None).unwrap();
            session.exchange(&addresses[place.rank as usize]).unwrap();
            assert_eq!([0, 1, 2, 3].map(|rank| session.address(rank).unwrap()), addresses);
            key
        });
        assert!(keys[0].len() >= 32 && keys.iter().all(|key| *key == keys[0]));
    }
}

#[test]
fn a_given_key_stays_out_of_the_store_and_must_match_rank_zeros() {
    let launcher = Launcher::of(4);
    let given = [Some("sesame"), Some("sesame"), Some("barley"), None];
    let keys = on_ranks(&launcher, 4, |mut session, place| {
        share_key(&mut session, place, given[place.rank as usize])
    });
    assert_eq!(keys[1].as_deref().unwrap(), "sesame");
    assert!(keys[2..].iter().all(|key| matches!(key, Err(BootstrapError::WrongKey { .. }))));
    assert!(launcher.lock().unwrap().visible.values().all(|value| !value.contains("sesame")));
}

#[test]
fn a_time_out_names_the_ranks_that_never_came() {
    let launcher = Launcher::of(3);
    let mut session = start(&launcher, 1);
    // The launcher has as long to answer the sign-in, however busy the machine is.
    session.timeout = Duration::from_secs(4);
    let message = session.fence().unwrap_err().to_string();
    assert!(message.ends_with("waiting for ranks 0, 2"), "{message}");
}

#[test]
fn only_a_rank_that_is_kept_waiting_uses_the_name_service() {
    let launcher = Launcher::of(2);
    let names = || launcher.lock().unwrap().names.len();
    let [mut early, mut late] = [0, 1].map(|rank| start(&launcher, rank));
    early.timeout = Duration::from_secs(12);
    let early = thread::spawn(move || early.fence());
    while names() == 0 && !early.is_finished() {
        thread::sleep(Duration::from_millis(10));
    }
    late.fence().unwrap();
    early.join().unwrap().unwrap();
    assert_eq!(names(), 1);
}

#[test]
fn a_roll_call_that_runs_out_of_time_says_so() {
    let launcher = Launcher::of(10);
    launcher.lock().unwrap().look_ups_left = 2;
    let mut session = start(&launcher, 9);
    let missing = Barrier::enter(&mut session).unwrap().call_roll(Duration::from_secs(4)).unwrap();
    let message = missing.to_string();
    assert!(message.starts_with("ranks 0, 1, and perhaps for some of the last 8"), "{message}");
}

#[test]
fn a_second_program_is_told_why_it_cannot_join() {
    let (ours, _) = UnixStream::pair().unwrap();
    let after_finalize = Pmi1::over(ours, Place { rank: 1, size: 2, local_rank: None }, TIMEOUT);

    let launcher = Launcher::of(1);
    on_ranks(&launcher, 1, |mut session, place| share_key(&mut session, place, None).unwrap());
    for outcome in [after_finalize, try_start(&launcher, 0)] {
        assert!(matches!(outcome, Err(BootstrapError::SecondProgram { .. })));
    }
}

#[test]
fn the_descriptor_is_claimed_once_and_only_if_it_is_an_inherited_socket() {
    let (socket, _other) = UnixStream::pair().unwrap();
    let file = tempfile::tempfile().unwrap();
    rustix::io::fcntl_setfd(&socket, FdFlags::empty()).unwrap();
    rustix::io::fcntl_setfd(&file, FdFlags::empty()).unwrap();
    claim(socket.as_raw_fd()).unwrap();
    for (descriptor, cause) in [
        (socket.as_raw_fd(), "only once"),
        (file.as_raw_fd(), "not a stream socket"),
        (RawFd::MAX, "not open"),
    ] {
        let message = claim(descriptor).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn garbled_replies_are_errors() {
    let words: [&[u8]; 10] = [
        b"cmd=",
        b"get_result",
        b" ",
        b"rc=0",
        b"value=",
        b"m",
        b"\n",
        b"=",
        b"\xff\xfe",
        &[b'x'; 3000],
    ];
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..300 {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=job\n").unwrap();
        theirs.write_all(b"cmd=maxes keylen_max=64 vallen_max=1024\n").unwrap();
        let noise: Vec<u8> =
            (0..20).flat_map(|_| words[random.random_range(0..words.len())]).copied().collect();
        theirs.write_all(&noise).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        let mut session =
            Pmi1::over(ours, Place { rank: 1, size: 2, local_rank: None }, TIMEOUT).unwrap();
        assert!(matches!(session.address(1), Err(BootstrapError::Launcher { .. })));
    }
}
