//! Bringing a message and its receive together, whichever came first.

use tickwire_components::envelope::{ANY_SOURCE, Status};
use tickwire_components::ids::{Id, Peer, Request};
use tickwire_components::memory::{BufferSource, Carried, Incoming, Payload};
use tickwire_components::tables::endpoints::Standing;
use tickwire_components::tables::requests::{Kind, Phase, Report};
use tickwire_components::tables::session::Assembly;
use tickwire_components::tables::unexpected::Body;
use tickwire_components::wire::Record;

use super::{Violation, admission, complete, receiver};
use crate::world::World;

/// The receive that a message has found.
#[derive(Clone, Copy)]
enum Found {
    /// One that has its buffer.
    Ready(usize),
    /// One that waits for the pool.
    Starved(usize),
    /// None.
    Nothing,
}

/// Counts messages that have begun to arrive.
#[inline(always)]
pub(crate) fn count(world: &mut World, status: &Status, messages: u8) -> Result<(), Violation> {
    let (messages, inbox) = (u64::from(messages), &mut world.endpoints.inbox[status.source.row()]);
    if inbox.assembling {
        return Err(Violation("a message inside another"));
    }
    let bytes = messages.wrapping_mul(status.len as u64);
    inbox.messages += messages;
    inbox.bytes = inbox.bytes.wrapping_add(bytes);
    world.counters.matching.messages += messages;
    world.counters.matching.bytes = world.counters.matching.bytes.wrapping_add(bytes);
    Ok(())
}

/// Delivers or keeps a whole eager message.
#[inline(never)]
pub(crate) fn eager(
    world: &mut World,
    pool: &mut dyn BufferSource,
    status: &Status,
    bytes: Incoming<'_>,
) -> Result<(), Violation> {
    let posted = world.posted.take(&world.requests, status);
    if let Some(row) = posted {
        let requests = world.requests.hot();
        let state = &mut requests.state[row];
        if state.kind == Kind::Receive && requests.payload[row].try_fill(bytes) {
            (state.marked, requests.status[row]) = (false, *status);
            complete::plainly(state, row as u32, &mut world.reports);
            return Ok(());
        }
    }
    eager_otherwise(world, pool, (posted, status), bytes)
}

/// The same, where no receive matches or the one that does is not plain.
#[inline(never)]
fn eager_otherwise(
    world: &mut World,
    pool: &mut dyn BufferSource,
    (posted, status): (Option<usize>, &Status),
    bytes: Incoming<'_>,
) -> Result<(), Violation> {
    let found = engage(world, pool, posted, status);
    if let Found::Ready(row) = found {
        fill(world, row, bytes);
        return Ok(());
    }
    let copy = bytes.try_to_vec().ok_or_else(|| lose(world, found))?;
    place(world, pool, found, *status, Body::Bytes(copy))
}

/// Memory for the payload of a message that must be kept.
fn space(world: &mut World, found: Found, len: usize) -> Result<Vec<u8>, Violation> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| lose(world, found))?;
    Ok(bytes)
}

/// Gives up on a message. A receive that it has matched fails with its peer, as if half filled.
#[cold]
fn lose(world: &mut World, found: Found) -> Violation {
    if let Found::Starved(row) = found {
        world.requests.state[row].phase = Phase::Assembling;
    }
    Violation::UNKEPT
}

/// Delivers or keeps a message that is not in a frame.
pub(crate) fn body(
    world: &mut World,
    pool: &mut dyn BufferSource,
    status: Status,
    body: Body,
) -> Result<(), Violation> {
    let found = find(world, pool, &status);
    place(world, pool, found, status, body)
}

