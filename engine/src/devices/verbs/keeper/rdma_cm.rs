//! Connects a link's queue pairs through the RDMA connection manager, one id for each.
//!
//! The manager resolves the route, so it sets the service level, traffic class and partition. A
//! request counts only if it names a link whose hellos have been exchanged.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::MAX_QUEUES;

use super::handshake::Stage;
use super::librdmacm::{Channel, Event, Id, Offer};
use super::wire::Message;
use super::{Keeper, RDMA_CM, Session, Stop};
use crate::devices::verbs::connection::{Connection, LocalEnd};
use crate::devices::verbs::fabric::ffi::ibv_qp_attr_mask as Mask;
use crate::devices::verbs::fabric::ffi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use crate::devices::verbs::local::Local;
use crate::devices::verbs::work_id::Serial;

/// The tag of listeners and of the ids that they make. No serial has it.
const UNTAGGED: usize = usize::MAX;

/// The event channel, and a listener for each port that has needed one.
pub struct Manager {
    channel: Arc<Channel>,
    listeners: HashMap<u8, (SocketAddr, Id)>,
}

impl AsFd for Manager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn fault(error: impl std::fmt::Display) -> Fault {
    Fault::new(Cause::LinkFailed, format_args!("RDMA CM: {error}"))
}

impl Keeper {
    fn manager(&mut self) -> io::Result<&mut Manager> {
        let manager = match self.cm.take() {
            Some(manager) => manager,
            None => {
                let channel = Channel::new()?;
                self.port.watch(&channel, RDMA_CM, EventFlags::IN)?;
                Manager { channel, listeners: HashMap::new() }
            }
        };
        Ok(self.cm.insert(manager))
    }

    /// Listens on an allowed IP address of the path's port, and gives that address.
    pub(super) fn cm_address(&mut self, near: &LocalEnd) -> Result<SocketAddr, Fault> {
        let (local, mut addresses) = (self.local.clone(), Vec::from_iter(self.reach.addresses()));
        let (port, adapter) = (near.port(&local), near.context(&local).adapter.name());
        let manager = self.manager().map_err(fault)?;
        if let Some((address, _)) = manager.listeners.get(&near.path.near) {
            return Ok(*address);
        }
        addresses.sort_by_key(|&address| address != port.gid.ip());
        for address in addresses {
            let id = manager.channel.id(UNTAGGED).map_err(fault)?;
            if id.bind(SocketAddr::new(address, 0)).is_ok() && id.is_on(adapter, port.number) {
                let address = SocketAddr::new(address, id.listen().map_err(fault)?);
                manager.listeners.insert(near.path.near, (address, id));
                return Ok(address);
            }
        }
        Err(fault(format_args!("{adapter}:{} has no IP address that net.* allows", port.number)))
    }

    /// Starts to connect the dialler's queue pairs to the acceptor's listener.
    pub(super) fn resolve(
        &mut self,
        serial: Serial,
        session: &mut Session,
        to: SocketAddr,
    ) -> Result<(), Fault> {
        let connection = session.take_connection();
        let from = SocketAddr::new(self.cm_address(&connection.near)?.ip(), 0);
        let (millis, channel) = (self.resolve_millis(), &self.manager().map_err(fault)?.channel);
        for qp_index in 0..connection.queue_pairs.len() {
            let id = channel.id(serial.0 as usize * MAX_QUEUES + qp_index).map_err(fault)?;
            id.resolve_address(from, to, millis).map_err(fault)?;
            session.cm_ids.push(id);
        }
        session.stage = Stage::Resolving(connection, 0);
        Ok(())
    }

    fn resolve_millis(&self) -> i32 {
        (self.local.timeout / 2).as_millis().try_into().unwrap_or(i32::MAX)
    }

