//! Short accesses that a device makes within the call, with no queue and no tick.
//!
//! Each function does the whole access or nothing. One that does nothing leaves it to be posted,
//! which also finds out what is wrong with it.

use tickwire_components::envelope::{Context, Status, StatusExt, Tag};
use tickwire_components::ids::{Id, LinkId, Request};
use tickwire_components::memory::Payload;
use tickwire_components::remote::{RemoteKey, Verb};
use tickwire_components::tables::endpoints::EndpointState;
use tickwire_components::tables::requests::{Kind, Phase, Report};
use tickwire_components::window::{AllowExt, WindowKeyExt};

use super::initiator::Order;
use super::native;
use crate::device::{Device, RemoteAccess};
use crate::protocol::complete;
use crate::world::World;

/// Longer accesses are left to the ticks, so that posting stays quick.
const MAX_BYTES: usize = 16 << 10;

/// How many accesses complete within their calls between two ticks. The next is queued, so that a
/// caller who spins on a peer's word still ticks for whoever it is waiting for.
const PER_TICK: u32 = 255;

/// The device, link and address for an access of `len` bytes that nothing forbids or holds back.
#[inline]
fn way<'a, D: Device>(
    world: &World,
    devices: &'a mut [D],
    &Order { peer, window, offset, verb, .. }: &Order<'_>,
    len: usize,
) -> Option<(&'a mut dyn RemoteAccess, LinkId, RemoteKey)> {
    let key = &window.key;
    if world.endpoints.state_of(peer) != EndpointState::Connected
        || world.endpoints.identity[peer.row()] != key.owner()
        || key.allows().check(key.size(), verb, (offset, len)).is_err()
    {
        return None;
    }
    let session = world.endpoints.session[peer.row()].as_ref()?;
    let free = session.traffic.as_ref().is_none_or(|traffic| traffic.waiting.is_empty());
    let &link = session.connection.rails.first().filter(|_| free)?;
    let remote = native::remote_key(world, devices, link, key, (verb, len))?;
    let device = world.queue_pairs.link(link).device;
    Some((devices[usize::from(device.0)].remote_access()?, link, remote.at(offset)))
}

/// Makes a put that has no completion.
#[inline]
pub fn put<D: Device>(
    world: &mut World,
    devices: &mut [D],
    order: &Order<'_>,
    bytes: &[u8],
) -> bool {
    let done = way(world, devices, order, bytes.len())
        .is_some_and(|(device, link, remote)| device.put_now(link, remote, bytes));
    world.counters.window.native += u64::from(done);
    done
}

/// Makes an access and queues its completion, which takes the buffer.
#[inline]
pub fn access<D: Device>(
    world: &mut World,
    devices: &mut [D],
    order: &Order<'_>,
    buffer: &mut Payload,
    token: u64,
) -> Option<Request> {
    let (len, tick) = (buffer.len(), world.counters.ticks);
    let made = Some(world.windows.immediate).filter(|last| last.0 == tick).map_or(0, |last| last.1);
    if made == PER_TICK
        || !(1..=MAX_BYTES).contains(&len)
        || order.notification.is_some()
        || !world.requests.has_free_row()
    {
        return None;
    }
    let (device, link, remote) = way(world, devices, order, len)?;
    let done = match order.verb {
        Verb::Write => device.put_now(link, remote, buffer.bytes()?),
        verb => device.fetch_now(link, remote, verb, buffer.bytes_mut()?),
    };
    done.then(|| {
        world.windows.immediate = (tick, made + 1);
        world.counters.window.native += 1;
        let state = (Kind::Access, Phase::Moving, Report::Queue);
        let status = Status::new(order.peer, Context(0), Tag(0), len);
        let request = world.requests.insert(state, status, std::mem::take(buffer), token);
        complete::succeed(world, request.row());
        request
    })
}
