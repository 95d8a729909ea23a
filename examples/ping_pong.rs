//! Two ranks bounce a message to and fro, and rank 0 prints half the round trip.
//!
//! ```text
//! cargo build --release --examples --bins
//! target/release/tickwire run -n 2 target/release/examples/ping_pong [BYTES] [ROUNDS]
//! ```

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use tickwire::{Job, Tag};

const BALL: Tag = Tag(1);

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("ping_pong: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<(), Box<dyn Error>> {
    let (bytes, rounds) = (argument(1, "BYTES", 8)?, argument(2, "ROUNDS", 100_000)?);
    let mut job = Job::from_env()?;
    if job.size() != 2 {
        return Err("it takes two ranks: start it with `tickwire run -n 2`".into());
    }
    let (serves, other) = (job.rank() == 0, 1 - job.rank());
    let peer = job.peer(other);
    let mut ball = vec![0u8; bytes];

    // The barrier makes the connection, which is then not timed.
    job.barrier()?;
    let start = Instant::now();
    for _ in 0..rounds {
        if serves {
            job.send_blocking(peer, BALL, &ball)?;
            job.recv_blocking(peer, BALL, &mut ball)?;
        } else {
            job.recv_blocking(peer, BALL, &mut ball)?;
            ball[0] = ball[0].wrapping_add(1);
            job.send_blocking(peer, BALL, &ball)?;
        }
    }
    let nanos = start.elapsed().as_nanos() / (2 * rounds as u128);

    if ball[0] != rounds as u8 {
        return Err("the ball missed a round".into());
    }
    if serves {
        let device = job.device(peer).unwrap_or("no device");
        println!("{bytes} bytes over {device}: {nanos} ns each way, the mean of {rounds} rounds");
    }
    Ok(job.finish()?)
}

fn argument(position: usize, name: &str, default: usize) -> Result<usize, String> {
    let Some(text) = std::env::args().nth(position) else { return Ok(default) };
    let number = text.parse().ok().filter(|&number| number > 0);
    number.ok_or(format!("{name} must be a positive number, not {text:?}"))
}
