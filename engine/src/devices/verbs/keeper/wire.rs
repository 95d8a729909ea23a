//! The messages of a link's TCP connection: its handshake, its liveness probes and its farewell.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, Shutdown, SocketAddr, TcpStream};

use rustix::event::epoll::EventFlags;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::MAX_QUEUES;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use crate::devices::verbs::address::ip_octets;
use crate::devices::verbs::window_guard::GuardAddresses;
use crate::devices::verbs::work_id::Serial;
use crate::handshake::{PREAMBLE, check_preamble};
use crate::housekeeping::Port;

const MAX_MESSAGE_BYTES: usize = 2048;
const MAX_REASON_CHARS: usize = 400;

/// The causes that one end can give the other.
const CAUSES: [Cause; 7] = [
    Cause::Closed,
    Cause::Died,
    Cause::WrongKey,
    Cause::Protocol,
    Cause::LinkFailed,
    Cause::Exhausted,
    Cause::TimedOut,
];

/// What a hello is sealed over.
pub type Challenge = [u8; 16];

/// One message. On the wire it has a 16-bit length, a tag and a body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// The first in each direction. It carries the wire version.
    Challenge(Challenge),
    /// A sealed hello.
    Hello(Vec<u8>),
    /// The route has another link or dial: try again shortly.
    Crossed,
    /// Where the speaker keeps the link's flag.
    GuardAddresses(GuardAddresses),
    /// The number of the speaker's queue pair that only tries the path.
    Scout(u32),
    /// The numbers of the speaker's queue pairs.
    Numbers([U32; MAX_QUEUES]),
    /// Where the speaker listens for RDMA CM.
    Listening(SocketAddr),
    /// The speaker's queue pairs take packets.
    Ready,
    Ping,
    Pong,
    /// The speaker's engine has closed the link, having been given so many frames.
    Taken(u64),
    /// The last: why, and any particulars.
    End(Cause, String),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let (tag, body): (u8, Vec<u8>) = match self {
            Self::Challenge(challenge) => (0, [&PREAMBLE[..], challenge].concat()),
            Self::Hello(sealed) => (1, sealed.clone()),
            Self::Crossed => (2, Vec::new()),
            Self::Numbers(numbers) => (3, numbers.as_bytes().to_vec()),
            Self::Listening(at) => {
                (4, [&ip_octets(at.ip())[..], &at.port().to_le_bytes()].concat())
            }
            Self::Scout(number) => (9, number.to_le_bytes().to_vec()),
            Self::GuardAddresses(addresses) => (10, addresses.as_bytes().to_vec()),
            Self::Taken(frames) => (11, frames.to_le_bytes().to_vec()),
            Self::Ready => (5, Vec::new()),
            Self::Ping => (6, Vec::new()),
            Self::Pong => (7, Vec::new()),
            Self::End(cause, reason) => {
                let code = CAUSES.iter().position(|known| known == cause).unwrap_or(1) as u8;
                let reason: String = reason.chars().take(MAX_REASON_CHARS).collect();
                (8, [&[code], reason.as_bytes()].concat())
            }
        };
        [&(body.len() as u16 + 1).to_le_bytes()[..], &[tag], &body].concat()
    }

    fn decode(bytes: &[u8]) -> Result<Self, Cause> {
        let message = match bytes {
            [0, body @ ..] => check_preamble(body)?.try_into().ok().map(Self::Challenge),
            [1, body @ ..] => Some(Self::Hello(body.to_vec())),
            [2] => Some(Self::Crossed),
            [3, body @ ..] => FromBytes::read_from_bytes(body).ok().map(Self::Numbers),
            [4, ip @ .., low, high] => <[u8; 16]>::try_from(ip).ok().map(|ip| {
                let port = u16::from_le_bytes([*low, *high]);
                Self::Listening(SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), port))
            }),
            [5] => Some(Self::Ready),
            [6] => Some(Self::Ping),
            [7] => Some(Self::Pong),
            [8, code, reason @ ..] => CAUSES.get(usize::from(*code)).map(|&cause| {
                Self::End(cause, String::from_utf8_lossy(reason).replace(char::is_control, " "))
            }),
            [9, body @ ..] => body.try_into().ok().map(u32::from_le_bytes).map(Self::Scout),
            [10, body @ ..] => FromBytes::read_from_bytes(body).ok().map(Self::GuardAddresses),
            [11, body @ ..] => body.try_into().ok().map(u64::from_le_bytes).map(Self::Taken),
            _ => None,
        };
        message.ok_or(Cause::Protocol)
    }

    /// Takes the first message off the front of `bytes`, if all of it is there.
    pub fn take(bytes: &mut Vec<u8>) -> Result<Option<Self>, Cause> {
        let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = usize::from(u16::from_le_bytes(*len));
        if len > MAX_MESSAGE_BYTES {
            return Err(Cause::Protocol);
        }
        let Some(message) = rest.get(..len).map(Self::decode) else { return Ok(None) };
        bytes.drain(..2 + len);
        message.map(Some)
    }
}

