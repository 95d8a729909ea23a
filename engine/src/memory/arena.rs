//! The pool's segments and their free ranges: carving, growing, and giving memory back.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use tickwire_components::error::{Error, out_of_memory};
use tickwire_components::memory::RegionInfo;

use super::file::remove_pages;
use super::free_list::FreeList;
use super::{Mapping, MemoryFile, PAGE};
use crate::cache::LINE;
use crate::config::sections::pool::PoolSettings;

/// Idle memory is tracked, and given back, in chunks of this length.
const CHUNK_BYTES: usize = 1 << 20;

pub(super) const PURPOSE: &str = "the buffer pool";

/// How long ago a buffer in a chunk was last dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    /// Its free pages have never been used, or have been given back.
    Clean,
    /// Since the last sweep.
    Fresh,
    /// Before the last sweep.
    Stale,
    /// Before the last two, so its free pages are to be given back.
    Idle,
}

struct Segment {
    region: Arc<RegionInfo>,
    chunks: Vec<Age>,
}

/// A chunk, by its segment's offset and its index there.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    segment: usize,
    index: usize,
}

/// Every range is named by its offset in the pool's file, also in a segment that is outside the file.
pub(super) struct Arena {
    id: u64,
    file: Arc<MemoryFile>,
    /// By offset. Gaps lie between them, so that free ranges never span two.
    segments: BTreeMap<usize, Segment>,
    free: FreeList,
    /// The offsets that no segment has. Peers map the whole file, so reusing them keeps their views short.
    vacant: FreeList,
    /// Whether the segment at offset zero is `pool.initial`, which is kept however long it is idle.
    has_reserve: bool,
    mapped: usize,
    /// The least length of the next segment.
    step: usize,
    increment: usize,
    max: usize,
    has_grown: bool,
}

/// The offsets that a segment of `len` bytes takes, with the gap after it.
fn footprint(len: usize) -> Option<usize> {
    len.checked_add(1)?.checked_next_multiple_of(PAGE)
}

impl Arena {
    pub(super) fn new(id: u64, file: Arc<MemoryFile>, settings: &PoolSettings) -> Self {
        let mut vacant = FreeList::default();
        vacant.give(0, isize::MAX as usize);
        Self {
            id,
            file,
            segments: BTreeMap::new(),
            free: FreeList::default(),
            vacant,
            has_reserve: false,
            mapped: 0,
            step: settings.initial.bytes(),
            increment: settings.increment.bytes(),
            max: settings.max.map_or(usize::MAX, |max| max.bytes()),
            has_grown: false,
        }
    }

    /// How many bytes are mapped, and how many of them are free.
    pub(super) fn usage(&self) -> (usize, usize) {
        (self.mapped, self.free.total())
    }

    /// The segment that is kept however long it is idle, if there is one.
    pub(super) fn reserve(&self) -> Option<&Arc<RegionInfo>> {
        self.has_reserve.then(|| &self.segments[&0].region)
    }

    /// Whether there is any other segment.
    pub(super) fn exceeds_reserve(&self) -> bool {
        self.segments.len() > usize::from(self.has_reserve)
    }

    /// Takes `size` free bytes, and returns their segment and their offset within it.
    pub(super) fn take(&mut self, size: usize) -> Option<(Arc<RegionInfo>, usize)> {
        let offset = self.free.take(size)?;
        let (start, segment) = self.segments.range(..=offset).next_back().expect("it is mapped");
        Some((segment.region.clone(), offset - start))
    }

    /// Frees what was taken.
    pub(super) fn give(&mut self, region: &RegionInfo, offset: usize, len: usize) {
        // A segment that is outside the file goes by the complement of the id: see `map`.
        let start = region.offset_in_pool(self.id).or_else(|| region.offset_in_pool(!self.id));
        let start = start.expect("a lease returns to its own pool") as usize;
        self.free.give(start + offset, len);
        let segment = self.segments.get_mut(&start).expect("a segment outlives its leases");
        segment.chunks[offset / CHUNK_BYTES..(offset + len).div_ceil(CHUNK_BYTES)].fill(Age::Fresh);
    }

    /// Maps a new segment with room for `size` bytes.
    pub(super) fn grow(&mut self, size: usize) -> Result<(), Error> {
        let room = self.max - self.mapped;
        if size > room && self.max != usize::MAX {
            return Err(Error::PoolFull("pool.max"));
        }
        let step = self.step.min(room) / LINE * LINE;
        // The system may still have the buffer itself when it does not have a whole step.
        self.map(step.max(size)).or_else(|| self.map(size)).ok_or(out_of_memory(PURPOSE, size))?;
        if !std::mem::replace(&mut self.has_grown, true) {
            // A first segment that one large buffer has stretched is not worth keeping for ever.
            self.has_reserve = size <= step;
            self.step = self.increment;
        }
        Ok(())
    }

