//! Running out of lockable memory or descriptors, and going on once they are back.

use rustix::process::Resource;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tickwire::Cause;

use super::lowered::Lowered;
use super::*;

/// Holds this test's thread, and the threads that it starts, to `ulimit -l`. It comes before any
/// engine: Soft-RoCE's doorbell refuses a thread whose credentials have changed since it was opened.
pub fn obey_the_lock_limit() {
    let mut weaker = capabilities(None).unwrap();
    weaker.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, weaker).unwrap();
}

#[test]
#[ignore = "needs the guest"]
fn with_nothing_more_to_lock_messages_are_copied_and_windows_are_served() {
    obey_the_lock_limit();
    let mut pair = Pair::new(&[SMALL_QUEUES]);
    let limit = Lowered::to(Resource::Memlock, 64 << 10);
    pair.transfer(pattern(1 << 20, 3).into(), vec![0u8; 1 << 20].into());
    assert!(matches!(pair.chunks(), [0, 0, copied] if copied > 0), "{:?}", pair.chunks());
    // More frames than the send pools start with.
    (0..60).for_each(|seed| pair.post(pattern(9000, seed).into(), vec![0u8; 9000].into(), seed));
    pair.finish(60);

    let mut put_through_a_new_window = || {
        let window = pair.window(20_000, Allow::PUT);
        let remote = RemoteWindow::new(pair.peer, window.key().clone());
        let put = pair.sender.engine.put(&remote, 0, pattern(20_000, 1), 0).unwrap();
        pair.outcome(put).result.unwrap();
        let mut found = vec![0u8; 20_000];
        window.read(0, &mut found).unwrap();
        assert!(found == pattern(20_000, 1));
        let counts = &pair.sender.engine.counters().window;
        (counts.messaged, counts.native)
    };
    assert_eq!(put_through_a_new_window(), (1, 0));
    drop(limit);
    assert_eq!(put_through_a_new_window(), (1, 1));
}

#[test]
#[ignore = "needs the guest"]
fn a_dial_that_runs_short_names_the_limit_and_works_once_that_is_raised() {
    obey_the_lock_limit();
    for (resource, remedy) in
        [(Resource::Memlock, "`ulimit -l`"), (Resource::Nofile, "`ulimit -n`")]
    {
        let [mut sender, receiver] = [(); 2].map(|()| End::new(&[SMALL_QUEUES]));
        let limit = Lowered::to(resource, 4);
        let peer = sender.engine.connect(&receiver.engine.address());
        let send = sender.engine.send(peer, Tag(1), vec![7u8], 0).unwrap();
        let done = sender.engine.wait(send).unwrap();
        drop(limit);
        let Err(Error::PeerGone(_, fault)) = done.result else { panic!("{:?}", done.result) };
        assert!(fault.cause() == Cause::Exhausted && fault.to_string().contains(remedy), "{fault}");
        assert_eq!(done.buffer.into_vec(), Some(vec![7u8]));
        assert!(matches!(sender.engine.next_event(), Some(Event::Left(..))));
        Pair::of(sender, receiver);
    }
}

#[test]
#[ignore = "needs the guest"]
fn too_little_lockable_memory_fails_an_engine_only_if_it_asked_for_the_device() {
    obey_the_lock_limit();
    let _limit = Lowered::to(Resource::Memlock, 64 << 10);
    for device in ["verbs", "ud"] {
        let config = Config::new().set("net.include", "d0").unwrap();
        let error =
            Engine::with_config(&config.set("device.include", device).unwrap()).unwrap_err();
        assert!(error.to_string().contains("`ulimit -l`"), "{error}");
    }
    let pair = Pair::new(&[("device.include", ""), ("device.exclude", "shm")]);
    assert_eq!(pair.sender.engine.device(pair.peer), Some("udp"));
}