/// A non-blocking connection that the housekeeping thread watches.
pub struct Wire {
    stream: TcpStream,
    received: Vec<u8>,
    port: Port,
}

impl Wire {
    /// Watches for `events`, with the serial as the token.
    pub fn new(
        stream: TcpStream,
        port: &Port,
        serial: Serial,
        events: EventFlags,
    ) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        port.watch(&stream, serial.0, events)?;
        Ok(Self { stream, received: Vec::new(), port: port.clone() })
    }

    /// Ends the wait for an outgoing connection, which has become writable.
    pub fn finish_connecting(&self, serial: Serial) -> io::Result<()> {
        self.stream.take_error()?.map_or(Ok(()), Err)?;
        self.port.watch(&self.stream, serial.0, EventFlags::IN)
    }

    /// Messages are few and short, so a socket without room for one has a peer that is gone. The
    /// next read or probe finds that out, after whatever the peer said last.
    pub fn send(&mut self, message: &Message) {
        let _ = self.stream.write_all(&message.encode());
    }

    /// The next message, if one has arrived.
    pub fn receive(&mut self) -> Result<Option<Message>, Fault> {
        loop {
            if let Some(message) = Message::take(&mut self.received)? {
                return Ok(Some(message));
            }
            let mut buffer = [0; 512];
            match self.stream.read(&mut buffer) {
                Ok(0) => return Err(Cause::Died.into()),
                Ok(len) => self.received.extend(&buffer[..len]),
                Err(error) => match error.kind() {
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => return Ok(None),
                    io::ErrorKind::ConnectionReset => return Err(Cause::Died.into()),
                    _ => return Err(Fault::new(Cause::LinkFailed, error)),
                },
            }
        }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // Closing is not enough, since a forked child may hold a copy of the descriptor.
        self.port.unwatch(&self.stream);
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn every_message() -> Vec<Message> {
        vec![
            Message::Challenge([7; 16]),
            Message::Hello(vec![1, 2, 3]),
            Message::Crossed,
            Message::GuardAddresses(GuardAddresses::default()),
            Message::Scout(17),
            Message::Numbers([U32::new(9); MAX_QUEUES]),
            Message::Listening("10.0.0.1:77".parse().unwrap()),
            Message::Ready,
            Message::Ping,
            Message::Pong,
            Message::Taken(1 << 40),
            Message::End(Cause::Exhausted, "no memory".into()),
        ]
    }

    #[test]
    fn messages_read_back_a_byte_at_a_time() {
        let (mut received, mut messages) = (Vec::new(), Vec::new());
        for byte in every_message().iter().flat_map(Message::encode) {
            received.push(byte);
            messages.extend(Message::take(&mut received).unwrap());
        }
        assert_eq!(messages, every_message());
    }

    #[test]
    fn another_wire_version_is_named() {
        let mut bytes = Message::Challenge([0; 16]).encode();
        bytes[7] = 200;
        assert!(matches!(Message::take(&mut bytes), Err(Cause::WireVersion { theirs: 200, .. })));
    }

    #[test]
    fn damaged_bytes_give_messages_or_an_error() {
        let sound: Vec<u8> = every_message().iter().flat_map(Message::encode).collect();
        let mut random = SmallRng::seed_from_u64(6);
        for _ in 0..20_000 {
            let mut bytes = sound.clone();
            bytes[random.random_range(0..sound.len())] = random.random();
            while let Ok(Some(message)) = Message::take(&mut bytes) {
                assert!(message.encode().len() <= MAX_MESSAGE_BYTES);
            }
        }
    }
}
