//! The engine's buffer pool: one memory file, mapped a segment at a time.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use rustix::process::{Resource, getrlimit};
use tickwire_components::error::{Error, out_of_memory};
use tickwire_components::memory::{Buffer, BufferSource, Lease, Recycle, RegionInfo};

use super::free_list::FreeList;
use super::{MemoryFile, PAGE, can_map};
use crate::cache::LINE;
use crate::config::sections::pool::PoolSettings;
use crate::key::random;

/// Leases of each power of two from [`LINE`] to 64 KiB are kept for reuse.
const CLASSES: usize = 11;
/// How many bytes each size class keeps, at most.
const CLASS_BYTES: usize = 16 << 20;
/// How many leases each size class keeps, at most.
const CLASS_LEASES: usize = 4096;

/// The most that Linux maps for a process that does not ask for high addresses.
const ADDRESS_SPACE_BYTES: u64 = 1 << 47;
/// How often ticks ask the system for a buffer that it has refused.
const SYSTEM_RETRY: Duration = Duration::from_millis(1);
const PURPOSE: &str = "the buffer pool";

/// Lends buffers that peers on the host can map. They may be dropped on any thread, and may outlive
/// the pool.
pub struct Pool {
    home: Arc<Home>,
    file: Arc<MemoryFile>,
    /// By offset in the file. Gaps lie between them, so that free ranges never span two.
    segments: BTreeMap<usize, Arc<RegionInfo>>,
    next_offset: usize,
    mapped: usize,
    initial: usize,
    increment: usize,
    max: usize,
    /// If the system refused the last buffer that a tick asked for: when, and the address space then.
    refusal: Option<(Instant, u64)>,
}

/// The part of a pool that dropped buffers come back to.
struct Home {
    id: u64,
    classes: [OnceLock<ArrayQueue<Arc<Lease>>>; CLASSES],
    free: Mutex<FreeList>,
}

impl Home {
    fn free(&self) -> MutexGuard<'_, FreeList> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The spare leases of exactly `size` bytes, if that size has a class.
    #[inline]
    fn class(&self, size: usize) -> Option<&ArrayQueue<Arc<Lease>>> {
        let class = self.classes.get((size / LINE).trailing_zeros() as usize)?;
        let make = || ArrayQueue::new((CLASS_BYTES / size).min(CLASS_LEASES));
        size.is_power_of_two().then(|| class.get_or_init(make))
    }
}

impl Recycle for Home {
    fn recycle(&self, lease: Arc<Lease>) {
        if let Some(class) = self.class(lease.size()) {
            // A full class drops the lease, which gives its range to the free list.
            let _ = class.push(lease);
        }
    }

    fn reclaim(&self, region: &Arc<RegionInfo>, offset: usize, len: usize) {
        let segment = region.offset_in_pool(self.id).expect("a lease returns to its own pool");
        self.free().give(segment as usize + offset, len);
    }
}

impl Pool {
    /// A pool with nothing mapped yet.
    pub fn new(settings: &PoolSettings) -> io::Result<Self> {
        let id = u64::from_ne_bytes(random());
        Ok(Self {
            home: Arc::new(Home { id, classes: Default::default(), free: Mutex::default() }),
            file: Arc::new(MemoryFile::new("tickwire-pool", 0)?),
            segments: BTreeMap::new(),
            next_offset: 0,
            mapped: 0,
            initial: settings.initial.bytes(),
            increment: settings.increment.bytes(),
            max: settings.max.map_or(usize::MAX, |max| max.bytes()),
            refusal: None,
        })
    }

