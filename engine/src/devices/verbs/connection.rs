//! Makes and connects the queue pairs of one link, on the housekeeping thread.
//!
//! A link has one RC queue pair for each size class that either end has, and a last one for remote
//! operations, so that these never wait behind a frame whose receiver is not ready.

use std::io;

use bumpalo::Bump;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::MAX_QUEUES;
use tickwire_components::link::LinkInfo;
use tickwire_components::remote::{Atomics, Capabilities, Domain};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::address::{Path, Section};
use super::budget::{CompletionBudget, Reservation};
use super::fabric::ffi::{self, ibv_qp_attr_mask as Mask, ibv_qp_state};
use super::fabric::{Access, Capacity, ChosenPort, Gid, GidKind, Mtu, QueuePair};
use super::local::{DeviceContext, Local};
use super::receive::OwnBuffers;
use super::sizes::FAST_PATH;
use super::window_guard::BusyFlags;
use super::work_id::Serial;
use crate::config::sections::verbs::{Connector, VerbsSettings};
use crate::handshake::Hello;
use crate::key::random;

/// What each end's hello says about its port, as it is now.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Endpoint {
    first_packet: U32,
    max_message: U32,
    megabits_per_second: U32,
    lid: U16,
    mtu: u8,
    reads: u8,
    atomics: u8,
    domain: u8,
    global_header: u8,
    /// The speaker would connect by RDMA CM. The dialler's wish counts.
    rdma_cm: u8,
}

impl Endpoint {
    pub fn wants_rdma_cm(&self) -> bool {
        self.rdma_cm != 0
    }
}

/// Our end of a path.
#[derive(Clone, Copy)]
pub struct LocalEnd {
    pub path: Path,
    pub endpoint: Endpoint,
    pub service_level: u8,
    gid_index: u8,
    path_bits: u8,
}

impl LocalEnd {
    /// Looks at the path's port afresh, since it may have gone down or been renumbered.
    pub fn new(local: &Local, path: Path) -> Result<Self, Fault> {
        let port = local.ports.get(usize::from(path.near)).ok_or(Cause::Protocol)?;
        let context = &local.contexts[port.adapter];
        let state = context.adapter.port(port.number);
        let state = state.map_err(|error| context.fault("querying a port", &error))?;
        // An address moves in the GID table when its interface goes down and up.
        let unmoved = context.adapter.gid(port.number, port.gid_index) == Some(port.gid);
        let moved = || state.gids.iter().find(|found| found.1 == port.gid).map(|found| found.0);
        let gid_index = unmoved.then_some(port.gid_index).or_else(moved).filter(|_| state.active);
        let gid_index = gid_index.ok_or_else(|| port_down(context, port))?;
        let path_bits = path.variant & ((1 << state.lid_bits) - 1);
        let limits = context.adapter.limits();
        let endpoint = Endpoint {
            first_packet: (u32::from_le_bytes(random()) >> 8).into(),
            max_message: state.max_message.into(),
            megabits_per_second: state.megabits_per_second.into(),
            lid: (state.lid | u16::from(path_bits)).into(),
            mtu: state.mtu.min(port.mtu).code(),
            reads: limits.reads.min(context.settings.max_reads),
            atomics: limits.atomics as u8,
            domain: port.adapter as u8,
            global_header: (state.needs_global_header || port.gid.kind != GidKind::InfiniBand)
                .into(),
            rdma_cm: (context.settings.connect == Connector::RdmaCm).into(),
        };
        let levels = &context.settings.service_levels;
        let service_level = levels[usize::from(path.variant) % levels.len()];
        Ok(Self { path, endpoint, service_level, gid_index, path_bits })
    }

    pub fn port<'a>(&self, local: &'a Local) -> &'a ChosenPort {
        &local.ports[usize::from(self.path.near)]
    }

    pub fn context<'a>(&self, local: &'a Local) -> &'a DeviceContext {
        &local.contexts[self.port(local).adapter]
    }
}

/// The fault for a port that carries no traffic.
pub fn port_down(context: &DeviceContext, port: &ChosenPort) -> Fault {
    let name = context.adapter.name();
    Fault::new(Cause::LinkFailed, format_args!("port {name}:{} is down", port.number))
}

/// The queue pairs of a link, with their receive buffers posted.
pub struct Connection {
    pub serial: Serial,
    pub queue_pairs: Vec<QueuePair>,
    /// For each of our size classes, the link's own buffers if it is not shared.
    pub own: Vec<Option<OwnBuffers>>,
    pub flags: BusyFlags,
    pub reservation: Reservation,
    pub near: LocalEnd,
    far: Endpoint,
    far_gid: Gid,
    pub info: LinkInfo,
}