/// Starts an eager message of several frames. If it has no receive yet, it is matched again once
/// whole; no later message of its sender can come between.
pub(crate) fn begin(
    world: &mut World,
    pool: &mut dyn BufferSource,
    status: Status,
) -> Result<(), Violation> {
    if status.len > world.endpoints.session(status.source).receive_eager_limit {
        return Err(Violation("an eager message over the limit"));
    }
    let found = find(world, pool, &status);
    let (receive, bytes) = match found {
        Found::Ready(row) => (Some(row), None),
        Found::Starved(row) => (Some(row), Some(space(world, found, status.len)?)),
        Found::Nothing => (None, Some(space(world, found, status.len)?)),
    };
    if let Some(row) = receive {
        world.requests.state[row].phase = Phase::Assembling;
    }
    world.endpoints.session(status.source).assembly =
        Some(Assembly { status, filled: 0, receive, bytes });
    world.endpoints.inbox[status.source.row()].assembling = true;
    Ok(())
}

/// Adds the next part of that message.
pub(crate) fn extend(
    world: &mut World,
    pool: &mut dyn BufferSource,
    peer: Peer,
    chunk: Incoming<'_>,
) -> Result<(), Violation> {
    let slot = &mut world.endpoints.session(peer).assembly;
    let fits = |assembly: &&mut Assembly| chunk.len() <= assembly.status.len - assembly.filled;
    let assembly = slot.as_mut().filter(fits).ok_or(Violation("a part of no message"))?;
    match (&mut assembly.bytes, assembly.receive) {
        (Some(bytes), _) => chunk.append_to(bytes),
        (None, Some(row)) => world.requests.payload[row].scatter(assembly.filled, chunk),
        (None, None) => {}
    }
    assembly.filled += chunk.len();
    let Some(Assembly { status, receive, bytes, .. }) =
        slot.take_if(|whole| whole.filled == whole.status.len)
    else {
        return Ok(());
    };
    world.endpoints.inbox[peer.row()].assembling = false;
    match (receive, bytes) {
        (Some(row), None) => complete::succeed(world, row),
        (Some(row), Some(bytes)) => {
            place(world, pool, Found::Starved(row), status, Body::Bytes(bytes))?
        }
        (None, bytes) => body(world, pool, status, Body::Bytes(bytes.unwrap_or_default()))?,
    }
    Ok(())
}

/// Gives a new receive the kept message that it matches. One that stays posted takes every such.
#[inline(never)]
pub(crate) fn kept(world: &mut World, posted: usize, mut message: u32) {
    let (pattern, kind) = (world.requests.pattern(posted), world.requests.state[posted].kind);
    loop {
        let status = world.unexpected.status(message);
        let row = bind(world, posted, &status);
        if kind == Kind::Receive {
            return hand_over(world, row, message);
        }
        world.unexpected.set_aside(message);
        starve(world, row, message);
        if kind != Kind::ReceiveMany {
            return;
        }
        let Some(next) = world.unexpected.find(&pattern) else { break };
        message = next;
    }
    if pattern.source != ANY_SOURCE
        && world.endpoints.standing(pattern.source) >= Standing::Draining
    {
        complete::fail_unposted(world, posted, world.endpoints.gone(pattern.source));
    } else {
        world.posted.push(posted);
    }
}

/// Serves the sized receives that wait for the pool, in order, as far as it has room.
pub(crate) fn feed_starved(world: &mut World, pool: &mut dyn BufferSource) {
    while let Some(&(row, message)) = world.work.starved.front() {
        if !give_buffer(world, pool, row) {
            return;
        }
        world.work.starved.pop_front();
        hand_over(world, row, message);
    }
}

/// Drops a peer's kept announcements, whose payloads will never be pulled, and returns their sends.
pub(crate) fn drop_announcements(world: &mut World, peer: Peer) -> Vec<Request> {
    if world.endpoints.inbox[peer.row()].unexpected == 0 {
        return Vec::new();
    }
    let table = &world.unexpected;
    let of_peer = table.listed().filter(|&message| table.status(message).source == peer);
    let announced: Vec<_> =
        of_peer.filter_map(|message| Some((message, table.send(message)?))).collect();
    announced.into_iter().map(|(message, send)| (remove(world, message), send).1).collect()
}

/// Takes a message out of the unexpected table.
pub(crate) fn remove(world: &mut World, message: u32) -> Body {
    let (status, body) = world.unexpected.remove(message);
    world.endpoints.inbox[status.source.row()].unexpected -= 1;
    world.work.chores |= !world.work.throttled.is_empty();
    body
}

