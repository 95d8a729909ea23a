//! The format of a link's datagrams.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The length of a datagram's header.
pub const HEADER_BYTES: usize = size_of::<Header>();

/// The first number of packets and of frames: just short of where their 32 bits on the wire wrap.
pub const FIRST_NUMBER: u64 = (2 << 32) - 50;

/// Names a link to its receiver. It comes from the job key and the handshake, and differs for every
/// link and direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// One of a link's two streams of frames. The number is that of its queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// Short frames, which leave first.
    Priority = 0,
    /// Everything else.
    Bulk = 1,
}

impl Channel {
    /// Both, in order of precedence.
    pub const ALL: [Channel; 2] = [Channel::Priority, Channel::Bulk];
}

/// A range of bytes of one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub channel: Channel,
    /// The frame's number on its channel. Only the low 32 bits cross the wire.
    pub frame: u64,
    pub frame_len: u16,
    pub offset: u16,
    pub len: u16,
}

impl Fragment {
    /// Its place in the frame.
    pub fn bytes(&self) -> Range<usize> {
        self.offset.into()..usize::from(self.offset) + usize::from(self.len)
    }
}

/// What a datagram is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// The body is this fragment.
    Data(Fragment),
    /// Asks for an acknowledgement, which shows what was lost before it.
    Ping,
    /// The body lists [`AckRange`]s of packets that have arrived. It has no number of its own.
    Acknowledgement,
    /// Its sender takes no more frames, and sends this in place of every acknowledgement. The body
    /// is a [`Taken`]. It has no number of its own.
    Closure,
}

/// For each channel, the number of the first frame that a closed end did not deliver.
pub type Taken = [U64; 2];

/// Consecutive packets that have arrived.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct AckRange {
    end: U32,
    count: U16,
}

impl AckRange {
    /// The range for `packets`, or for as many of the latest as it can name.
    pub fn new(packets: &Range<u64>) -> Self {
        let count = u16::try_from(packets.end - packets.start).unwrap_or(u16::MAX);
        Self { end: (packets.end as u32).into(), count: count.into() }
    }

    /// The packets, taken to be close to number `near`.
    pub fn packets(self, near: u64) -> Range<u64> {
        let end = widen(self.end.get().into(), near);
        end - u64::from(self.count.get())..end
    }
}

/// The number closest to `near` that has the low 32 bits of `low`.
pub fn widen(low: u64, near: u64) -> u64 {
    near.wrapping_add_signed((low.wrapping_sub(near) as i32).into())
}

/// How every datagram starts.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    checksum: U32,
    token: U64,
    number: U32,
    arrived: AckRange,
    frame: U32,
    frame_len: U16,
    offset: U16,
    body_len: U16,
    kind: u8,
    urgent: u8,
}

/// A datagram, as values.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub token: Token,
    /// A packet that is sent again has a new number. Only the low 32 bits cross the wire.
    pub number: u64,
    /// The latest range that has arrived the other way.
    pub arrived: AckRange,
    /// The sender is waiting for the acknowledgement.
    pub urgent: bool,
    pub content: Content,
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    /// The header to send in front of the body.
    pub fn header(&self, with_checksum: bool) -> Header {
        let mut header = Header {
            token: self.token.0.into(),
            number: (self.number as u32).into(),
            arrived: self.arrived,
            body_len: (self.body.len() as u16).into(),
            urgent: self.urgent.into(),
            ..Header::default()
        };
        match self.content {
            Content::Data(fragment) => {
                header.kind = fragment.channel as u8;
                header.frame = (fragment.frame as u32).into();
                header.frame_len = fragment.frame_len.into();
                header.offset = fragment.offset.into();
            }
            Content::Ping => header.kind = 2,
            Content::Acknowledgement => header.kind = 3,
            Content::Closure => header.kind = 4,
        }
        if with_checksum {
            header.checksum = checksum(&[&header.as_bytes()[size_of::<U32>()..], self.body]).into();
        }
        header
    }

    /// Reads the datagram that `bytes` start with, unless it is truncated or makes no sense.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let (frame_len, offset, len) =
            (header.frame_len.get(), header.offset.get(), header.body_len.get());
        let content = match header.kind {
            // The kind of a data packet is its channel. The bound lets the receiver index its
            // frame.
            0 | 1 if offset.checked_add(len)? <= frame_len => {
                let channel = Channel::ALL[usize::from(header.kind)];
                let frame = header.frame.get().into();
                Content::Data(Fragment { channel, frame, frame_len, offset, len })
            }
            2 => Content::Ping,
            3 => Content::Acknowledgement,
            4 => Content::Closure,
            _ => return None,
        };
        Some(Self {
            token: Token(header.token.get()),
            number: header.number.get().into(),
            arrived: header.arrived,
            urgent: header.urgent != 0,
            content,
            body: rest.get(..len.into())?,
        })
    }
}

/// Whether a datagram has the checksum that its header gives.
pub fn checksum_holds(datagram: &[u8]) -> bool {
    U32::read_from_prefix(datagram).is_ok_and(|(given, rest)| given.get() == checksum(&[rest]))
}

fn checksum(parts: &[&[u8]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
