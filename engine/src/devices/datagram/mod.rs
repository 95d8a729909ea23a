//! The `udp` and `ud` devices: one reliability layer over two kinds of unreliable datagram.
//!
//! | Module | Job | Thread |
//! |---|---|---|
//! | `reliable` | One link's window, acknowledgements and fragments, free of I/O | either |
//! | `control` | Handshakes and liveness probes | housekeeping |
//! | `station`, `links`, `link` | A carrier with its links, from their start to their end | either |
//! | `device` | The `Device`, which drives the station while the engine ticks | the engine's |
//! | `pace` | How often to look for datagrams | the engine's |
//! | `deputy` | Drives the station while the engine does not | housekeeping |
//! | `carrier` | What `udp` and `ud` each provide | both |

mod carrier;
pub(crate) mod control;
mod deputy;
mod device;
mod link;
mod links;
mod pace;
pub(crate) mod reliable;
mod station;
#[cfg(all(test, not(loom)))]
mod trials;
#[cfg(feature = "verbs")]
pub mod ud;
pub mod udp;
