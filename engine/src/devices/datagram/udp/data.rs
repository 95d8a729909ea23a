//! The sockets that carry frames.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;
use tickwire_components::error::{Cause, Error, Fault, FaultExt};
use tickwire_components::ids::Identity;
use tickwire_components::link::{DeviceKind, PathId};
use tickwire_components::memory::fallible;
use zerocopy::IntoBytes;

use super::address::{LocalAddress, Section};
use super::datagram_limit;
use super::socket::{MAX_MESSAGES, Run, SLOT_BYTES, Socket};
use crate::devices::datagram::ports::{DataPorts, Sent};
use crate::devices::datagram::reliable::{Datagram, MAX_BURST, MAX_DATAGRAM_BYTES};
use crate::kinds;

/// The most datagrams that every kernel with GSO cuts from one message.
const MAX_SEGMENTS: usize = 64;

/// A single datagram up to this long is copied into one buffer, for the sake of a cheaper call.
const SHORT_BYTES: usize = 4096;

/// How much one call reads at most, going by the last message, so that it stays in the cache.
const BATCH_BYTES: usize = 256 * 1024;

/// A socket is looked at in every tick for this many sweeps after its last traffic.
const BUSY_SWEEPS: u8 = 8;

/// The most links that send through a connected socket of their own, which saves a tenth of a short
/// message's latency and costs a descriptor.
const MAX_CONNECTED: usize = 32;

/// One binding's socket.
pub struct Port {
    socket: Socket,
    megabits_per_second: u32,
    offload: bool,
    busy_sweeps: u8,
    /// How many messages the next call asks for. Asking for more than there are costs time.
    batch: usize,
}

impl Port {
    pub fn new(socket: Socket, megabits_per_second: u32, offload: bool) -> Self {
        let offload = offload && socket.offload();
        Self { socket, megabits_per_second, offload, busy_sweeps: 0, batch: 1 }
    }
}

/// A peer's data socket, and the index of our port that reaches it.
pub struct Destination {
    port: usize,
    address: SocketAddr,
    /// Only sends. Receivers know a link by its token, not by where its datagrams come from.
    connected: Option<(Socket, Arc<()>)>,
}

/// One port for each of the engine's bindings.
pub struct DataSockets {
    pub local: LocalAddress,
    ports: Vec<Port>,
    /// The port that is read first. They take turns, so that none is starved of slots.
    turn: usize,
    slots: Vec<u8>,
    /// Each connected socket holds a clone.
    connected: Arc<()>,
    /// The size of a connected socket's buffers. Nothing, if only the ports may be bound.
    connected_buffer_bytes: Option<usize>,
    description: Vec<String>,
    send_calls: u64,
    send_failures: u64,
    segmented_sends: u64,
}

impl DataSockets {
    pub fn new(
        local: LocalAddress,
        ports: Vec<Port>,
        description: Vec<String>,
        connected_buffer_bytes: Option<usize>,
    ) -> Result<Self, Error> {
        let slots = fallible::zeroed(MAX_MESSAGES * SLOT_BYTES, "arriving datagrams")?;
        let (send_calls, send_failures, segmented_sends) = (0, 0, 0);
        Ok(Self {
            local,
            ports,
            turn: 0,
            slots,
            connected: Arc::default(),
            connected_buffer_bytes,
            description,
            send_calls,
            send_failures,
            segmented_sends,
        })
    }

    fn connect(&self, port: usize, to: SocketAddr) -> Option<(Socket, Arc<()>)> {
        let allowed = Arc::strong_count(&self.connected) <= MAX_CONNECTED;
        let buffer_bytes = self.connected_buffer_bytes.filter(|_| allowed)?;
        let socket =
            Socket::bind(SocketAddr::new(self.ports[port].socket.address().ip(), 0)).ok()?;
        socket.set_buffers(buffer_bytes).ok()?;
        socket.connect(to).ok()?;
        Some((socket, self.connected.clone()))
    }

