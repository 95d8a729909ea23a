//! Meetings over loopback, with threads for ranks.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::caller::{Callee, Caller};
use super::gate::STRANGERS_MAX;
use super::wire::{Message, Purpose, VERSION};
use super::*;
use crate::bootstrap::{ADDRESS_MAX_BYTES, BootstrapError, Meeting, Place};
use crate::key::JobKey;

const PATIENT: Duration = Duration::from_secs(60);
/// A time-out that is waited for, but must leave a descheduled thread time for its handshake.
const BRIEF: Duration = Duration::from_secs(4);
const KEY: &str = "open sesame";

fn key() -> JobKey {
    JobKey::new(KEY.as_bytes())
}

fn address_of(rank: u32) -> String {
    format!("{rank:x<ADDRESS_MAX_BYTES$}")
}

type Outcome = Result<Member, BootstrapError>;

fn start(
    port: &ReservedPort,
    rank: u32,
    size: u32,
    key: &str,
    timeout: Duration,
) -> JoinHandle<Outcome> {
    let mut member = Member::new(
        Place { rank, size, local_rank: None },
        &port.address().to_string(),
        key,
        timeout,
    )
    .unwrap();
    thread::spawn(move || member.exchange(&address_of(rank)).map(|()| member))
}

fn failure(rank: JoinHandle<Outcome>) -> String {
    rank.join().unwrap().err().expect("the rank should not get in").to_string()
}

/// Each member is dropped as soon as it is checked, as if its process had exited.
fn assert_all_met(ranks: impl IntoIterator<Item = JoinHandle<Outcome>>, size: u32) {
    for rank in ranks {
        let mut member = rank.join().unwrap().unwrap();
        (0..size).for_each(|rank| assert_eq!(member.address(rank).unwrap(), address_of(rank)));
    }
}

/// Joins as `rank` and returns once rank 0 has taken note: it answers a second claim to the same rank.
fn hold_place(port: &ReservedPort, rank: u32, size: u32) -> Caller {
    let root = Callee {
        endpoint: port.address().into(),
        purpose: Purpose::Root,
        key: key(),
        timeout: PATIENT,
    };
    let holder = root.call(|root, _| Ok(root)).unwrap();
    holder.send(&Message::Join { rank, size, address: "holder".into() }).unwrap();
    assert!(
        failure(start(port, rank, size, KEY, PATIENT))
            .contains(&format!("already joined the job as rank {rank}"))
    );
    holder
}

#[test]
fn ranks_meet_whenever_rank_zero_starts() {
    for earlier_ranks in [0, 3, 39] {
        let port = ReservedPort::new().unwrap();
        let mut ranks: Vec<_> =
            (1..=earlier_ranks).map(|rank| start(&port, rank, 40, KEY, PATIENT)).collect();
        ranks.insert(0, start(&port, 0, 40, KEY, PATIENT));
        ranks.extend((earlier_ranks + 1..40).map(|rank| start(&port, rank, 40, KEY, PATIENT)));
        assert_all_met(ranks, 40);
    }
}

#[test]
fn misfits_get_their_own_errors_and_the_job_still_forms() {
    let port = ReservedPort::new().unwrap();
    let root = start(&port, 0, 3, KEY, PATIENT);
    assert!(failure(start(&port, 1, 3, "open barley", PATIENT)).contains("different job key"));
    assert_eq!(
        failure(start(&port, 1, 4, KEY, PATIENT)),
        "TICKWIRE_SIZE is 4 here but 3 on rank 0"
    );
    assert!(failure(start(&port, 0, 3, KEY, PATIENT)).contains("in use"));
    let as_server = look_up(&port.address().to_string(), &key(), PATIENT).unwrap_err().to_string();
    assert!(as_server.contains("is rank 0, not a listening engine"), "{as_server}");
    let mut browser = TcpStream::connect(port.address()).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _silent = TcpStream::connect(port.address()).unwrap();
    // A rank that dies while waiting gives up its place to the process that is restarted in its stead.
    drop(hold_place(&port, 1, 3));
    assert_all_met([root, start(&port, 1, 3, KEY, PATIENT), start(&port, 2, 3, KEY, PATIENT)], 3);
}

#[test]
fn a_running_job_refuses_a_duplicate_and_the_next_job_waits_for_the_port() {
    let port = ReservedPort::new().unwrap();
    let [root, other] = [0, 1]
        .map(|rank| start(&port, rank, 2, KEY, PATIENT))
        .map(|rank| rank.join().unwrap().unwrap());
    assert!(failure(start(&port, 1, 2, KEY, PATIENT)).contains("already joined"));
    drop(other);
    assert!(
        failure(start(&port, 1, 2, KEY, Duration::from_millis(100)))
            .contains("no answer from rank 0")
    );
    let next = start(&port, 1, 2, KEY, PATIENT);
    drop(root);
    assert_all_met([start(&port, 0, 2, KEY, PATIENT), next], 2);
}

