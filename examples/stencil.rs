//! Heat spreads over a square plate whose rows are shared out among the ranks.
//!
//! In each step a rank swaps its edge rows with its neighbours, and computes its inner rows while
//! those travel. Rank 0 then repeats the whole computation alone, and compares every bit.
//!
//! ```text
//! cargo build --release --examples --bins
//! target/release/tickwire run -n 4 target/release/examples/stencil [SIZE] [STEPS]
//! ```

use std::error::Error;
use std::ops::Range;
use std::process::ExitCode;
use std::time::Instant;

use tickwire::{Job, Tag};

const HALO: Tag = Tag(1);
const RESULT: Tag = Tag(2);

/// Some rows of the plate, with a border of one cell all round. The plate's own border stays cold.
struct Strip {
    rows: usize,
    width: usize,
    now: Vec<f64>,
    next: Vec<f64>,
}

impl Strip {
    fn new(rows: Range<usize>, size: usize) -> Self {
        let width = size + 2;
        let mut now = vec![0.0; (rows.len() + 2) * width];
        for (local, row) in rows.clone().enumerate() {
            for column in 0..size {
                now[(local + 1) * width + column + 1] = ((row * 31 + column * 17) % 101) as f64;
            }
        }
        Self { rows: rows.len(), width, next: now.clone(), now }
    }

    fn row(&mut self, row: usize) -> &mut [f64] {
        &mut self.now[row * self.width..][..self.width]
    }

    /// The strip's own rows.
    fn cells(&self) -> &[f64] {
        &self.now[self.width..][..self.rows * self.width]
    }

    /// Computes one row of the next step: each cell becomes the mean of its four neighbours.
    fn relax(&mut self, row: usize) {
        let width = self.width;
        let [above, here, below] =
            [row - 1, row, row + 1].map(|row| &self.now[row * width..][..width]);
        let next = &mut self.next[row * width..][..width];
        for column in 1..width - 1 {
            next[column] =
                (above[column] + below[column] + here[column - 1] + here[column + 1]) / 4.0;
        }
    }

    fn advance(&mut self) {
        std::mem::swap(&mut self.now, &mut self.next);
    }
}

/// A rank's rows. With more ranks than rows, the last ranks have none.
fn share(rank: usize, ranks: usize, size: usize) -> Range<usize> {
    let start = |rank: usize| rank * (size / ranks) + rank.min(size % ranks);
    start(rank)..start(rank + 1)
}

fn in_parallel(
    job: &mut Job,
    strip: &mut Strip,
    size: usize,
    steps: usize,
) -> Result<(), Box<dyn Error>> {
    let (rank, last) = (job.rank(), strip.rows);
    // Each neighbour, the row that it needs, and the row that it fills.
    let mut sides = Vec::new();
    if rank > 0 {
        sides.push((job.peer(rank - 1), 1, 0));
    }
    if rank + 1 < job.size().min(size) {
        sides.push((job.peer(rank + 1), last, last + 1));
    }
    let mut spare = vec![vec![0.0; strip.width]; 2 * sides.len()];
    let mut requests = Vec::new();
    for _ in 0..steps {
        for &(peer, edge, _) in &sides {
            let (incoming, mut outgoing) =
                spare.pop().zip(spare.pop()).ok_or("a row is missing")?;
            outgoing.copy_from_slice(strip.row(edge));
            requests.push((job.recv(peer, HALO, incoming, 0)?, job.send(peer, HALO, outgoing, 0)?));
        }
        job.tick();
        (2..last).for_each(|row| strip.relax(row));

        for ((receive, send), &(_, _, halo)) in requests.drain(..).zip(&sides) {
            for request in [receive, send] {
                let done = job.wait(request)?;
                done.result?;
                let row = done.buffer.into_vec::<f64>().ok_or("a row is missing")?;
                if request == receive {
                    strip.row(halo).copy_from_slice(&row);
                }
                spare.push(row);
            }
        }
        strip.relax(1);
        strip.relax(last);
        strip.advance();
    }
    Ok(())
}

fn run() -> Result<(), Box<dyn Error>> {
    let (size, steps) = (argument(1, "SIZE", 1024)?, argument(2, "STEPS", 200)?);
    let mut job = Job::from_env()?;
    let (rank, ranks) = (job.rank(), job.size());
    let mut strip = Strip::new(share(rank, ranks, size), size);

    job.barrier()?;
    let start = Instant::now();
    if strip.rows > 0 {
        in_parallel(&mut job, &mut strip, size, steps)?;
    }
    job.barrier()?;
    let parallel = start.elapsed();

    if rank > 0 {
        let root = job.peer(0);
        job.send_blocking(root, RESULT, strip.cells())?;
        return Ok(job.finish()?);
    }
    let mut plate = strip.cells().to_vec();
    plate.resize(size * strip.width, 0.0);
    for rank in 1..ranks {
        let (peer, rows) = (job.peer(rank), share(rank, ranks, size));
        job.recv_blocking(
            peer,
            RESULT,
            &mut plate[rows.start * strip.width..rows.end * strip.width],
        )?;
    }
    job.finish()?;

    let mut whole = Strip::new(0..size, size);
    let start = Instant::now();
    for _ in 0..steps {
        (1..=size).for_each(|row| whole.relax(row));
        whole.advance();
    }
    let serial = start.elapsed();
    if plate != whole.cells() {
        return Err("the result differs from the serial one".into());
    }
    println!(
        "{size} x {size}, {steps} steps, {ranks} ranks: {:.6} s; serial: {:.6} s, with the same result",
        parallel.as_secs_f64(),
        serial.as_secs_f64()
    );
    Ok(())
}

fn argument(position: usize, name: &str, default: usize) -> Result<usize, String> {
    let Some(text) = std::env::args().nth(position) else { return Ok(default) };
    let number = text.parse::<u32>().ok().filter(|&number| number > 0);
    number
        .map(|number| number as usize)
        .ok_or(format!("{name} must be a positive number, not {text:?}"))
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("stencil: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
