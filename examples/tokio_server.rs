//! A server that squares numbers, and its clients, as tasks on Tokio.
//!
//! The server's engine is on a progress thread, and its tasks await futures. Each client owns an
//! inline engine, and lets Tokio's reactor wait on that engine's descriptor.
//!
//!     cargo run --release --example tokio_server

use std::time::Duration;

use tickwire::{Address, AsyncHandle, Completion, Config, Engine, Progress, Source, Tag};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const QUESTION: Tag = Tag(1);
const ANSWER: Tag = Tag(2);
const CLIENTS: u64 = 4;
const QUESTIONS: u64 = 1000;

#[tokio::main]
async fn main() -> Outcome<()> {
    let config = Config::load()?.set("device.include", "shm")?;
    let progress = Progress::start(Engine::with_config(&config)?)?;
    let wire = progress.async_handle();
    let server = tokio::spawn(serve(wire.clone(), CLIENTS * QUESTIONS));

    let mut clients = Vec::new();
    for client in 0..CLIENTS {
        let engine = Engine::with_config(&config)?;
        clients.push(tokio::spawn(ask(engine, wire.address(), client * QUESTIONS)));
    }
    for client in clients {
        client.await??;
    }
    server.await??;
    progress.close()?;
    println!("{CLIENTS} clients had {QUESTIONS} right answers each");
    Ok(())
}

/// Answers questions, each in a task of its own, and reports while there is none.
async fn serve(wire: AsyncHandle, mut questions: u64) -> Outcome<()> {
    let mut answers = tokio::task::JoinSet::new();
    while questions > 0 {
        // The time-out drops the receive. A message that it had just matched goes to the next one.
        let receive = wire.recv(Source::Any, QUESTION, vec![0u64]);
        let Ok(done) = tokio::time::timeout(Duration::from_secs(1), receive).await else {
            eprintln!("waiting for {questions} more questions");
            continue;
        };
        let (client, wire) = (done.status()?.source, wire.clone());
        let mut number = done.into_received::<u64>()?;
        answers.spawn(async move {
            number.iter_mut().for_each(|number| *number *= *number);
            wire.send(client, ANSWER, number).await.result
        });
        questions -= 1;
    }
    for sent in answers.join_all().await {
        sent?;
    }
    Ok(())
}

async fn ask(engine: Engine, server: Address, first: u64) -> Outcome<()> {
    // SAFETY: an engine keeps one descriptor open for its whole life, and this one is never replaced.
    let registered = unsafe { AsyncFd::register_with_interest(engine, Interest::READABLE) };
    let mut engine = registered.map_err(std::io::Error::from)?;
    let server = engine.get_mut().connect(&server);
    for number in first..first + QUESTIONS {
        engine.get_mut().recv(server, ANSWER, vec![0u64], 0)?;
        engine.get_mut().send_copy(server, QUESTION, &[number])?;
        if completion(&mut engine).await?.received::<u64>()? != [number * number] {
            return Err(format!("the square of {number} is wrong").into());
        }
    }
    // Closing blocks, so it leaves the runtime's workers.
    Ok(tokio::task::spawn_blocking(|| engine.into_inner().close()).await??)
}

/// Ticks an inline engine until it has a completion, and lets other tasks run while it is idle.
async fn completion(engine: &mut AsyncFd<Engine>) -> Outcome<Completion> {
    loop {
        engine.get_mut().tick();
        if let Some(done) = engine.get_mut().next_completion() {
            return Ok(done);
        }
        if engine.get_mut().arm()? {
            engine.readable_mut().await?.clear_ready();
        }
    }
}
