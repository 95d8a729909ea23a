//! A UDP socket, and the Linux calls on it that `std` lacks. All of `udp`'s raw calls are here.

use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, zeroed};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use libc::c_int;
use rustix::net::{RecvFlags, SendFlags, SocketAddrAny, sockopt};

/// The most messages in one call.
pub const MAX_MESSAGES: usize = 32;

/// The room for one received message, which may be a run of datagrams.
pub const SLOT_BYTES: usize = 65_536;

/// A control message with one value.
#[repr(C)]
struct Ancillary<T> {
    header: libc::cmsghdr,
    value: T,
}

/// A message to send: one datagram, or a run of them for the kernel to cut up.
pub struct Run {
    /// Which of the call's slices it consists of.
    pub slices: Range<usize>,
    /// The length of each datagram but the last, if there are several.
    pub segment_bytes: Option<u16>,
}

/// A bound, non-blocking socket whose datagrams are never fragmented.
pub struct Socket {
    socket: UdpSocket,
    address: SocketAddr,
}

fn checked(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

impl Socket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        let socket = Self { address: socket.local_addr()?, socket };
        socket.set_ip_option(
            [libc::IP_MTU_DISCOVER, libc::IPV6_MTU_DISCOVER],
            libc::IP_PMTUDISC_DO,
        )?;
        Ok(socket)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    fn set_option(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (descriptor, len) = (self.socket.as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the value is a live integer of the length given.
        checked(unsafe {
            libc::setsockopt(descriptor, level, name, (&raw const value).cast(), len)
        })
        .map(drop)
    }

    fn set_ip_option(&self, [v4, v6]: [c_int; 2], value: c_int) -> io::Result<()> {
        match self.address {
            SocketAddr::V4(_) => self.set_option(libc::IPPROTO_IP, v4, value),
            SocketAddr::V6(_) => self.set_option(libc::IPPROTO_IPV6, v6, value),
        }
    }

    /// Asks for buffers of `bytes`, and returns how many bytes of datagrams they really hold.
    pub fn set_buffers(&self, bytes: usize) -> io::Result<usize> {
        sockopt::set_socket_recv_buffer_size(self, bytes)?;
        sockopt::set_socket_send_buffer_size(self, bytes)?;
        // The kernel reports twice what it granted: the other half is for its own bookkeeping.
        Ok(sockopt::socket_recv_buffer_size(self)?.min(sockopt::socket_send_buffer_size(self)?) / 2)
    }

    /// Turns on GRO, and says whether the kernel has both that and GSO.
    pub fn offload(&self) -> bool {
        self.set_option(libc::SOL_UDP, libc::UDP_GRO, 1).is_ok()
    }

    /// Has datagrams that ICMP reports undeliverable kept for [`Self::take_bounced`].
    pub fn keep_bounced(&self) -> io::Result<()> {
        self.set_ip_option([libc::IP_RECVERR, libc::IPV6_RECVERR], 1)
    }

    /// Fixes where datagrams go, so that the kernel need not look up the route for each.
    pub fn connect(&self, to: SocketAddr) -> io::Result<()> {
        self.socket.connect(to)
    }

    /// Sends a datagram to where the socket is connected.
    pub fn send_connected(&self, bytes: &[u8]) -> io::Result<()> {
        Ok(rustix::net::send(self, bytes, SendFlags::empty()).map(drop)?)
    }

    pub fn send(&self, bytes: &[u8], to: SocketAddr) -> io::Result<()> {
        Ok(rustix::net::sendto(self, bytes, SendFlags::empty(), &to).map(drop)?)
    }

    /// Receives one datagram, cut to fit.
    pub fn receive_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.socket.recv_from(buffer)
    }

    /// Sends up to [`MAX_MESSAGES`] runs in one call, and returns how many went. A connected socket
    /// needs no address.
    pub fn send_runs(
        &self,
        slices: &[IoSlice<'_>],
        runs: &[Run],
        to: Option<SocketAddr>,
    ) -> io::Result<usize> {
        let to = to.map(SocketAddrAny::from);
        let mut controls = ArrayVec::<Ancillary<u16>, MAX_MESSAGES>::new();
        let mut messages = ArrayVec::<libc::mmsghdr, MAX_MESSAGES>::new();
        for run in runs.iter().take(MAX_MESSAGES) {
            // SAFETY: both are plain C structures, for which zero is valid. `CMSG_LEN` only adds.
            let (mut header, control_len): (libc::cmsghdr, _) =
                unsafe { (zeroed(), libc::CMSG_LEN(2)) };
            (header.cmsg_level, header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
            header.cmsg_len = control_len as _;
            controls.push(Ancillary { header, value: run.segment_bytes.unwrap_or(0) });
        }
        for (run, control) in runs.iter().zip(&controls) {
            // SAFETY: it is a plain C structure, for which zero is valid.
            let mut message: libc::mmsghdr = unsafe { zeroed() };
            let (header, slices) = (&mut message.msg_hdr, &slices[run.slices.clone()]);
            if let Some(to) = &to {
                (header.msg_name, header.msg_namelen) =
                    (to.as_ptr().cast_mut().cast(), to.addr_len());
            }
            (header.msg_iov, header.msg_iovlen) =
                (slices.as_ptr().cast_mut().cast(), slices.len() as _);
            if run.segment_bytes.is_some() {
                header.msg_control = std::ptr::from_ref(control).cast_mut().cast();
                header.msg_controllen = size_of::<Ancillary<u16>>() as _;
            }
            messages.push(message);
        }
        let (descriptor, count) = (self.socket.as_raw_fd(), messages.len() as _);
        // SAFETY: every pointer is to memory that outlives the call, of the length given, and the
        // kernel writes only to `messages`. An `IoSlice` has the layout of an `iovec`.
        checked(unsafe { libc::sendmmsg(descriptor, messages.as_mut_ptr(), count, 0) })
    }

    /// Receives one message, and gives its length. It is the cheapest call that does.
    pub fn receive_run(&self, slot: &mut [u8]) -> Option<usize> {
        rustix::net::recv(self, slot, RecvFlags::empty()).ok().map(|(len, _)| len)
    }

    /// Receives a message into each [`SLOT_BYTES`] of `slots`, as far as there are any, and adds
    /// their lengths to the empty `lengths`.
    pub fn receive_runs(&self, slots: &mut [u8], lengths: &mut ArrayVec<usize, MAX_MESSAGES>) {
        let mut vectors = ArrayVec::<libc::iovec, MAX_MESSAGES>::new();
        for slot in slots.chunks_exact_mut(SLOT_BYTES).take(MAX_MESSAGES) {
            vectors.push(libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() });
        }
        let mut messages = ArrayVec::<libc::mmsghdr, MAX_MESSAGES>::new();
        for vector in &mut vectors {
            // SAFETY: it is a plain C structure, for which zero is valid.
            let mut message: libc::mmsghdr = unsafe { zeroed() };
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (vector, 1);
            messages.push(message);
        }
        let (descriptor, count) = (self.socket.as_raw_fd(), messages.len() as _);
        // SAFETY: every pointer is to writable memory that outlives the call, of the length given.
        let count = checked(unsafe {
            libc::recvmmsg(descriptor, messages.as_mut_ptr(), count, 0, std::ptr::null_mut())
        });
        lengths.extend(messages[..count.unwrap_or(0)].iter().map(|got| got.msg_len as usize));
    }

    /// The next of our datagrams that came back: its length, and whether it found a closed port.
    pub fn take_bounced(&self, buffer: &mut [u8]) -> Option<(usize, bool)> {
        // Room for the report, and for the address of whoever made it.
        let mut control = MaybeUninit::<Ancillary<[u32; 12]>>::zeroed();
        let mut vector =
            libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: it is a plain C structure, for which zero is valid.
        let mut message: libc::msghdr = unsafe { zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
        message.msg_control = control.as_mut_ptr().cast();
        message.msg_controllen = size_of_val(&control) as _;
        let flags = RecvFlags::ERRQUEUE.bits() as c_int;
        // SAFETY: every pointer is to writable memory that outlives the call, of the length given.
        // The control memory was zeroed, and its data starts with a `sock_extended_err`.
        let (len, report) = unsafe {
            let len = libc::recvmsg(self.socket.as_raw_fd(), &raw mut message, flags);
            (len, libc::CMSG_DATA(control.as_ptr().cast()).cast::<libc::sock_extended_err>().read())
        };
        Some((usize::try_from(len).ok()?, report.ee_errno == libc::ECONNREFUSED as u32))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The MTU that the kernel knows for the path between two addresses. Nothing is sent.
pub fn path_mtu(from: IpAddr, to: SocketAddr) -> io::Result<usize> {
    let socket = UdpSocket::bind((from, 0))?;
    socket.connect(to)?;
    let mtu = if to.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
    Ok(mtu? as usize)
}