    pub(super) fn take_cm_events(&mut self) {
        while let Some(event) = self.cm.as_ref().and_then(|manager| manager.channel.next_event()) {
            match event {
                Event::Request(id, private_data) => self.requested(id, &private_data),
                Event::AddressResolved(tag)
                | Event::RouteResolved(tag)
                | Event::Response(tag)
                | Event::Failed(tag, _)
                    if tag != UNTAGGED =>
                {
                    let (serial, qp_index) = (Serial((tag / MAX_QUEUES) as u32), tag % MAX_QUEUES);
                    self.advance(serial, |keeper, session| {
                        keeper.step(serial, session, qp_index, event)
                    });
                }
                _ => {}
            }
        }
    }

    /// The dialler's next step for one queue pair.
    fn step(
        &mut self,
        serial: Serial,
        session: &mut Session,
        qp_index: usize,
        event: Event,
    ) -> Result<(), Stop> {
        let Stage::Resolving(connection, done) = &mut session.stage else { return Ok(()) };
        let id = &session.cm_ids[qp_index];
        match event {
            Event::AddressResolved(_) => id.resolve_route(self.resolve_millis()).map_err(fault)?,
            Event::RouteResolved(_) => {
                let private_data =
                    [&connection.info.name.to_le_bytes()[..], &[qp_index as u8]].concat();
                let offer = Offer {
                    private_data: &private_data,
                    ..offer(&self.local, connection, qp_index)
                };
                id.connect(&offer).map_err(fault)?;
            }
            Event::Response(_) => {
                move_lane(&self.local, connection, qp_index, id)
                    .and_then(|()| id.establish())
                    .map_err(fault)?;
                *done |= 1 << qp_index;
                if done.count_ones() as usize == connection.queue_pairs.len() {
                    self.hand_over(session);
                    session.wire.send(&Message::Ready);
                    self.ready(serial, session)?;
                }
            }
            Event::Failed(_, why) => return Err(fault(why).into()),
            Event::Request(..) | Event::Other => {}
        }
        Ok(())
    }

    /// The acceptor's one step for a queue pair.
    fn requested(&mut self, id: Id, private_data: &[u8]) {
        let Some((name, &[qp_index, ..])) = private_data.split_first_chunk() else { return };
        let (name, qp_index) = (u64::from_le_bytes(*name), usize::from(qp_index));
        let awaits = |session: &Session| match &session.stage {
            Stage::Resolving(connection, done) if !session.dialled => {
                connection.info.name == name
                    && qp_index < connection.queue_pairs.len()
                    && done >> qp_index & 1 == 0
            }
            _ => false,
        };
        let named = self.awaiting_cm.get(&name);
        let Some(&serial) = named.filter(|serial| self.sessions.get(*serial).is_some_and(awaits))
        else {
            return;
        };
        self.advance(serial, |keeper, session| {
            let Stage::Resolving(connection, done) = &mut session.stage else { return Ok(()) };
            move_lane(&keeper.local, connection, qp_index, &id).map_err(fault)?;
            let offer = offer(&keeper.local, connection, qp_index);
            *done |= 1 << qp_index;
            // The dialler may send as soon as its last request is answered.
            if done.count_ones() as usize == connection.queue_pairs.len() {
                keeper.hand_over(session);
            }
            id.accept(&offer).map_err(fault)?;
            session.cm_ids.push(id);
            Ok(())
        });
    }
}

fn offer(local: &Local, connection: &Connection, qp_index: usize) -> Offer<'static> {
    let context = connection.near.context(local);
    Offer {
        private_data: &[],
        queue_pair: connection.queue_pairs[qp_index].number(),
        shared_queue: context.shared.get(qp_index).is_some_and(Option::is_some),
        reads: connection.reads(qp_index),
        retry_count: context.settings.retry_count,
        rnr_retry: context.settings.rnr_retry,
    }
}

/// Readies a queue pair to send, with the manager's route and our own limits and timers.
fn move_lane(local: &Local, connection: &Connection, qp_index: usize, id: &Id) -> io::Result<()> {
    let settings = &connection.near.context(local).settings;
    for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
        let (mut attributes, mut mask) = id.attributes(state)?;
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
    Ok(())
}
