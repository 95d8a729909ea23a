//! The record of a run, and the plain reference matcher that it is checked against.
//!
//! Only the messages of one batch have the same receiver, envelope and length. So a status names its
//! message or its batch, within which the first bytes do.

use std::collections::HashMap;
use std::ops::Range;

use tickwire::{Error, Peer, Status};

use crate::program::{Envelope, TELLING_BYTES};
use crate::windows::Windows;

/// What the sender knows of a message's fate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It arrives, unless the two engines part.
    Accepted,
    /// A disconnect has vouched for it. It arrives, unless the receiver hangs up first.
    HandedOver,
    /// A flush has vouched for it, or it was synchronous.
    Confirmed,
    /// It failed or was abandoned, and may or may not arrive.
    Doubtful,
    /// It was cancelled or timed out, and must not arrive.
    Withdrawn,
}

/// One engine's peer.
pub type Conversation = (usize, Peer);

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub conversation: Conversation,
    pub to: usize,
    pub envelope: Envelope,
    pub len: usize,
    pub fate: Fate,
    /// How many receives there were when it completed, if it was synchronous.
    pub matched_before: Option<usize>,
}

#[derive(Debug)]
pub struct Receive {
    pub engine: usize,
    pub source: Option<Peer>,
    pub envelope: Envelope,
    pub mask: u64,
    pub many: bool,
    /// Each message that it got, from which peer, and when.
    pub got: Vec<(usize, Peer, u64)>,
    /// How many messages it matched and then failed to get.
    pub spoiled: usize,
    /// From when on it may have been out of matching, though it had no message.
    pub given_up: Option<u64>,
}

impl Receive {
    fn takes(&self, message: &Message, source: Option<Peer>) -> bool {
        self.engine == message.to
            && self.envelope.context == message.envelope.context
            && (self.envelope.tag ^ message.envelope.tag) & self.mask == 0
            && (self.source.is_none() || source.is_none() || self.source == source)
    }
}

/// Messages and receives, each in the order they were posted.
#[derive(Default)]
pub struct Ledger {
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
    pub windows: Windows,
    /// Pairs of engines, lower first, that have parted at some time.
    pub parted: Vec<[usize; 2]>,
    /// Who has disconnected or aborted whom.
    pub hang_ups: Vec<[usize; 2]>,
    dead: Vec<usize>,
    /// Ticks whenever anything is recorded.
    pub clock: u64,
    names: HashMap<(usize, u32, u64, usize), Range<usize>>,
    /// The receiver's peer for each conversation, as far as messages have shown it.
    sources: HashMap<Conversation, Peer>,
}