#[test]
fn rank_zeros_time_out_tells_every_rank_who_is_missing() {
    let port = ReservedPort::new().unwrap();
    for rank in [start(&port, 2, 4, KEY, PATIENT), start(&port, 0, 4, KEY, BRIEF)] {
        assert!(failure(rank).ends_with("waiting for ranks 1, 3"));
    }
}

#[test]
fn a_rank_that_gives_up_first_learns_who_is_missing_and_can_come_back() {
    let port = ReservedPort::new().unwrap();
    assert!(
        failure(start(&port, 1, 3, KEY, Duration::from_millis(50)))
            .contains("no answer from rank 0 at 127.0.0.1:")
    );
    let root = start(&port, 0, 3, KEY, PATIENT);
    assert_eq!(
        failure(start(&port, 1, 3, KEY, BRIEF)),
        "timed out after 4s (job.timeout) waiting for rank 2"
    );
    assert_all_met([root, start(&port, 1, 3, KEY, PATIENT), start(&port, 2, 3, KEY, PATIENT)], 3);
}

#[test]
fn an_offer_answers_holders_of_the_key_until_it_is_dropped() {
    let port = ReservedPort::new().unwrap();
    let endpoint = port.address().to_string();
    let offer = Offer::open(&endpoint, &key(), "here").unwrap();
    assert_eq!(offer.local_address(), port.address());
    assert!(matches!(
        look_up(&endpoint, &JobKey::new(b"other"), PATIENT),
        Err(BootstrapError::WrongKey { .. })
    ));
    assert_eq!(look_up(&endpoint, &key(), PATIENT).unwrap(), "here");
    assert!(matches!(Offer::open(&endpoint, &key(), "there"), Err(BootstrapError::Listen { .. })));
    drop(offer);
    assert!(look_up(&endpoint, &key(), PATIENT).unwrap_err().to_string().contains("refused"));
}

#[test]
fn silent_strays_are_displaced_oldest_first_and_keep_nobody_out() {
    let offer = Offer::open("127.0.0.1:0", &key(), "here").unwrap();
    let mut strays: Vec<_> = (0..STRANGERS_MAX + 10)
        .map(|_| TcpStream::connect(offer.local_address()).unwrap())
        .collect();
    assert_eq!(look_up(&offer.local_address().to_string(), &key(), PATIENT).unwrap(), "here");
    for stray in &mut strays[..10] {
        // Far sooner than a stranger's time is up.
        stray.set_read_timeout(Some(BRIEF)).unwrap();
        stray.read_to_end(&mut Vec::new()).unwrap();
    }
}

/// Runs a look-up against a listener that sends `script`, and returns the error and what the listener heard.
fn look_up_scripted(script: Vec<u8>) -> (String, Vec<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = listener.local_addr().unwrap().to_string();
    let timeout = if script.is_empty() { BRIEF } else { PATIENT };
    let client =
        thread::spawn(move || look_up(&endpoint, &key(), timeout).unwrap_err().to_string());
    let (mut stream, mut heard) = (listener.accept().unwrap().0, Vec::new());
    stream.write_all(&script).unwrap();
    stream.read_to_end(&mut heard).unwrap();
    (client.join().unwrap(), heard)
}

#[test]
fn a_listener_that_is_something_else_is_named_as_such() {
    let challenge =
        |version| Message::Challenge { version, purpose: Purpose::Offer, nonce: [0; 16] }.encode();
    assert!(look_up_scripted(b"220 ready\r\n".to_vec()).0.contains("not as Tickwire does"));
    assert!(look_up_scripted(challenge(9)).0.contains("speaks version 9"));
    assert!(look_up_scripted(Vec::new()).0.contains("fell silent"));

    let unproved = [
        challenge(VERSION),
        Message::Admitted { proof: [0; 16] }.encode(),
        Message::Address("x".into()).encode(),
    ];
    let (error, heard) = look_up_scripted(unproved.concat());
    assert!(error.contains("different job key"), "{error}");
    assert!(!heard.is_empty() && !heard.windows(KEY.len()).any(|window| window == KEY.as_bytes()));
}

#[test]
fn a_proof_made_for_another_call_is_refused() {
    let challenge =
        Message::Challenge { version: VERSION, purpose: Purpose::Offer, nonce: [0; 16] };
    let (_, response) = look_up_scripted([challenge.encode(), Message::WrongKey.encode()].concat());
    let offer = Offer::open("127.0.0.1:0", &key(), "here").unwrap();
    let (mut stream, mut answer) = (TcpStream::connect(offer.local_address()).unwrap(), Vec::new());
    stream.write_all(&response).unwrap();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer[challenge.encode().len()..], Message::WrongKey.encode());
}
