//! Telling two engines' conversations apart.
//!
//! Engines that part and meet again start a new *round*, which every link carries in its ticket. So a
//! late link of an old conversation is never mistaken for a rail of the new one.
//!
//! An engine that remembers the last conversation takes the next odd round. One that does not, and
//! may have forgotten it, takes an even round above all that it has forgotten. Two dials that cross
//! can therefore differ, and their conversation then goes by both rounds.

use tickwire_components::ids::{Id, Identity, LinkId, Peer};
use tickwire_components::link::{DeviceKind, LinkInfo, Ticket};
use tickwire_components::tables::endpoints::Standing;
use tickwire_components::wire::{FIRST_COUNT, Record};

use crate::world::World;

fn successor(round: u64) -> u64 {
    round.saturating_add(1) | 1
}

/// Whether a round was chosen with no memory of the other engine.
fn is_blind(round: u64) -> bool {
    round.is_multiple_of(2)
}

/// Makes the peer of a conversation that this engine is to open.
pub(crate) fn begin(world: &mut World, identity: Identity, address: Box<[u8]>) -> Peer {
    let round = match world.endpoints.find(identity) {
        Some(earlier) => {
            let is_live = world.endpoints.standing(earlier) != Standing::Gone;
            let round = world.endpoints.round[earlier.row()];
            let session = world.endpoints.session(earlier);
            match is_live || session.spent_round {
                true => successor(round.max(session.alias.unwrap_or(0))),
                false => round,
            }
        }
        None => {
            world.endpoints.forgotten_round.map_or(0, |round| successor(round).saturating_add(1))
        }
    };
    insert(world, identity, address, round)
}

fn insert(world: &mut World, identity: Identity, address: Box<[u8]>, round: u64) -> Peer {
    let earlier = world.endpoints.find(identity);
    let met = earlier.and_then(|earlier| world.endpoints.session_of(earlier)?.met);
    let peer = world.endpoints.insert(identity, address, round);
    if met.is_some() {
        world.endpoints.session(peer).met = met;
    }
    peer
}

/// The peer whose conversation a link belongs to, which is new if the link starts one.
pub(crate) fn owner(world: &mut World, kind: DeviceKind, info: &LinkInfo) -> Option<Peer> {
    let Ticket { round, resume } = info.ticket;
    if let Some(peer) = world.endpoints.conversation(info.peer, round) {
        return Some(peer);
    }
    if resume {
        return None;
    }
    if let Some(known) = world.endpoints.find(info.peer) {
        let is_live = world.endpoints.standing(known) != Standing::Gone;
        if is_live && joins(world, known, round) {
            return Some(known);
        }
        // The other end has never heard of a round that was dialled in vain, so it may be below that.
        let own = world.endpoints.round[known.row()];
        let session = world.endpoints.session(known);
        let is_spent = session.spent_round && (round == own || session.alias == Some(round));
        if is_spent || Some(round) <= session.met || is_live && round < own {
            return None;
        }
    }
    let address = [&[kind as u8, info.address.len() as u8], &info.address[..]].concat();
    Some(insert(world, info.peer, address.into(), round))
}

/// Takes a dial of another round for a live peer's, if it is the other end's opening of the same
/// conversation.
fn joins(world: &mut World, peer: Peer, round: u64) -> bool {
    let own = world.endpoints.round[peer.row()];
    let has_heard = world.endpoints.inbox[peer.row()].sequence != FIRST_COUNT;
    let session = world.endpoints.session(peer);
    let is_new = session.joined || Some(round) > session.met;
    // An end that has spoken on our link has named its other round first, if it had one.
    let has_crossed = is_blind(round.max(own)) && (round < own || !has_heard);
    if session.opened && session.alias.is_none() && has_crossed && is_new {
        let is_first = !session.joined;
        session.alias = Some(if is_first { own } else { round });
        if is_first {
            world.endpoints.round[peer.row()] = round;
            world.say(peer, Record::Alias { round: own });
        }
        return true;
    }
    let adopts = !session.joined && is_new && (round > own || !session.opened);
    if adopts {
        // Our own dials were of the old round.
        session.paths.iter_mut().for_each(|path| path.dialling = false);
        session.opened = false;
        world.endpoints.round[peer.row()] = round;
    }
    adopts
}

/// Takes the peer's word that it has dialled this conversation under another round too.
pub(crate) fn alias(world: &mut World, peer: Peer, round: u64) {
    if round != world.endpoints.round[peer.row()] {
        world.endpoints.session(peer).alias = Some(round);
    }
}

/// A dial that comes after a link has ended has not crossed that link's.
pub(crate) fn link_down(world: &mut World, link: LinkId) {
    let peer = world.queue_pairs.link(link).peer;
    if peer != Peer::NONE {
        world.endpoints.session(peer).opened = false;
    }
}
