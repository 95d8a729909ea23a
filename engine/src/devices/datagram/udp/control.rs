//! The sockets on which the housekeeping thread shakes hands and probes.

use std::fmt;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use tickwire_components::ids::Identity;
use tickwire_components::link::PathId;

use super::address::LocalAddress;
use super::datagram_limit;
use super::socket::Socket;
use crate::devices::datagram::ports::{Capacity, ControlPorts, Notice};

/// A peer's control socket, and the index of ours that reaches it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Remote {
    socket: usize,
    address: SocketAddr,
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// One socket for each of the engine's bindings.
pub struct ControlSockets {
    pub local: LocalAddress,
    pub sockets: Vec<Socket>,
    pub mtu: Option<usize>,
    /// What a data socket's buffers hold.
    pub buffer_bytes: usize,
    /// The socket that was read last. They take turns, so that a flood on one starves no other.
    pub turn: usize,
}

impl ControlPorts for ControlSockets {
    type Remote = Remote;
    const ADVICE: &'static str = "check net.include, and udp.ports against any firewall";

    fn locate(&self, peer: Identity, address: &[u8], path: PathId) -> Option<Remote> {
        let (socket, theirs) = self.local.ends(peer, address, path)?;
        Some(Remote { socket, address: theirs.control() })
    }

    fn capacity(&self, remote: &Remote) -> Capacity {
        let datagram_bytes = datagram_limit(&self.sockets[remote.socket], remote.address, self.mtu);
        Capacity { datagram_bytes, buffer_bytes: self.buffer_bytes }
    }

    fn send(&mut self, to: &Remote, message: &[u8]) {
        // The first call after a bounce fails with that bounce's error, whomever it is for.
        let send = || self.sockets[to.socket].send(message, to.address);
        let _ = send().or_else(|_| send());
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Notice<Remote>> {
        for _ in 0..self.sockets.len() {
            self.turn = (self.turn + 1) % self.sockets.len();
            let socket = &self.sockets[self.turn];
            let mut received = socket.receive_from(buffer);
            // As with sending, one call fails for a bounce, though a message may be waiting.
            if received.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                received = socket.receive_from(buffer);
            }
            // Messages go first: a peer that closes in good order says so before its port is gone.
            if let Ok((len, address)) = received {
                return Some(Notice::Message(Remote { socket: self.turn, address }, len));
            }
            while let Some((len, port_closed)) = socket.take_bounced(buffer) {
                // Other ICMP errors, such as an unreachable host, may pass, and so count as loss.
                if port_closed {
                    return Some(Notice::Bounced(len));
                }
            }
        }
        None
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.iter().map(Socket::as_fd).collect()
    }
}
