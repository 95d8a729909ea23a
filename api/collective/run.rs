//! Carries out a schedule, as far as it can go without waiting.

use std::task::Poll;
use std::{fmt, vec};

use tickwire_components::error::out_of_memory;
use tickwire_components::memory::fallible;

use super::call::{Call, Operation};
use super::channel::{Channel, Failure, PURPOSE, Pending};
use super::revoke;
use super::schedule::{self, Keep, Ring, Round};
use crate::{Error, Job, Plain, Tag};

const CHECK: (Channel, Tag) = (Channel::Check, Tag(0));

/// A collective under way, for simulations that run many ranks on one thread. Not a stable API.
///
/// Tick the job between steps, and step it to its end before the job's next collective.
#[must_use]
pub struct Collective<T> {
    call: Call,
    ring: Ring,
    /// Elements in one rank's data.
    block_len: usize,
    held: Vec<T>,
    /// Why there is nothing in `held`, until the first step reports it.
    unheld: Option<Error>,
    started: bool,
    rounds: vec::IntoIter<Round>,
    keep: Keep,
    /// Whether the send under way has all of `held`, and gives it back.
    lent: bool,
    send: Option<Pending>,
    receive: Option<Pending>,
    check_send: Option<Pending>,
    check_receive: Option<Pending>,
}

impl<T> fmt::Debug for Collective<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective")
            .field("rounds_left", &self.rounds.len())
            .finish_non_exhaustive()
    }
}

impl Collective<u8> {
    /// Starts [`Job::barrier`].
    pub fn barrier(job: &mut Job) -> Self {
        Self::start(job, Operation::Barrier, 0, &[])
    }

    /// Starts a barrier that only other ranks' [`Job::finish`] joins.
    pub(super) fn finish(job: &mut Job) -> Self {
        Self::start(job, Operation::Finish, 0, &[])
    }
}

impl<T: Plain + Copy> Collective<T> {
    /// Starts [`Job::broadcast`].
    pub fn broadcast(job: &mut Job, root: usize, data: &[T]) -> Self {
        Self::start(job, Operation::Broadcast, root, data)
    }

    /// Starts [`Job::all_gather`].
    pub fn all_gather(job: &mut Job, data: &[T]) -> Self {
        Self::start(job, Operation::AllGather, 0, data)
    }

    /// Starts [`Job::all_reduce`].
    pub fn all_reduce(job: &mut Job, data: &[T]) -> Self {
        Self::start(job, Operation::AllReduce, 0, data)
    }

    fn start(job: &mut Job, operation: Operation, root: usize, data: &[T]) -> Self {
        revoke::begin(job);
        let ring = Ring::of(job);
        let rounds = match operation {
            Operation::Barrier | Operation::Finish => schedule::barrier(ring),
            Operation::Broadcast => schedule::broadcast(ring, root % ring.size),
            Operation::AllGather => schedule::all_gather(ring),
            Operation::AllReduce => schedule::all_reduce(ring),
        };
        let contributes = operation != Operation::Broadcast || root == ring.rank;
        let held = fallible::copied(if contributes { data } else { &[] }, PURPOSE);
        Self {
            call: Call { operation, root, bytes: size_of_val(data) },
            ring,
            block_len: data.len(),
            unheld: held.as_ref().err().cloned(),
            held: held.unwrap_or_default(),
            started: false,
            rounds: rounds.into_iter(),
            keep: Keep::Append,
            lent: false,
            send: None,
            receive: None,
            check_send: None,
            check_receive: None,
        }
    }

    /// Does what can be done now. `operator` is used only by a reduction.
    pub fn step(
        &mut self,
        job: &mut Job,
        operator: impl FnMut(T, T) -> T,
    ) -> Poll<Result<Vec<T>, Error>> {
        match revoke::check(job).and_then(|()| self.advance(job, operator)) {
            Ok(false) => Poll::Pending,
            Ok(true) => {
                revoke::end(job);
                if self.call.operation == Operation::AllGather {
                    self.held.rotate_right(self.ring.rank * self.block_len);
                }
                Poll::Ready(Ok(std::mem::take(&mut self.held)))
            }
            Err(failure) => {
                let slots = [
                    &mut self.send,
                    &mut self.receive,
                    &mut self.check_send,
                    &mut self.check_receive,
                ];
                Poll::Ready(Err(revoke::fail(
                    job,
                    failure,
                    slots.into_iter().filter_map(Option::take),
                )))
            }
        }
    }

