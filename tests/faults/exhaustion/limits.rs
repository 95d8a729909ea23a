//! Fixed limits that no parameter sets. The conformance suite has those that one does.

use tickwire::{Address, Allow, Region, Tag};

use super::assert_says;
use crate::common::Plan;
use crate::common::windows::Memory;

#[test]
fn an_address_past_the_longest_is_refused() {
    let refusal = |len| Address::from_bytes(&vec![1; len]).unwrap_err();
    assert_says(&refusal(Address::MAX_BYTES), &["checksum"]);
    assert_says(&refusal(Address::MAX_BYTES + 1), &["too long"]);
}

#[test]
fn windows_past_those_that_shared_memory_lists_still_work() {
    Plan::shm().pair(
        |node, peer| {
            let mut open = || node.open_window(Region::new(8).into_buffer(), Allow::ALL).unwrap();
            let listed = Vec::from_iter((0..4096).map(|_| open()));
            let last = node.offer(&[peer], Memory::Pool, 8, Allow::ALL);
            node.recv_blocking::<u8>(peer, Tag(1), &mut []).unwrap();
            assert_eq!((last.load(0), listed[0].load(0)), (Ok(7), Ok(0)));
        },
        |node, peer| {
            let remote = node.attach(peer);
            let add = node.fetch_add(&remote, 0, 7, 0).unwrap();
            assert_eq!(node.wait(add).unwrap().fetched(), Ok(0));
            node.send_blocking::<u8>(peer, Tag(1), &[]).unwrap();
        },
    );
}
