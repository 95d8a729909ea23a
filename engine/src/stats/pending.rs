//! What each unfinished operation waits for, to explain a hang.

use std::fmt;

use tickwire_components::envelope::{ANY_SOURCE, Status};
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::tables::endpoints::Admission;
use tickwire_components::tables::requests::{Kind, Phase, Report, Uses};
use tickwire_systems::world::World;

/// How many kept messages are listed. The rest are counted.
const UNEXPECTED_LISTED: usize = 100;

/// An operation that has not completed, or a message that no receive has taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pending {
    /// The operation and its token, if it has a completion to come.
    pub request: Option<(Request, u64)>,
    /// Its peer, unless it takes any.
    pub peer: Option<Peer>,
    /// What it is, in words.
    pub what: String,
    /// What it waits for, in words.
    pub waits_for: &'static str,
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((request, token)) = self.request {
            write!(f, "{request:?}, token {token}: ")?;
        }
        write!(f, "{} waits for {}", self.what, self.waits_for)
    }
}

/// Every unfinished operation, and then the oldest messages that wait for a receive.
pub(crate) fn pending(world: &World) -> Vec<Pending> {
    let mut pending: Vec<_> =
        world.requests.unfinished().filter_map(|row| operation(world, row)).collect();
    let kept =
        |peer, what| Pending { request: None, peer, what, waits_for: "a receive that matches it" };
    let mut messages = world.unexpected.listed().map(|row| world.unexpected.status(row));
    pending.extend(messages.by_ref().take(UNEXPECTED_LISTED).map(|status| {
        kept(
            Some(status.source),
            format!(
                "a message of {} from {}",
                describe(&status),
                world.endpoints.name(status.source)
            ),
        )
    }));
    let rest = messages.count();
    pending.extend((rest > 0).then(|| kept(None, format!("each of {rest} more messages"))));
    pending
}

fn describe(status: &Status) -> String {
    format!("{} bytes with tag {} in context {}", status.len, status.tag.0, status.context.0)
}

fn operation(world: &World, row: usize) -> Option<Pending> {
    let (state, status) = (world.requests.state[row], world.requests.status[row]);
    if state.phase == Phase::Withdrawn {
        return None;
    }
    let peer = Some(status.source).filter(|&peer| peer != ANY_SOURCE);
    let whom = peer.map_or("any peer".into(), |peer| world.endpoints.name(peer));
    let what = match state.kind {
        kind if kind.is_send() => format!("a send of {} to {whom}", describe(&status)),
        Kind::Access => format!("an access to {} bytes of a window of {whom}", status.len),
        Kind::CloseWindow => "the closing of a window".into(),
        Kind::Claim => format!("a claimed message of {} from {whom}", describe(&status)),
        _ if state.phase == Phase::Posted && state.uses.contains(Uses::MASK) => {
            format!(
                "a receive of {} under mask {:#x} from {whom}",
                describe(&status),
                world.requests.mask[row]
            )
        }
        Kind::Receive | Kind::ReceiveSized | Kind::ReceiveMany | Kind::OneOfMany => {
            format!("a receive of {} from {whom}", describe(&status))
        }
        kind => format!("a {} for {whom}", format!("{kind:?}").to_lowercase()),
    };
    let request = (state.report == Report::Queue)
        .then(|| (world.requests.id(row), world.requests.token[row]));
    Some(Pending { request, peer, what, waits_for: waits_for(world, row, peer) })
}

fn waits_for(world: &World, row: usize, peer: Option<Peer>) -> &'static str {
    let state = world.requests.state[row];
    let session = peer.and_then(|peer| world.endpoints.session_of(peer));
    let stalled = || peer.is_some_and(|peer| world.endpoints.stalled[peer.row()]);
    let connected = peer.is_none_or(|peer| !world.endpoints.slots.contains(peer))
        || session.is_some_and(|session| !session.connection.rails.is_empty());
    let paused =
        session.is_some_and(|session| session.admission.admitted.level >= Admission::Nothing);
    match (state.kind, state.phase) {
        (Kind::Claim, _) => "`recv_claimed`",
        (Kind::CloseWindow, _) => {
            "peers to tick until their accesses to it have ended, or to leave"
        }
        (Kind::Access, _) if connected => {
            "the accesses before a fence, its device, or the peer to tick"
        }
        (_, Phase::Starved) => {
            "a pool buffer to be dropped: the pool is at `pool.max`, or out of memory"
        }
        (Kind::ReceiveMany, _) if world.streams.is_behind(row) => {
            "its completions to be taken: it holds further messages back until then"
        }
        (_, Phase::Ending) => "the messages that it has matched",
        _ if session.is_some_and(|session| !session.connection.closing.is_empty())
            && !connected =>
        {
            "the link to the peer to close"
        }
        _ if !connected => "the connection to the peer",
        (_, Phase::Posted) => "a message that matches it",
        (_, Phase::Queued | Phase::Prepared) if paused => {
            "the peer to receive some of the messages that it keeps, which are at its `unexpected.max_envelopes`"
        }
        (_, Phase::Queued | Phase::Prepared | Phase::Sending) if stalled() => {
            "credits or room, which come when the peer ticks"
        }
        (_, Phase::Queued | Phase::Prepared | Phase::Sending) => "this engine to tick",
        (_, Phase::Announced) => "the peer to post a receive that matches it, and tick",
        (_, Phase::Assembling | Phase::Moving | Phase::Inheriting) => {
            "the rest of its data, which may need the peer to tick"
        }
        (Kind::Flush | Kind::Disconnect, _) => {
            "the peer to tick, and to receive the sends that were announced before it"
        }
        _ => "the peer's answer",
    }
}
