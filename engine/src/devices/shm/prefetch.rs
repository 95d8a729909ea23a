//! Asking for cache lines early, so that their trips between cores overlap each other, or our work.

use tickwire_components::memory::BULK_BYTES;

use super::ring::LINE;

/// What a line is wanted for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Reading,
    Writing,
}

/// Fetches the lines after the first of a frame that takes `bytes` of the ring, unless it is long:
/// a long copy fetches ahead by itself, and loses by this.
#[inline(always)]
pub fn frame(start: *const u8, bytes: usize, purpose: Purpose) {
    if (LINE + 1..=BULK_BYTES).contains(&bytes) {
        (1..bytes.div_ceil(LINE)).for_each(|nth| line(start.wrapping_add(nth * LINE), purpose));
    }
}

/// Fetches one line.
#[inline(always)]
pub fn line(address: *const u8, purpose: Purpose) {
    macro_rules! hint {
        ($instruction:literal) => {
            // SAFETY: a prefetch changes nothing, and faults on no address.
            unsafe {
                std::arch::asm!($instruction, in(reg) address, options(nostack, readonly, preserves_flags))
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    match purpose {
        Purpose::Reading => hint!("prefetcht0 [{}]"),
        Purpose::Writing => hint!("prefetchw [{}]"),
    }
    #[cfg(target_arch = "aarch64")]
    match purpose {
        Purpose::Reading => hint!("prfm pldl1keep, [{}]"),
        Purpose::Writing => hint!("prfm pstl1keep, [{}]"),
    }
}
