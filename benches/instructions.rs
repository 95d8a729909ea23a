//! A fixed amount of work for an instruction counter: `instructions WORKLOAD COUNT`.
//!
//! `.ci/instructions` runs it under callgrind, counting only inside `counted`, and divides by
//! `COUNT`. Both ends of each message are included.

mod common;

use common::End;

/// Runs `count` messages in batches of as many as there are buffers, or `count` idle ticks.
#[inline(never)]
fn counted(workload: &str, count: usize, sender: &mut End, receiver: &mut End) {
    let batch = sender.buffers.len();
    let spread = u64::from(workload == "match");
    if workload == "idle" {
        return (0..count).for_each(|_| sender.engine.tick());
    }
    for _ in 0..count / batch {
        receiver.receive_all(receiver.peer.into(), |index| spread * index);
        sender.send_all(|index| spread * (batch as u64 - 1 - index));
        common::finish(sender, receiver, batch);
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    // `cargo bench` passes flags, not a workload: there is nothing to time here.
    let [_, workload, count] = &arguments[..] else { return };
    let batch = match workload.as_str() {
        "idle" | "lone" => 1,
        "rate" => 64,
        "match" => 16_384,
        _ => return,
    };
    let (mut sender, mut receiver) = common::pair(batch);
    counted(workload, count.parse().expect("a count"), &mut sender, &mut receiver);
}
