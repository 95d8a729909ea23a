//! The format of control messages. Each ends with a proof of the job key, and a checksum.
//!
//! The proof alone would catch damage, but could not tell it from a wrong key, which fails a dial.

use arrayvec::ArrayVec;
use tickwire_components::error::Cause;
use tickwire_components::ids::Identity;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::devices::datagram::reliable::MIN_DATAGRAM_BYTES;
use crate::handshake::{PREAMBLE, check_preamble};
use crate::key::{JobKey, Proof};

/// A link's name: the random number that its dialler chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(pub u64);

/// What a message says, and what its stamp is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub enum Kind {
    /// Starts a dial. It leaves no state behind.
    Knock = 0,
    /// Answers a knock, with the listener's clock as the stamp.
    Challenge = 1,
    /// The dialler's `Hello`, with the challenge's stamp, which makes it worthless once old.
    Request = 2,
    /// The listener's `Hello`. The link is up.
    Accept = 3,
    /// Asks whether the link lives. Its stamp is the sender's clock.
    Probe = 4,
    /// Answers a probe, with the same stamp.
    Alive = 5,
    /// The link has ended. The stamp is a [`Parting`].
    Gone = 6,
    /// A knock's proof was wrong. The dialler cannot check this one's either.
    WrongKey = 7,
    /// A knock was for another engine than the one on this port.
    WrongEngine = 8,
}

/// Why a link is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// It was closed once every frame was acknowledged.
    Closed = 0,
    /// It was aborted, or its device was dropped.
    Aborted = 1,
    /// It stopped carrying probes.
    Failed = 2,
}

impl Parting {
    /// What the stamp of a `Gone` means to the end that receives it.
    pub fn cause(stamp: u64) -> Cause {
        *[Cause::Closed, Cause::Died].get(stamp as usize).unwrap_or(&Cause::LinkFailed)
    }
}

#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    kind: Kind,
    from: U64,
    to: U64,
    name: U64,
    stamp: U64,
}

/// A control message.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub kind: Kind,
    pub from: Identity,
    pub to: Identity,
    pub name: Name,
    pub stamp: u64,
    pub body: &'a [u8],
}

impl<'a> Message<'a> {
    /// The bytes to send. The longest `Hello` fits.
    pub fn seal(&self, key: &JobKey) -> ArrayVec<u8, MIN_DATAGRAM_BYTES> {
        let [from, to, name, stamp] =
            [self.from.0, self.to.0, self.name.0, self.stamp].map(U64::new);
        let header = Header { kind: self.kind, from, to, name, stamp };
        let mut bytes: ArrayVec<_, _> =
            [&PREAMBLE, header.as_bytes(), self.body].into_iter().flatten().copied().collect();
        bytes.extend(key.prove(&[b"control", &bytes]));
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads an undamaged message, without checking its proof.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Cause> {
        // The version comes first, since another version may have another trailer.
        check_preamble(bytes)?;
        let bytes = undamaged(bytes).ok_or(Cause::Protocol)?;
        let (header, rest) =
            Header::try_read_from_prefix(check_preamble(bytes)?).map_err(|_| Cause::Protocol)?;
        let (body, _) = Proof::read_from_suffix(rest).map_err(|_| Cause::Protocol)?;
        let (from, to) = (Identity(header.from.get()), Identity(header.to.get()));
        let (name, stamp) = (Name(header.name.get()), header.stamp.get());
        Ok(Self { kind: header.kind, from, to, name, stamp, body })
    }

    /// An answer of this kind, with the same name and stamp.
    pub fn reply(&self, kind: Kind) -> Message<'static> {
        Message {
            kind,
            from: self.to,
            to: self.from,
            name: self.name,
            stamp: self.stamp,
            body: &[],
        }
    }
}

/// What comes before the checksum, if that holds.
fn undamaged(bytes: &[u8]) -> Option<&[u8]> {
    let (covered, checksum) = U32::read_from_suffix(bytes).ok()?;
    (checksum.get() == crc32fast::hash(covered)).then_some(covered)
}

/// Whether a holder of `key` sealed these bytes.
pub fn is_proved(bytes: &[u8], key: &JobKey) -> bool {
    undamaged(bytes)
        .and_then(<[u8]>::split_last_chunk)
        .is_some_and(|(sealed, proof)| key.verify(&[b"control", sealed], proof))
}
