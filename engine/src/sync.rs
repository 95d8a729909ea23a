//! The primitives of everything that loom checks: loom's own under `--cfg loom`, else the real ones.

#[cfg(loom)]
pub use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence},
    sync::{Arc, Mutex, MutexGuard},
};
#[cfg(not(loom))]
pub use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence},
};

/// The standard cell, with the interface of loom's.
#[cfg(not(loom))]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    /// A cell that holds `value`.
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    /// Lends a pointer to the value, for the length of `access`.
    #[inline]
    pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Locks a mutex whose contents are valid after any panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// One side of a full fence whose other side is [`heavy_fence`]. It only holds the compiler back.
#[inline]
pub fn light_fence() {
    #[cfg(loom)]
    fence(Ordering::SeqCst);
    #[cfg(not(loom))]
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}

/// Asks the kernel for leave to use [`heavy_fence`].
pub fn prepare_heavy_fence() -> std::io::Result<()> {
    Ok(rustix::thread::membarrier(rustix::thread::MembarrierCommand::RegisterPrivateExpedited)?)
}

/// Makes a full fence on every running thread of the process, and says whether it could.
#[must_use]
pub fn heavy_fence() -> bool {
    fence(Ordering::SeqCst);
    cfg!(loom)
        || rustix::thread::membarrier(rustix::thread::MembarrierCommand::PrivateExpedited).is_ok()
}
