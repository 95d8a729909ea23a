//! A fixed amount of work for an instruction counter: `instructions WORKLOAD COUNT`.
//!
//! `.ci/instructions` runs it under callgrind, counting only inside `counted`, and divides by
//! `COUNT`. Both ends of each message are included.

mod common;

use common::End;
use tickwire::Tag;

/// Runs `count` messages in batches of as many as there are buffers, or `count` idle ticks.
#[inline(never)]
fn counted(workload: &str, count: usize, sender: &mut End, receiver: &mut End) {
    let batch = sender.buffers.len();
    let rounds = 0..count / batch;
    match workload {
        "idle" => rounds.for_each(|_| sender.engine.tick()),
        "blocking" => rounds.step_by(2).for_each(|_| {
            blocking(sender, receiver);
            blocking(receiver, sender);
        }),
        "lone" | "window" => rounds.for_each(|_| one_by_one(sender, receiver)),
        _ => rounds.for_each(|_| {
            let spread = u64::from(workload == "match");
            receiver.receive_all(receiver.peer.into(), |index| spread * index);
            sender.send_all(|index| spread * (batch as u64 - 1 - index));
            common::finish(sender, receiver, batch);
        }),
    }
}

#[inline(never)]
fn blocking(sender: &mut End, receiver: &mut End) {
    sender.engine.send_blocking(sender.peer, Tag(0), &[0u64]).unwrap();
    receiver.engine.recv_blocking(receiver.peer, Tag(0), &mut [0u64]).unwrap();
}

/// A batch of messages, with a call for each send, receive and completion.
fn one_by_one(sender: &mut End, receiver: &mut End) {
    let batch = sender.buffers.len();
    while let Some(buffer) = receiver.buffers.pop() {
        receiver.engine.recv(receiver.peer, Tag(0), buffer, 0).unwrap();
    }
    while let Some(buffer) = sender.buffers.pop() {
        sender.engine.send(sender.peer, Tag(0), buffer, 0).unwrap();
    }
    while sender.buffers.len() + receiver.buffers.len() < 2 * batch {
        for end in [&mut *sender, &mut *receiver] {
            end.engine.tick();
            while let Some(done) = end.engine.next_completion() {
                done.result.unwrap();
                end.buffers.push(done.buffer);
            }
        }
    }
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    // `cargo bench` passes flags, not a workload: there is nothing to time here.
    let [_, workload, count] = &arguments[..] else { return };
    let batch = match workload.as_str() {
        "idle" | "blocking" | "lone" => 1,
        "window" | "rate" => 64,
        "match" => 16_384,
        _ => return,
    };
    let (mut sender, mut receiver) = common::pair(batch);
    counted(workload, count.parse().expect("a count"), &mut sender, &mut receiver);
}
