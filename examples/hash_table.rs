//! A hash table spread over the ranks' windows. No rank runs any code for another's look-ups.
//!
//! ```sh
//! cargo build --release --bins --examples
//! target/release/tickwire run -n 4 target/release/examples/hash_table
//! ```
//!
//! A slot is two words, a key and a value, and zero stands for neither. An insert claims a slot's
//! key with a compare-and-swap and then puts the value; a look-up is a get. Both probe linearly.

use tickwire::{Allow, Error, Job, RemoteWindow, Window, WindowKey};

const SLOTS_PER_RANK: usize = 4096;
const SLOT_BYTES: usize = 16;
const KEYS_PER_RANK: u64 = 2000;

struct Table {
    own: Window,
    parts: Vec<RemoteWindow>,
}

impl Table {
    /// Every rank opens its part, and learns the keys to all of them.
    fn new(job: &mut Job) -> Result<Self, Error> {
        let mut buffer = job.allocate(SLOTS_PER_RANK * SLOT_BYTES)?;
        buffer.fill(0);
        let own = job.open_window(buffer, Allow::ALL)?;
        let mut parts = Vec::new();
        for rank in 0..job.size() {
            let mut key = own.key().to_bytes();
            let mut len = [key.len() as u64];
            job.broadcast(rank, &mut len)?;
            key.resize(len[0] as usize, 0);
            job.broadcast(rank, &mut key)?;
            parts.push(RemoteWindow::new(job.peer(rank), WindowKey::from_bytes(&key)?));
        }
        Ok(Self { own, parts })
    }

    /// Each place where `key` may be, in the order of the search.
    fn places(&self, key: u64) -> impl Iterator<Item = (&RemoteWindow, usize)> {
        let slots = self.parts.len() * SLOTS_PER_RANK;
        let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        (0..slots).map(move |step| {
            let slot = (first + step) % slots;
            (&self.parts[slot / SLOTS_PER_RANK], slot % SLOTS_PER_RANK * SLOT_BYTES)
        })
    }

    /// The value is there by the next flush of its rank.
    fn insert(&self, job: &mut Job, key: u64, value: u64) -> Result<(), Error> {
        for (part, offset) in self.places(key) {
            let claim = job.compare_swap(part, offset, 0, key, 0)?;
            if [0, key].contains(&job.wait(claim)?.fetched()?) {
                return job.put_copy(part, offset + 8, &[value]);
            }
        }
        Err(Error::Invalid("the table is full"))
    }

    fn find(&self, job: &mut Job, key: u64) -> Result<Option<u64>, Error> {
        for (part, offset) in self.places(key) {
            let get = job.get(part, offset, vec![0u64; 2], 0)?;
            let done = job.wait(get)?;
            done.result?;
            match done.buffer.into_vec::<u64>().as_deref() {
                Some(&[found, value]) if found == key => return Ok((value != 0).then_some(value)),
                Some(&[0, _]) => break,
                _ => {}
            }
        }
        Ok(None)
    }

    /// Returns once every rank's inserts have taken effect.
    fn synchronise(&self, job: &mut Job) -> Result<(), Error> {
        for part in &self.parts {
            let flush = job.flush_windows(part.peer(), 0)?;
            job.wait(flush)?.result?;
        }
        job.barrier()
    }
}

fn main() -> Result<(), Error> {
    let mut job = Job::from_env()?;
    let (rank, ranks) = (job.rank() as u64, job.size() as u64);
    let keys_of = |rank: u64| (1..=KEYS_PER_RANK).map(move |index| rank * KEYS_PER_RANK + index);
    let table = Table::new(&mut job)?;

    for key in keys_of(rank) {
        table.insert(&mut job, key, key * key)?;
    }
    table.synchronise(&mut job)?;
    for key in keys_of((rank + 1) % ranks) {
        assert_eq!(table.find(&mut job, key)?, Some(key * key));
    }
    assert_eq!(table.find(&mut job, u64::MAX)?, None);
    job.barrier()?;

    let close = job.close_window(table.own, 0)?;
    let part = job.wait(close)?.buffer.into_buffer().expect("a window gives its buffer back");
    let held = part.chunks(SLOT_BYTES).filter(|slot| slot[..8] != [0; 8]).count();
    println!("rank {rank} found all {KEYS_PER_RANK} of its neighbour's keys, and holds {held}");
    job.finish()
}
