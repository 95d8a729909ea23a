//! The types that messages are made of.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A type that is nothing but its bytes: integers, floats, arrays of them, and structs that derive
/// `FromBytes`, `IntoBytes` and `Immutable` from `zerocopy` 0.8. Deriving those is the only way to
/// implement it.
///
/// ```
/// # use tickwire_components::memory::Payload;
/// use zerocopy::{FromBytes, Immutable, IntoBytes};
///
/// #[derive(FromBytes, IntoBytes, Immutable)]
/// #[repr(C)]
/// struct Particle {
///     id: u64,
///     position: [f64; 3],
/// }
///
/// let payload = Payload::from(vec![Particle { id: 1, position: [0.0; 3] }]);
/// assert_eq!(payload.len(), 32);
/// ```
pub trait Plain: FromBytes + IntoBytes + Immutable + Send + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Send + 'static> Plain for T {}

/// Bytes as elements, if they are aligned and make a whole number. No bytes are always aligned.
#[inline]
pub fn elements<T: Plain>(bytes: &[u8]) -> Option<&[T]> {
    if bytes.is_empty() { Some(&[]) } else { <[T]>::ref_from_bytes(bytes).ok() }
}

/// As [`elements`].
#[inline]
pub(super) fn elements_mut<T: Plain>(bytes: &mut [u8]) -> Option<&mut [T]> {
    if bytes.is_empty() { Some(&mut []) } else { <[T]>::mut_from_bytes(bytes).ok() }
}
