//! How one rank's failure in a collective reaches all the others.
//!
//! A rank that fails tells all its neighbours, and waits only on neighbours. So whoever waits for a
//! rank either gets the message, sees that rank go, or is told, and then tells its own neighbours.

use std::time::Duration;

use super::channel::{self, Channel, Failure, Pending};
use super::schedule::Ring;
use crate::{Error, Job, Request, Tag};

const REVOKE: (Channel, Tag) = (Channel::Revoke, Tag(0));
const NOTICE_MAX_BYTES: usize = 1024;

/// How long a failed rank goes on ticking to get its notices out. Any that are left go with later ticks.
const NOTICE_TIME: Duration = Duration::from_secs(1);

/// What a job remembers between collectives.
#[derive(Default)]
pub(crate) struct History {
    /// The number of the latest collective to start.
    number: u64,
    /// Whether that one has yet to end.
    running: bool,
    /// The earliest failure that a neighbour has reported, and in which collective.
    reported: Option<(u64, Failure)>,
    /// The receive of a notice that is on its way in.
    arriving: Option<Request>,
    failure: Option<Failure>,
    notices: Vec<Request>,
    /// The cancelled requests of the collective that failed.
    leftovers: Vec<Request>,
}

/// Notes that a collective starts.
pub(super) fn begin(job: &mut Job) {
    if job.ranks.collectives.running {
        let failure =
            Failure { rank: job.rank(), reason: "it left a collective unfinished".into() };
        fail(job, failure, []);
    }
    let history = &mut job.ranks.collectives;
    (history.number, history.running) = (history.number + 1, true);
}

/// Notes that the collective has succeeded.
pub(super) fn end(job: &mut Job) {
    job.ranks.collectives.running = false;
}

/// Fails if this collective, or an earlier one, has failed here or on a neighbour.
///
/// News of a later one waits its turn: a neighbour that has got that far has done its part in this one.
pub(super) fn check(job: &mut Job) -> Result<(), Failure> {
    while let Some(request) = job
        .ranks
        .collectives
        .arriving
        .take()
        .or_else(|| channel::receive_arrived(job, REVOKE, NOTICE_MAX_BYTES))
    {
        let Ok(Some(done)) = job.test(request) else {
            job.ranks.collectives.arriving = Some(request);
            break;
        };
        let notice = done.result.ok().and(done.buffer.bytes()).and_then(decode);
        let reported = &mut job.ranks.collectives.reported;
        *reported = reported.take().into_iter().chain(notice).min_by_key(|(number, _)| *number);
    }
    let history = &job.ranks.collectives;
    let reported = history.reported.as_ref().filter(|(number, _)| *number <= history.number);
    history
        .failure
        .as_ref()
        .or(reported.map(|(_, failure)| failure))
        .map_or(Ok(()), |failure| Err(failure.clone()))
}

/// Ends the collective and its `pending` operations and, the first time, tells the neighbours.
pub(super) fn fail(
    job: &mut Job,
    failure: Failure,
    pending: impl IntoIterator<Item = Pending>,
) -> Error {
    for Pending { request, .. } in pending {
        // One that cannot be cancelled completes by itself.
        let _ = job.cancel(request);
        job.ranks.collectives.leftovers.push(request);
    }
    if job.ranks.collectives.failure.is_none() {
        let notice = encode(job.ranks.collectives.number, &failure);
        for rank in Ring::of(job).neighbours() {
            let sent = Pending::send(job, rank, REVOKE, notice.clone());
            job.ranks.collectives.notices.extend(sent.map(|send| send.request));
        }
    }
    let history = &mut job.ranks.collectives;
    history.running = false;
    history.failure.get_or_insert(failure).clone().into()
}

/// Ticks until one of the `pending` operations has completed, or there is a notice to read.
pub(super) fn await_news(job: &mut Job, pending: impl Iterator<Item = Pending> + Clone) {
    let arriving = job.ranks.collectives.arriving;
    job.engine.worker.enter().block(None, |core| {
        let mut requests = pending.clone().map(|pending| pending.request).chain(arriving);
        let news = requests.any(|request| core.is_settled(request))
            || arriving.is_none() && channel::has_arrived(core, REVOKE);
        news.then_some(())
    });
}

/// Ticks until the notices have left, since the caller may not tick again for a long time.
pub(super) fn see_notices_off(job: &mut Job) {
    let (engine, history) = (&mut job.engine, &mut job.ranks.collectives);
    let deadline = engine.worker.enter().clock().deadline(NOTICE_TIME);
    engine.worker.enter().block(deadline, |core| {
        history.notices.iter().all(|&request| core.is_settled(request)).then_some(())
    });
    history.leftovers.append(&mut history.notices);
    history.leftovers.retain(|&request| matches!(engine.test(request), Ok(None)));
}

fn encode(number: u64, Failure { rank, reason }: &Failure) -> Vec<u8> {
    let mut notice =
        [&number.to_le_bytes(), &(*rank as u32).to_le_bytes()[..], reason.as_bytes()].concat();
    notice.truncate(NOTICE_MAX_BYTES);
    notice
}

fn decode(notice: &[u8]) -> Option<(u64, Failure)> {
    let (number, rest) = notice.split_first_chunk()?;
    let (rank, reason) = rest.split_first_chunk()?;
    let failure = Failure {
        rank: u32::from_le_bytes(*rank) as usize,
        reason: String::from_utf8_lossy(reason).into_owned(),
    };
    Some((u64::from_le_bytes(*number), failure))
}
