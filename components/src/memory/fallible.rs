//! Large allocations, which fail with an error where Rust's own would abort.
//!
//! One that took the last of the memory would only move the abort to the next small allocation. So
//! each also fails unless a margin is left after it.

use zerocopy::FromZeros;

use crate::error::Error;

/// What must be left for the small allocations, which cannot fail gracefully.
pub const MARGIN_BYTES: usize = 256 << 10;

/// Shorter allocations are not worth the look at the margin, which costs as much as they do.
const SMALL_BYTES: usize = 16 << 10;

/// Whether the heap could give `bytes` now, and the margin besides.
pub fn has_room(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let granted = trial.try_reserve_exact(bytes.saturating_add(MARGIN_BYTES)).is_ok();
    // The compiler may otherwise drop the allocation, and take it to have succeeded.
    std::hint::black_box(&mut trial);
    granted
}

fn checked<T>(vector: Option<Vec<T>>, len: usize, purpose: &'static str) -> Result<Vec<T>, Error> {
    let bytes = len.saturating_mul(size_of::<T>());
    let vector = vector.filter(|_| bytes < SMALL_BYTES || has_room(0));
    vector.ok_or(Error::OutOfMemory { purpose, bytes })
}

/// An empty vector with room for `len` elements. `purpose` goes into the error.
pub fn with_capacity<T>(len: usize, purpose: &'static str) -> Result<Vec<T>, Error> {
    let mut vector = Vec::new();
    checked(vector.try_reserve_exact(len).ok().map(|()| vector), len, purpose)
}

/// A vector of `len` zeros, whose pages need not be touched.
pub fn zeroed<T: FromZeros>(len: usize, purpose: &'static str) -> Result<Vec<T>, Error> {
    checked(T::new_vec_zeroed(len).ok(), len, purpose)
}

/// A copy of a slice.
pub fn copied<T: Copy>(data: &[T], purpose: &'static str) -> Result<Vec<T>, Error> {
    let mut copy = with_capacity(data.len(), purpose)?;
    copy.extend_from_slice(data);
    Ok(copy)
}
