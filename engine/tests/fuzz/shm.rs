//! A fuzz target: a hello that has proved the key, and the rings that are made on its word.

use std::sync::{Arc, LazyLock};

use tickwire_components::ids::{DeviceIndex, Identity};
use tickwire_components::link::{PathId, Ticket};

use crate::config::Settings;
use crate::devices::Setup;
use crate::devices::shm::greeting::{Local, Meeting};
use crate::devices::shm::layout::Side;
use crate::devices::shm::link::Slot;
use crate::fuzz::{Target, proved, unproved};
use crate::handshake::{Hello, Route};
use crate::housekeeping::Housekeeper;
use crate::key::JobKey;
use crate::memory::{MemoryFile, Pool};
use crate::wake::WakeSet;

pub const TARGETS: &[Target] = &[Target { name: "shm-greeting", seeds: hellos, run: greet }];

/// An engine that is dialled by itself.
static LOCAL: LazyLock<Local> = LazyLock::new(|| {
    let open = || {
        let (settings, key) = (&Settings::default(), &JobKey::new(b"key"));
        let (wake, housekeeper) = (&WakeSet::new()?, &Housekeeper::start()?);
        let (identity, index) = (Identity(1), DeviceIndex(0));
        let setup = Setup { settings, identity, key, index, wake, housekeeper };
        Local::new(&setup, &Pool::new(&settings.pool)?)
    };
    open().expect("the host has shared memory")
});

fn hellos() -> Vec<Vec<u8>> {
    let route = Route { peer: LOCAL.identity, path: PathId(0), round: 0 };
    vec![unproved(&LOCAL.hello(route, Ticket::default(), 7, Slot(1)))]
}

fn greet(input: &[u8]) -> bool {
    let local = &*LOCAL;
    let Ok(theirs) = Hello::open(&proved(input, &local.key, b""), &local.key, b"") else {
        return false;
    };
    let ours = local.hello(theirs.route(), theirs.ticket, theirs.name, Slot(0));
    let Ok(meeting) = Meeting::new(ours, theirs, Side::Acceptor) else { return false };
    let file = MemoryFile::new("tickwire-link", meeting.layout.size()).expect("a memory file");
    let descriptors =
        local.descriptors().map(|own| own.try_clone_to_owned().expect("a descriptor"));
    let (info, mut parts) =
        meeting.link(local, &file, descriptors, None, Arc::default()).expect("a link");
    parts.knocker.knock();

    // Whatever ring the peer asked for, frames up to its limit get through it.
    let (_, mut peer) = meeting.layout.map(&file, Side::Dialler).expect("a mapping");
    let longest = info.queues[0].send.frame_bytes as usize;
    for len in [longest, 1, longest, longest / 2, longest, longest] {
        parts.producer.refresh().expect("the cursor is sound");
        parts.producer.lend(len).expect("there is room").write(7u8);
        parts.producer.commit(len);
        let claim = peer.peek().expect("the frame has come");
        assert_eq!(peer.take(claim).map(|(_, len)| len), Ok(len));
        if peer.release_is_due() {
            peer.release();
        }
    }
    true
}
