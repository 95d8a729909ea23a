//! The Unix sockets over which two engines meet, pass descriptors and notice each other's end.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::process::Pid;
use tickwire_components::ids::Identity;

const MAX_MESSAGE: usize = 1024;
const MAX_DESCRIPTORS: usize = 4;
pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One message, and the descriptors that came with it.
pub struct Message {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

/// A non-blocking socket that keeps message boundaries. Its name is abstract: nothing is on disk.
pub struct Socket(OwnedFd);

fn name(identity: Identity) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("tickwire-{:016x}", identity.0).as_bytes())?)
}

impl Socket {
    fn new() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?))
    }

    pub fn listen(identity: Identity) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &name(identity)?)?;
        net::listen(&socket, 4096)?;
        Ok(socket)
    }

    pub fn connect(identity: Identity) -> io::Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket, &name(identity)?)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Ok(Self(net::accept_with(self, FLAGS)?))
    }

    pub fn send(&self, parts: &[&[u8]], descriptors: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        net::sendmsg(self, &[IoSlice::new(&parts.concat())], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next message, if one waits. The other end's closing is an error.
    pub fn receive(&self) -> io::Result<Option<Message>> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let received = match net::recvmsg(self, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A reset is reported once, ahead of the messages that were sent before it.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return Ok(None),
            result => result?,
        };
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            // The kernel does not say why it dropped descriptors. If there is room for one more beside
            // those that came, a security module refused them.
            return Err(rustix::io::fcntl_dupfd_cloexec(self, 0)
                .err()
                .unwrap_or(Errno::ACCESS)
                .into());
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes.truncate(received.bytes);
        Ok(Some(Message { bytes, descriptors }))
    }

    /// The process at the other end, unless it is outside our PID namespace.
    pub fn peer_process(&self) -> Option<Pid> {
        // The kernel gives zero for such a process, which rustix's type for this cannot hold.
        let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of::<libc::ucred>() as libc::socklen_t;
        let (socket, value) = (self.0.as_raw_fd(), (&raw mut credentials).cast());
        // SAFETY: the kernel writes at most `len` bytes of plain integers to `credentials`.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) };
        Pid::from_raw(credentials.pid)
    }

    /// A pidfd for the process at the other end, in whichever PID namespace it is.
    pub fn peer_pidfd(&self) -> Result<OwnedFd, Errno> {
        let (mut pidfd, mut len) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
        let (socket, value) = (self.0.as_raw_fd(), (&raw mut pidfd).cast());
        // SAFETY: the kernel writes at most `len` bytes, one integer, to `pidfd`.
        let status = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERPIDFD, value, &mut len)
        };
        if status != 0 {
            return Err(
                Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NOPROTOOPT)
            );
        }
        // SAFETY: the call has made this descriptor for us alone.
        Ok(unsafe { OwnedFd::from_raw_fd(pidfd) })
    }

    /// Has a listener refuse new callers, and hangs up on those that wait. Closing it would leave them
    /// waiting for as long as a forked child holds a copy.
    pub fn turn_away_backlog(&self) {
        if net::shutdown(&self.0, Shutdown::Both).is_ok() {
            while self.accept().is_ok() {}
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing alone would tell the peer nothing while a forked child holds a copy.
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}
