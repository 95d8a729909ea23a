//! Linux holds the descriptors that a user has sent, and that nobody has received yet, to `ulimit -n`.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Resource;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tickwire::Tag;

use super::{Lowered, connects, renew};
use crate::common::{Plan, SHORT, pattern};

const LIMIT: usize = 64;

/// Makes this thread, and those that it starts, as subject to the limit as an ordinary user's.
fn drop_privileges() {
    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::empty();
    set_capabilities(None, sets).unwrap();
}

/// Keeps more descriptors on their way than this process's limit allows.
fn congest() -> (Lowered, UnixDatagram) {
    let ((sender, receiver), input) = (UnixDatagram::pair().unwrap(), std::io::stdin());
    let descriptors = [input.as_fd(); LIMIT + 1];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(LIMIT + 1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
    sendmsg(&sender, &[IoSlice::new(b"x")], &mut control, SendFlags::empty()).unwrap();
    (Lowered::to(Resource::Nofile, LIMIT as u64), receiver)
}

#[test]
fn a_handshake_waits_until_the_users_descriptors_have_arrived() {
    Plan::shm().set("peer.timeout", "1h").run(|node| {
        drop_privileges();
        for short in [0, 1] {
            let peer = renew(node);
            let congestion = (node.rank == short).then(congest);
            node.meet();
            if node.rank == 0 {
                node.send(peer, Tag(1), pattern(1, SHORT), 0).unwrap();
                let early = node.wait_completion(Some(Duration::from_millis(100)));
                assert!(early.is_none(), "{early:?}");
            }
            node.meet();
            drop(congestion);
            match node.rank {
                0 => _ = node.completion().result.unwrap(),
                _ => _ = node.expect(peer, Tag(1), 1, SHORT),
            }
        }
    });
}

#[test]
fn descriptors_that_never_arrive_fail_the_dial_and_the_limit_is_named() {
    for short in [0, 1] {
        let plan = Plan::shm().set("peer.timeout", "1h").set_on(short, "peer.timeout", "1s");
        plan.run(move |node| {
            drop_privileges();
            assert!(!connects(node, short, congest, &["out of descriptors", "raise `ulimit -n`"]));
        });
    }
}
