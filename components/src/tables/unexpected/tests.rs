//! The table against a plain list.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::envelope::{ANY_SOURCE, StatusExt};

fn peer(number: u8) -> Peer {
    Peer::new(u32::from(number % 3), 1)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// There are more masks than indexes, so indexes come and go too.
    #[test]
    fn a_look_up_finds_a_senders_earliest_match_whatever_was_given_back(
        steps in proptest::collection::vec((0u8..8, any::<u8>(), 0u64..16, 0u64..16), 0..300),
    ) {
        let (mut table, mut listed, mut aside) = (Unexpected::default(), Vec::new(), Vec::new());
        for (number, (step, who, tag, mask)) in (0..).zip(steps) {
            let chosen = |rows: &Vec<u32>| usize::from(who).checked_rem(rows.len());
            match step {
                0..=2 => {
                    let status = Status::new(peer(who), Context(0), Tag(tag), 0);
                    let body = Body::Announced(Request::from_bits(number), None);
                    listed.push(table.insert(status, Ordinal(number), body));
                    table.list(listed[listed.len() - 1]);
                }
                3 => if let Some(at) = chosen(&aside) {
                    listed.push(aside.swap_remove(at));
                    table.list_again(listed[listed.len() - 1]);
                }
                4 => if let Some(row) = chosen(&listed).map(|at| listed[at]) {
                    let (source, send) = (table.status(row).source, table.ordinal(row).0);
                    let (send, is_announced) = (Request::from_bits(send), !table.is_lost(row));
                    prop_assert_eq!(table.find_send(source, send), is_announced.then_some(row));
                    table.replace(row, Body::Lost);
                }
                _ => {
                    let source = if who > 127 { ANY_SOURCE } else { peer(who) };
                    let pattern = Pattern::new(source, Context(0), Tag(tag), mask);
                    let found = table.find(&pattern);
                    let sender = found.map_or(source, |row| table.status(row).source);
                    let pattern = Pattern { source: sender, ..pattern };
                    let matching = listed.iter().filter(|&&row| pattern.matches(&table.status(row)));
                    prop_assert_eq!(found, matching.min_by_key(|&&row| table.ordinal(row)).copied());
                    let Some(row) = found else { continue };
                    listed.retain(|&other| other != row);
                    if step == 5 {
                        table.remove(row);
                    } else {
                        table.set_aside(row);
                        aside.push(row);
                    }
                }
            }
        }
        prop_assert_eq!(table.is_empty(), listed.is_empty());
        listed.retain(|&row| table.status(row).source == peer(0));
        listed.sort_by_key(|&row| table.ordinal(row));
        prop_assert_eq!(table.listed_of(peer(0)), listed);
    }
}

#[test]
fn a_large_table_is_freed_once_it_is_empty() {
    let (mut table, status) = (Unexpected::default(), Status::new(peer(0), Context(0), Tag(0), 0));
    let rows: Vec<_> =
        (0..=ROWS_KEPT).map(|_| table.insert(status, Ordinal(0), Body::Lost)).collect();
    rows.into_iter().for_each(|row| _ = table.remove(row));
    assert_eq!((table.order.capacity(), table.rows.bodies.capacity()), (0, 0));
}
