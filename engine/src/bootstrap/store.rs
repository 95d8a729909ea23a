//! Meeting through a launcher's key-value store: the part that PMI-1 and PMIx have in common.

use std::time::Duration;

use super::{ADDRESS_MAX_BYTES, BootstrapError, Meeting, Place, random_key};
use crate::key::JobKey;

/// The longest chunk of a value, whatever a launcher claims to take: some PMI-1 servers allow 1,024 bytes
/// for a whole request.
pub(super) const CHUNK_MAX_BYTES: usize = 512;
/// A chunk starts with one of these, to say whether another follows.
const MORE: char = 'm';
const LAST: char = 'l';

/// Rank 0 publishes one of these: the key that it drew, or a fingerprint of the one it was given.
const DRAWN: &str = "drawn.";
const GIVEN: &str = "given.";

/// A launcher's store. Each rank has its own names; values are URL-safe ASCII.
pub(crate) trait Store: Send {
    /// The protocol's name, for errors.
    const PROTOCOL: &'static str;

    /// The longest value that it takes: 2 to [`CHUNK_MAX_BYTES`].
    fn value_max_bytes(&self) -> usize;
    /// Stores a value of this rank's, visible to all after the next fence.
    fn put(&mut self, name: &str, value: &str) -> Result<(), BootstrapError>;
    /// Waits for every rank to get here; on a time-out, finds out who did not.
    fn fence(&mut self) -> Result<(), BootstrapError>;
    /// Reads what `rank` stored just before the latest fence.
    fn get(&mut self, rank: u32, name: &str) -> Result<String, BootstrapError>;
    /// Asks the launcher to end every rank.
    fn abort(&mut self, code: u8);
    /// Tells the launcher that this rank's exit is no failure.
    fn finalize(&mut self) -> Result<(), BootstrapError>;
}

/// How long a rank spends finding out who is missing, once a fence has timed out.
pub(super) const ROLL_CALL_TIME: Duration = Duration::from_secs(3);

/// How long a rank that is exiting with an error waits before it has the job ended. Ranks often fail
/// together, and the one that says why may be the last.
const FAILURE_GRACE: Duration = Duration::from_secs(1);

/// Agrees on the job key. Every rank takes the same steps whether or not it was given one, so that a
/// key set on some ranks only is an error and not a hang.
pub(crate) fn share_key<S: Store>(
    store: &mut S,
    place: Place,
    given: Option<&str>,
) -> Result<String, BootstrapError> {
    let fingerprint = |key: &str| {
        format!("{GIVEN}{}", super::hex(&JobKey::new(key.as_bytes()).prove(&[b"launcher store"])))
    };
    if place.rank == 0 {
        let value = given.map_or_else(|| format!("{DRAWN}{}", random_key()), fingerprint);
        put_in_chunks(store, "key", &value)?;
    }
    store.fence()?;
    let value = get_in_chunks(store, 0, "key")?;
    match (given, value.strip_prefix(DRAWN)) {
        (None, Some(drawn)) => Ok(drawn.to_owned()),
        (Some(key), None) if fingerprint(key) == value => Ok(key.to_owned()),
        _ => Err(BootstrapError::WrongKey { with: "rank 0".into() }),
    }
}

impl<S: Store> Meeting for S {
    fn exchange(&mut self, address: &str) -> Result<(), BootstrapError> {
        put_in_chunks(self, "address", address)?;
        self.fence()
    }

    fn address(&mut self, rank: u32) -> Result<String, BootstrapError> {
        get_in_chunks(self, rank, "address")
    }

    fn abort(&mut self, code: u8) {
        Store::abort(self, code);
    }

    /// The exit alone is not enough. Slurm lets the other tasks run on, and Hydra ends only those on the
    /// same host, if it sees the socket close before it sees the exit.
    fn fail(&mut self, status: u8) {
        std::thread::sleep(FAILURE_GRACE);
        Store::abort(self, status);
    }

    fn finalize(&mut self) -> Result<(), BootstrapError> {
        Store::finalize(self)
    }
}

/// The name of the first value that rank 0 stores.
pub(super) fn first_name() -> String {
    chunk_name("key", 0)
}

fn put_in_chunks(store: &mut impl Store, name: &str, value: &str) -> Result<(), BootstrapError> {
    let room = store.value_max_bytes() - MORE.len_utf8();
    let mut rest = value;
    for index in 0..value.len().div_ceil(room) {
        let chunk;
        (chunk, rest) = rest.split_at(rest.len().min(room));
        let mark = if rest.is_empty() { LAST } else { MORE };
        store.put(&chunk_name(name, index), &format!("{mark}{chunk}"))?;
    }
    Ok(())
}

fn get_in_chunks<S: Store>(store: &mut S, rank: u32, name: &str) -> Result<String, BootstrapError> {
    let mut value = String::new();
    // The bound keeps a store that always promises more from holding us here.
    for index in 0..ADDRESS_MAX_BYTES.div_ceil(store.value_max_bytes() - MORE.len_utf8()) {
        let stored = store.get(rank, &chunk_name(name, index))?;
        if let Some(chunk) = stored.strip_prefix(LAST) {
            return Ok(value + chunk);
        }
        let Some(chunk) = stored.strip_prefix(MORE) else { break };
        value += chunk;
    }
    Err(BootstrapError::Launcher {
        protocol: S::PROTOCOL,
        problem: format!("rank {rank}'s {name} came back garbled"),
    })
}

fn chunk_name(name: &str, index: usize) -> String {
    format!("{name}{index}")
}
