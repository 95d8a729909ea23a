//! `rails.*`, on simulated adapters with three ports.

use std::collections::HashSet;

use tickwire::sim::{self, Mishap, Model};
use tickwire::{Cause, Event};

use crate::duo::{Duo, Parameters, device_counter};

fn three_rails(seed: u64, parameters: Parameters) -> Duo {
    Duo::sim(seed, &Model { rails: vec![100_000; 3], ..Model::default() }, parameters)
}

/// The rails that have carried a good share of `count` messages of `len` bytes.
fn busy_rails(duo: Duo, count: u64, len: usize) -> Vec<usize> {
    let duo = duo.stream(count, len);
    let bytes = |rail| {
        let name = format!("rail_{rail}_bytes");
        device_counter(&duo.sender, &name) + device_counter(&duo.receiver, &name)
    };
    (0..3).filter(|&rail| bytes(rail) > count * len as u64 / 10).collect()
}

#[test]
fn max_bounds_the_rails_in_use() {
    for (max, rails) in [("1", 1), ("2", 2), ("4", 3)] {
        assert_eq!(busy_rails(three_rails(1, &[("rails.max", max)]), 1, 1 << 20).len(), rails);
    }
}

#[test]
fn messages_from_the_threshold_on_are_striped() {
    for (len, rails) in [(499_999, 1), (500_000, 3)] {
        let duo = three_rails(1, &[("rails.stripe_threshold", "500000")]);
        assert_eq!(busy_rails(duo, 1, len).len(), rails);
    }
}

#[test]
fn the_policy_places_small_messages() {
    let placings = |policy| -> HashSet<Vec<usize>> {
        let busy = |seed| busy_rails(three_rails(seed, &[("rails.policy", policy)]), 12, 10_000);
        (0..12).map(busy).collect()
    };
    assert_eq!(placings("first"), [vec![0]].into());
    assert_eq!(placings("round_robin"), [vec![0, 1, 2]].into());
    assert_eq!(placings("binding"), [vec![0], vec![1], vec![2]].into());
}

#[test]
fn failover_decides_whether_a_peer_outlives_a_rail() {
    let cut = |failover| {
        let mut duo = three_rails(1, &[("rails.failover", failover)]);
        duo.fabric.as_ref().unwrap().inflict(Mishap::Cut(sim::identity(&duo.sender), 0));
        let news = duo.until(|duo| {
            duo.fabric.as_ref().unwrap().advance(std::time::Duration::from_millis(1));
            duo.sender.next_event().filter(|event| !matches!(event, Event::Joined(_)))
        });
        (duo, news)
    };
    let (duo, news) = cut("true");
    assert!(matches!(news, Event::RailDown(..)), "{news:?}");
    duo.stream(10, 10_000);
    let (_, news) = cut("false");
    assert!(
        matches!(&news, Event::Left(_, fault) if fault.cause() == Cause::LinkFailed),
        "{news:?}"
    );
}
