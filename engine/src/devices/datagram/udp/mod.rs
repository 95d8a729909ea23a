//! The `udp` device: two sockets on each usable address, one for frames and one for control.

pub(crate) mod address;
mod control;
mod data;
mod socket;
#[cfg(all(test, not(loom)))]
mod tests;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use tickwire_systems::device::Device;

use super::device::DatagramDevice;
use crate::config::sections::udp::{PortRange, UdpSettings};
use crate::devices::Setup;
use crate::net;
use crate::shortage::{Shortage, SystemError};
use address::{Binding, LocalAddress, MAX_BINDINGS, Section};
use control::ControlSockets;
use data::{DataSockets, Port};
use socket::Socket;

/// The MTU assumed while the kernel has no route: the least that IPv6 allows.
const FALLBACK_MTU: usize = 1280;

/// Opens the device. It sends nothing until it dials or is dialled.
pub fn open(setup: &Setup<'_>) -> Result<Box<dyn Device>, SystemError> {
    Ok(Box::new(device(setup)?))
}

fn device(setup: &Setup<'_>) -> Result<DatagramDevice<DataSockets>, SystemError> {
    let (ports, control) = sockets(setup)?;
    DatagramDevice::open(setup, ports, control, setup.settings.udp.eager_limit.bytes())
}

fn sockets(setup: &Setup<'_>) -> Result<(DataSockets, ControlSockets), SystemError> {
    let settings = &setup.settings.udp;
    let (interfaces, mut description) = choose_interfaces(setup)?;
    let (mut bindings, mut ports, mut sockets) = (Vec::new(), Vec::new(), Vec::new());
    let (mut buffer_bytes, mut failure) = (usize::MAX, SystemError::new("it has no address"));
    for found in &interfaces {
        let (data, control, granted) = match bind_pair(found.address(), settings) {
            Ok(bound) => bound,
            Err(error) => {
                // An address that is going away, or is not yet confirmed, is only passed over.
                let is_unavailable = error.kind() == ErrorKind::AddrNotAvailable;
                failure = SystemError::os(format_args!("{found}: cannot bind"), error);
                if !is_unavailable {
                    return Err(failure);
                }
                description.push(failure.to_string());
                continue;
            }
        };
        let (data_port, control_port) = (data.address().port(), control.address().port());
        description.push(format!(
            "{found}: used, with ports {data_port} and {control_port} and buffers of {granted} bytes"
        ));
        let interface =
            interfaces.iter().take_while(|other| other.name != found.name).count() as u8;
        bindings.push(Binding { interface, network: found.network, data_port, control_port });
        ports.push(Port::new(data, found.megabits_per_second(), settings.offload));
        sockets.push(control);
        buffer_bytes = buffer_bytes.min(granted);
    }
    if bindings.is_empty() {
        return Err(failure);
    }
    let local =
        LocalAddress { identity: setup.identity, section: Section { stack: stack()?, bindings } };
    let mtu = settings.mtu.map(|mtu| mtu.bytes());
    let control = ControlSockets { local: local.clone(), sockets, mtu, buffer_bytes, turn: 0 };
    // A connected socket has a port of the kernel's choosing, which a firewall would not expect.
    let connected_buffer_bytes = settings.ports.is_none().then_some(settings.socket_buffer.bytes());
    let data = DataSockets::new(local, ports, description, connected_buffer_bytes);
    Ok((data.map_err(|error| SystemError::short_of(Shortage::Memory, error))?, control))
}

/// The addresses to listen on, and a line for each of the others.
fn choose_interfaces(setup: &Setup<'_>) -> Result<(Vec<net::Interface>, Vec<String>), SystemError> {
    let mut chosen = net::usable_interfaces(setup.settings)?;
    while chosen.len() > MAX_BINDINGS {
        // Loopback addresses are listed last, but engines on one host need them.
        let last_outer = chosen.iter().rposition(|found| !found.address().is_loopback());
        chosen.remove(last_outer.unwrap_or(MAX_BINDINGS));
    }
    let others = net::interfaces().unwrap_or_default().into_iter();
    let lines = others.filter(|found| !chosen.contains(found)).map(|found| {
        let reason =
            found.objection(setup.settings).unwrap_or("too many addresses: set net.include");
        format!("{found}: not used: {reason}")
    });
    let lines = lines.collect();
    Ok((chosen, lines))
}

/// A data socket, a control socket, and what the former's buffers hold.
fn bind_pair(address: IpAddr, settings: &UdpSettings) -> io::Result<(Socket, Socket, usize)> {
    let (data, control) = (bind(address, settings.ports)?, bind(address, settings.ports)?);
    let granted = data.set_buffers(settings.socket_buffer.bytes())?;
    control.set_buffers(settings.socket_buffer.bytes())?;
    control.keep_bounced()?;
    Ok((data, control, granted))
}

fn bind(address: IpAddr, ports: Option<PortRange>) -> io::Result<Socket> {
    let Some(PortRange { first, last }) = ports else {
        return Socket::bind(SocketAddr::new(address, 0));
    };
    let mut attempts = (first..=last).map(|port| Socket::bind(SocketAddr::new(address, port)));
    let taken = |attempt: &io::Result<_>| {
        attempt.as_ref().is_err_and(|error: &io::Error| error.kind() == ErrorKind::AddrInUse)
    };
    attempts.find(|attempt| !taken(attempt)).unwrap_or_else(|| {
        Err(io::Error::other(format!("every port of udp.ports = {first}-{last} is taken")))
    })
}

/// A number for this boot of this host, and for the calling thread's network namespace.
fn stack() -> Result<u32, SystemError> {
    let mut hasher = crc32fast::Hasher::new();
    let boot = match std::fs::read("/proc/sys/kernel/random/boot_id") {
        Ok(boot) => boot,
        // Another number than its neighbours' would cut the engine off from them.
        Err(error) if Shortage::of(&error).is_some() => {
            return Err(SystemError::os("cannot read the host's boot id", error));
        }
        Err(_) => rustix::system::uname().nodename().to_bytes().into(),
    };
    hasher.update(&boot);
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    hasher.update(&namespace.to_le_bytes());
    Ok(hasher.finalize())
}

/// The longest datagram that goes from `socket` to `to` in one IP packet of at most `mtu` bytes.
fn datagram_limit(socket: &Socket, to: SocketAddr, mtu: Option<usize>) -> usize {
    let path_mtu = socket::path_mtu(socket.address().ip(), to).unwrap_or(FALLBACK_MTU);
    let headers = if to.is_ipv4() { 28 } else { 48 };
    path_mtu.min(mtu.unwrap_or(usize::MAX)).saturating_sub(headers)
}
