//! The buffer pool, and the memory files that peers on the host share.

mod arena;
mod file;
mod free_list;
mod pool;
mod sweeper;
#[cfg(test)]
mod tests;

pub(crate) use file::{Mapping, MemoryFile, PAGE, file_size_limit};
pub use pool::Pool;
