//! Proves that a path carries packets before its link is handed to the engine.
//!
//! A handshake may cross another network than the link will, and connecting a queue pair sends
//! nothing. So each end makes one more, which lasts only for the set-up and completes where the
//! engine does not poll, and the dialler waits for an empty write on it to be acknowledged.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tickwire_components::error::Fault;

use crate::devices::verbs::connection::{Connection, SendLimits, initialise};
use crate::devices::verbs::fabric::{
    Capacity, Completion, CompletionChannel, CompletionQueue, QueuePair, ffi,
};
use crate::devices::verbs::local::Local;

/// One end's queue pair for the proof.
pub struct PathProbe {
    queue_pair: QueuePair,
    completions: Arc<CompletionQueue>,
}

impl PathProbe {
    /// A probe for the path of `link`, whose completion makes `channel` readable.
    pub fn new(
        local: &Local,
        link: &Connection,
        channel: &Arc<CompletionChannel>,
    ) -> Result<Self, Fault> {
        let context = link.near.context(local);
        let make = || {
            let completions = CompletionQueue::new(channel, 2)?;
            let capacity = Capacity { sends: 1, receives: 0, inline: 0 };
            let kind = ffi::ibv_qp_type::IBV_QPT_RC;
            let queue_pair = QueuePair::new(kind, &completions, None, capacity)?;
            initialise(&queue_pair, link.near.port(local), context, false)?;
            Ok(Self { queue_pair, completions })
        };
        make().map_err(|error| context.fault("making a queue pair", &error))
    }

    pub fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    /// Connects it to the other end's, along the link's path.
    pub fn connect(&self, local: &Local, link: &Connection, number: u32) -> Result<(), Fault> {
        let ack_timeout = ack_timeout(local.timeout);
        let limits = SendLimits { reads: 0, ack_timeout, retry_count: 7 };
        link.connect_one(local, &self.queue_pair, number, limits)
    }

    /// Sends the write, once the other end has connected too.
    pub fn send(&self) -> io::Result<()> {
        // A queue reports only the completions that come after it was armed.
        self.completions.arm()?;
        let write = ffi::ibv_send_wr {
            opcode: ffi::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            send_flags: ffi::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        // SAFETY: an empty write names no memory at either end.
        unsafe { self.queue_pair.post_sends(&mut [write]) }
    }

    /// Whether the write was acknowledged, once that is known.
    pub fn was_acknowledged(&self) -> Option<bool> {
        let mut batch = [Completion::default()];
        (self.completions.poll(&mut batch) == 1).then(|| batch[0].is_valid())
    }
}

/// The least code with which an adapter's eight tries outlast `timeout`. It stops at 4 s a try, so
/// that one lost packet never costs more.
fn ack_timeout(timeout: Duration) -> u8 {
    let outlasts = |code: &u8| Duration::from_nanos(4096 << code) * 8 >= timeout;
    (1..20).find(outlasts).unwrap_or(20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_adapter_keeps_trying_until_the_handshake_is_given_up() {
        let codes = [1, 10_000, u64::MAX].map(|millis| ack_timeout(Duration::from_millis(millis)));
        assert_eq!(codes, [5, 19, 20]);
    }
}
