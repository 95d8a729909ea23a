//! One engine's application: it posts what it is told to, and checks every completion.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;
use std::time::Duration;

use tickwire::internals::Internals;
use tickwire::sim::{self, Bounds, Fabric};
use tickwire::{
    Address, Cause, Completion, Config, Context, Engine, Error, Event, Options, Payload, Peer,
    Region, RemoteWindow, Request, Source, Tag,
};
use tickwire_components::memory::Carried;

use crate::ledger::{Fate, Ledger, Message, Receive, contents};
use crate::program::{Envelope, Machine, Memory, Mode, Target};

/// Parsing these anew for each engine would be a twentieth of a run.
static DEFAULTS: LazyLock<Config> = LazyLock::new(Config::new);

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Send {
        message: usize,
        synchronous: bool,
    },
    Receive {
        receive: usize,
        capacity: usize,
        target: Target,
    },
    /// A flush or a disconnect, which vouches for the messages and accesses before these numbers.
    Vouch {
        peer: Peer,
        before: usize,
        accesses: usize,
        fate: Fate,
    },
    /// An access that was posted behind this many fences.
    Access {
        access: usize,
        peer: Peer,
        fences: u32,
    },
    Close {
        site: usize,
    },
}

impl Purpose {
    /// Whether an access's failure may be its own.
    fn is_one_sided(self) -> bool {
        matches!(self, Self::Access { .. } | Self::Vouch { accesses: 1.., .. })
    }
}

/// A request whose final completion has yet to come.
#[derive(Debug)]
pub struct Open {
    pub request: Request,
    pub purpose: Purpose,
    /// Whether it was cancelled or has a deadline.
    impatient: bool,
}

pub struct Actor {
    pub engine: Engine,
    pub index: usize,
    /// By token.
    pub open: BTreeMap<u64, Open>,
    pub peers: Vec<Peer>,
    /// Peers that have joined and not left.
    pub present: Vec<Peer>,
    /// Peers that refused a send, and owe word of room.
    pub crowded: Vec<Peer>,
    pub paused: u32,
    /// By owner and window.
    pub remotes: HashMap<(Peer, usize), RemoteWindow>,
    pub fences: HashMap<Peer, u32>,
    /// The next token. Zero is that of the engine's own requests.
    pub tokens: u64,
    partings: bool,
    nonsense: bool,
}

pub fn payload(bytes: Vec<u8>, memory: Memory) -> Payload {
    match memory {
        Memory::Heap => bytes.into(),
        Memory::Region => Region::from_vec(bytes).into_buffer().into(),
        Memory::Vectored => {
            Payload::vectored(bytes.chunks(bytes.len() / 3 + 1).map(<[u8]>::to_vec))
        }
    }
}

pub fn options(envelope: Envelope, timeout: Option<Duration>) -> Options {
    let options = Options::new(Tag(envelope.tag)).context(Context(envelope.context));
    timeout.map_or(options, |timeout| options.timeout(timeout))
}

fn vouch(ledger: &Ledger, peer: Peer, fate: Fate) -> Purpose {
    let (before, accesses) = (ledger.messages.len(), ledger.windows.accesses.len());
    Purpose::Vouch { peer, before, accesses, fate }
}

impl Actor {
    pub fn new(
        fabric: &Fabric,
        index: usize,
        machine: &Machine,
        (bounds, partings): (Bounds, bool),
    ) -> Self {
        let set = |config: Config, &(name, value)| config.set(name, value).unwrap();
        let config = machine.parameters.iter().fold(DEFAULTS.clone(), set);
        let mut engine = sim::engine(fabric, &config, machine.model.clone()).unwrap();
        sim::set_bounds(&mut engine, bounds);
        let (open, peers, present, crowded, remotes, fences) = Default::default();
        Self {
            engine,
            index,
            open,
            peers,
            present,
            crowded,
            paused: 0,
            remotes,
            fences,
            tokens: 1,
            partings,
            nonsense: false,
        }
    }

    pub fn peer(&mut self, address: &Address) -> Peer {
        let peer = self.engine.connect(address);
        if !self.peers.contains(&peer) {
            self.peers.push(peer);
        }
        peer
    }

    /// Notes a request, or checks the reason for its refusal.
    pub fn posted(
        &mut self,
        result: Result<Request, Error>,
        purpose: Purpose,
        impatient: bool,
    ) -> bool {
        let Some(request) = self.accepted(result) else { return false };
        self.open.insert(self.tokens, Open { request, purpose, impatient });
        self.tokens += 1;
        true
    }