    /// Says whether the collective has finished.
    fn advance(
        &mut self,
        job: &mut Job,
        mut operator: impl FnMut(T, T) -> T,
    ) -> Result<bool, Failure> {
        if let Some(error) = self.unheld.take() {
            return Err(Failure::of(self.ring.rank, error));
        }
        if !std::mem::replace(&mut self.started, true) {
            self.post_check(job)?;
        }
        self.settle_check(job)?;
        loop {
            if let Some(sent) = Pending::take(&mut self.send, job)?
                && self.lent
            {
                self.held = sent;
            }
            if let Some(received) = Pending::take::<T>(&mut self.receive, job)? {
                match self.keep {
                    Keep::Append => {
                        self.held.try_reserve_exact(received.len()).map_err(|_| {
                            let error = out_of_memory(PURPOSE, size_of_val(&received[..]));
                            Failure::of(self.ring.rank, error)
                        })?;
                        self.held.extend(received);
                    }
                    Keep::Replace => self.held = received,
                    Keep::Combine => self
                        .held
                        .iter_mut()
                        .zip(received)
                        .for_each(|(ours, theirs)| *ours = operator(*ours, theirs)),
                }
            }
            if self.send.is_some() || self.receive.is_some() {
                return Ok(false);
            }
            match self.rounds.next() {
                Some(round) => self.post_round(job, round)?,
                None => return Ok(self.check_send.is_none() && self.check_receive.is_none()),
            }
        }
    }

    fn post_round(&mut self, job: &mut Job, round: Round) -> Result<(), Failure> {
        let envelope = (Channel::Data, self.call.tag());
        (self.keep, self.lent) = (round.keep, round.receive.is_none());
        if let Some(from) = round.receive {
            self.receive = Some(Pending::receive::<T>(
                job,
                from.rank,
                envelope,
                from.blocks * self.block_len,
            )?);
        }
        if let Some(to) = round.send {
            let data = if self.lent {
                std::mem::take(&mut self.held)
            } else {
                fallible::copied(&self.held[..to.blocks * self.block_len], PURPOSE)
                    .map_err(|error| Failure::of(self.ring.rank, error))?
            };
            self.send = Some(Pending::send(job, to.rank, envelope, data)?);
        }
        Ok(())
    }

    /// Passes the call one place round the ring, alongside the first round. If any two ranks' calls differ
    /// then two adjacent ranks' do, so a mistake is an error and never a hang.
    fn post_check(&mut self, job: &mut Job) -> Result<(), Failure> {
        let Ring { rank, size } = self.ring;
        if self.call.root >= size {
            return Err(Failure {
                rank,
                reason: format!("it called {} in a job of {size}", self.call),
            });
        }
        if size > 1 {
            self.check_receive =
                Some(Pending::receive::<[u64; 3]>(job, self.ring.above(1), CHECK, 1)?);
            self.check_send =
                Some(Pending::send(job, self.ring.below(1), CHECK, vec![self.call.to_words()])?);
        }
        Ok(())
    }

    fn settle_check(&mut self, job: &mut Job) -> Result<(), Failure> {
        let theirs = Pending::take(&mut self.check_receive, job)?.and_then(|mut words| words.pop());
        if let Some(theirs) = theirs.map(Call::from_words).filter(|&theirs| theirs != self.call) {
            let reason =
                format!("it called {theirs}, but rank {} called {}", self.ring.rank, self.call);
            return Err(Failure { rank: self.ring.above(1), reason });
        }
        Pending::take::<[u64; 3]>(&mut self.check_send, job).map(drop)
    }

    /// Steps and ticks until the collective ends.
    pub(super) fn complete(
        mut self,
        job: &mut Job,
        mut operator: impl FnMut(T, T) -> T,
    ) -> Result<Vec<T>, Error> {
        job.engine.worker.enter().check_origin()?;
        loop {
            if let Poll::Ready(outcome) = self.step(job, &mut operator) {
                return outcome.inspect_err(|_| revoke::see_notices_off(job));
            }
            let pending = [self.send, self.receive, self.check_send, self.check_receive];
            revoke::await_news(job, pending.into_iter().flatten());
        }
    }
}
