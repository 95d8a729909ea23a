//! PMI-1's barrier, and the roll call that says who is missing when it times out.
//!
//! The store shows nothing until a barrier completes, so waiting ranks sign in with the launcher's name
//! service, which answers at once. Under Slurm each such request is a call to `srun` that blocks the
//! host's other ranks. So a rank signs in only when it has waited unusually long.

use std::time::{Duration, Instant};

use super::{Pmi1, Reply};
use crate::bootstrap::store::ROLL_CALL_TIME;
use crate::bootstrap::{BootstrapError, MissingRanks, deadline_after};

/// The name service is one list in one process: larger jobs leave it alone.
const ROLL_CALL_MAX_RANKS: u32 = 4096;

/// How long a rank waits before it signs in, unless a quarter of the time-out is less.
const SIGN_IN_DELAY: Duration = Duration::from_secs(5);

/// A rank's stay in one barrier.
pub(super) struct Barrier<'a> {
    session: &'a mut Pmi1,
    complete: bool,
}

impl<'a> Barrier<'a> {
    pub(super) fn enter(session: &'a mut Pmi1) -> Result<Self, BootstrapError> {
        session.fences += 1;
        session.send("cmd=barrier_in")?;
        Ok(Self { session, complete: false })
    }

    /// Waits for every rank to enter.
    pub(super) fn wait(mut self) -> Result<(), BootstrapError> {
        let timeout = self.session.timeout;
        let (deadline, delay) = (deadline_after(timeout), SIGN_IN_DELAY.min(timeout / 4));
        self.wait_until(deadline_after(delay))?;
        let signed_in = !self.complete && self.sign_in(deadline)?;
        // A rank that came just in time needs its own delay to sign in, or it would be called missing.
        self.wait_until(if signed_in { deadline + delay } else { deadline })?;
        let missing =
            if signed_in { self.call_roll(ROLL_CALL_TIME)? } else { MissingRanks::default() };
        if self.complete { Ok(()) } else { Err(BootstrapError::Timeout { timeout, missing }) }
    }

    fn wait_until(&mut self, deadline: Instant) -> Result<(), BootstrapError> {
        if !self.complete
            && let Some(reply) = self.session.receive(deadline)?
        {
            reply.success("barrier_in", "barrier_out")?;
            self.complete = true;
        }
        Ok(())
    }

    /// Asks the name service, whose answer may come before or after the barrier's.
    fn ask(&mut self, request: &str, deadline: Instant) -> Result<Option<Reply>, BootstrapError> {
        self.session.send(request)?;
        let mut reply = self.session.receive(deadline)?;
        if let Some(end) = reply.take_if(|reply| reply.field("cmd") == Some("barrier_out")) {
            end.success("barrier_in", "barrier_out")?;
            self.complete = true;
            // Slurm takes whatever one read brings for one request, so the next must wait for this answer.
            reply = self.session.receive(deadline_after(self.session.timeout))?;
        }
        self.session.unanswered += u32::from(reply.is_none());
        Ok(reply)
    }

    fn roll_name(&self, rank: u32) -> String {
        format!("tickwire-{}-{}-{rank}", self.session.store_name, self.session.fences)
    }

    fn sign_in(&mut self, deadline: Instant) -> Result<bool, BootstrapError> {
        let place = self.session.place;
        if place.size > ROLL_CALL_MAX_RANKS {
            return Ok(false);
        }
        let request = format!("cmd=publish_name service={} port=here", self.roll_name(place.rank));
        let reply = self.ask(&request, deadline)?;
        Ok(reply.is_some_and(|reply| reply.success("publish_name", "publish_result").is_ok()))
    }

    /// Asks after each rank, for `time` at most, unless the barrier completes.
    pub(super) fn call_roll(&mut self, time: Duration) -> Result<MissingRanks, BootstrapError> {
        let (deadline, size) = (deadline_after(time), self.session.place.size);
        let (mut missing, mut rank) = (Vec::new(), 0);
        while rank < size && !self.complete && Instant::now() < deadline {
            let request = format!("cmd=lookup_name service={}", self.roll_name(rank));
            let Some(reply) = self.ask(&request, deadline)? else { break };
            if reply.success("lookup_name", "lookup_result").is_err() {
                missing.push(rank);
            }
            rank += 1;
        }
        Ok(MissingRanks::from_iter(missing).with_unchecked(size - rank))
    }
}
