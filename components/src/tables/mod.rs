//! The component tables: one `Vec` per column, indexed by an id's row.

pub use crate::memory::Vbufs;
