//! Keeping cache lines apart, and asking for them early.

use std::ops::{Deref, DerefMut};

/// A value that shares no cache line with another, nor a pair of lines that are fetched together.
#[derive(Default)]
#[repr(align(128))]
pub struct Apart<T>(pub T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Apart<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

macro_rules! hint {
    ($line:expr, $x86_64:literal, $aarch64:literal) => {{
        let _line = std::ptr::from_ref($line);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect that a program can see.
        unsafe {
            std::arch::asm!($x86_64, in(reg) _line, options(readonly, nostack, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!($aarch64, in(reg) _line, options(readonly, nostack, preserves_flags));
        }
    }};
}

/// Starts to fetch a value's first cache line.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    hint!(value, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

/// Starts to take a value's first cache line away from other cores.
#[inline(always)]
pub fn prefetch_to_write<T>(value: &T) {
    hint!(value, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}
