use tickwire_components::error::Cause;
use tickwire_components::link::{Closing, QueueLimits};
use tickwire_components::memory::Payload;
use tickwire_components::remote::{Outcome, Rights, Verb};
use tickwire_systems::device::Device;

use super::*;
use crate::rigs::device::{Rig, Seen};

const LIMITS: QueueLimits =
    QueueLimits { frame_bytes: 128, credits: 1, window: 1, repost_batch: 1, reserve: 2 };

struct Pair {
    fabric: Fabric,
    a: Rig<Sim>,
    b: Rig<Sim>,
}

impl Pair {
    fn new(seed: u64, queue: Queue) -> Self {
        let (fabric, model) =
            (Fabric::new(seed), Model { queues: vec![queue], ..Model::default() });
        let [mut a, b] = [Identity(1), Identity(2)].map(|identity| {
            Rig::new(fabric.device(identity, DeviceIndex(0), model.clone()), identity)
        });
        a.dial(b.identity, &b.device.address());
        let mut pair = Self { fabric, a, b };
        pair.settle();
        pair
    }

    fn plain() -> Self {
        Self::new(0, Queue::PerPeer(LIMITS))
    }

    fn settle(&mut self) {
        self.fabric.advance(Duration::from_millis(1));
        self.a.tick();
        self.b.tick();
    }
}

fn buffers() -> [Payload; 2] {
    [1u8, 2].map(|byte| vec![byte; 64].into())
}

#[test]
#[should_panic(expected = "no receive buffer is posted")]
fn a_frame_needs_a_reposted_buffer() {
    let mut pair = Pair::plain();
    for _ in 0..4 {
        pair.a.send(0, b"frame");
        pair.settle();
    }
}

#[test]
#[should_panic(expected = "was overrun")]
fn a_shared_queue_cannot_be_overrun() {
    let mut pair = Pair::new(0, Queue::Shared { limits: LIMITS, buffers: 9, low_water: 1 });
    (0..4).for_each(|_| _ = pair.a.send(0, b"frame"));
}

#[test]
#[should_panic(expected = "oversize frame")]
fn a_frame_must_fit() {
    Pair::plain().a.send(0, &[0; 129]);
}

#[test]
#[should_panic(expected = "a call on the closed link")]
fn a_closed_link_takes_no_call() {
    let mut pair = Pair::plain();
    pair.a.device.close(pair.a.link(), Closing::Abort);
    pair.a.send(0, b"frame");
}

#[test]
#[should_panic(expected = "bad or deregistered key")]
fn a_key_must_outlast_the_write() {
    let ([local, remote], mut pair) = (buffers(), Pair::plain());
    let key = pair.b.register(&remote, Rights::WRITE);
    pair.a.post(Verb::Write, &local, key.remote);
    pair.b.device.registrar().unwrap().deregister(key);
    pair.settle();
}

#[test]
#[should_panic(expected = "deregistered in flight")]
fn a_local_registration_must_outlast_its_operation() {
    let ([local, remote], mut pair) = (buffers(), Pair::plain());
    let ours = pair.a.post(Verb::Read, &local, pair.b.register(&remote, Rights::READ).remote);
    pair.a.device.registrar().unwrap().deregister(ours);
}

#[test]
#[should_panic(expected = "source of a read changed in flight")]
fn a_source_must_not_change() {
    let ([local, mut remote], mut pair) = (buffers(), Pair::plain());
    pair.a.post(Verb::Read, &local, pair.b.register(&remote, Rights::READ).remote);
    remote.bytes_mut().unwrap()[9] = 0;
    pair.settle();
}

#[test]
#[should_panic(expected = "1 registrations leaked")]
fn a_registration_must_be_given_back() {
    let device = Fabric::new(0).device(Identity(1), DeviceIndex(0), Model::default());
    Rig::new(device, Identity(1)).register(&buffers()[0], Rights::READ);
}

#[test]
fn an_empty_shared_queue_is_counted_and_retried() {
    let mut pair = Pair::new(0, Queue::Shared { limits: LIMITS, buffers: 1, low_water: 1 });
    assert!((0..3).all(|n| pair.a.send(0, &[n])));
    (0..3).for_each(|_| pair.settle());
    assert_eq!(pair.b.frames, [[0], [1], [2]]);
    assert_eq!(pair.b.counter("empty_shared_queue"), 2);
}

#[test]
fn a_cut_may_deliver_frames_and_land_a_write_that_it_reports_lost() {
    let mut fates = std::collections::BTreeSet::new();
    for seed in 0..40 {
        let ([local, remote], mut pair) = (buffers(), Pair::new(seed, Queue::PerPeer(LIMITS)));
        pair.a.send(0, b"frame");
        pair.a.post(Verb::Write, &local, pair.b.register(&remote, Rights::WRITE).remote);
        pair.fabric.inflict(Mishap::Cut(pair.b.identity, 0));
        pair.settle();
        assert!(pair.a.seen.contains(&Seen::Finished(Outcome::Lost)));
        assert_eq!(pair.b.seen, [Seen::Down(Cause::LinkFailed)]);
        fates.insert((pair.b.frames.len(), local.bytes() == remote.bytes()));
    }
    assert_eq!(fates.len(), 4);
}
