//! A server that turns lines into upper case, for clients that come and go. It needs no launcher.
//!
//! ```text
//! cargo build --release --examples
//! export TICKWIRE_JOB_KEY=some-secret
//! target/release/examples/server serve [CLIENTS]     # prints its address; ends after CLIENTS have left
//! echo hello | target/release/examples/server ask ADDRESS
//! ```

use std::collections::HashMap;
use std::error::Error;
use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use tickwire::{Address, Completion, Engine, Event, Peer, Source, Tag};

const QUESTION: Tag = Tag(1);
const ANSWER: Tag = Tag(2);
const LONGEST_LINE: usize = 16 << 20;

/// The tokens that tell completions apart.
const RECEIVED: u64 = 0;
const SENT: u64 = 1;

fn serve(limit: Option<u64>) -> Result<(), Box<dyn Error>> {
    let mut engine = Engine::new()?;
    println!("{}", engine.address());
    // One receive serves every client, with a buffer of the right length for each question.
    engine.recv_many(Source::Any, QUESTION, LONGEST_LINE, RECEIVED)?;

    let (mut questions, mut departures) = (HashMap::<Peer, u64>::new(), 0);
    while Some(departures) != limit {
        match engine.wait_event(None)? {
            Event::Joined(client) => {
                questions.insert(client, 0);
                println!("{client:?} joined");
            }
            Event::Left(client, fault) => {
                let count = questions.remove(&client).unwrap_or(0);
                println!("{client:?} left after {count} questions: {fault}");
                departures += 1;
            }
            Event::Completed(done) if done.token == RECEIVED => {
                if let Some(client) = answer(&mut engine, done) {
                    questions.entry(client).and_modify(|count| *count += 1);
                }
            }
            // Dropping an answer's completion gives its buffer back to the pool.
            _ => {}
        }
    }
    // A client that was killed may have missed its last answer, which is no failure of the server's.
    if let Err(error) = engine.close() {
        eprintln!("server: {error}");
    }
    Ok(())
}

/// Answers in the question's own buffer, and says whose it was. No client's trouble stops the server:
/// one that asks too much, or takes no answers, is shown the door.
fn answer(engine: &mut Engine, mut question: Completion) -> Option<Peer> {
    let (client, outcome) = match question.result {
        Ok(status) => {
            question.buffer.bytes_mut()?.make_ascii_uppercase();
            let sent = engine.send(status.source, ANSWER, question.buffer, SENT);
            (status.source, sent.map_err(|refused| refused.error))
        }
        Err(error @ tickwire::Error::Truncated(status)) => (status.source, Err(error)),
        // The client died half-way, which its own event reports.
        Err(_) => return None,
    };
    if let Err(error) = outcome
        && engine.abort_peer(client).is_ok()
    {
        println!("{client:?} is dropped: {error}");
    }
    Some(client)
}

fn ask(address: &Address) -> Result<(), Box<dyn Error>> {
    let mut engine = Engine::new()?;
    let server = engine.connect(address);
    let mut output = io::stdout().lock();
    for line in io::stdin().lock().split(b'\n') {
        let mut line = line?;
        engine.send_blocking(server, QUESTION, &line)?;
        engine.recv_blocking(server, ANSWER, &mut line)?;
        line.push(b'\n');
        output.write_all(&line)?;
    }
    Ok(engine.close()?)
}

fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => serve(None),
        ["serve", clients] => serve(Some(clients.parse().map_err(|_| "CLIENTS must be a number")?)),
        ["ask", address] => ask(&address.parse()?),
        _ => Err("give `serve [CLIENTS]` or `ask ADDRESS`".into()),
    }
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("server: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
