//! Meeting peers: dialling on first use, falling back from device to device, and admitting links.

use std::time::Duration;

use tickwire_components::error::{Cause, Error, Fault, FaultExt};
use tickwire_components::ids::{DeviceIndex, Id, Identity, LinkId, Peer};
use tickwire_components::link::{Closing, Dial, LinkInfo, PathId, Ticket};
use tickwire_components::tables::completion_queue::Notice;
use tickwire_components::tables::endpoints::EndpointState;
use tickwire_components::tables::queue_pairs::Admitted;
use tickwire_components::tables::session::Path;

use super::{admission, detour, failover, rounds, teardown};
use crate::device::Device;
use crate::world::World;
use tickwire_components::tables::timers::Timer;

/// The most paths to one peer that are dialled.
const MAX_PATHS: usize = 16;

/// A path that is down is dialled again after this long, and then ever less often.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);

/// The longest wait between dials of a rail that has failed.
const RAIL_BACKOFF: Duration = Duration::from_secs(2);

/// The longest wait between dials of a path that has never worked.
const CANDIDATE_BACKOFF: Duration = Duration::from_secs(60);

/// The peer for an address. It is the same one until it leaves.
pub fn introduce(world: &mut World, identity: Identity, address: Box<[u8]>) -> Peer {
    // A peer that came and went before it was asked for is still the one that was meant.
    let meant = |peer: &Peer| {
        world.endpoints.state_of(*peer) < EndpointState::Draining
            || !world.endpoints.named[peer.row()]
    };
    let known = world.endpoints.find(identity);
    let peer = known.filter(meant).unwrap_or_else(|| rounds::begin(world, identity, address));
    world.endpoints.named[peer.row()] = true;
    peer
}

/// Has the next tick dial a peer that is merely known. Fails if the peer is leaving or gone.
pub fn want(world: &mut World, peer: Peer) -> Result<(), Error> {
    match world.endpoints.state_of(peer) {
        EndpointState::Connected | EndpointState::Finished | EndpointState::Connecting => {}
        EndpointState::Known => {
            world.endpoints.state[peer.row()] = EndpointState::Connecting;
            world.work.dials.push(peer);
            world.work.slow_path = true;
        }
        EndpointState::Draining | EndpointState::Gone => return Err(world.endpoints.gone(peer)),
    }
    Ok(())
}

/// Dials every path of the next device that may reach the peer.
pub(crate) fn dial<D: Device>(world: &mut World, devices: &mut [D], peer: Peer) {
    if world.endpoints.state_of(peer) == EndpointState::Gone
        || world.endpoints.session(peer).connection.joined
    {
        return;
    }
    let next =
        world.endpoints.session(peer).connection.device.map_or(0, |tried| usize::from(tried.0) + 1);
    let mut reasons = Vec::new();
    for index in next..devices.len() {
        let kind = devices[index].kind();
        match find_paths(world, devices, peer, DeviceIndex(index as u8)) {
            Ok(()) => {
                let paths = world.endpoints.session(peer).connection.paths.clone();
                return paths.iter().for_each(|path| redial(world, devices, peer, path.id));
            }
            Err(_) if devices[index].attributes().is_loopback => {}
            Err(fault) => reasons.push(format!("{}: {fault}", kind.name)),
        }
    }
    let failed = world.endpoints.session(peer).connection.fault.take();
    teardown::fail(
        world,
        devices,
        peer,
        failed.unwrap_or_else(|| Fault::new(Cause::Unreachable, reasons.join("; "))),
    );
}

fn section<'w>(world: &'w World, peer: Peer, device: &impl Device) -> Option<&'w [u8]> {
    let own = device.attributes().is_loopback.then_some(&[][..]);
    own.or_else(|| world.endpoints.section(peer, device.kind()))
}

/// Makes `index` the peer's device, if it has a path to the peer.
fn find_paths<D: Device>(
    world: &mut World,
    devices: &mut [D],
    peer: Peer,
    index: DeviceIndex,
) -> Result<(), Fault> {
    let device = &devices[usize::from(index.0)];
    let lacking = || Fault::new(Cause::Unreachable, "the peer has not opened this device");
    let address = section(world, peer, device).ok_or_else(lacking)?;
    let paths = device.paths(world.endpoints.identity[peer.row()], address)?;
    if paths.is_empty() {
        return Err(Cause::Unreachable.into());
    }
    let session = world.endpoints.session(peer);
    session.connection.device = Some(index);
    session.connection.paths = paths.into_iter().take(MAX_PATHS).map(new_path).collect();
    Ok(())
}

fn new_path(id: PathId) -> Path {
    Path { id, dialling: false, failed: false, backoff: FIRST_BACKOFF }
}

/// Dials one path, unless it is up or being dialled.
pub(crate) fn redial<D: Device>(world: &mut World, devices: &mut [D], peer: Peer, path: PathId) {
    let session = world.endpoints.session(peer);
    let (Some(index), resume, rails) =
        (session.connection.device, session.connection.joined, session.connection.rails.clone())
    else {
        return;
    };
    if rails.iter().any(|&link| world.queue_pairs.link(link).path == path) {
        return;
    }
    let paths = &mut world.endpoints.session(peer).connection.paths;
    let Some(idle) = paths.iter_mut().find(|known| known.id == path && !known.dialling) else {
        return;
    };
    idle.dialling = true;
    if !resume {
        rounds::open(world, peer);
    }
    let device = &mut devices[usize::from(index.0)];
    let address = section(world, peer, device).unwrap_or_default();
    let ticket = Ticket { round: world.endpoints.round[peer.row()], resume };
    device.connect(Dial { peer: world.endpoints.identity[peer.row()], address, path, ticket });
    world.work.awake.insert(index);
}

