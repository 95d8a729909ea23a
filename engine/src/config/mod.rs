//! Parameters: one typed table, set by files, the environment and code.
//!
//! `table.rs` says how to add a parameter or a section. [`Config`] gathers the layers, and the
//! engine reads the resulting [`Settings`]. A device that opens an adapter calls
//! [`Settings::for_adapter`] first, to apply its profiles; [`Profile::write`] stores a new one.

mod cpu;
mod document;
mod layers;
mod misspelling;
mod problem;
mod profile;
mod quantity;
pub mod sections;
mod selector;
mod settings;
mod table;
pub mod text;
mod value;

pub use cpu::cpu_name;
pub use document::FORMAT_VERSION;
pub use layers::{Config, Resolve, check_everywhere, check_text, unchecked};
pub use problem::{ConfigError, Findings, Origin, Place};
pub use profile::{AdapterId, Profile};
pub use quantity::Size;
pub use sections::Settings;
pub use selector::Selector;
pub use settings::Provenance;
pub(crate) use table::parameters;
pub use table::{Parameter, Section};
pub(crate) use value::choice;
pub use value::{Secret, Value};
