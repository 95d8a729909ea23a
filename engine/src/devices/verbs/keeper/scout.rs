//! Proves that a path carries packets before its link is handed to the engine.
//!
//! A handshake may cross another network than the link will, and connecting a queue pair sends
//! nothing. So each end makes one more, which lasts only for the handshake and completes where the
//! engine does not poll, and the dialler waits for an empty write on it to be acknowledged.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tickwire_components::error::{Cause, Fault};

use super::handshake::Stage;
use super::wire::Message;
use super::{Keeper, Stop};
use crate::devices::verbs::connection::{Connection, SendLimits, initialise};
use crate::devices::verbs::fabric::{Capacity, Completion, CompletionQueue, QueuePair, ffi};
use crate::devices::verbs::local::Local;

/// One end's queue pair for the proof.
pub struct Scout {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
}

impl Scout {
    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Connects it to the other end's, along the link's path.
    pub fn connect(&self, local: &Local, link: &Connection, number: u32) -> Result<(), Fault> {
        let limits =
            SendLimits { reads: 0, ack_timeout: ack_timeout(local.timeout), retry_count: 7 };
        link.connect_one(local, &self.pair, number, limits)
    }

    /// Sends the write, once the other end has connected too.
    pub fn set_out(&self) -> io::Result<()> {
        self.completions.arm()?;
        let write = ffi::ibv_send_wr {
            opcode: ffi::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            send_flags: ffi::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        // SAFETY: an empty write names no memory at either end.
        unsafe { self.pair.post_sends(&mut [write]) }
    }

    /// Whether the write was acknowledged, once that is known.
    fn got_through(&self) -> Option<bool> {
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

impl Keeper {
    pub(super) fn scout(&self, link: &Connection) -> Result<Scout, Fault> {
        let (port, context) = (link.near.port(&self.local), link.near.context(&self.local));
        let make = || {
            let completions = CompletionQueue::new(&self.scout_channels[port.adapter], 2)?;
            let capacity = Capacity { sends: 1, receives: 0, inline: 0 };
            let pair = QueuePair::new(ffi::ibv_qp_type::IBV_QPT_RC, &completions, None, capacity)?;
            initialise(&pair, port, context, false).map(|()| Scout { pair, completions })
        };
        make().map_err(|error| context.fault("making a queue pair", &error))
    }

    /// Goes on with the handshakes whose writes have ended.
    pub(super) fn hear_scouts(&mut self, domain: usize) {
        self.scout_channels[domain].quiet();
        let mut ended = Vec::new();
        self.scouting.retain(|serial| {
            let scout = self.sessions.get(serial).and_then(|session| session.scout.as_ref());
            let outcome = scout.and_then(Scout::got_through);
            ended.extend(outcome.map(|got_through| (*serial, got_through)));
            scout.is_some() && outcome.is_none()
        });
        for (serial, got_through) in ended {
            self.advance(serial, |keeper, session| match &session.stage {
                Stage::Scouting(link) if got_through => {
                    let numbers = link.numbers();
                    keeper.hand_over(session);
                    session.wire.send(&Message::Numbers(numbers));
                    Ok(())
                }
                Stage::Scouting(link) => Err(Stop::Fault(link.no_answer(&keeper.local))),
                _ => Err(Cause::Protocol.into()),
            });
        }
    }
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
