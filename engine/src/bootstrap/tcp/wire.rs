//! The messages of a TCP meeting: a 16-bit little-endian length, a kind, and the kind's fields.

use crate::bootstrap::{ADDRESS_MAX_BYTES, MissingRanks};
use crate::key::Proof;

/// Opens a [`Message::Challenge`], whose layout is the same in every version.
const MAGIC: [u8; 8] = *b"tickwire";
/// The version of these messages.
pub(super) const VERSION: u16 = 2;
const BODY_MAX_BYTES: usize = ADDRESS_MAX_BYTES + 16;

pub(super) type Nonce = [u8; 16];

/// The labels of the two proofs differ, so that neither end can echo the other's.
pub(super) const CALLER_PROOF: &[u8] = b"meeting caller";
pub(super) const GATE_PROOF: &[u8] = b"meeting gate";

/// What a listener is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Root = 0,
    Offer = 1,
}

impl Purpose {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Root => "rank 0",
            Self::Offer => "a listening engine",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    /// The listener's first words.
    Challenge {
        version: u16,
        purpose: Purpose,
        nonce: Nonce,
    },
    /// The caller's proof over both nonces.
    Response {
        nonce: Nonce,
        proof: Proof,
    },
    /// The listener's proof over both nonces.
    Admitted {
        proof: Proof,
    },
    WrongKey,
    /// A rank's claim to its place.
    Join {
        rank: u32,
        size: u32,
        address: String,
    },
    DuplicateRank,
    SizeMismatch {
        size: u32,
    },
    /// A server's address, or the next rank's.
    Address(String),
    /// A rank has waited long enough, and asks who is missing.
    Expired,
    Missing(MissingRanks),
    /// A rank has every address.
    Received,
    Abort {
        rank: u32,
        code: u8,
    },
    /// A rank's process is exiting with a status other than 0.
    Failed {
        rank: u32,
        status: u8,
    },
}

/// Bytes that are no message.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let body = match self {
            Self::Challenge { version, purpose, nonce } => {
                [&[0][..], &MAGIC, &version.to_le_bytes(), &[*purpose as u8], nonce].concat()
            }
            Self::Response { nonce, proof } => [&[1][..], nonce, proof].concat(),
            Self::Admitted { proof } => [&[2][..], proof].concat(),
            Self::WrongKey => vec![3],
            Self::Join { rank, size, address } => {
                [&[4][..], &rank.to_le_bytes(), &size.to_le_bytes(), address.as_bytes()].concat()
            }
            Self::DuplicateRank => vec![5],
            Self::SizeMismatch { size } => [&[6][..], &size.to_le_bytes()].concat(),
            Self::Address(address) => [&[7], address.as_bytes()].concat(),
            Self::Expired => vec![8],
            Self::Missing(missing) => {
                let numbers =
                    std::iter::once(missing.count()).chain(missing.named().iter().copied());
                std::iter::once(9).chain(numbers.flat_map(u32::to_le_bytes)).collect()
            }
            Self::Received => vec![10],
            Self::Abort { rank, code } => [&[11][..], &rank.to_le_bytes(), &[*code]].concat(),
            Self::Failed { rank, status } => [&[12][..], &rank.to_le_bytes(), &[*status]].concat(),
        };
        [&(body.len() as u16).to_le_bytes(), &body[..]].concat()
    }

    fn decode(mut body: &[u8]) -> Option<Self> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            let (first, after) = rest.split_first_chunk()?;
            *rest = after;
            Some(*first)
        }
        let number = |rest: &mut &[u8]| take(rest).map(u32::from_le_bytes);
        let text = |rest: &mut &[u8]| String::from_utf8(std::mem::take(rest).to_vec()).ok();
        let rest = &mut body;
        let message = match take(rest)? {
            [0] if take(rest)? == MAGIC => Self::Challenge {
                version: u16::from_le_bytes(take(rest)?),
                purpose: *[Purpose::Root, Purpose::Offer].get(usize::from(take::<1>(rest)?[0]))?,
                nonce: take(rest)?,
            },
            [1] => Self::Response { nonce: take(rest)?, proof: take(rest)? },
            [2] => Self::Admitted { proof: take(rest)? },
            [3] => Self::WrongKey,
            [4] => Self::Join { rank: number(rest)?, size: number(rest)?, address: text(rest)? },
            [5] => Self::DuplicateRank,
            [6] => Self::SizeMismatch { size: number(rest)? },
            [7] => Self::Address(text(rest)?),
            [8] => Self::Expired,
            [9] => {
                let count = number(rest)?;
                let named =
                    std::iter::from_fn(|| number(rest)).take(MissingRanks::NAMED_MAX).collect();
                Self::Missing(MissingRanks::new(named, count))
            }
            [10] => Self::Received,
            [11] => Self::Abort { rank: number(rest)?, code: take::<1>(rest)?[0] },
            [12] => Self::Failed { rank: number(rest)?, status: take::<1>(rest)?[0] },
            _ => return None,
        };
        body.is_empty().then_some(message)
    }
}

/// Bytes received that have not yet made a whole message.
#[derive(Default)]
pub struct Inbox(Vec<u8>);

impl Inbox {
    /// How much to read at a time, which with one message bounds what an inbox holds.
    pub(super) const READ_BYTES: usize = 2048;

    pub fn extend(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The next message, if all of it is here.
    pub fn next(&mut self) -> Result<Option<Message>, Malformed> {
        let Some((length, rest)) = self.0.split_first_chunk() else { return Ok(None) };
        let length = usize::from(u16::from_le_bytes(*length));
        if length > BODY_MAX_BYTES {
            return Err(Malformed);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message = Message::decode(body).ok_or(Malformed)?;
        self.0.drain(..size_of::<u16>() + length);
        Ok(Some(message))
    }
}

/// A message of each kind.
#[cfg(any(test, fuzzing))]
pub fn one_of_each() -> Vec<Message> {
    vec![
        Message::Challenge { version: VERSION, purpose: Purpose::Offer, nonce: [1; 16] },
        Message::Response { nonce: [2; 16], proof: [3; 16] },
        Message::Admitted { proof: [4; 16] },
        Message::WrongKey,
        Message::Join { rank: 1, size: 2, address: "a".repeat(ADDRESS_MAX_BYTES) },
        Message::DuplicateRank,
        Message::SizeMismatch { size: 3 },
        Message::Address("b".into()),
        Message::Expired,
        Message::Missing((5..50).collect()),
        Message::Received,
        Message::Abort { rank: 6, code: 7 },
        Message::Failed { rank: 8, status: 9 },
    ]
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn messages_survive_arriving_a_byte_at_a_time() {
        let (mut inbox, mut received) = (Inbox::default(), Vec::new());
        for byte in one_of_each().iter().flat_map(Message::encode) {
            inbox.extend(&[byte]);
            received.extend(inbox.next().unwrap());
        }
        assert_eq!(received, one_of_each());
    }

    #[test]
    fn damaged_bytes_are_refused_or_mean_exactly_what_they_say() {
        let (messages, mut random) = (one_of_each(), SmallRng::seed_from_u64(1));
        for _ in 0..20_000 {
            let mut bytes = messages[random.random_range(0..messages.len())].encode();
            let index = random.random_range(0..bytes.len().min(16));
            bytes[index] =
                if random.random() { random.random() } else { random.random_range(0..13) };
            let mut inbox = Inbox::default();
            inbox.extend(&bytes);
            if let Ok(Some(message)) = inbox.next() {
                assert!(bytes.starts_with(&message.encode()), "{message:?}");
            }
        }
    }
}
