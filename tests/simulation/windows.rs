//! The record of a run's windows and accesses, and what each window must hold.
//!
//! A window is a counter, bytes that never change, and then zeros. Each addition has two bits of the
//! counter, and each put or swap has bytes of its own. So the window shows what was applied, and how
//! often, however the accesses raced.

use std::ops::Range;

use tickwire::{Allow, Buffer, Denial, Engine, Error, Region, Window, WindowKey};

use crate::history::{Conversation, contents};
use crate::program::{LONGEST_ACCESS, Verb};

const WORD: usize = 8;
const CONSTANT: Range<usize> = WORD..WORD + 2 * LONGEST_ACCESS;
const SIZE: usize = 8 * LONGEST_ACCESS;
/// What the owner writes over a put that has ended, so that a late copy of it shows.
const REUSED: u8 = 0xAB;

enum State {
    Open(Window),
    Closing,
    /// With what it held when it came back.
    Closed(Buffer, Vec<u8>),
}

/// One window, from its opening on.
pub struct WindowRecord {
    pub owner: usize,
    pub key: WindowKey,
    state: State,
    free: usize,
    additions: usize,
    /// The counter's bits for the additions that have succeeded.
    added: u64,
}

impl WindowRecord {
    fn window(&self) -> Option<&Window> {
        if let State::Open(window) = &self.state { Some(window) } else { None }
    }

    fn read(&self, range: &Range<usize>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        match &self.state {
            State::Open(window) => window.read(range.start, &mut bytes).unwrap(),
            State::Closing => return None,
            State::Closed(buffer, _) => bytes.copy_from_slice(&buffer[range.clone()]),
        }
        Some(bytes)
    }
}

#[derive(Debug)]
pub struct Access {
    conversation: Conversation,
    record: usize,
    pub verb: Verb,
    pub range: Range<usize>,
    /// What it writes, adds or reads.
    pub bytes: Vec<u8>,
    /// The additions that had succeeded when it was posted.
    follows: u64,
    /// What it must have left behind, once that is known.
    left: Option<Vec<u8>>,
}

impl Access {
    /// The operand of an atomic operation.
    pub fn word(&self) -> u64 {
        word(&self.bytes)
    }

    /// What it has left in a window, unless that is out of sight.
    fn trace(&self, record: &WindowRecord) -> Option<Vec<u8>> {
        let bytes = record.read(&self.range)?;
        Some(match self.verb {
            Verb::FetchAdd => (word(&bytes) & (3 * self.word())).to_ne_bytes().into(),
            _ => bytes,
        })
    }
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(bytes.try_into().unwrap())
}

#[derive(Default)]
pub struct Windows {
    pub records: Vec<WindowRecord>,
    /// In the order they were posted.
    pub accesses: Vec<Access>,
}

impl Windows {
    /// The last window that an engine opened.
    pub fn latest(&self, owner: usize) -> Option<usize> {
        self.records.iter().rposition(|record| record.owner == owner)
    }

    /// Whether an engine has made a copied put, which has no completion, to a window that is closed.
    pub fn may_have_denied(&self, engine: usize) -> bool {
        self.accesses.iter().any(|access| {
            (access.conversation.0, access.verb) == (engine, Verb::PutCopy)
                && self.records[access.record].window().is_none()
        })
    }

    /// Opens a window, unless the engine has one open.
    pub fn open(&mut self, owner: usize, engine: &mut Engine) {
        if self.latest(owner).is_some_and(|record| self.records[record].window().is_some()) {
            return;
        }
        let mut buffer = Region::new(SIZE).into_buffer();
        buffer[CONSTANT].copy_from_slice(&contents(self.records.len(), CONSTANT.len()));
        let window = engine.open_window(buffer, Allow::ALL).unwrap();
        let (key, state) = (window.key().clone(), State::Open(window));
        self.records.push(WindowRecord {
            owner,
            key,
            state,
            free: CONSTANT.end,
            additions: 0,
            added: 0,
        });
    }

    /// Gives up the engine's open window to be closed, if it has one.
    pub fn closing(&mut self, owner: usize) -> Option<(usize, Window)> {
        let record =
            self.latest(owner).filter(|&record| self.records[record].window().is_some())?;
        match std::mem::replace(&mut self.records[record].state, State::Closing) {
            State::Open(window) => Some((record, window)),
            _ => None,
        }
    }

    pub fn closed(&mut self, record: usize, buffer: Buffer) {
        let bytes = buffer.to_vec();
        self.records[record].state = State::Closed(buffer, bytes);
    }

