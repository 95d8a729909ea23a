//! Under `ulimit -f`, which holds for memory files too, and kills a process that passes it.

use rustix::process::Resource;
use tickwire::{Engine, Tag};

use super::{Lowered, any_device, assert_says, assert_works, connects, renew};
use crate::common::{Plan, assert_received, pattern};

#[test]
fn rings_shrink_and_the_pool_goes_on_outside_its_file() {
    const LEN: usize = 6 << 20;
    for limit in [200 << 10, 5 << 20] {
        Plan::shm().run(move |node| {
            let _limit = Lowered::to(Resource::Fsize, limit);
            let peer = renew(node);
            for len in [100_000, LEN] {
                let mut buffer = node.allocate(len).unwrap();
                buffer.copy_from_slice(&pattern(1, len));
                let send = node.send(peer, Tag(1), buffer, 0).unwrap();
                let receive = node.recv_sized(peer, Tag(1), LEN, 0).unwrap();
                for done in node.wait_all(&[send, receive]).unwrap() {
                    assert_received(&done, 1, len);
                }
            }
        });
    }
}

#[test]
fn a_limit_that_leaves_no_room_for_rings_is_named() {
    Plan::shm().run(|node| {
        assert!(!connects(node, 1, || Lowered::to(Resource::Fsize, 4096), &["raise `ulimit -f`"]));
    });
}

#[test]
fn a_limit_that_rules_shared_memory_out_is_named_and_other_devices_work() {
    Plan::shm().ranks(1).run(|node| {
        let limit = Lowered::to(Resource::Fsize, 0);
        let refusal = Engine::with_config(&node.config()).unwrap_err();
        let [mut one, mut other] =
            [(); 2].map(|()| Engine::with_config(&any_device(node)).unwrap());
        // Standard error is a file here.
        drop(limit);
        assert_says(&refusal, &["shm", "raise `ulimit -f`"]);
        assert_works(&mut one, &mut other);
    });
}