    /// A buffer of `len` bytes, aligned to a cache line. It holds zeros or what it held last.
    #[inline]
    pub fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        // Rounding up to a class must not use up a small pool.
        let size = if len <= (LINE << (CLASSES - 1)).min(self.max / 16) {
            len.max(LINE).next_power_of_two()
        } else {
            len.checked_next_multiple_of(LINE).unwrap_or(usize::MAX)
        };
        let spare = self.home.class(size).and_then(ArrayQueue::pop);
        Ok(spare.map_or_else(|| self.carve(size), Ok)?.into_buffer(len))
    }

    /// How many bytes are mapped, and how many of them are lent.
    pub fn usage(&self) -> (usize, usize) {
        let spare = |(index, class): (usize, &OnceLock<ArrayQueue<_>>)| {
            class.get().map_or(0, ArrayQueue::len) * (LINE << index)
        };
        let spare: usize = self.home.classes.iter().enumerate().map(spare).sum();
        (self.mapped, self.mapped.saturating_sub(spare + self.home.free().total()))
    }

    /// What [`RegionInfo::offset_in_pool`] knows this pool by.
    pub(crate) fn id(&self) -> u64 {
        self.home.id
    }

    /// The file, for peers to map.
    pub(crate) fn file(&self) -> Arc<MemoryFile> {
        self.file.clone()
    }

    fn carve(&mut self, size: usize) -> Result<Arc<Lease>, Error> {
        let find = |pool: &mut Self| {
            let found = pool.home.free().take(size);
            found.map_or_else(|| pool.grow(size), Ok)
        };
        let offset = find(self).or_else(|_| {
            self.shed();
            find(self)
        })?;
        let (start, segment) = self.segments.range(..=offset).next_back().expect("it is mapped");
        let home: Weak<Home> = Arc::downgrade(&self.home);
        // SAFETY: the range was free, and is free again only once the lease has been dropped.
        Ok(unsafe { Lease::new(segment.clone(), offset - start, size, Some(home)) })
    }

    /// Gives up spare leases and empty segments, so that a full pool can serve another size.
    fn shed(&mut self) {
        for class in self.home.classes.iter().filter_map(OnceLock::get) {
            while class.pop().is_some() {}
        }
        let mut free = self.home.free();
        let empty = self.segments.extract_if(.., |&at, segment| free.remove(at, segment.size()));
        let empty: Vec<_> = empty.collect();
        drop(free);
        for (offset, segment) in empty {
            self.mapped -= segment.size();
            self.file.discard(offset, segment.size());
        }
    }

    /// Maps a new segment, and takes `size` bytes from its start.
    fn grow(&mut self, size: usize) -> Result<usize, Error> {
        let room = self.max - self.mapped;
        if size > room && self.max != usize::MAX {
            return Err(Error::PoolFull("pool.max"));
        }
        let step = if self.next_offset == 0 { self.initial } else { self.increment };
        let (offset, step) = (self.next_offset, (step.min(room) / LINE * LINE).max(size));
        // The system may still have the buffer itself when it does not have a whole step.
        let map = |len| Some((len, self.file.extend(offset, len).ok()?));
        let (len, mapping) = map(step).or_else(|| map(size)).ok_or(out_of_memory(PURPOSE, size))?;
        let place = Some((self.home.id, offset as u64));
        // SAFETY: this part of the file has never been used, and the mapping lives as long as the region.
        let segment = unsafe { RegionInfo::new(mapping.start(), len, place, mapping) };
        self.segments.insert(offset, segment);
        self.next_offset = (offset + len + 1).next_multiple_of(PAGE);
        self.mapped += len;
        if len > size {
            self.home.free().give(offset + size, len - size);
        }
        Ok(offset)
    }
}

impl BufferSource for Pool {
    #[inline]
    fn take(&mut self, len: usize) -> Option<Buffer> {
        if self.refusal.is_some_and(|(at, _)| at.elapsed() < SYSTEM_RETRY) {
            return None;
        }
        let (taken, earlier) = (self.allocate(len), self.refusal.take());
        if let Err(error @ Error::OutOfMemory { .. }) = &taken {
            if earlier.is_none() {
                tracing::warn!(%error, "an operation has to do without the pool, or wait for it");
            }
            let space = getrlimit(Resource::As).current.unwrap_or(u64::MAX);
            self.refusal = Some((Instant::now(), space.min(ADDRESS_SPACE_BYTES)));
        }
        taken.ok()
    }

    fn could_hold(&self, len: usize) -> Result<(), Error> {
        if len.checked_next_multiple_of(LINE).unwrap_or(usize::MAX) > self.max {
            return Err(Error::PoolFull("pool.max"));
        }
        match self.refusal {
            Some((_, space)) if len as u64 >= space => Err(out_of_memory(PURPOSE, len)),
            _ => Ok(()),
        }
    }

    fn has_memory(&self, len: usize) -> bool {
        can_map(len)
    }
}