/// Sets the timer for the next dial of a path.
pub(crate) fn redial_later(world: &mut World, peer: Peer, path: PathId) {
    if let Some(path) =
        world.endpoints.session(peer).connection.paths.iter_mut().find(|known| known.id == path)
    {
        world.timers.after(path.backoff, Timer::Redial(peer, path.id));
        path.backoff =
            (path.backoff * 2).min(if path.failed { RAIL_BACKOFF } else { CANDIDATE_BACKOFF });
    }
}

/// Tries the path again later, or the next device, or fails the peer.
pub(crate) fn dial_failed<D: Device>(
    world: &mut World,
    devices: &mut [D],
    (identity, path, ticket): (Identity, PathId, Ticket),
    fault: Fault,
) {
    world.endpoints.abandoned.remove(&(identity, ticket.round, path));
    let Some(peer) = world.endpoints.conversation(identity, ticket.round) else { return };
    let session = world.endpoints.session(peer);
    let Some(failed) =
        session.connection.paths.iter_mut().find(|known| known.id == path && known.dialling)
    else {
        return;
    };
    failed.dialling = false;
    tracing::debug!(?peer, ?path, %fault, "a dial failed");
    // An answer from the peer itself, or proof of its death, holds for every device.
    let conclusive = |fault: &Fault| {
        matches!(fault.cause(), Cause::WrongKey | Cause::WireVersion { .. } | Cause::Died)
    };
    let fault = session.connection.fault.take().filter(conclusive).unwrap_or(fault);
    if !session.connection.rails.is_empty() {
        redial_later(world, peer, path);
    } else if session.connection.paths.iter().any(|known| known.dialling) {
        session.connection.fault = Some(fault);
        redial_later(world, peer, path);
    } else if session.connection.joined || conclusive(&fault) {
        teardown::fail(world, devices, peer, fault);
    } else {
        let tried = session.connection.device.map(|index| devices[usize::from(index.0)].kind());
        session.connection.passed_over =
            session.connection.passed_over.take().or(tried.zip(Some(fault.clone())));
        session.connection.fault = Some(fault);
        dial(world, devices, peer);
    }
}

/// Makes a new link a rail of its peer, or closes it if its conversation is over.
pub(crate) fn link_up<D: Device>(
    world: &mut World,
    devices: &mut [D],
    link: LinkId,
    index: DeviceIndex,
    info: &LinkInfo,
) {
    let device = &mut devices[usize::from(index.0)];
    let owner = rounds::owner(world, device.kind(), info);
    let admitted = Admitted {
        peer: owner.unwrap_or(Peer::NONE),
        device: index,
        fragment_bytes: device.attributes().fragment_bytes,
        retains: info.replaceable && world.tuning.failover,
    };
    world.queue_pairs.insert(link, info, admitted);
    let Some(peer) = owner else {
        device.close(link, Closing::Abort);
        return world.work.awake.insert(index);
    };
    let frame_bytes = world.queue_pairs.link(link).frame_bytes;

    let session = world.endpoints.session(peer);
    if !std::mem::replace(&mut session.connection.joined, true) {
        (session.rounds.spent_round, session.connection.fault, session.connection.frame_bytes) =
            (true, None, frame_bytes);
        (session.eager.send_eager_limit, session.eager.receive_eager_limit) =
            (info.send_eager_limit, info.receive_eager_limit);
        if session.connection.device != Some(index)
            && find_paths(world, devices, peer, index).is_err()
        {
            let session = world.endpoints.session(peer);
            (session.connection.device, session.connection.paths) =
                (Some(index), Default::default());
        }
        rounds::first_link(world, peer);
        admission::set_eager_limit(world, peer);
        let state = &mut world.endpoints.state[peer.row()];
        if *state != EndpointState::Draining {
            *state = EndpointState::Connected;
        }
        world.counters.poll.peers_joined += 1;
        world.notify(peer, Notice::Joined);
        detour::check(world, devices, peer, index);
    }

    let session = world.endpoints.session(peer);
    session.connection.frame_bytes = session.connection.frame_bytes.min(frame_bytes);
    session.eager.receive_eager_limit =
        session.eager.receive_eager_limit.max(info.receive_eager_limit);
    let credits = info.queues.iter().map(|queue| queue.receive.credits).sum();
    session.admission.receive_credits = session.admission.receive_credits.max(credits);
    let position =
        session.connection.paths.iter().position(|known| known.id == info.path).unwrap_or_else(
            || {
                session.connection.paths.push(new_path(info.path));
                session.connection.paths.len() - 1
            },
        );
    if std::mem::replace(&mut session.connection.paths[position], new_path(info.path)).failed {
        world.notify(peer, Notice::RailUp);
    }
    failover::add(world, peer, link);
}
