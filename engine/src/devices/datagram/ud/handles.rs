//! Address handles, which an adapter needs for each destination of a datagram.

use std::fmt;
use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use hashbrown::HashMap;

use crate::devices::verbs::fabric::{Adapter, ChosenPort, GidKind, ffi};

/// The most handles that are kept. Past it they are all made anew, as they are needed.
const MAX_HANDLES: usize = 65_536;

/// Making a handle on RoCE waits for the neighbour's answer. After a failure, the next attempt
/// waits this many times as long as that one took.
const BACK_OFF_FACTOR: u32 = 8;

/// Another port on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemotePort {
    /// Zero on RoCE.
    pub lid: u16,
    /// Zero for the sender of an InfiniBand packet with no global header.
    pub gid: [u8; 16],
}

impl fmt::Display for RemotePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lid {
            0 => Ipv6Addr::from(self.gid).to_canonical().fmt(f),
            lid => write!(f, "LID {lid}"),
        }
    }
}

/// An address handle.
pub struct Handle {
    raw: NonNull<ffi::ibv_ah>,
    _adapter: Arc<Adapter>,
}

// SAFETY: libibverbs' calls are thread-safe, and a handle never changes.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// For a work request, which must complete before this is dropped.
    pub fn raw(&self) -> *mut ffi::ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is destroyed this once, and work requests that name it keep it alive.
        unsafe { ffi::ibv_destroy_ah(self.raw()) };
    }
}

/// One of our ports, with what the paths from it have in common.
#[derive(Clone)]
pub struct LocalPort {
    pub adapter: Arc<Adapter>,
    pub port: ChosenPort,
    pub service_level: u8,
    pub traffic_class: u8,
    /// Counts the adapter's events. After one, such as a change of address, handles may be stale.
    pub events: Arc<AtomicU32>,
}

impl LocalPort {
    fn handle(&self, remote_port: &RemotePort) -> Option<Handle> {
        let port = &self.port;
        let mut attributes = ffi::ibv_ah_attr {
            dlid: remote_port.lid,
            sl: self.service_level,
            port_num: port.number,
            ..Default::default()
        };
        if port.gid.kind != GidKind::InfiniBand || port.state.needs_global_header {
            attributes.is_global = 1;
            attributes.grh = ffi::ibv_global_route {
                dgid: ffi::ibv_gid { raw: remote_port.gid },
                flow_label: 0,
                sgid_index: self.gid_index()?,
                hop_limit: 64,
                traffic_class: self.traffic_class,
            };
        }
        // SAFETY: the domain outlives the handle.
        let raw = unsafe { ffi::ibv_create_ah(self.adapter.domain(), &mut attributes) };
        Some(Handle { raw: NonNull::new(raw)?, _adapter: self.adapter.clone() })
    }

    /// Where our address is in the port's table now.
    fn gid_index(&self) -> Option<u8> {
        let ChosenPort { number, gid, gid_index, .. } = self.port;
        if self.adapter.gid(number, gid_index) == Some(gid) {
            return Some(gid_index);
        }
        let table = self.adapter.port(number).ok()?.gids;
        table.into_iter().find(|(_, found)| *found == gid).map(|(index, _)| index)
    }
}

/// The handles of one port.
pub struct Handles {
    pub local_port: LocalPort,
    events_seen: u32,
    /// A handle, or when to try again to make one.
    known: HashMap<RemotePort, Result<Arc<Handle>, Instant>>,
}

impl Handles {
    pub fn new(local_port: LocalPort) -> Self {
        Self { local_port, events_seen: 0, known: HashMap::new() }
    }

    /// The handle for a remote port, unless there is no way to it just now.
    pub fn get(&mut self, remote_port: &RemotePort) -> Option<Arc<Handle>> {
        let events = self.local_port.events.load(Ordering::Relaxed);
        if events != self.events_seen || self.known.len() > MAX_HANDLES {
            self.events_seen = events;
            self.known.clear();
        }
        match self.known.get(remote_port) {
            Some(Ok(handle)) => return Some(handle.clone()),
            Some(Err(retry)) if Instant::now() < *retry => return None,
            _ => {}
        }
        let start = Instant::now();
        let handle = self.local_port.handle(remote_port).map(Arc::new);
        self.known.insert(
            *remote_port,
            handle.clone().ok_or_else(|| start + start.elapsed() * BACK_OFF_FACTOR),
        );
        handle
    }
}
