//! The check that credits are conserved, for engines that have nothing in flight.
//!
//! Each credit is then in one of three places: the sender has it, its buffer waits to be reposted, or
//! the receiver owes it. The same goes for each link's reserve.

use std::collections::BTreeMap;

use tickwire::Peer;
use tickwire_components::ids::{Id, Identity, LinkId};
use tickwire_systems::world::World;

/// Checks every open link between these engines, which are all that are alive.
pub fn check<'a>(worlds: impl Iterator<Item = &'a World>) {
    let mut ends: BTreeMap<(u64, u64, u64), (&World, LinkId)> = BTreeMap::new();
    for world in worlds {
        let sessions = world.endpoints.session.iter().zip(world.endpoints.identity.iter());
        let mut kept = 0;
        for (session, &Identity(other)) in sessions {
            for &link in session.iter().flat_map(|session| &session.connection.rails) {
                let name = world.queue_pairs.link(link).name;
                ends.insert((world.identity.0, other, name), (world, link));
                kept += kept_frames(world, link);
            }
        }
        let all = world.queue_pairs.retained.iter().map(|retained| retained.frames.len());
        assert_eq!(all.sum::<usize>(), kept, "a closed link keeps frames");
    }
    for (&(own, other, name), &sender) in &ends {
        let receiver = ends.get(&(other, own, name)).expect("a link is open at only one end");
        check_direction(sender, *receiver);
    }
}

/// How many frames a link keeps for failover: one for each credit that is out.
fn kept_frames(world: &World, link: LinkId) -> usize {
    let kept = world.queue_pairs.rows(link).map(|row| {
        let (table, kept) = (&world.queue_pairs, &world.queue_pairs.retained[row].frames);
        let out = if table.retains[row] { table.send[row].in_flight() as usize } else { 0 };
        assert!(
            table.peer[row] != Peer::NONE && kept.len() == out,
            "credits and kept frames differ"
        );
        out
    });
    kept.sum()
}

fn check_direction((sender, there): (&World, LinkId), (receiver, back): (&World, LinkId)) {
    for (from, to) in sender.queue_pairs.rows(there).zip(receiver.queue_pairs.rows(back)) {
        let (from, to) = (sender.queue_pairs.send[from], receiver.queue_pairs.receive[to]);
        assert!(
            from.in_flight() <= from.limit
                && from.in_flight() == to.spent + to.owed()
                && from.regained == to.returned,
            "credits are not conserved: {from:?} to {to:?}"
        );
    }
    let (from, to) =
        (sender.queue_pairs.reserve[there.row()], receiver.queue_pairs.reserve[back.row()]);
    assert!(
        from.sent.wrapping_sub(from.regained) <= from.limit
            && (from.sent, from.regained) == (to.earned, to.returned),
        "reserve credits are not conserved: {from:?} to {to:?}"
    );
}
