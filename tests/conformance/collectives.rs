//! A job's collectives.

use tickwire::{Options, Source, Tag};

use crate::common::{LONG, Plan, SHORT, assert_pattern, assert_received, pattern};

#[test]
fn collectives_give_every_rank_the_same_result() {
    Plan::everywhere().unthreaded().ranks(3).run(|node| {
        let (mut job, rank) = (node.job(), node.rank);
        for (root, len) in [(0, 0), (1, SHORT), (2, LONG)] {
            let mut bytes = pattern(rank as u64, len);
            let all = job.all_gather(&bytes).unwrap();
            assert!(all == [0, 1, 2].map(|seed| pattern(seed, len)).concat());
            job.broadcast(root, &mut bytes).unwrap();
            assert_pattern(&bytes, root as u64, len);
        }

        // Writing one number after another shows the order, and floats show the bracketing.
        let mut digits = [[rank as u64 + 1, 10]];
        job.all_reduce(&mut digits, |[high, by], [low, scale]| [high * scale + low, by * scale])
            .unwrap();
        assert_eq!(digits, [[123, 1000]]);
        let mut sum = [[1e16, 1.0, -1e16f64][rank]];
        job.all_reduce(&mut sum, |left, right| left + right).unwrap();
        assert_eq!(job.all_gather(&[sum[0].to_bits()]).unwrap(), [sum[0].to_bits(); 3]);
        job.finish().unwrap();
    });
}

#[test]
fn a_barrier_waits_for_all_and_keeps_clear_of_the_applications_messages() {
    Plan::everywhere().unthreaded().ranks(3).run(|node| {
        let mut job = node.job();
        let wildcard = job.recv(Source::Any, Options::any_tag(), vec![0u8; SHORT], 7).unwrap();
        job.barrier().unwrap();
        assert!(job.test(wildcard).unwrap().is_none());
        job.barrier().unwrap();
        let next = job.peer((node.rank + 1) % 3);
        if node.rank == 2 {
            node.linger();
        }
        job.send_copy(next, Tag(1), &pattern(1, SHORT)).unwrap();
        job.flush_blocking(next).unwrap();
        job.barrier().unwrap();
        assert_received(&job.next_completion().unwrap(), 1, SHORT);
        assert!(job.next_completion().is_none());
        job.finish().unwrap();
    });
}