    pub fn accepted<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        match &result {
            Ok(_) | Err(Error::PoolFull(_)) => {}
            Err(Error::TryAgain(peer)) => self.crowded.push(*peer),
            Err(Error::PeerGone(..)) if self.partings => {}
            Err(error) => panic!("engine {} was refused: {error}", self.index),
        }
        result.ok()
    }

    pub fn send(
        &mut self,
        ledger: &mut Ledger,
        message: Message,
        mode: Mode,
        timeout: Option<Duration>,
    ) {
        let (number, peer) = (ledger.messages.len(), message.conversation.1);
        let bytes = contents(number, message.len);
        let accepted = match mode {
            Mode::Lone if self.send_lone(peer, message.envelope, &bytes) => true,
            Mode::Buffered | Mode::Lone => {
                let result =
                    self.engine.send_buffered(peer, options(message.envelope, None), &bytes);
                self.accepted(result).is_some()
            }
            Mode::Standard(memory) | Mode::Synchronous(memory) => {
                let (synchronous, plain) =
                    (mode == Mode::Synchronous(memory), options(message.envelope, timeout));
                let options = if synchronous { plain.synchronous() } else { plain };
                let result = self.engine.send(peer, options, payload(bytes, memory), self.tokens);
                let purpose = Purpose::Send { message: number, synchronous };
                self.posted(result.map_err(Error::from), purpose, timeout.is_some())
            }
        };
        if accepted {
            ledger.sent(message);
        }
    }

    fn send_lone(&mut self, peer: Peer, Envelope { context, tag }: Envelope, bytes: &[u8]) -> bool {
        // SAFETY: this runs the systems as a blocking send does.
        unsafe { self.engine.core_mut() }.send_lone(peer, Context(context), Tag(tag), bytes)
    }

    /// Says whether the receive was posted.
    pub fn receive(
        &mut self,
        ledger: &mut Ledger,
        (source, envelope, mask): (Option<Peer>, Envelope, u64),
        (capacity, target): (usize, Target),
        timeout: Option<Duration>,
    ) -> bool {
        let (from, options) =
            (source.map_or(Source::Any, Source::Peer), options(envelope, timeout).mask(mask));
        let (token, buffer) = (self.tokens, |memory| payload(vec![0; capacity], memory));
        let result = match target {
            Target::Buffer(memory) => {
                self.engine.recv(from, options, buffer(memory), token).map_err(Error::from)
            }
            Target::Sized => self.engine.recv_sized(from, options, capacity, token),
            Target::Many => self.engine.recv_many(from, options, capacity, token),
            Target::Claimed => {
                let (probed, claimed) =
                    (self.engine.probe(from, options), self.engine.claim(from, options));
                let Some(claimed) = self.accepted(claimed).flatten() else { return false };
                assert_eq!(probed, Ok(Some(claimed.status())));
                self.engine.recv_claimed(claimed, buffer(Memory::Heap), token).map_err(Error::from)
            }
        };
        let purpose = Purpose::Receive { receive: ledger.receives.len(), capacity, target };
        let posted = self.posted(result, purpose, timeout.is_some());
        if posted {
            self.record_receive(ledger, (source, envelope, mask), target, timeout);
        }
        posted
    }

    pub fn record_receive(
        &self,
        ledger: &mut Ledger,
        (source, envelope, mask): (Option<Peer>, Envelope, u64),
        target: Target,
        timeout: Option<Duration>,
    ) {
        // A deadline or the source's leaving can end it at any moment.
        let fragile = timeout.is_some() || source.is_some() && self.partings;
        let (engine, many, given_up) = (self.index, target == Target::Many, fragile.then_some(0));
        let (got, spoiled) = (Vec::new(), 0);
        ledger.receives.push(Receive {
            engine,
            source,
            envelope,
            mask,
            many,
            got,
            spoiled,
            given_up,
        });
    }

    pub fn flush(&mut self, ledger: &Ledger, peer: Peer) -> bool {
        let result = self.engine.flush(peer, self.tokens);
        self.posted(result, vouch(ledger, peer, Fate::Confirmed), false)
    }

    pub fn disconnect(&mut self, ledger: &Ledger, peer: Peer) {
        let result = self.engine.disconnect(peer, self.tokens);
        self.posted(result, vouch(ledger, peer, Fate::HandedOver), true);
    }

    /// From now on, peers may leave.
    pub fn expect_partings(&mut self) {
        self.partings = true;
    }

    /// From now on, peers may break the protocol, and messages prove nothing.
    pub fn expect_nonsense(&mut self) {
        (self.partings, self.nonsense) = (true, true);
    }

    pub fn cancel(&mut self, ledger: &mut Ledger, token: u64) {
        let open = self.open.get_mut(&token).unwrap();
        match self.engine.cancel(open.request) {
            Ok(()) => open.impatient = true,
            Err(error) => return assert_eq!(error, Error::TooLate),
        }
        if let Purpose::Receive { receive, .. } = open.purpose {
            ledger.receives[receive].given_up.get_or_insert(ledger.clock);
        }
    }

    /// Takes every event, and says whether there was any.
    pub fn take_events(&mut self, ledger: &mut Ledger, trace: bool) -> bool {
        // Every other engine reaps in batches.
        let mut batch = Vec::new();
        if self.index % 2 == 1 {
            self.engine.take_completions(|completion| batch.push(Event::Completed(completion)));
        }
        let (mut any, mut batch) = (false, batch.into_iter());
        while let Some(event) = batch.next().or_else(|| self.engine.next_event()) {
            any = true;
            if trace {
                println!("engine {}: {event:?}", self.index);
            }
            match event {
                Event::Completed(completion) => self.complete(ledger, completion),
                Event::Joined(peer) => {
                    assert!(!self.present.contains(&peer), "{peer:?} joined twice");
                    self.present.push(peer);
                }
                Event::Left(peer, fault) => {
                    assert!(self.partings, "engine {} lost {peer:?}: {fault}", self.index);
                    assert!(self.nonsense || fault.cause() != Cause::Protocol, "{fault}");
                    self.present.retain(|other| *other != peer);
                    self.crowded.retain(|other| *other != peer);
                }
                Event::Room(peer) => self.crowded.retain(|other| *other != peer),
                _ => {}
            }
        }
        any
    }

    fn complete(&mut self, ledger: &mut Ledger, completion: Completion) {
        let Completion { request, token, result, buffer, more, .. } = completion;
        let open = self.open.get(&token).expect("a request completed twice");
        assert_eq!(open.request, request);
        if self.nonsense {
            return self.open.retain(|&other, _| more || other != token);
        }
        match &result {
            Ok(_) | Err(Error::Truncated(_)) => {}
            Err(Error::Cancelled | Error::TimedOut | Error::Abandoned(_)) if open.impatient => {}
            Err(Error::PeerGone(..) | Error::TimedOut) if self.partings => {}
            Err(Error::Denied(_) | Error::Indeterminate(_)) if open.purpose.is_one_sided() => {}
            Err(error) => panic!("engine {}: {open:?} failed: {error}", self.index),
        }
        if let Purpose::Close { site } = open.purpose {
            ledger.windows.closed(site, buffer.into_buffer().expect("a window lost its buffer"));
            self.open.remove(&token);
            return;
        }
        let kept =
            buffer.is_empty() && matches!(result, Err(Error::Abandoned(_) | Error::PeerGone(..)));
        let copy = buffer.duplicate();
        let bytes = copy.bytes().unwrap();
        // The application reuses its buffer at once, and the fabric notices if it is still in flight.
        for mut part in buffer.into_parts() {
            part.bytes_mut().unwrap().fill(0xAB);
        }
        match open.purpose {
            Purpose::Send { message: number, synchronous } => {
                let (receives, message) = (ledger.receives.len(), &mut ledger.messages[number]);
                assert!(kept || bytes == contents(number, message.len), "a send's buffer changed");
                match result {
                    Ok(_) if synchronous => {
                        (message.fate, message.matched_before) = (Fate::Confirmed, Some(receives));
                    }
                    Ok(status) => {
                        assert_eq!((status.len, status.tag.0), (message.len, message.envelope.tag))
                    }
                    Err(Error::Cancelled | Error::TimedOut) => message.fate = Fate::Withdrawn,
                    Err(_) => message.fate = Fate::Doubtful,
                }
            }
            Purpose::Receive { receive, capacity, target } => {
                let own = matches!(target, Target::Buffer(_) | Target::Claimed);
                assert!(!own || kept || bytes.len() == capacity, "a receive lost its buffer");
                if target != Target::Many || more {
                    ledger.received(receive, &result, bytes, capacity);
                }
            }
            Purpose::Vouch { peer, before, accesses, fate } if result.is_ok() => {
                ledger.confirm((self.index, peer), before, fate);
                ledger.windows.confirm((self.index, peer), accesses);
            }
            Purpose::Access { access, peer, fences } => {
                if result.is_ok() {
                    self.check_fences(peer, fences);
                }
                ledger.windows.ended(access, result.as_ref().map(drop), bytes);
            }
            Purpose::Vouch { .. } | Purpose::Close { .. } => {}
        }
        if !more {
            self.open.remove(&token);
        }
    }
}
