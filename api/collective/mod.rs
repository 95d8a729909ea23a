//! Collectives: schedules of messages on reserved contexts, advanced without blocking.

mod call;
mod channel;
mod revoke;
mod run;
mod schedule;

pub(crate) use self::revoke::History;
pub use self::run::Collective;
use crate::{Error, Job, Plain};

/// See [Collectives](Job#collectives) for the rules that these share.
impl Job {
    /// Returns once every rank has called it. It does not wait for other messages to arrive.
    pub fn barrier(&mut self) -> Result<(), Error> {
        Collective::barrier(self).complete(self, unchanged).map(drop)
    }

    /// Returns once every rank has called it from `finish`.
    pub(crate) fn meet_to_finish(&mut self) -> Result<(), Error> {
        Collective::finish(self).complete(self, unchanged).map(drop)
    }

    /// Gives every rank the `data` of rank `root`.
    pub fn broadcast<T: Plain + Copy>(&mut self, root: usize, data: &mut [T]) -> Result<(), Error> {
        let result = Collective::broadcast(self, root, data).complete(self, unchanged)?;
        data.copy_from_slice(&result);
        Ok(())
    }

    /// Returns every rank's `data`, one after another in rank order.
    pub fn all_gather<T: Plain + Copy>(&mut self, data: &[T]) -> Result<Vec<T>, Error> {
        Collective::all_gather(self, data).complete(self, unchanged)
    }

    /// Combines the ranks' `data`, element by element, and gives every rank the very same bits.
    ///
    /// `operator` gets the lower ranks' value first, so it need not be commutative. How the values are
    /// bracketed depends only on the job's size, so a floating-point sum is the same in every run.
    pub fn all_reduce<T: Plain + Copy>(
        &mut self,
        data: &mut [T],
        operator: impl FnMut(T, T) -> T,
    ) -> Result<(), Error> {
        let result = Collective::all_reduce(self, data).complete(self, operator)?;
        data.copy_from_slice(&result);
        Ok(())
    }
}

/// The operator of a collective that combines nothing.
fn unchanged<T>(ours: T, _: T) -> T {
    ours
}
