//! Connects a link's lanes through the RDMA connection manager, one id for each.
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
use crate::devices::verbs::connection::{Connection, Near};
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
    pub(super) fn cm_address(&mut self, near: &Near) -> Result<SocketAddr, Fault> {
        let (local, mut addresses) = (self.local.clone(), Vec::from_iter(self.reach.addresses()));
        let (port, adapter) = (near.port(&local), near.site(&local).adapter.name());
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

    /// Starts to connect the dialler's lanes to the acceptor's listener.
    pub(super) fn resolve(
        &mut self,
        serial: Serial,
        session: &mut Session,
        to: SocketAddr,
    ) -> Result<(), Fault> {
        let connection = session.take_connection();
        let from = SocketAddr::new(self.cm_address(&connection.near)?.ip(), 0);
        let (millis, channel) = (self.resolve_millis(), &self.manager().map_err(fault)?.channel);
        for lane in 0..connection.lanes.len() {
            let id = channel.id(serial.0 as usize * MAX_QUEUES + lane).map_err(fault)?;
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
                    let (serial, lane) = (Serial((tag / MAX_QUEUES) as u32), tag % MAX_QUEUES);
                    self.advance(serial, |keeper, session| {
                        keeper.step(serial, session, lane, event)
                    });
                }
                _ => {}
            }
        }
    }

    /// The dialler's next step for one lane.
    fn step(
        &mut self,
        serial: Serial,
        session: &mut Session,
        lane: usize,
        event: Event,
    ) -> Result<(), Stop> {
        let Stage::Resolving(connection, done) = &mut session.stage else { return Ok(()) };
        let id = &session.cm_ids[lane];
        match event {
            Event::AddressResolved(_) => id.resolve_route(self.resolve_millis()).map_err(fault)?,
            Event::RouteResolved(_) => {
                let private_data =
                    [&connection.info.name.to_le_bytes()[..], &[lane as u8]].concat();
                let offer =
                    Offer { private_data: &private_data, ..offer(&self.local, connection, lane) };
                id.connect(&offer).map_err(fault)?;
            }
            Event::Response(_) => {
                move_lane(&self.local, connection, lane, id)
                    .and_then(|()| id.establish())
                    .map_err(fault)?;
                *done |= 1 << lane;
                if done.count_ones() as usize == connection.lanes.len() {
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

    /// The acceptor's one step for a lane.
    fn requested(&mut self, id: Id, private_data: &[u8]) {
        let Some((name, &[lane, ..])) = private_data.split_first_chunk() else { return };
        let (name, lane) = (u64::from_le_bytes(*name), usize::from(lane));
        let awaits = |session: &Session| match &session.stage {
            Stage::Resolving(connection, done) if !session.dialled => {
                connection.info.name == name
                    && lane < connection.lanes.len()
                    && done >> lane & 1 == 0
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
            move_lane(&keeper.local, connection, lane, &id).map_err(fault)?;
            let offer = offer(&keeper.local, connection, lane);
            *done |= 1 << lane;
            // The dialler may send as soon as its last request is answered.
            if done.count_ones() as usize == connection.lanes.len() {
                keeper.hand_over(session);
            }
            id.accept(&offer).map_err(fault)?;
            session.cm_ids.push(id);
            Ok(())
        });
    }
}

fn offer(local: &Local, connection: &Connection, lane: usize) -> Offer<'static> {
    let site = connection.near.site(local);
    Offer {
        private_data: &[],
        queue_pair: connection.lanes[lane].number(),
        shared_queue: site.shared.get(lane).is_some_and(Option::is_some),
        reads: connection.reads(lane),
        retry_count: site.settings.retry_count,
        rnr_retry: site.settings.rnr_retry,
    }
}

/// Readies a lane to send, with the manager's route and our own limits and timers.
fn move_lane(local: &Local, connection: &Connection, lane: usize, id: &Id) -> io::Result<()> {
    let settings = &connection.near.site(local).settings;
    for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
        let (mut attributes, mut mask) = id.attributes(state)?;
        mask.0 &= !Mask::IBV_QP_ACCESS_FLAGS.0;
        attributes.path_mtu = attributes.path_mtu.min(connection.mtu());
        attributes.max_rd_atomic = connection.reads(lane);
        attributes.max_dest_rd_atomic = connection.reads(lane);
        attributes.min_rnr_timer = settings.min_rnr_timer;
        attributes.timeout = settings.ack_timeout;
        attributes.retry_cnt = settings.retry_count;
        attributes.rnr_retry = settings.rnr_retry;
        connection.lanes[lane].modify(attributes, mask)?;
    }
    Ok(())
}
