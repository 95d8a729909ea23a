//! Tickwire's ids, tables, buffer handles, wire format and errors.
//!
//! Internal to the `tickwire` crate: nothing here is a stable API.
