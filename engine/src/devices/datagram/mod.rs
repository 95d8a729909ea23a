//! The `udp` and `ud` devices: one reliability layer over two kinds of unreliable datagram.
//!
//! | Module | Job | Thread |
//! |---|---|---|
//! | `reliable` | One link's window, acknowledgements and fragments, free of I/O | the engine's |
//! | `control` | Handshakes and liveness probes | housekeeping |
//! | `device`, `links` | The `Device` that joins the two | the engine's |
//! | `carrier` | What `udp` and `ud` each provide | both |

mod carrier;
mod control;
mod device;
#[cfg(all(test, not(loom)))]
mod hosts;
mod links;
mod pace;
mod reliable;
#[cfg(feature = "verbs")]
pub mod ud;
pub mod udp;
