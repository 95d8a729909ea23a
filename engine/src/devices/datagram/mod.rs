//! The `udp` and `ud` devices: one reliability layer over two kinds of unreliable datagram.
//!
//! | Module | Job | Thread |
//! |---|---|---|
//! | `device` | The `Device`, which drives the context while the engine ticks | the engine's |
//! | `poll_backoff` | How often to look for datagrams | the engine's |
//! | `async_progress` | Drives the context while the engine does not | housekeeping |
//! | `context`, `links`, `link` | The data ports and their links, from start to end | either |
//! | `reliable` | One link's window, acknowledgements and fragments, free of I/O | either |
//! | `connections` | The connection manager, on the control ports | housekeeping |
//! | `ports` | What `udp` and `ud` each provide | both |

mod async_progress;
pub(crate) mod connections;
mod context;
pub(crate) mod device;
mod link;
mod links;
mod poll_backoff;
pub(crate) mod ports;
pub(crate) mod reliable;
#[cfg(feature = "verbs")]
pub mod ud;
pub mod udp;
