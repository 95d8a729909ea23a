//! Remote operations and registration.

use tickwire_components::error::Cause;
use tickwire_components::link::Closing;
use tickwire_components::memory::{Carried, Payload, Region, SharedBuffer, Span};
use tickwire_components::remote::{
    Domain, Operation, OperationId, Outcome, Registration, RemoteKey, Rights, Verb,
};

use super::*;

const EVERY_RIGHT: Rights = Rights { read: true, write: true, atomic: true };

fn run(host: &mut Host, verb: Verb, local: &Payload, remote: RemoteKey) -> Seen {
    let registration = host.rig.post(verb, local, remote);
    let outcome = host.rig.next();
    host.rig.device.deregister(registration);
    outcome
}

fn region(bytes: Vec<u8>) -> SharedBuffer {
    Region::from_vec(bytes).into_buffer().into_shared()
}

fn touch(host: &mut Host, buffer: &SharedBuffer) {
    let registration = host.rig.register(&buffer.slice(..1).into(), Rights::READ);
    host.rig.device.deregister(registration);
}

#[test]
#[ignore = "needs the guest"]
fn reads_and_writes_are_split_at_the_ports_largest_message() {
    let (mut a, mut b) = pair(&[]);
    let len = a.rig.device.local.ports[0].state.max_message as usize + 4099;
    assert!(len < 64 << 20, "this adapter's limit is too large to test");
    let [source, target, copy] = [pattern(len, 3), vec![0; len], vec![0; len]].map(Payload::from);
    let key = b.rig.register(&target, EVERY_RIGHT).remote;
    assert_eq!(run(&mut a, Verb::Write, &source, key), Seen::Finished(Outcome::Done));
    assert_eq!(run(&mut a, Verb::Read, &copy, key), Seen::Finished(Outcome::Done));
    assert!(copy.bytes() == source.bytes());
    assert_eq!(a.rig.counter("work_requests"), 4);
    drop(b);
}

#[test]
#[ignore = "needs the guest"]
fn atomics_give_the_earlier_value() {
    let (mut a, mut b) = pair(&[]);
    let (word, earlier) = (Payload::from(vec![5u64]), Payload::from(vec![0u64]));
    let key = b.rig.register(&word, EVERY_RIGHT).remote;
    for (verb, expected) in [
        (Verb::FetchAdd(u64::MAX), 5u64),
        (Verb::CompareSwap { expected: 9, new: 1 }, 4),
        (Verb::CompareSwap { expected: 4, new: 77 }, 4),
        (Verb::Swap(0), 77),
        (Verb::Swap(8), 0),
        (Verb::Read, 8),
    ] {
        assert_eq!(run(&mut a, verb, &earlier, key), Seen::Finished(Outcome::Done));
        assert_eq!(earlier.bytes().unwrap(), expected.to_ne_bytes(), "{verb:?}");
    }
    drop(b);
}

#[test]
#[ignore = "needs the guest"]
fn more_operations_than_the_queue_holds_all_finish() {
    let (mut a, mut b) = pair(&[("verbs.send_depth", "4")]);
    let (word, earlier) = (Payload::from(vec![0u64]), Payload::from(vec![0u64]));
    let key = b.rig.register(&word, EVERY_RIGHT).remote;
    for _ in 0..40 {
        a.rig.post(Verb::FetchAdd(1), &earlier, key);
    }
    a.rig.tick_until(|rig| rig.seen.len() == 40);
    assert_eq!(a.rig.seen, [Seen::Finished(Outcome::Done); 40]);
    drop((a, b));
    assert_eq!(word.bytes().unwrap(), 40u64.to_ne_bytes());
}

#[test]
#[ignore = "needs the guest"]
fn the_right_to_write_ends_with_its_registration_even_in_a_cached_region() {
    let (mut a, mut b) = pair(&[]);
    let (target, source) = (region(vec![1; 4096]), Payload::from(vec![2u8; 64]));
    let cached = b.rig.register(&target.slice(..64).into(), Rights::READ);
    let writable = b.rig.register(&target.slice(..64).into(), Rights::WRITE);
    b.rig.device.deregister(writable);

    for Registration { remote, .. } in [writable, cached] {
        assert_eq!(run(&mut a, Verb::Write, &source, remote), Seen::Finished(Outcome::Denied));
        for host in [&mut a, &mut b] {
            assert_eq!(host.rig.next(), Seen::Down(Cause::LinkFailed));
            host.rig.device.close(host.rig.link(), Closing::Abort);
            assert_eq!(host.rig.next(), Seen::Closed);
        }
        a.connect(&mut b);
    }
    assert_eq!(target[..64], [1; 64]);
}