impl Connection {
    /// Makes the queue pairs, in the initial state, for the peer that sent `hello`.
    pub fn new(
        local: &Local,
        budget: &mut CompletionBudget,
        serial: Serial,
        near: LocalEnd,
        hello: &Hello,
    ) -> Result<Self, Fault> {
        let (port, context) = (near.port(local), near.context(local));
        let (far, _) = Endpoint::read_from_prefix(&hello.extra).map_err(|_| Cause::Protocol)?;
        let section = Section::decode(&hello.address).ok_or(Cause::Protocol)?;
        let far_gid = section.ports.get(usize::from(near.path.far)).ok_or(Cause::Protocol)?.gid;
        let first_class = hello.queues.get(FAST_PATH + 1).ok_or(Cause::Protocol)?;
        let ring_fits = hello.queues[FAST_PATH].frame_bytes <= super::ring::MAX_FRAME_BYTES;
        if first_class.credits == 0 || !ring_fits || Mtu::from_code(far.mtu).is_none() {
            return Err(Cause::Protocol.into());
        }
        let info = link_info(context, &near.endpoint, &far, hello);

        // The fast path needs no queue pair, which leaves one for remote operations.
        let count = info.queues.len();
        let reservation = budget.reserve(context, context.sizes.link_completions(count));
        let reservation = reservation.map_err(|error| context.fault("making a CQ", &error))?;
        let (mut queue_pairs, mut own, scratch) = (Vec::new(), Vec::new(), Bump::new());
        for qp_index in 0..count {
            let class = context.sizes.classes.get(qp_index);
            let capacity = Capacity {
                sends: context.sizes.send_depth,
                receives: class.map_or(0, |class| class.per_peer),
                inline: if qp_index + 1 < count {
                    context.settings.inline_size.bytes() as u32
                } else {
                    0
                },
            };
            let shared = context.shared.get(qp_index).and_then(Option::as_ref);
            let made =
                QueuePair::new(ffi::ibv_qp_type::IBV_QPT_RC, reservation.queue(), shared, capacity)
                    .and_then(|made| {
                        initialise(&made, port, context, qp_index + 1 == count).map(|()| made)
                    })
                    .map_err(|error| context.fault("making a queue pair", &error))?;
            if let Some(class) = class {
                let buffers =
                    || OwnBuffers::new(context, class, &made, serial, qp_index as u8, &scratch);
                own.push(shared.is_none().then(buffers).transpose()?);
            }
            queue_pairs.push(made);
        }
        let flags = BusyFlags::new(context);
        let flags = flags.map_err(|error| context.registration_fault(BusyFlags::BYTES, &error))?;
        Ok(Self { serial, queue_pairs, own, flags, reservation, near, far, far_gid, info })
    }

    /// The longest chunk of a remote operation.
    pub fn max_message(&self) -> u32 {
        self.near.endpoint.max_message.get().min(self.far.max_message.get()).max(4096)
    }

    /// How many reads may be under way on a queue pair, in each direction.
    pub fn reads(&self, qp_index: usize) -> u8 {
        let reads = self.near.endpoint.reads.min(self.far.reads);
        if qp_index + 1 == self.queue_pairs.len() { reads } else { reads.min(1) }
    }

    /// The most bytes that one packet carries.
    pub fn packet_bytes(&self) -> u32 {
        128 << self.mtu()
    }

    /// The smaller MTU of the two ends.
    pub fn mtu(&self) -> ffi::ibv_mtu {
        self.near.endpoint.mtu.min(self.far.mtu).into()
    }

    /// The queue pairs' numbers, for the peer.
    pub fn numbers(&self) -> [U32; MAX_QUEUES] {
        std::array::from_fn(|qp_index| {
            self.queue_pairs.get(qp_index).map_or(0, QueuePair::number).into()
        })
    }

    /// Connects each queue pair to the peer's queue pair with that number, and readies it to send.
    pub fn connect(&self, local: &Local, numbers: &[U32; MAX_QUEUES]) -> Result<(), Fault> {
        let VerbsSettings { ack_timeout, retry_count, .. } = self.near.context(local).settings;
        for (qp_index, (queue_pair, number)) in self.queue_pairs.iter().zip(numbers).enumerate() {
            let limits = SendLimits { reads: self.reads(qp_index), ack_timeout, retry_count };
            self.connect_one(local, queue_pair, number.get(), limits)?;
        }
        Ok(())
    }

