//! Copies the ranks' output to ours, with the rank's number before each line.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How much is read at a time, and the longest start of a line that is held back for its end.
const CHUNK_BYTES: usize = 64 << 10;

/// How long the start of a line is held back. It may be a prompt, whose end never comes.
const HOLD_TIME: Duration = Duration::from_millis(200);

/// The ranks' pipes, until all ranks have been started.
pub struct Labels {
    outputs: [Output; 2],
}

impl Labels {
    pub fn new() -> Self {
        Self { outputs: [Output::new(io::stdout()), Output::new(io::stderr())] }
    }

    /// Takes the pipes of the next rank.
    pub fn adopt(&mut self, rank: u32, child: &mut Child) {
        let pipes =
            [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        for (output, pipe) in self.outputs.iter_mut().zip(pipes) {
            let source =
                |pipe: OwnedFd| Source { rank, pipe: pipe.into(), held: Vec::new(), due: None };
            output.sources.extend(pipe.map(source));
        }
    }

    /// Copies on a thread, so that a slow reader of our output holds up the ranks and not their supervisor.
    pub fn start(self) -> io::Result<Copier> {
        let (job_over, job_running) = io::pipe()?;
        let thread = std::thread::Builder::new().spawn(move || self.copy(&job_over))?;
        Ok(Copier { thread, job_running })
    }

    fn copy(mut self, job_over: &PipeReader) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let sources = || self.outputs.iter().flat_map(|output| &output.sources);
            let due = sources().filter_map(|source| source.due).min();
            let timeout = due.and_then(|due| {
                Timespec::try_from(due.saturating_duration_since(Instant::now())).ok()
            });
            let mut watched = vec![PollFd::new(job_over, PollFlags::IN)];
            watched.extend(sources().map(|source| PollFd::new(&source.pipe, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
            let ready: Vec<bool> =
                watched.iter().map(|watched| !watched.revents().is_empty()).collect();
            let mut ready = ready.into_iter();
            if ready.next() == Some(true) {
                let [output, errors] = self.outputs.map(|output| output.drain(&mut chunk));
                return output.and(errors);
            }
            // Read once: time that is spent waiting for our own reader must not make a line overdue.
            let now = Instant::now();
            self.outputs.iter_mut().for_each(|output| output.serve(now, &mut ready, &mut chunk));
        }
    }
}

/// The thread that copies.
pub struct Copier {
    thread: JoinHandle<io::Result<()>>,
    job_running: PipeWriter,
}

impl Copier {
    /// Copies what the ranks have left in their pipes. It does not wait for the pipes to close: a daemon
    /// that a rank has started may hold them.
    pub fn finish(self) -> io::Result<()> {
        drop(self.job_running);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// One rank's standard output or standard error.
struct Source {
    rank: u32,
    pipe: File,
    /// The start of a line, and when it is written without its end.
    held: Vec<u8>,
    due: Option<Instant>,
}

impl Source {
    /// Reads once, and returns how much came. Nothing means that the pipe has closed.
    fn fill(&mut self, chunk: &mut [u8]) -> usize {
        let count = self.pipe.read(chunk).unwrap_or(0);
        self.held.extend_from_slice(&chunk[..count]);
        count
    }

    /// Takes the whole lines, and the rest too if it was due at `now` or `all` is set.
    fn take(&mut self, now: Instant, all: bool) -> Vec<u8> {
        let whole = self.held.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        if whole > 0 {
            self.due = None;
        }
        let overdue = self.due.is_some_and(|due| due <= now);
        let all = all || overdue || self.held.len() - whole >= CHUNK_BYTES;
        let taken = self.held.drain(..if all { self.held.len() } else { whole }).collect();
        self.due =
            (!self.held.is_empty()).then(|| self.due.unwrap_or_else(|| Instant::now() + HOLD_TIME));
        taken
    }
}

/// Our standard output or standard error, and the pipes that feed it.
struct Output {
    sources: Vec<Source>,
    sink: Sink,
}

impl Output {
    fn new(writer: impl Write + Send + 'static) -> Self {
        Self {
            sources: Vec::new(),
            sink: Sink { writer: Box::new(writer), in_line_of: None, error: None },
        }
    }

    /// `ready` says for each source in turn whether it could be read at `now`.
    fn serve(&mut self, now: Instant, ready: &mut impl Iterator<Item = bool>, chunk: &mut [u8]) {
        self.sources.retain_mut(|source| {
            let closed = ready.next() == Some(true) && source.fill(chunk) == 0;
            self.sink.write(source.rank, &source.take(now, closed));
            !closed
        });
        if self.sink.error.is_some() {
            // The ranks then find their output closed, as they would without labels.
            self.sources.clear();
        }
    }

    fn drain(mut self, chunk: &mut [u8]) -> io::Result<()> {
        for source in &mut self.sources {
            let mut left = rustix::io::ioctl_fionread(&source.pipe)? as usize;
            while left > 0 {
                left = left.saturating_sub(source.fill(chunk).max(1));
            }
            self.sink.write(source.rank, &source.take(Instant::now(), true));
        }
        // A reader such as `head` may leave early, which is no failure of ours.
        self.sink.error.filter(|error| error.kind() != ErrorKind::BrokenPipe).map_or(Ok(()), Err)
    }
}

struct Sink {
    writer: Box<dyn Write + Send>,
    /// The rank whose line is unfinished.
    in_line_of: Option<u32>,
    error: Option<io::Error>,
}

impl Sink {
    fn write(&mut self, rank: u32, text: &[u8]) {
        if text.is_empty() || self.error.is_some() {
            return;
        }
        let (label, mut labelled) = (format!("[{rank}] "), Vec::new());
        if self.in_line_of.take_if(|other| *other != rank).is_some() {
            labelled.push(b'\n');
        }
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            if self.in_line_of.is_none() {
                labelled.extend_from_slice(label.as_bytes());
            }
            labelled.extend_from_slice(line);
            self.in_line_of = (!line.ends_with(b"\n")).then_some(rank);
        }
        self.error = self.writer.write_all(&labelled).and_then(|()| self.writer.flush()).err();
    }
}
