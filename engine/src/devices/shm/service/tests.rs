use std::sync::mpsc::channel;

use rustix::event::{PollFd, PollFlags, poll};
use tickwire_components::error::Cause;
use tickwire_components::ids::DeviceIndex;

use super::*;
use crate::config::{Config, Resolve};
use crate::devices::Setup;
use crate::devices::shm::greeting::kind;
use crate::handshake::check_preamble;
use crate::housekeeping::Housekeeper;
use crate::key::{JobKey, random};
use crate::memory::Pool;
use crate::wake::WakeSet;

#[test]
fn with_every_slot_taken_dials_and_callers_are_refused_and_told_the_limit() {
    let settings = &Config::new().set("peer.timeout", "1h").unwrap().resolve().unwrap();
    let (identity, key) = (Identity(u64::from_ne_bytes(random())), &JobKey::new(b"key"));
    let (wake, housekeeper) = (&WakeSet::new().unwrap(), &Housekeeper::start().unwrap());
    let setup = Setup { settings, identity, key, index: DeviceIndex(0), wake, housekeeper };
    let local = Arc::new(Local::new(&setup, &Pool::new(&settings.pool).unwrap()).unwrap());
    let ((commands, inbox), (outbox, notices), port) = (channel(), channel(), housekeeper.port());
    let signal = wake.signal(setup.index);
    let mut full = Switchboard::new(local, port.clone(), signal, inbox, outbox).unwrap();
    full.slots_made = Page::SLOTS;
    let dial = Command::Dial { peer: identity, path: PathId(0), ticket: Ticket::default() };
    commands.send(dial).unwrap();
    port.serve(full);

    let Ok(Notice::Failed(DeviceEvent::DialFailed { fault: dialling, .. })) = notices.recv() else {
        panic!("the dial did not fail");
    };
    let caller = Socket::connect(identity).unwrap();
    poll(&mut [PollFd::new(&caller, PollFlags::IN)], None).unwrap();
    let answer = caller.receive().unwrap().unwrap().bytes;
    let [kind::REFUSED, body @ ..] = check_preamble(&answer).unwrap() else {
        panic!("the caller was not refused");
    };
    for fault in [dialling, Failure::at_peer(body).fault()] {
        assert!(
            fault.cause() == Cause::Exhausted && fault.to_string().contains("28672"),
            "{fault}"
        );
    }
}