    /// Connects any queue pair along the link's path.
    pub fn connect_one(
        &self,
        local: &Local,
        queue_pair: &QueuePair,
        number: u32,
        limits: SendLimits,
    ) -> Result<(), Fault> {
        let (port, context) = (self.near.port(local), self.near.context(local));
        let (near, far, settings) = (&self.near.endpoint, &self.far, &context.settings);
        let address = ffi::ibv_ah_attr {
            grh: ffi::ibv_global_route {
                dgid: ffi::ibv_gid { raw: self.far_gid.raw },
                flow_label: 0,
                sgid_index: self.near.gid_index,
                hop_limit: 64,
                traffic_class: settings.traffic_class,
            },
            dlid: far.lid.get(),
            sl: self.near.service_level,
            src_path_bits: self.near.path_bits,
            static_rate: 0,
            is_global: (near.global_header | far.global_header != 0).into(),
            port_num: port.number,
        };
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        let attributes = |qp_state| ffi::ibv_qp_attr {
            qp_state,
            ah_attr: address,
            path_mtu: self.mtu(),
            dest_qp_num: number,
            rq_psn: far.first_packet.get(),
            max_dest_rd_atomic: limits.reads,
            min_rnr_timer: settings.min_rnr_timer,
            sq_psn: near.first_packet.get(),
            timeout: limits.ack_timeout,
            retry_cnt: limits.retry_count,
            rnr_retry: settings.rnr_retry,
            max_rd_atomic: limits.reads,
            ..Default::default()
        };
        queue_pair
            .modify(attributes(ibv_qp_state::IBV_QPS_RTR), to_receive)
            .and_then(|()| queue_pair.modify(attributes(ibv_qp_state::IBV_QPS_RTS), to_send))
            .map_err(|error| context.fault(&format!("connecting to {}", self.far_gid), &error))
    }

    /// The fault for a path that carries no packet.
    pub fn no_answer(&self, local: &Local) -> Fault {
        let (port, adapter) = (self.near.port(local), self.near.context(local).adapter.name());
        let why = format!(
            "{adapter}:{} ({}) gets no answer from {}: check the fabric, or choose other ports \
             with verbs.include",
            port.number, port.gid, self.far_gid
        );
        Fault::new(Cause::LinkFailed, why)
    }
}

/// How much a queue pair does at once, and how long it keeps trying.
#[derive(Clone, Copy)]
pub struct SendLimits {
    pub reads: u8,
    pub ack_timeout: u8,
    pub retry_count: u8,
}

/// Takes a new queue pair to the initial state. Only a `remote` one serves reads and atomics.
pub fn initialise(
    queue_pair: &QueuePair,
    port: &ChosenPort,
    context: &DeviceContext,
    remote: bool,
) -> io::Result<()> {
    // Every queue pair takes writes: those of the fast path, and the empty ones that flush it.
    let mut access = Access::IBV_ACCESS_REMOTE_WRITE;
    if remote {
        access |= Access::IBV_ACCESS_REMOTE_READ;
        if context.adapter.limits().atomics != Atomics::None {
            access |= Access::IBV_ACCESS_REMOTE_ATOMIC;
        }
    }
    let attributes = ffi::ibv_qp_attr {
        qp_state: ibv_qp_state::IBV_QPS_INIT,
        pkey_index: port.partition_index,
        port_num: port.number,
        qp_access_flags: access.0,
        ..Default::default()
    };
    queue_pair
        .modify(attributes, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS)
}

fn link_info(context: &DeviceContext, near: &Endpoint, far: &Endpoint, hello: &Hello) -> LinkInfo {
    let mut link = hello.link(&context.sizes.offer(), context.settings.eager_limit.bytes());
    link.queues[FAST_PATH].gated = true;
    let read = near.reads.min(far.reads) > 0;
    let atomics = [Atomics::Domain, Atomics::Global].into_iter().find(|&atomics| {
        read && atomics as u8 == far.atomics && near.atomics != Atomics::None as u8
    });
    let atomics = atomics.unwrap_or_default();
    LinkInfo {
        remote: Capabilities { read, write: true, atomics, costly_registration: true },
        local_domain: Domain(near.domain),
        remote_domain: Domain(far.domain),
        replaceable: true,
        megabits_per_second: near.megabits_per_second.get().min(far.megabits_per_second.get()),
        ..link
    }
}