fn find(world: &mut World, pool: &mut dyn BufferSource, status: &Status) -> Found {
    let posted = world.posted.take(&world.requests, status);
    engage(world, pool, posted, status)
}

/// Readies the receive that a message has matched, if there is one.
#[inline]
fn engage(
    world: &mut World,
    pool: &mut dyn BufferSource,
    posted: Option<usize>,
    status: &Status,
) -> Found {
    let Some(posted) = posted else { return Found::Nothing };
    let row = bind(world, posted, status);
    let plain = world.requests.state[row].kind == Kind::Receive;
    if plain || world.work.starved.is_empty() && give_buffer(world, pool, row) {
        Found::Ready(row)
    } else {
        Found::Starved(row)
    }
}

/// Records a match, and returns the row that takes the message. From here on, `mask` holds the
/// capacity of a sized receive.
#[inline(always)]
fn bind(world: &mut World, posted: usize, status: &Status) -> usize {
    let requests = &mut world.requests;
    let (capacity, kind) = (requests.status[posted].len, requests.state[posted].kind);
    let mut row = posted;
    if kind == Kind::ReceiveMany {
        let state = (Kind::OneOfMany, Phase::Starved, Report::Queue);
        row = requests.insert(state, *status, Payload::default(), requests.token[posted]).row();
        requests.related[row] = requests.id(posted).to_bits();
        requests.related[posted] += 1;
    }
    requests.state[row].marked = false;
    requests.status[row] = *status;
    if kind != Kind::Receive {
        requests.mask[row] = capacity as u64;
    }
    row
}

/// Returns whether the receive can go on. With no buffer, it drops its message and frees the sender.
fn give_buffer(world: &mut World, pool: &mut dyn BufferSource, row: usize) -> bool {
    // A receive that was given up while it waited needs no buffer.
    if !complete::is_owed(world, row) {
        return true;
    }
    let len = world.requests.status[row].len.min(world.requests.mask[row] as usize);
    match pool.take(len) {
        Some(buffer) => world.requests.payload[row] = buffer.into(),
        None => match pool.could_hold(len) {
            Ok(()) => return false,
            Err(error) => complete::early(world, row, error, Payload::default()),
        },
    }
    true
}

fn place(
    world: &mut World,
    pool: &dyn BufferSource,
    found: Found,
    status: Status,
    body: Body,
) -> Result<(), Violation> {
    let peer = status.source;
    match (found, body) {
        (Found::Ready(row), body) => start(world, row, body),
        (Found::Nothing, Body::Announced(send, _))
            if world.endpoints.standing(peer) == Standing::Draining =>
        {
            world.say(peer, Record::Declined { send: send.to_bits() });
        }
        (found, body) => {
            if !world.unexpected.make_room(&body, pool) {
                return Err(lose(world, found));
            }
            let has_payload = matches!(body, Body::Bytes(_));
            let message = world.unexpected.insert(status, body);
            world.endpoints.inbox[peer.row()].unexpected += 1;
            if let Found::Starved(row) = found {
                starve(world, row, message);
            } else {
                world.unexpected.list(message);
                world.counters.matching.unexpected += 1;
            }
            admission::kept_message(world, peer, has_payload);
        }
    }
    Ok(())
}

fn starve(world: &mut World, row: usize, message: u32) {
    world.requests.state[row].phase = Phase::Starved;
    world.work.starved.push_back((row, message));
    world.work.chores = true;
}

fn hand_over(world: &mut World, row: usize, message: u32) {
    let body = remove(world, message);
    start(world, row, body);
}

fn start(world: &mut World, row: usize, body: Body) {
    match body {
        Body::Bytes(bytes) => fill(world, row, bytes.as_slice().into()),
        Body::Announced(send, offer) => receiver::start(world, row, send, offer),
    }
}

#[inline(always)]
fn fill(world: &mut World, row: usize, bytes: Incoming<'_>) {
    world.requests.payload[row].scatter(0, bytes);
    complete::succeed(world, row);
}
