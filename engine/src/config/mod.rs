//! Parameters: one typed table, set by files, the environment and code.
//!
//! `table.rs` says how to add a parameter or a section.

mod layers;
mod problem;
mod quantity;
pub mod sections;
mod table;
mod value;

pub use crate::choice;
pub use layers::{Config, Provenance};
pub use problem::{ConfigError, Findings, Origin, Place};
pub use quantity::Size;
pub use sections::Settings;
pub(crate) use table::parameters;
pub use table::{Parameter, Section};
pub use value::{Secret, Value};
