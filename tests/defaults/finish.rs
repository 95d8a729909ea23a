//! `finish` gives the same answer however the ranks' calls interleave.

use std::sync::Arc;
use std::thread;

use tickwire::{Address, Cause, Error, Job, Options, Tag};

use crate::{DEVICES, LONG, engine, fault, next};

/// Runs `body` as each of `size` ranks, and gives their results.
fn run<T: Send>(
    (device, size): (&str, usize),
    parameters: &[(&str, &str)],
    body: impl Fn(Job) -> T + Sync,
) -> Vec<T> {
    let engines: Vec<_> = (0..size).map(|_| engine(device, parameters)).collect();
    let addresses: Arc<[Address]> = engines.iter().map(|engine| engine.address()).collect();
    thread::scope(|scope| {
        let start = |(rank, engine)| {
            let (job, body) =
                (Job::from_addresses(engine, rank, addresses.clone()).unwrap(), &body);
            scope.spawn(move || body(job))
        };
        let ranks: Vec<_> = engines.into_iter().enumerate().map(start).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn short_messages_that_nobody_receives_are_no_error_even_past_every_limit() {
    let tight = [("unexpected.budget", "64K"), ("unexpected.max_envelopes", "1000")];
    for device in DEVICES.repeat(3) {
        let results = run((device, 3), &tight, |mut job| {
            let next = (job.rank() + 1) % job.size();
            let peer = job.peer(next);
            (0..3000).for_each(|_| job.send_copy(peer, Tag(1), &[0u8; 100]).unwrap());
            job.finish()
        });
        assert_eq!(results, [Ok(()), Ok(()), Ok(())]);
    }
}

#[test]
fn a_long_or_synchronous_message_that_nobody_receives_fails_its_sender_alone() {
    for device in DEVICES.repeat(5) {
        let results = run((device, 4), &[], |mut job| {
            if job.rank() == 1 {
                let peer = job.peer(3);
                job.send_buffered(peer, Tag(1), &vec![0u64; LONG]).unwrap();
                job.send(peer, Options::new(Tag(1)).synchronous(), vec![0u8], 0).unwrap();
                job.send_copy(peer, Tag(1), &[0u8]).unwrap();
            }
            job.finish().map_err(|error| error.to_string())
        });
        let expected = "rank 3 is gone: it closed the connection (it has called `finish`); \
                        2 messages were never matched by a receive";
        assert_eq!(results, [Ok(()), Err(expected.into()), Ok(()), Ok(())]);
    }
}

#[test]
fn a_receive_that_names_a_finished_rank_fails_after_its_last_message() {
    for device in DEVICES {
        run((device, 4), &[], |mut job| {
            let peer = job.peer(0);
            if job.rank() == 0 {
                let heir = job.peer(1);
                job.send_buffered(heir, Tag(1), &vec![7u64; LONG]).unwrap();
            } else {
                if job.rank() == 1 {
                    assert_eq!(next(&mut job, peer), Ok(7));
                }
                let fault = fault(next(&mut job, peer));
                assert_eq!((fault.cause(), fault.rank()), (Cause::Closed, Some(0)));
                assert!(fault.to_string().contains("finish"), "{fault}");
            }
            job.finish().unwrap();
        });
    }
}

#[test]
fn a_finish_counts_what_a_rank_that_left_did_not_get() {
    let barrier = std::sync::Barrier::new(2);
    run(("shm", 2), &[], |mut job| {
        job.barrier().unwrap();
        if job.rank() == 1 {
            drop(job);
            barrier.wait();
            return;
        }
        let peer = job.peer(1);
        barrier.wait();
        // The barrier may have taken in the other's `Bye`, and then the sends are refused.
        let accepted = (0..3).filter(|_| job.send_copy(peer, Tag(1), &[0u8]).is_ok()).count();
        let error = job.finish().unwrap_err();
        assert!(matches!(error, Error::Collective { rank: 1, .. }), "{error}");
        assert_eq!(error.to_string().contains("3 messages were not"), accepted == 3, "{error}");
    });
}

#[test]
fn a_ranks_messages_to_itself_count_like_any_others() {
    for (words, unmatched) in [(1, None), (LONG, Some(1))] {
        let results = run(("shm", 1), &[], |mut job| {
            let own = job.peer(0);
            job.send_buffered(own, Tag(1), &vec![0u64; words]).unwrap();
            job.finish().err().map(|error| fault::<()>(Err(error)).unmatched())
        });
        assert_eq!(results, [unmatched]);
    }
}
