//! A fuzz target: one end's handshakes and probes, against a peer that holds the key and says anything.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::time::Duration;

use super::*;
use crate::config::Settings;
use crate::devices::datagram::ports::Capacity;
use crate::devices::datagram::reliable::Connection;
use crate::fuzz::{Script, Target, pick, proved, unproved};
use crate::key::JobKey;

pub const TARGET: Target = Target { name: "datagram-control", seeds: conversations, run: converse };

const US: Identity = Identity(1);
const CAPACITY: Capacity = Capacity { datagram_bytes: 1400, buffer_bytes: 1 << 20 };

/// The steps of a conversation. A step is one of these, a route, a name, and a byte more. Any other
/// number is a message of the kind that [`KINDS`] has there.
const DIAL: u8 = 9;
const WAIT: u8 = 10;
const CLOSE: u8 = 11;
const BOUNCE: u8 = 12;
const RAW: u8 = 13;

const KINDS: [Kind; 9] = {
    use Kind::*;
    [Knock, Challenge, Request, Accept, Probe, Alive, Gone, WrongKey, WrongEngine]
};

/// A port on no network. A remote is the number of its path.
struct Mouthpiece {
    /// A message, and whether it is one of ours that has bounced.
    next: Option<(Vec<u8>, bool)>,
    /// Two names of the peer's choosing, and then each that we have used.
    names: Vec<Name>,
}

impl ControlPorts for Mouthpiece {
    type Remote = u64;

    fn locate(&self, _: Identity, _: &[u8], path: PathId) -> Option<u64> {
        (path.0 < 2).then_some(path.0)
    }

    fn capacity(&self, _: &u64) -> Capacity {
        CAPACITY
    }

    fn send(&mut self, _: &u64, message: &[u8]) {
        let name = Message::parse(message).map(|message| message.name);
        self.names.extend(name.ok().filter(|name| !self.names.contains(name)));
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Notice<u64>> {
        let (bytes, bounced) = self.next.take()?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Some(if bounced { Notice::Bounced(bytes.len()) } else { Notice::Message(0, bytes.len()) })
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

fn conversations() -> Vec<Vec<u8>> {
    let say = |kind: Kind, name| [kind as u8, 0, name, 0];
    let dialled =
        [say(Kind::Knock, 0), say(Kind::Request, 0), say(Kind::Probe, 0), say(Kind::Gone, 0)];
    let dialling =
        [[DIAL, 0, 0, 0], say(Kind::Challenge, 2), say(Kind::Accept, 2), say(Kind::Alive, 2)];
    vec![dialled.concat(), dialling.concat()]
}

fn converse(input: &[u8]) -> bool {
    static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::default);
    let key = JobKey::new(b"key");
    let offer = |identity| Offer::new(identity, &key, &SETTINGS, vec![0; 255], 100);
    let port = Mouthpiece { next: None, names: vec![Name(0), Name(1)] };
    let (mut control, mut script) = (Control::new(port, offer(US)), Script(input));
    let (mut now, mut up, mut made) = (Time(1), HashSet::new(), 0);
    while let Some([step, route, name, more]) = script.step() {
        let (peer, path) = (Identity((route % 3).into()), PathId((route / 3 % 3).into()));
        let ticket = Ticket { round: (route / 9 % 2).into(), resume: false };
        let name = *pick(&control.port.names, name).expect("there are names");
        let message = |kind| Message { kind, from: peer, to: US, name, stamp: now.0, body: &[] };
        match step % 14 {
            DIAL => control.dial(DialOrder { peer, address: Vec::new(), path, ticket }, now),
            WAIT => now = now + Duration::from_millis(u64::from(more) << (route % 8)),
            CLOSE => {
                control.close(name, Parting::Closed, now);
                up.remove(&name);
            }
            BOUNCE => control.port.next = Some((message(Kind::Probe).seal(&key).to_vec(), true)),
            RAW => control.port.next = Some((script.slice(more.into()).to_vec(), false)),
            kind => {
                let kind = KINDS[usize::from(kind)];
                let mut hello = unproved(&offer(peer).hello(US, name, (path, ticket), CAPACITY));
                for _ in 0..more % 4 {
                    let [at, change] = script.take();
                    // The address is the one part that nothing here reads.
                    let at =
                        if at < 91 { at.into() } else { hello.len() - 1 - usize::from(at % 9) };
                    hello[at] ^= change;
                }
                let challenge: &[u8] = if kind == Kind::Request { b"request" } else { b"accept" };
                let stamp = if more < 128 { now.0 } else { u64::from_le_bytes(script.take()) };
                let body = &proved(&hello, &key, challenge);
                let sealed = Message { body, stamp, ..message(kind) }.seal(&key);
                control.port.next = Some((sealed.to_vec(), false));
            }
        }
        now = now + Duration::from_micros(1);
        control.run(now);
        for report in control.reports.drain(..) {
            match report {
                Report::Up(link) => {
                    assert!(up.insert(Name(link.info.name)), "two links have one name");
                    assert!(Connection::new(&link.terms).is_drained());
                    made += 1;
                }
                Report::Down(name, _) => assert!(up.remove(&name), "a link went down twice"),
                Report::DialFailed(..) => {}
            }
        }
    }
    // Once the peer falls silent, nothing is left of it.
    for _ in 0..2 {
        now = now + Duration::from_secs(60);
        control.run(now);
    }
    let Control { dials, dial_names, links, rails, ended, timers, rejected, .. } = control;
    let left = [dials.len(), dial_names.len(), links.len(), rails.len(), ended.len(), timers.len()];
    assert_eq!(left, [0; 6]);
    made == 1 && rejected == 0
}
