//! Tagged messages and one-sided operations over shared memory, RDMA verbs and UDP.

pub use tickwire_engine::config::{Config, ConfigError};
