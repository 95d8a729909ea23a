//! Connects a link's queue pairs through RDMA CM, with one id for each.
//!
//! RDMA CM resolves the route, so it sets the service level, traffic class and partition. Anybody
//! on the fabric can send it a request, so one counts only if it quotes the random name of a link
//! whose hellos have been exchanged.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use tickwire_components::error::{Cause, Fault, FaultExt};
use tickwire_components::ids::MAX_QUEUES;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::librdmacm::{Channel, Event, Id, Parameters};
use super::setup::{Awaited, Role, Setup};
use super::{RDMA_CM, Service};
use crate::cm::ConnectionId;
use crate::devices::verbs::connection::{Connection, LocalEnd};
use crate::devices::verbs::fabric::ffi::ibv_qp_attr_mask as Mask;
use crate::devices::verbs::fabric::ffi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use crate::devices::verbs::local::Local;
use crate::trim::Trim;

/// The tag of listeners and of the ids that they make. No dialled id has it.
const UNTAGGED: usize = usize::MAX;

/// The private data of a request: which queue pair of which link it is for.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PrivateData {
    name: U64,
    /// The acceptor's id of the connection.
    id: U32,
    qp_index: u8,
}

/// One link's ids. Destroying an id disconnects it, so they are kept until the link ends.
struct LinkIds {
    /// What the acceptor knows the connection by.
    at_acceptor: ConnectionId,
    ids: Vec<Id>,
}

/// The event channel, and the ids that report on it.
pub struct RdmaCm {
    channel: Arc<Channel>,
    /// A listener for each of our ports that has needed one, by its place in our section.
    listeners: HashMap<u8, (SocketAddr, Id)>,
    links: HashMap<ConnectionId, LinkIds>,
}

impl RdmaCm {
    pub fn forget(&mut self, id: ConnectionId) {
        self.links.remove(&id);
        self.links.trim();
    }

    fn ids(&mut self, id: ConnectionId, at_acceptor: ConnectionId) -> &mut Vec<Id> {
        &mut self.links.entry(id).or_insert(LinkIds { at_acceptor, ids: Vec::new() }).ids
    }
}

impl AsFd for RdmaCm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn fault(error: impl std::fmt::Display) -> Fault {
    Fault::new(Cause::LinkFailed, format_args!("RDMA CM: {error}"))
}

impl Service {
    fn rdma_cm(&mut self) -> Result<&mut RdmaCm, Fault> {
        let rdma_cm = match self.rdma_cm.take() {
            Some(rdma_cm) => rdma_cm,
            None => {
                let channel = Channel::new().map_err(fault)?;
                self.port.watch(&channel, RDMA_CM, EventFlags::IN).map_err(fault)?;
                RdmaCm { channel, listeners: HashMap::new(), links: HashMap::new() }
            }
        };
        Ok(self.rdma_cm.insert(rdma_cm))
    }

    /// Listens on an allowed IP address of the path's port, and gives that address.
    pub(super) fn listen_for_rdma_cm(&mut self, near: &LocalEnd) -> Result<SocketAddr, Fault> {
        let local = self.local.clone();
        let (port, adapter) = (near.port(&local), near.context(&local).adapter.name());
        let mut addresses = Vec::from_iter(self.interfaces.addresses());
        let rdma_cm = self.rdma_cm()?;
        if let Some((address, _)) = rdma_cm.listeners.get(&near.path.near) {
            return Ok(*address);
        }
        // On RoCE the GID is the address. On InfiniBand only binding shows which port has one.
        addresses.sort_by_key(|&address| address != port.gid.ip());
        for address in addresses {
            let id = rdma_cm.channel.id(UNTAGGED).map_err(fault)?;
            if id.bind(SocketAddr::new(address, 0)).is_ok() && id.is_on(adapter, port.number) {
                let address = SocketAddr::new(address, id.listen().map_err(fault)?);
                rdma_cm.listeners.insert(near.path.near, (address, id));
                return Ok(address);
            }
        }
        Err(fault(format_args!("{adapter}:{} has no IP address that net.* allows", port.number)))
    }

    /// Starts to connect the dialler's queue pairs to the acceptor's listener.
    pub(super) fn resolve(
        &mut self,
        connection: &Connection,
        listener: SocketAddr,
        at_acceptor: ConnectionId,
    ) -> Result<(), Fault> {
        // The source address picks the port, and listening is how a port's address is found.
        let source = SocketAddr::new(self.listen_for_rdma_cm(&connection.near)?.ip(), 0);
        let millis = resolve_millis(&self.local);
        let rdma_cm = self.rdma_cm()?;
        for qp_index in 0..connection.queue_pairs.len() {
            let tag = connection.id.0 as usize * MAX_QUEUES + qp_index;
            let id = rdma_cm.channel.id(tag).map_err(fault)?;
            id.resolve_address(source, listener, millis).map_err(fault)?;
            rdma_cm.ids(connection.id, at_acceptor).push(id);
        }
        Ok(())
    }

