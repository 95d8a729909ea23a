//! Receive buffers: a link's own, and those that an adapter's links share.

use std::io;
use std::sync::Arc;

use bumpalo::Bump;
use tickwire_components::error::Fault;
use tickwire_components::memory::Incoming;

use super::fabric::{QueuePair, Segment, SharedQueue, Vbuf, VbufPool};
use super::local::Site;
use super::shape::{Class, SharedShape};
use super::work_id::{Queue, Serial, WorkId};

/// A pool whose taken buffers are posted or hold a frame, and whose free ones wait to be posted.
pub struct Buffers {
    pool: VbufPool,
    id: WorkId,
    /// Those whose frames the engine may still be reading.
    consumed: Vec<Vbuf>,
}

impl Buffers {
    fn new(site: &Site, size: u32, count: u32, id: WorkId) -> Result<Self, Fault> {
        let pool = VbufPool::new(&site.adapter, size);
        let mut buffers = Self { pool, id, consumed: Vec::new() };
        buffers.grow(site, count).map(|()| buffers)
    }

    fn grow(&mut self, site: &Site, count: u32) -> Result<(), Fault> {
        let len = count as usize * self.pool.size() as usize;
        self.pool.grow(count).map_err(|error| site.registration_fault(len, &error))?;
        self.consumed.reserve(self.pool.total() as usize);
        Ok(())
    }

    /// The first `len` bytes of a buffer that has completed. They stay until it is posted again.
    #[inline]
    pub fn frame(&self, vbuf: Vbuf, len: usize) -> Incoming<'static> {
        // SAFETY: the range is inside the pool, which is freed only in a later tick's poll.
        unsafe { Incoming::new(self.pool.start(vbuf), len.min(self.pool.size() as usize)) }
    }

    /// Keeps a completed buffer from being posted until the engine has read it.
    #[inline]
    pub fn lend_to_engine(&mut self, vbuf: Vbuf) {
        self.consumed.push(vbuf);
    }

    /// Frees a completed buffer that the engine never sees.
    pub fn discard(&mut self, vbuf: Vbuf) {
        self.pool.release(vbuf);
    }

    /// The memory that they take.
    pub fn bytes(&self) -> u64 {
        u64::from(self.pool.total()) * u64::from(self.pool.size())
    }

    #[inline]
    fn reclaim(&mut self) {
        self.consumed.drain(..).for_each(|vbuf| self.pool.release(vbuf));
    }

    #[inline]
    fn idle(&self) -> u32 {
        self.pool.total() - self.pool.in_use()
    }

    fn take_idle(&mut self) -> impl Iterator<Item = (u64, Segment)> {
        std::iter::from_fn(|| {
            let vbuf = self.pool.take()?;
            Some((WorkId { index: vbuf.0, ..self.id }.to_bits(), self.pool.segment(vbuf)))
        })
    }
}

/// One lane's own buffers. There are as many as its receive queue holds.
pub struct OwnBuffers(pub Buffers);

impl OwnBuffers {
    /// Makes the buffers and posts them all.
    pub fn new(
        site: &Site,
        class: &Class,
        queue_pair: &QueuePair,
        serial: Serial,
        lane: u8,
        scratch: &Bump,
    ) -> Result<Self, Fault> {
        assert!(class.per_peer <= queue_pair.capacity().receives);
        let id = WorkId { queue: Queue::Receive, serial, lane, index: 0 };
        let mut own = Self(Buffers::new(site, class.limits.frame_bytes, class.per_peer, id)?);
        own.post_idle(queue_pair, scratch)
            .map_err(|error| site.fault("posting receives", &error))?;
        Ok(own)
    }

    /// Posts every buffer that the engine has read.
    pub fn repost(&mut self, queue_pair: &QueuePair, scratch: &Bump) -> io::Result<()> {
        self.0.reclaim();
        self.post_idle(queue_pair, scratch)
    }

    /// Posts the buffers that were discarded.
    pub fn post_idle(&mut self, queue_pair: &QueuePair, scratch: &Bump) -> io::Result<()> {
        if self.0.idle() == 0 {
            return Ok(());
        }
        // SAFETY: free buffers hold no frame that is still to be read.
        unsafe { queue_pair.post_receives(scratch, self.0.take_idle()) }
    }
}

/// The buffers of a shared queue.
pub struct SharedBuffers {
    pub buffers: Buffers,
    queue: Arc<SharedQueue>,
    shape: SharedShape,
    /// The most buffers that the links' credits let them fill.
    pub granted: u64,
}

impl SharedBuffers {
    /// Makes the first buffers of size class `lane`, if it is shared, and posts them.
    pub fn new(site: &Site, lane: usize) -> Result<Option<Self>, Fault> {
        let class = &site.shape.classes[lane];
        let (Some(shape), Some(queue)) = (class.shared, site.shared[lane].clone()) else {
            return Ok(None);
        };
        let id = WorkId { queue: Queue::Shared, serial: Serial(0), lane: lane as u8, index: 0 };
        let buffers = Buffers::new(site, class.limits.frame_bytes, shape.initial, id)?;
        let mut shared = Self { buffers, queue, shape, granted: 0 };
        shared.post_idle(&Bump::new()).map_err(|error| site.fault("posting receives", &error))?;
        shared.arm_limit();
        Ok(Some(shared))
    }

    /// Frees the buffers that the engine has read.
    #[inline]
    pub fn reclaim(&mut self) {
        self.buffers.reclaim();
    }

    /// Posts the free buffers in one batch, if the queue is at its low-water mark or holds fewer
    /// than the peers have credits for. Says whether it did.
    #[inline]
    pub fn top_up(&mut self, scratch: &Bump) -> io::Result<bool> {
        let idle = self.buffers.idle();
        let short = u64::from(self.posted()) < self.granted;
        if idle >= self.shape.batch || idle > 0 && short {
            return self.post_idle(scratch).map(|()| true);
        }
        Ok(false)
    }

    /// Answers the limit event by doubling the buffers, up to the maximum.
    pub fn grow(&mut self, site: &Site, scratch: &Bump) -> Result<(), Fault> {
        let total = self.buffers.pool.total();
        if total < self.shape.max {
            self.buffers.grow(site, total.min(self.shape.max - total))?;
            self.post_idle(scratch).map_err(|error| site.fault("posting receives", &error))?;
            self.arm_limit();
        }
        Ok(())
    }

    /// How many buffers the adapter has, or has filled and not yet reported.
    pub fn posted(&self) -> u32 {
        self.buffers.pool.in_use() - self.buffers.consumed.len() as u32
    }

    fn post_idle(&mut self, scratch: &Bump) -> io::Result<()> {
        assert!(self.buffers.pool.total() <= self.shape.max, "the queue holds every buffer");
        // SAFETY: free buffers hold no frame that is still to be read.
        unsafe { self.queue.post(scratch, self.buffers.take_idle()) }
    }

    fn arm_limit(&self) {
        if self.shape.limit > 0
            && self.buffers.pool.total() < self.shape.max
            && let Err(error) = self.queue.arm_limit(self.shape.limit)
        {
            tracing::warn!("a shared receive queue has no limit event and will not grow: {error}");
        }
    }
}
