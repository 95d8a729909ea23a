//! An allocator that counts what each thread does. A test binary makes it its global one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

/// One thread's use of the heap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Calls that allocated or resized.
    pub allocations: u64,
    /// Bytes allocated, less those freed.
    pub held: isize,
    /// The most that `held` has been.
    pub peak: isize,
}

/// Bytes allocated, less those freed, by all threads together.
pub static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static USAGE: Cell<Usage> = const { Cell::new(Usage { allocations: 0, held: 0, peak: 0 }) };
}

/// What this thread does to the heap during `work`. Calls must not be nested.
pub fn measure(work: impl FnOnce()) -> Usage {
    USAGE.take();
    drop(std::hint::black_box(Box::new(0u8)));
    assert_eq!(USAGE.take().allocations, 1, "`Counting` is not the global allocator");
    work();
    USAGE.take()
}

/// The system's allocator, counted.
pub struct Counting;

fn count(allocations: u64, bytes: isize) {
    let Usage { allocations: before, held, peak } = USAGE.get();
    let held = held + bytes;
    LIVE_BYTES.fetch_add(bytes, Ordering::Relaxed);
    USAGE.set(Usage { allocations: before + allocations, held, peak: peak.max(held) });
}

// SAFETY: every call goes to `System` unchanged, and counting neither allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(1, layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(1, size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(start, layout, size) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(0, -(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}
