//! A bounded lock-free queue from one thread to one other.
//!
//! An entry is a value and a 32-bit label. Its slot holds the stamp that publishes it, so a value of
//! up to 56 bytes crosses cores as one cache line. The consumer writes to no slot, and tells the
//! producer how far it has come only once every quarter of a lap.

use std::mem::MaybeUninit;

use crate::sync::{Arc, AtomicU32, AtomicU64, Ordering, UnsafeCell};

/// How many slots ahead each end asks for the cache line.
const LOOK_AHEAD: u32 = 8;

#[repr(C, align(64))]
struct Slot<T> {
    /// The label, above one more than the position of the last entry written here.
    stamp: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
}

#[repr(align(128))]
struct Apart<T>(T);

struct Shared<T> {
    /// A power of two of them.
    slots: Box<[Slot<T>]>,
    /// The position before which every entry has been taken.
    released: Apart<AtomicU32>,
}

// SAFETY: each value is moved in by one thread and out by one other, and is never shared.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    #[inline(always)]
    fn slot(&self, position: u32) -> &Slot<T> {
        &self.slots[position as usize & (self.slots.len() - 1)]
    }

    /// The label of the entry at `position`, if it has been written.
    #[inline(always)]
    fn label(&self, position: u32) -> Option<u32> {
        let stamp = self.slot(position).stamp.load(Ordering::Acquire);
        (stamp as u32 == position.wrapping_add(1)).then_some((stamp >> 32) as u32)
    }

    /// # Safety
    /// `position` is the first whose entry has not been taken, and no other thread takes entries.
    #[inline(always)]
    unsafe fn take(&self, position: u32) -> Option<(u32, T)> {
        let label = self.label(position)?;
        // SAFETY: the stamp says that the value is written, and the producer leaves the slot alone
        // until this position is released.
        let value = self.slot(position).value.with_mut(|value| unsafe { value.cast::<T>().read() });
        Some((label, value))
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        let mut position = self.released.0.load(Ordering::Relaxed);
        // SAFETY: both ends are gone, and the consumer released all that it took.
        while unsafe { self.take(position) }.is_some() {
            position = position.wrapping_add(1);
        }
    }
}

/// The two ends of a ring of `capacity` entries, which is a power of two.
pub fn ring<T>(capacity: u32) -> (Producer<T>, Consumer<T>) {
    assert!(capacity.is_power_of_two() && capacity <= 1 << 30);
    // Just short of the wrap, so that every test crosses it.
    let start = u32::MAX - 1;
    let slot = |_| Slot {
        stamp: AtomicU64::new(start.into()),
        value: UnsafeCell::new(MaybeUninit::uninit()),
    };
    let slots = (0..capacity).map(slot).collect();
    let shared = Arc::new(Shared { slots, released: Apart(AtomicU32::new(start)) });
    (
        Producer { shared: shared.clone(), next: start, end: start.wrapping_add(capacity) },
        Consumer { shared, next: start, released: start, batch: capacity.div_ceil(4) },
    )
}

/// The end that entries go into.
pub struct Producer<T> {
    shared: Arc<Shared<T>>,
    next: u32,
    /// The first position that is not known to be free.
    end: u32,
}

impl<T> Producer<T> {
    /// Whether an entry can be pushed.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        if self.next == self.end {
            let released = self.shared.released.0.load(Ordering::Acquire);
            self.end = released.wrapping_add(self.shared.slots.len() as u32);
        }
        self.next != self.end
    }

    /// Publishes an entry, once [`has_room`](Self::has_room) has said that it can.
    #[inline(always)]
    pub fn push(&mut self, label: u32, value: T) {
        assert!(self.next != self.end, "the ring is full");
        let slot = self.shared.slot(self.next);
        // SAFETY: the consumer has released the slot, and reads it next after seeing the stamp.
        slot.value.with_mut(|place| unsafe { place.cast::<T>().write(value) });
        self.next = self.next.wrapping_add(1);
        slot.stamp.store(u64::from(label) << 32 | u64::from(self.next), Ordering::Release);
    }
}

/// The end that entries come out of.
pub struct Consumer<T> {
    shared: Arc<Shared<T>>,
    next: u32,
    released: u32,
    batch: u32,
}

impl<T> Consumer<T> {
    /// Whether [`pop`](Self::pop) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.shared.label(self.next).is_none()
    }

    /// Takes the oldest entry.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<(u32, T)> {
        // SAFETY: this is the only consumer, and it takes each position once.
        let entry = unsafe { self.shared.take(self.next) }?;
        self.next = self.next.wrapping_add(1);
        prefetch(self.shared.slot(self.next.wrapping_add(LOOK_AHEAD)));
        Some(entry)
    }

    /// Gives the producer the slots of the entries taken, if they make a batch, and says whether it did.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        let due = self.next.wrapping_sub(self.released) >= self.batch;
        if due {
            self.released = self.next;
            self.shared.released.0.store(self.next, Ordering::Release);
        }
        due
    }
}

impl<T> Drop for Consumer<T> {
    fn drop(&mut self) {
        self.shared.released.0.store(self.next, Ordering::Release);
    }
}

#[inline(always)]
fn prefetch<T>(slot: &Slot<T>) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(slot).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = slot;
}