    fn map(&mut self, len: usize) -> Option<()> {
        let footprint = footprint(len)?;
        let offset = self.vacant.take(footprint)?;
        let mapped = match self.file.extend(offset, len) {
            // Past `ulimit -f` a segment is plain memory. Under another id, `shm` treats it as that.
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Mapping::anonymous(len).map(|mapping| (mapping, !self.id))
            }
            in_file => in_file.map(|mapping| (mapping, self.id)),
        };
        let Ok((mapping, id)) = mapped else {
            self.vacant.give(offset, footprint);
            return None;
        };
        let place = Some((id, offset as u64));
        // SAFETY: no other segment has these offsets, and the mapping lives as long as the region.
        let region = unsafe { RegionInfo::new(mapping.start(), len, place, mapping) };
        let chunks = vec![Age::Clean; len.div_ceil(CHUNK_BYTES)];
        self.segments.insert(offset, Segment { region, chunks });
        self.free.give(offset, len);
        self.mapped += len;
        Some(())
    }

    /// Whether a free range is as long as a segment, so that one may be empty or nearly so.
    pub(super) fn has_wide_gap(&self) -> bool {
        self.free.at_least(self.increment).next().is_some()
    }

    /// Unmaps the empty segments, but for the reserve. It looks at no short range, so that a pool of
    /// many segments grows in linear time.
    pub(super) fn unmap_outgrown(&mut self) {
        for offset in Vec::from_iter(self.free.at_least(self.increment)) {
            if offset > 0 || !self.has_reserve {
                self.unmap_if_empty(offset);
            }
        }
    }

    /// Unmaps every empty segment.
    pub(super) fn unmap_empty(&mut self) {
        for offset in Vec::from_iter(self.segments.keys().copied()) {
            self.unmap_if_empty(offset);
        }
    }

    fn unmap_if_empty(&mut self, offset: usize) {
        let Some(len) = self.segments.get(&offset).map(|segment| segment.region.size()) else {
            return;
        };
        // Free neighbours are always merged, so a segment is empty just when one range covers it.
        if self.free.remove(offset, len) {
            let footprint = footprint(len).expect("it was mapped");
            // The file's pages would outlast our mapping, and stay in each peer's.
            self.file.discard(offset, footprint);
            self.segments.remove(&offset);
            self.vacant.give(offset, footprint);
            self.has_reserve &= offset > 0;
            self.mapped -= len;
        }
    }

    /// Begins a sweep, and lists the chunks in which nothing was dropped since the last but one.
    pub(super) fn age(&mut self) -> Vec<Chunk> {
        let mut idle = Vec::new();
        for (&offset, segment) in self.segments.iter_mut().skip(self.has_reserve.into()) {
            for (index, age) in segment.chunks.iter_mut().enumerate() {
                match age {
                    Age::Clean => {}
                    Age::Fresh => *age = Age::Stale,
                    Age::Stale | Age::Idle => {
                        *age = Age::Idle;
                        idle.push(Chunk { segment: offset, index });
                    }
                }
            }
        }
        idle
    }

    /// Gives back a listed chunk's free pages, unless it has been used since.
    pub(super) fn discard_idle(&mut self, Chunk { segment, index }: Chunk) {
        // The lock was let go after `age` listed the chunk, so even its segment may be gone.
        let age = self.segments.get_mut(&segment).and_then(|found| found.chunks.get_mut(index));
        if let Some(age @ Age::Idle) = age {
            *age = Age::Clean;
            self.discard_free(segment, index * CHUNK_BYTES..(index + 1) * CHUNK_BYTES);
        }
    }

    /// Ends a sweep: unmaps the empty segments that have been idle throughout.
    pub(super) fn unmap_idle(&mut self) {
        let is_idle = |segment: &Segment| segment.chunks.iter().all(|&age| age == Age::Clean);
        let segments = self.segments.iter().skip(self.has_reserve.into());
        let idle = segments.filter(|(_, segment)| is_idle(segment)).map(|(&offset, _)| offset);
        for offset in Vec::from_iter(idle) {
            self.unmap_if_empty(offset);
        }
    }

    /// Gives back every page that is not in use.
    pub(super) fn discard_all_free(&mut self) {
        self.unmap_empty();
        for (&offset, segment) in &self.segments {
            self.discard_free(offset, 0..segment.region.size());
        }
    }

    /// Gives back the whole pages that are free in a part of a segment.
    fn discard_free(&self, segment: usize, part: Range<usize>) {
        let region = &self.segments[&segment].region;
        let part = segment + part.start..segment + part.end.min(region.size());
        // An adapter would keep using the old pages, while the processor got new ones.
        region.unless_registered(|| {
            for range in self.free.within(part) {
                // A page that the range only touches may hold part of a live buffer.
                let start = range.start.next_multiple_of(PAGE);
                let len = (range.end / PAGE * PAGE).saturating_sub(start);
                if len == 0 {
                    continue;
                }
                if region.offset_in_pool(self.id).is_some() {
                    self.file.discard(start, len);
                } else {
                    // SAFETY: the range is in the segment, and is free while the arena is borrowed.
                    unsafe { remove_pages(region.start().add(start - segment), len) };
                }
            }
        });
    }
}