#[test]
#[ignore = "needs the guest"]
fn a_long_put_is_denied_only_if_none_of_it_has_landed() {
    for (is_open, outcome, first_byte) in [(false, Outcome::Denied, 1), (true, Outcome::Lost, 2)] {
        let (mut a, mut b) = pair(&[]);
        // A window that ends within the put stands for one that closes under it.
        let (target, source) = (Payload::from(vec![1u8; 8192]), Payload::from(vec![2u8; 20_000]));
        let window = b.rig.register(&target, Rights::WRITE);
        if !is_open {
            b.rig.device.deregister(window);
        }
        let (id, link, verb) = (OperationId(OperationId::ACCESS), a.rig.link(), Verb::Write);
        let (local, remote) = (source.span(0, source.len()).unwrap(), window.remote);
        let registration = a.rig.register(&source, Rights::LOCAL);
        a.rig.device.post(Operation { id, link, verb, local, registration, remote });
        a.rig.device.submit();
        a.rig.tick_until(|rig| rig.seen.contains(&Seen::Down(Cause::LinkFailed)));
        a.rig.device.close(link, Closing::Abort);
        a.rig.tick_until(|rig| rig.seen.contains(&Seen::Closed));
        assert!(a.rig.seen.contains(&Seen::Finished(outcome)), "{:?}", a.rig.seen);
        assert_eq!(target.bytes().unwrap()[0], first_byte);
        drop((a, b));
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_thousand_ranges_of_a_region_cost_one_registration() {
    let mut host = Host::new(&[]);
    let buffer = region(vec![0; 1 << 20]);
    for index in 0..1000 {
        touch(&mut host, &buffer.slice(index * 1021..));
    }
    let counts = |host: &Host| {
        ["registrations", "cache_hits", "cache_bytes"].map(|name| host.rig.counter(name))
    };
    assert_eq!(counts(&host), [1, 999, 1 << 20]);
    std::thread::spawn(move || drop(buffer)).join().unwrap();
    assert_eq!(counts(&host), [1, 999, 0], "freeing a region deregisters it");
}

#[test]
#[ignore = "needs the guest"]
fn the_cache_is_bounded_in_entries_and_in_bytes() {
    for limit in [("verbs.cache_entries", "2"), ("verbs.cache_size", "9000")] {
        let mut host = Host::new(&[limit]);
        let regions = [(); 3].map(|()| region(vec![0; 4096]));
        // The second is the least recently used when the third comes.
        [0, 1, 0, 2, 0, 1].into_iter().for_each(|index| touch(&mut host, &regions[index]));
        let counts =
            ["registrations", "cache_evictions", "cache_bytes"].map(|name| host.rig.counter(name));
        assert_eq!(counts, [4, 2, 8192], "{limit:?}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn memory_mapped_anew_at_one_address_is_never_served_stale() {
    let (mut a, mut b) = pair(&[]);
    let (copy, mut addresses) = (Payload::from(vec![0u8; 64]), Vec::new());
    for fill in 1..=4 {
        // The allocator maps and unmaps anything this large.
        let mut bytes = vec![0; 33 << 20];
        bytes[..64].fill(fill);
        addresses.push(bytes.as_ptr().addr());
        let source: Payload = if fill % 2 == 0 { region(bytes).into() } else { bytes.into() };
        let span = source.span(0, 64).unwrap();
        let registration = b.rig.device.register(Domain(0), &span, Rights::READ).unwrap();
        assert_eq!(
            run(&mut a, Verb::Read, &copy, registration.remote),
            Seen::Finished(Outcome::Done)
        );
        assert_eq!(copy.bytes().unwrap(), [fill; 64]);
        b.rig.device.deregister(registration);
    }
    assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address was used again");
}

#[test]
#[ignore = "needs the guest"]
fn read_only_memory_can_be_a_source() {
    static TEXT: [u8; 64] = [7; 64];
    let mut host = Host::new(&[]);
    // SAFETY: the bytes are static, and nothing writes them.
    let span = unsafe { Span::new(TEXT.as_ptr().cast_mut(), TEXT.len(), None) };
    let mut register = |rights| host.rig.device.register(Domain(0), &span, rights).is_ok();
    assert_eq!(
        [Rights::READ, Rights::LOCAL, Rights::WRITE].map(&mut register),
        [true, true, false]
    );
}