    pub(super) fn take_rdma_cm_events(&mut self) {
        while let Some(event) = self.rdma_cm.as_ref().and_then(|cm| cm.channel.next_event()) {
            match event {
                Event::Request(id, private_data) => self.take_request(id, &private_data),
                Event::AddressResolved(tag)
                | Event::RouteResolved(tag)
                | Event::Response(tag)
                | Event::Failed(tag, _)
                    if tag != UNTAGGED =>
                {
                    let id = ConnectionId((tag / MAX_QUEUES) as u32);
                    self.advance(id, |service, setup| {
                        service.take_dial_event(setup, tag % MAX_QUEUES, event)
                    });
                }
                _ => {}
            }
        }
    }

    /// The dialler's next step for one queue pair.
    fn take_dial_event(
        &mut self,
        setup: &mut Setup,
        qp_index: usize,
        event: Event,
    ) -> Result<(), Fault> {
        let (local, connection) = (self.local.clone(), &setup.connection);
        let link = &self.rdma_cm()?.links[&connection.id];
        let id = &link.ids[qp_index];
        match event {
            Event::AddressResolved(_) => id.resolve_route(resolve_millis(&local)).map_err(fault),
            Event::RouteResolved(_) => {
                let private_data = PrivateData {
                    name: connection.info.name.into(),
                    id: link.at_acceptor.0.into(),
                    qp_index: qp_index as u8,
                };
                let parameters = parameters(&local, connection, qp_index);
                id.connect(&parameters, private_data.as_bytes()).map_err(fault)
            }
            Event::Response(_) => {
                connect_queue_pair(&local, setup, qp_index, id).map_err(fault)?;
                id.establish().map_err(fault)
            }
            Event::Failed(_, why) => Err(fault(why)),
            Event::Request(..) | Event::Other => Ok(()),
        }
    }

    /// The acceptor's one step for a queue pair. Dropping `request` rejects it.
    fn take_request(&mut self, request: Id, private_data: &[u8]) {
        // The kernel pads private data to the size of its packet's field.
        let Ok((data, _)) = PrivateData::read_from_prefix(private_data) else { return };
        let (id, qp_index) = (ConnectionId(data.id.get()), usize::from(data.qp_index));
        let is_expected = |setup: &Setup| {
            let Awaited::RdmaCm { connected } = setup.awaited else { return false };
            setup.role == Role::Acceptor
                && setup.connection.info.name == data.name.get()
                && qp_index < setup.connection.queue_pairs.len()
                && connected >> qp_index & 1 == 0
        };
        if self.setups.get(&id).is_some_and(is_expected) {
            self.advance(id, |service, setup| {
                connect_queue_pair(&service.local, setup, qp_index, &request).map_err(fault)?;
                let parameters = parameters(&service.local, &setup.connection, qp_index);
                request.accept(&parameters).map_err(fault)?;
                service.rdma_cm()?.ids(id, id).push(request);
                Ok(())
            });
        }
    }
}

/// The address and then the route are resolved, and both must fit in `peer.timeout`.
fn resolve_millis(local: &Local) -> i32 {
    (local.timeout / 2).as_millis().try_into().unwrap_or(i32::MAX)
}

fn parameters(local: &Local, connection: &Connection, qp_index: usize) -> Parameters {
    let context = connection.near.context(local);
    Parameters {
        queue_pair: connection.queue_pairs[qp_index].number(),
        shared_queue: context.shared.get(qp_index).is_some_and(Option::is_some),
        reads: connection.reads(qp_index),
        retry_count: context.settings.retry_count,
        rnr_retry: context.settings.rnr_retry,
    }
}

/// Readies a queue pair to send, with RDMA CM's route and our own limits and timers, and counts it.
fn connect_queue_pair(
    local: &Local,
    setup: &mut Setup,
    qp_index: usize,
    id: &Id,
) -> io::Result<()> {
    let connection = &setup.connection;
    let settings = &connection.near.context(local).settings;
    for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
        let (mut attributes, mut mask) = id.attributes(state)?;
        // The queue pair keeps the rights that it was made with, which may be fewer.
        mask.0 &= !Mask::IBV_QP_ACCESS_FLAGS.0;
        attributes.path_mtu = attributes.path_mtu.min(connection.mtu());
        attributes.max_rd_atomic = connection.reads(qp_index);
        attributes.max_dest_rd_atomic = connection.reads(qp_index);
        attributes.min_rnr_timer = settings.min_rnr_timer;
        attributes.timeout = settings.ack_timeout;
        attributes.retry_cnt = settings.retry_count;
        attributes.rnr_retry = settings.rnr_retry;
        connection.queue_pairs[qp_index].modify(attributes, mask)?;
    }
    if let Awaited::RdmaCm { connected } = &mut setup.awaited {
        *connected |= 1 << qp_index;
        if connected.count_ones() as usize == connection.queue_pairs.len() {
            setup.awaited = Awaited::Nothing;
        }
    }
    Ok(())
}