    fn send_batch(&mut self, to: &Destination, datagrams: &[Datagram<'_>]) -> io::Result<()> {
        let port = &mut self.ports[to.port];
        let parts =
            datagrams.iter().flat_map(|datagram| [datagram.header.as_bytes(), datagram.body]);
        let slices: ArrayVec<_, { 2 * MAX_BURST }> = parts.map(IoSlice::new).collect();
        let runs = runs(datagrams, port.offload);
        let (socket, to) = match &to.connected {
            Some((socket, _)) => (socket, None),
            None => (&port.socket, Some(to.address)),
        };
        let mut rest = &runs[..];
        while let Some(first) = rest.first() {
            self.send_calls += 1;
            let count = socket.send_runs(&slices, rest, to).inspect_err(|error| {
                // An interface that cannot compute checksums refuses to cut up runs.
                port.offload &=
                    first.segment_bytes.is_none() || error.raw_os_error() != Some(libc::EIO);
            })?;
            let segmented = rest[..count].iter().filter(|run| run.segment_bytes.is_some());
            self.segmented_sends += segmented.count() as u64;
            rest = &rest[count..];
        }
        Ok(())
    }
}

/// Groups datagrams into messages. With `offload`, one holds equally long datagrams, of which the
/// last may be shorter.
fn runs(datagrams: &[Datagram<'_>], offload: bool) -> ArrayVec<Run, MAX_BURST> {
    let (mut runs, mut start) = (ArrayVec::new(), 0);
    while let Some(first) = datagrams.get(start) {
        let segment = first.wire_bytes();
        let most = if offload { (MAX_DATAGRAM_BYTES / segment).min(MAX_SEGMENTS) } else { 1 };
        let fitting = &datagrams[start..datagrams.len().min(start + most)];
        let equal = fitting.iter().take_while(|next| next.wire_bytes() == segment).count();
        let count =
            equal + usize::from(fitting.get(equal).is_some_and(|next| next.wire_bytes() < segment));
        let segment_bytes = (count > 1).then_some(segment as u16);
        runs.push(Run { slices: 2 * start..2 * (start + count), segment_bytes });
        start += count;
    }
    runs
}

// SAFETY: the datagrams shown are in `slots`, which only `receive` writes, each slot once a call.
unsafe impl DataPorts for DataSockets {
    const KIND: DeviceKind = kinds::UDP;
    type Destination = Destination;

    fn address(&self) -> Vec<u8> {
        self.local.section.encode()
    }

    fn paths(&self, peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault> {
        let unreachable = |detail: &str| Fault::new(Cause::Unreachable, detail);
        let theirs =
            Section::decode(address).ok_or_else(|| unreachable("its udp address is corrupt"))?;
        let paths = self.local.paths(peer, &theirs);
        if paths.is_empty() {
            let [ours, theirs] = [&self.local.section, &theirs].map(|section| {
                section.bindings.iter().map(|binding| binding.network).collect::<Vec<_>>()
            });
            return Err(unreachable(&format!(
                "udp has no path from {ours:?} here to {theirs:?} there: check net.include and \
                 net.exclude"
            )));
        }
        Ok(paths)
    }

    fn destination(
        &mut self,
        peer: Identity,
        address: &[u8],
        path: PathId,
    ) -> Result<(Destination, u32), Fault> {
        let (port, theirs) = self.local.ends(peer, address, path).ok_or(Cause::Protocol)?;
        self.ports[port].busy_sweeps = BUSY_SWEEPS;
        let (address, connected) = (theirs.data(), self.connect(port, theirs.data()));
        Ok((Destination { port, address, connected }, self.ports[port].megabits_per_second))
    }

    fn send(&mut self, to: &Destination, datagrams: &[Datagram<'_>]) -> Sent {
        let port = &mut self.ports[to.port];
        port.busy_sweeps = BUSY_SWEEPS;
        let result = match datagrams {
            [single] if single.wire_bytes() <= SHORT_BYTES => {
                let mut bytes = ArrayVec::<u8, SHORT_BYTES>::new();
                for part in [single.header.as_bytes(), single.body] {
                    bytes.try_extend_from_slice(part).expect("the datagram is short");
                }
                self.send_calls += 1;
                match &to.connected {
                    Some((socket, _)) => socket.send_connected(&bytes),
                    None => port.socket.send(&bytes, to.address),
                }
            }
            _ => self.send_batch(to, datagrams),
        };
        // A full buffer or a missing route is loss like any other, which the link repairs.
        let Err(error) = result else { return Sent::Taken };
        self.send_failures += 1;
        match error.raw_os_error() {
            // Older kernels call a run of datagrams that are too long invalid.
            Some(libc::EMSGSIZE | libc::EINVAL) => {
                Sent::TooLong(datagram_limit(&self.ports[to.port].socket, to.address, None))
            }
            _ => Sent::Taken,
        }
    }

    fn receive(&mut self, sweep: bool, mut each: impl FnMut(&[u8])) -> bool {
        let (mut slots, mut more) = (&mut self.slots[..], false);
        self.turn = if self.turn + 1 < self.ports.len() { self.turn + 1 } else { 0 };
        let (last, first) = self.ports.split_at_mut(self.turn);
        for port in first.iter_mut().chain(last).filter(|port| sweep || port.busy_sweeps > 0) {
            port.busy_sweeps = port.busy_sweeps.saturating_sub(sweep.into());
            // A sweep asks for several, so that a single arrival still shows the socket to be
            // empty.
            let wanted = if sweep { port.batch.max(4) } else { port.batch };
            let wanted = wanted.min(slots.len() / SLOT_BYTES);
            let mut lengths = ArrayVec::new();
            match wanted {
                1 => lengths.extend(port.socket.receive_run(&mut slots[..SLOT_BYTES])),
                _ => port.socket.receive_runs(&mut slots[..wanted * SLOT_BYTES], &mut lengths),
            }
            // A socket that was left no slot counts as not empty too.
            more |= lengths.len() == wanted;
            port.batch = 1;
            for &len in &lengths {
                let slot = slots.split_off_mut(..SLOT_BYTES).expect("the message is in a slot");
                each(&slot[..len]);
                port.batch = (4 * lengths.len()).min(BATCH_BYTES / len.max(1));
                port.busy_sweeps = BUSY_SWEEPS;
            }
        }
        more
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().map(|port| port.socket.as_fd())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("send_calls", self.send_calls),
            ("send_failures", self.send_failures),
            ("segmented_sends", self.segmented_sends),
        ]
    }

    fn describe(&self) -> Vec<String> {
        self.description.clone()
    }
}
