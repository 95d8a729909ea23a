//! Meeting through a launcher's key-value store: the part that PMI-1 and PMIx have in common.

use std::time::Duration;

use super::{ADDRESS_MAX_BYTES, BootstrapError, Meeting, Place, random_key};
use crate::key::JobKey;

/// Values are stored in pieces this long: some PMI-1 servers allow 1,024 bytes for a whole request.
const PIECE_BYTES: usize = 512;
/// A piece starts with one of these, to say whether another follows.
const MORE: char = 'm';
const LAST: char = 'l';

/// Rank 0 publishes one of these: the key that it drew, or a fingerprint of the one it was given.
const DRAWN: &str = "drawn.";
const GIVEN: &str = "given.";

/// A launcher's store. Each rank has its own names; values are URL-safe ASCII.
pub(super) trait Store: Send {
    /// The protocol's name, for errors.
    const PROTOCOL: &'static str;

    /// Stores a value of this rank's, visible to all after the next fence.
    fn put(&mut self, name: &str, value: &str) -> Result<(), BootstrapError>;
    /// Waits for every rank to get here; on a time-out, finds out who did not.
    fn fence(&mut self) -> Result<(), BootstrapError>;
    /// Reads what `rank` stored before an earlier fence.
    fn get(&mut self, rank: u32, name: &str) -> Result<String, BootstrapError>;
    /// Asks the launcher to end every rank.
    fn abort(&mut self, code: u8);
    /// Tells the launcher that this rank's exit is no failure.
    fn finalize(&mut self) -> Result<(), BootstrapError>;
}

/// How long a rank spends finding out who is missing, once a fence has timed out.
pub(super) const ROLL_CALL_TIME: Duration = Duration::from_secs(3);

/// Agrees on the job key. Every rank takes the same steps whether or not it was given one, so that a
/// key set on some ranks only is an error and not a hang.
pub(super) fn share_key<S: Store>(
    store: &mut S,
    place: Place,
    given: Option<&str>,
) -> Result<String, BootstrapError> {
    let fingerprint = |key: &str| {
        format!("{GIVEN}{}", super::hex(&JobKey::new(key.as_bytes()).prove(&[b"launcher store"])))
    };
    if place.rank == 0 {
        let value = given.map_or_else(|| format!("{DRAWN}{}", random_key()), fingerprint);
        store.put("key", &value)?;
    }
    store.fence()?;
    let value = store.get(0, "key")?;
    match (given, value.strip_prefix(DRAWN)) {
        (None, Some(drawn)) => Ok(drawn.to_owned()),
        (Some(key), None) if fingerprint(key) == value => Ok(key.to_owned()),
        _ => Err(BootstrapError::WrongKey { with: "rank 0".into() }),
    }
}

impl<S: Store> Meeting for S {
    fn exchange(&mut self, address: &str) -> Result<(), BootstrapError> {
        let mut rest = address;
        for index in 0..address.len().div_ceil(PIECE_BYTES) {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(PIECE_BYTES));
            self.put(
                &piece_name(index),
                &format!("{}{piece}", if rest.is_empty() { LAST } else { MORE }),
            )?;
        }
        self.fence()
    }

    fn address(&mut self, rank: u32) -> Result<String, BootstrapError> {
        let mut address = String::new();
        for index in 0..ADDRESS_MAX_BYTES.div_ceil(PIECE_BYTES) {
            let value = self.get(rank, &piece_name(index))?;
            if let Some(piece) = value.strip_prefix(LAST) {
                return Ok(address + piece);
            }
            let Some(piece) = value.strip_prefix(MORE) else { break };
            address += piece;
        }
        Err(BootstrapError::Launcher {
            protocol: S::PROTOCOL,
            problem: format!("rank {rank}'s address came back garbled"),
        })
    }

    fn abort(&mut self, code: u8) {
        Store::abort(self, code);
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        Store::finalize(self)
    }
}

fn piece_name(index: usize) -> String {
    format!("address{index}")
}
