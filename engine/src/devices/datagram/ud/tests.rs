use std::process::Command;
use std::time::{Duration, Instant};

use super::*;
use crate::devices::datagram::trials::{self, Parameters, linked};

fn host(parameters: Parameters<'_>) -> trials::Host<DatagramDevice<DataQueues>> {
    trials::Host::open(device, &[&[("verbs.include", "rxe0")], parameters].concat()).unwrap()
}

#[test]
#[ignore = "needs scripts/guest"]
fn frames_cross_both_ways_on_both_queue_pairs() {
    trials::frames_cross_both_ways_on_both_queue_pairs(host, 100);
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_close_lingers_until_its_frames_are_acknowledged() {
    trials::a_close_lingers_until_its_frames_are_acknowledged(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_dropped_device_is_down_after_its_last_frame() {
    trials::a_dropped_device_is_down_after_its_last_frame(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_wrong_key_is_refused_and_counted() {
    trials::a_wrong_key_is_refused_and_counted(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_frame_wakes_a_dormant_device_and_a_sleeping_engine() {
    trials::a_frame_wakes_a_dormant_device_and_a_sleeping_engine(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn frames_cross_while_either_end_does_not_tick() {
    trials::frames_cross_while_either_end_does_not_tick(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_lingering_close_owns_up_to_frames_for_a_peer_that_had_gone() {
    trials::a_lingering_close_owns_up_to_frames_for_a_peer_that_had_gone(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn two_ends_that_linger_over_each_others_frames_both_own_up() {
    trials::two_ends_that_linger_over_each_others_frames_both_own_up(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn frames_that_were_acknowledged_while_away_come_before_down() {
    trials::frames_that_were_acknowledged_while_away_come_before_down(host);
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_peer_is_dialled_from_either_end_after_others_have_come_and_gone() {
    trials::a_peer_is_dialled_from_either_end_after_others_have_come_and_gone(host, 2);
}

#[test]
#[ignore = "needs scripts/guest"]
fn the_depths_bound_what_leaves_at_once() {
    for (parameter, most) in [("ud.send_depth", 4), ("ud.receive_depth", 2), ("ud.eager_limit", 96)]
    {
        let (mut near, mut far) = linked(host, &[(parameter, "4")]);
        near.rig.send(1, &[0; 60_000]);
        let burst = near.rig.counter("datagrams_sent").div_ceil(near.rig.counter("doorbells"));
        assert!(burst <= most && (burst > 4) == (most > 4), "{parameter}: {burst}");
        assert_eq!(near.rig.links[0].1.send_eager_limit == 4, parameter == "ud.eager_limit");
        far.rig.tick_until(|rig| {
            near.rig.tick();
            rig.frames.len() == 1
        });
        near.stream(&mut far, 1, 10, || {});
    }
}

#[test]
#[ignore = "needs scripts/guest"]
fn a_port_that_goes_down_for_a_while_loses_nothing() {
    assert!(std::env::var_os("TICKWIRE_TEST_GUEST").is_some(), "this takes an interface down");
    let set_link = |state| {
        assert!(Command::new("ip").args(["link", "set", "d1", state]).status().unwrap().success());
    };
    let (mut near, mut far) = linked(host, &[("verbs.include", "rxe1"), ("peer.timeout", "40s")]);
    near.stream(&mut far, 1, 4, || {});
    set_link("down");
    let mut repair = Some(Instant::now() + Duration::from_secs(2));
    near.stream(&mut far, 1, 20, || {
        if repair.take_if(|time| *time <= Instant::now()).is_some() {
            set_link("up");
        }
    });
    assert!(repair.is_none() && near.rig.counter("retransmits") > 0);
    host(&[("verbs.include", "rxe1")]).connect(&mut far);
}
