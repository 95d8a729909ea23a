//! `wait.*`.

use std::time::Duration;

use tickwire::Engine;

use crate::duo::{Parameters, config};

/// Whether an idle wait gave up the processor of its own accord, which yielding does not count as.
fn sleeps(parameters: Parameters) -> bool {
    let sleeps_so_far = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    let mut engine = Engine::with_config(&config(parameters)).unwrap();
    // A page fault may sleep too, and a busy machine may use up a wait, so most waits decide.
    let slept = (0..9).filter(|_| {
        let before = sleeps_so_far();
        assert!(engine.wait_completion(Some(Duration::from_millis(50))).is_err());
        sleeps_so_far() > before
    });
    slept.count() > 4
}

#[test]
fn a_wait_sleeps_once_it_has_spun_unless_told_not_to() {
    assert!(sleeps(&[("wait.spin", "0s")]));
    assert!(!sleeps(&[("wait.spin", "1h")]));
    assert!(!sleeps(&[("wait.spin", "0s"), ("wait.sleep", "false")]));
}