/// The payload of a message, or its beginning.
pub fn contents(message: usize, len: usize) -> Vec<u8> {
    let word = |index: u64| (index << 20 | message as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut bytes = Vec::with_capacity(len + 8);
    for index in 0..len.div_ceil(8) as u64 {
        bytes.extend_from_slice(&word(index + 1).to_be_bytes());
    }
    bytes.truncate(len);
    bytes
}

impl Ledger {
    /// The first length from `len` on that would make a message distinct.
    pub fn distinct(&self, to: usize, Envelope { context, tag }: Envelope, len: usize) -> usize {
        (len..).find(|&len| !self.names.contains_key(&(to, context, tag, len))).unwrap()
    }

    pub fn sent(&mut self, message: Message) {
        let Envelope { context, tag } = message.envelope;
        let (name, number) = ((message.to, context, tag, message.len), self.messages.len());
        self.names.entry(name).or_insert(number..number).end += 1;
        self.messages.push(message);
    }

    /// Notes that the conversation's messages before number `before` have all arrived.
    pub fn confirm(&mut self, conversation: Conversation, before: usize, fate: Fate) {
        for message in &mut self.messages[..before] {
            if message.conversation == conversation && message.fate == Fate::Accepted {
                message.fate = fate;
            }
        }
    }

    /// Notes an engine's death, after which nothing is known of its unfinished receives.
    pub fn died(&mut self, engine: usize) {
        self.dead.push(engine);
        for receive in self.receives.iter_mut().filter(|receive| receive.engine == engine) {
            receive.given_up = Some(0);
        }
    }

    /// The message that an engine was told of.
    fn identify(&mut self, engine: usize, status: Status, bytes: &[u8]) -> usize {
        let name = (engine, status.context.0, status.tag.0, status.len);
        let batch = self.names.get(&name).unwrap_or_else(|| panic!("nobody sent {status:?}"));
        let fits = |&number: &usize| bytes.starts_with(&contents(number, TELLING_BYTES));
        let number = batch.clone().skip(1).find(fits).unwrap_or(batch.start);
        let source =
            self.sources.entry(self.messages[number].conversation).or_insert(status.source);
        assert_eq!(*source, status.source, "message {number} has the wrong source");
        number
    }

    /// Checks and records a receive's completion.
    pub fn received(
        &mut self,
        receive: usize,
        result: &Result<Status, Error>,
        bytes: &[u8],
        capacity: usize,
    ) {
        self.clock += 1;
        let status = match result {
            Ok(status) | Err(Error::Truncated(status)) => *status,
            Err(Error::Cancelled | Error::TimedOut) => return,
            Err(_) => return self.receives[receive].spoiled += 1,
        };
        let number = self.identify(self.receives[receive].engine, status, bytes);
        assert_eq!(result.is_ok(), status.len <= capacity, "message {number}: wrong truncation");
        let len = status.len.min(capacity);
        assert!(bytes[..len] == contents(number, len), "message {number} is corrupt");
        assert!(bytes[len..] == vec![0; bytes.len() - len], "message {number} wrote past its end");
        self.receives[receive].got.push((number, status.source, self.clock));
    }

    /// Whether a message may rightly never reach a receive.
    fn may_vanish(&self, message: &Message, spoilers: &[&Receive]) -> bool {
        let ends = [message.conversation.0.min(message.to), message.conversation.0.max(message.to)];
        let source = self.sources.get(&message.conversation).copied();
        self.dead.contains(&message.to)
            || spoilers.iter().any(|receive| receive.takes(message, source))
            || match message.fate {
                Fate::Accepted => {
                    self.parted.contains(&ends) || self.dead.contains(&message.conversation.0)
                }
                Fate::HandedOver => self.hang_ups.contains(&[message.to, message.conversation.0]),
                Fate::Confirmed => false,
                Fate::Doubtful | Fate::Withdrawn => true,
            }
    }

    /// Replays the receives in order. Each must have got its source's earliest match that was left.
    pub fn check(&self) {
        let mut taken = vec![false; self.messages.len()];
        for (index, receive) in self.receives.iter().enumerate() {
            let mut got = receive.got.clone();
            got.sort_unstable();
            for (number, source, when) in got {
                let (message, context) = (&self.messages[number], (index, receive, number));
                assert!(
                    !std::mem::replace(&mut taken[number], true),
                    "delivered twice: {context:?}"
                );
                assert!(receive.takes(message, Some(source)), "a false match: {context:?}");
                assert!(message.fate != Fate::Withdrawn, "withdrawn, yet delivered: {context:?}");
                assert!(
                    message.matched_before.is_none_or(|count| index < count),
                    "early: {context:?}"
                );
                for (earlier, passed) in self.messages[..number].iter().enumerate() {
                    let overtaken = !taken[earlier]
                        && passed.conversation == message.conversation
                        && receive.takes(passed, Some(source));
                    assert!(
                        !overtaken || !self.is_delivered(earlier),
                        "overtook {earlier}: {context:?}"
                    );
                }
                for (earlier, passed) in self.receives[..index].iter().enumerate() {
                    let waiting = (passed.many || passed.got.is_empty() && passed.spoiled == 0)
                        && passed.given_up.is_none_or(|since| since > when);
                    assert!(
                        !waiting || !passed.takes(message, Some(source)),
                        "passed over {earlier}: {context:?}"
                    );
                }
            }
        }
        let spoilers: Vec<_> = self.receives.iter().filter(|receive| receive.spoiled > 0).collect();
        for (number, message) in self.messages.iter().enumerate() {
            assert!(
                taken[number] || self.may_vanish(message, &spoilers),
                "{number} is lost: {message:?}"
            );
        }
    }

    fn is_delivered(&self, message: usize) -> bool {
        self.receives.iter().flat_map(|receive| &receive.got).any(|got| got.0 == message)
    }
}
