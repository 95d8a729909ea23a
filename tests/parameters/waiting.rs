//! `wait.*`.

use std::time::Duration;

use tickwire::{Engine, Error};

use crate::common::wait_limit;
use crate::duo::{Parameters, config};

/// Far more ticks than an idle wait makes if it sleeps, however long it is.
const SPINNING: u64 = 2000;

fn ticks_in_idle_wait(parameters: Parameters, span: Duration) -> u64 {
    let mut engine = Engine::with_config(&config(parameters)).unwrap();
    assert_eq!(engine.wait_completion(Some(span)).unwrap_err(), Error::TimedOut);
    engine.counters().ticks
}

#[test]
fn a_wait_sleeps_once_it_has_spun_unless_told_not_to() {
    assert!(ticks_in_idle_wait(&[("wait.spin", "0s")], Duration::from_millis(200)) < SPINNING);
    for parameters in [&[("wait.spin", "1h")][..], &[("wait.spin", "0s"), ("wait.sleep", "false")]]
    {
        // A busy machine may leave a short wait no time to spin in.
        let spans = (0..).map(|doublings| Duration::from_millis(20 << doublings));
        let mut spans = spans.take_while(|&span| span < wait_limit());
        assert!(
            spans.any(|span| ticks_in_idle_wait(parameters, span) > SPINNING),
            "{parameters:?}"
        );
    }
}