    /// Finds an access its place, unless the window has run out of them.
    pub fn plan(
        &mut self,
        conversation: Conversation,
        record: usize,
        (verb, len): (Verb, usize),
    ) -> Option<Access> {
        let (number, at) = (self.accesses.len(), &mut self.records[record]);
        let (start, bytes) = match verb {
            Verb::Get => {
                let skipped = number * 37 % LONGEST_ACCESS;
                (CONSTANT.start + skipped, contents(record, skipped + len).split_off(skipped))
            }
            Verb::FetchAdd => {
                at.additions += 1;
                (0, 1u64.checked_shl(2 * (at.additions as u32 - 1))?.to_ne_bytes().into())
            }
            Verb::Swap | Verb::CompareSwap => {
                (at.free.next_multiple_of(WORD), contents(number, WORD))
            }
            Verb::Put(_) | Verb::PutCopy => (at.free, contents(number, len)),
        };
        let range = start..start + bytes.len();
        at.free = at.free.max(range.end);
        let follows = at.added;
        (range.end <= SIZE).then_some(Access {
            conversation,
            record,
            verb,
            range,
            bytes,
            follows,
            left: None,
        })
    }

    /// Checks and records an access's completion, which has these bytes in its buffer.
    pub fn ended(&mut self, number: usize, result: Result<(), &Error>, buffer: &[u8]) {
        let access = &mut self.accesses[number];
        let record = &mut self.records[access.record];
        let (verb, open) = (access.verb, record.window().is_some());
        let kept =
            buffer.is_empty() && matches!(result, Err(Error::Abandoned(_) | Error::PeerGone(..)));
        let whole = buffer.len() == access.bytes.len();
        assert!(kept || whole, "access {number} lost its buffer");
        match (result, verb) {
            (Ok(()), Verb::Get) => assert!(buffer == access.bytes, "get {number} is corrupt"),
            (Ok(()), Verb::FetchAdd) => {
                assert!(word(buffer) & (3 * access.word()) == 0, "addition {number} saw itself");
                assert!(!word(buffer) & access.follows == 0, "addition {number} missed another");
                record.added |= access.word();
            }
            (Ok(()), Verb::Swap | Verb::CompareSwap) => {
                assert!(word(buffer) == 0, "swap {number} found a word that nobody wrote")
            }
            (_, Verb::Put(_)) => assert!(kept || buffer == access.bytes, "a put's buffer changed"),
            _ => {}
        }
        match result {
            Ok(()) if verb == Verb::Get => {}
            Ok(()) => self.landed(number),
            Err(Error::Indeterminate(_)) => {
                let excused = match verb {
                    Verb::Get => false,
                    Verb::Put(_) => !open,
                    _ => true,
                };
                assert!(excused, "access {number} has no reason to be indeterminate");
                access.left = access.trace(record);
            }
            Err(Error::Abandoned(_) | Error::PeerGone(..)) => {}
            Err(error) => {
                let closed = *error == Error::Denied(Denial::Closed) && !open;
                assert!(closed || !matches!(error, Error::Denied(_)), "access {number}: {error}");
                access.left = Some(vec![0; access.bytes.len()]);
            }
        }
    }

    /// Notes that a flush has vouched for the conversation's copied puts before number `before`.
    pub fn confirm(&mut self, conversation: Conversation, before: usize) {
        for number in 0..before {
            let access = &self.accesses[number];
            // An earlier flush may have reported that the window was closed.
            if (access.conversation, access.verb) == (conversation, Verb::PutCopy)
                && access.left.is_none()
                && self.records[access.record].window().is_some()
            {
                self.landed(number);
            }
        }
    }

    fn landed(&mut self, number: usize) {
        let access = &mut self.accesses[number];
        let record = &self.records[access.record];
        let there = access.trace(record).is_none_or(|trace| trace == access.bytes);
        assert!(there, "access {number} succeeded, but was not applied once");
        let left = access.left.insert(access.bytes.clone());
        if let Some(window) = record.window().filter(|_| access.verb != Verb::FetchAdd) {
            left.fill(REUSED);
            window.write(access.range.start, left).unwrap();
        }
    }

    /// Checks what is in the windows at the end.
    pub fn check(&self) {
        for (number, record) in self.records.iter().enumerate() {
            if let State::Closed(buffer, bytes) = &record.state {
                assert!(buffer[..] == bytes[..], "an access landed after window {number} closed");
                assert!(bytes[CONSTANT] == contents(number, CONSTANT.len()), "a stray write");
                assert!(bytes.iter().skip(record.free).all(|&byte| byte == 0), "a stray write");
            }
        }
        let writes =
            self.accesses.iter().enumerate().filter(|(_, access)| access.verb != Verb::Get);
        for (number, access) in writes {
            let Some(trace) = access.trace(&self.records[access.record]) else { continue };
            let right = match &access.left {
                Some(left) => trace == *left,
                None => trace.iter().zip(&access.bytes).all(|(&is, &put)| is == 0 || is == put),
            };
            assert!(right, "access {number} was applied late, twice, or though it failed");
        }
    }
}
