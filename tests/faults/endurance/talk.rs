//! The traffic between two ends, which both run alike. Every byte that arrives is checked.

use tickwire::{
    Allow, Completion, Config, Engine, Error, Event, Fault, Options, Payload, Peer, Region,
    RemoteWindow, Request, Source, Tag, Window, WindowKey,
};

use crate::common::{LONG, SHORT, assert_pattern, assert_received, pattern, wait_limit};

/// Eager in one frame, eager in several, and by rendezvous from the heap and from the pool.
const LENGTHS: [usize; 4] = [SHORT, 20_000, LONG, LONG + 1];
/// A window has a counter, and then room for a put.
const PUT_OFFSET: usize = 8;
const PUT_BYTES: usize = 10_000;

/// A round's messages have the tags below these.
pub const KEY: Tag = Tag(100);
pub const DONE: Tag = Tag(101);
pub const HELLO: Tag = Tag(102);

pub fn engine(devices: &str, protocol: &str) -> Engine {
    let parameters = [
        ("device.include", devices),
        ("rendezvous.protocol", protocol),
        ("net.include", "lo"),
        ("job.key", "endurance"),
        ("peer.timeout", "30s"),
        // So that every buffer comes back, however long this process is held up.
        ("peer.cancel_timeout", "60s"),
        // One segment, so that the count of mappings does not depend on the busiest moment.
        ("pool.initial", "64M"),
    ];
    let set = |config: Config, (name, value)| config.set(name, value).unwrap();
    Engine::with_config(&parameters.into_iter().fold(Config::new(), set)).unwrap()
}

/// Waits for the one request that is open.
pub fn finish(engine: &mut Engine, request: Request) -> Result<Completion, Error> {
    let done = engine.wait_completion(Some(wait_limit())).expect("a request never completed");
    assert_eq!(done.request, request, "{done:?}");
    done.result.clone().map(|_| done)
}

/// Waits until `peer` has left. No request may be open.
pub fn await_left(engine: &mut Engine, peer: Peer) -> Fault {
    loop {
        match engine.wait_event(Some(wait_limit())).expect("the peer never left") {
            Event::Left(left, fault) if left == peer => return fault,
            Event::Completed(done) => panic!("a stray completion: {done:?}"),
            _ => {}
        }
    }
}

/// Receives what departed peers have left behind. A round's messages must be whole.
pub fn drain(engine: &mut Engine) {
    while let Some(status) = engine.probe(Source::Any, Options::any_tag()).unwrap() {
        let request = engine.recv(status.source, status.tag, vec![0u8; status.len], 0).unwrap();
        match finish(engine, request) {
            Ok(done) if status.tag.0 < KEY.0 => {
                assert_received(&done, status.tag.0, LENGTHS[status.tag.0 as usize % LENGTHS.len()])
            }
            Ok(_) | Err(Error::PeerGone(..)) => {}
            Err(error) => panic!("{error}"),
        }
    }
}

/// One end of a conversation.
pub struct Talk {
    pub peer: Peer,
    window: Window,
    remote: Option<RemoteWindow>,
    pub rounds: u64,
}

impl Talk {
    /// Opens this end's window, in the pool or on the heap.
    pub fn new(engine: &mut Engine, peer: Peer, in_pool: bool) -> Self {
        let len = PUT_OFFSET + PUT_BYTES;
        let mut buffer =
            if in_pool { engine.allocate(len).unwrap() } else { Region::new(len).into_buffer() };
        buffer.fill(0);
        let window = engine.open_window(buffer, Allow::ALL).unwrap();
        Self { peer, window, remote: None, rounds: 0 }
    }

    /// Exchanges one of everything. Whatever it returns, no request is open afterwards.
    pub fn round(&mut self, engine: &mut Engine) -> Result<(), Error> {
        let remote = match self.remote.clone() {
            Some(remote) => remote,
            None => self.swap_keys(engine)?,
        };
        self.exchange(engine)?;
        let put = engine.put(&remote, PUT_OFFSET, pattern(self.rounds, PUT_BYTES), 0)?;
        drop(finish(engine, put)?);
        let get = engine.get(&remote, PUT_OFFSET, vec![0u8; PUT_BYTES], 0)?;
        assert_pattern(finish(engine, get)?.buffer.bytes().unwrap(), self.rounds, PUT_BYTES);
        let add = engine.fetch_add(&remote, 0, 1, 0)?;
        assert_eq!(finish(engine, add)?.fetched(), Ok(self.rounds));
        self.rounds += 1;
        Ok(())
    }

    fn swap_keys(&mut self, engine: &mut Engine) -> Result<RemoteWindow, Error> {
        engine.send_copy(self.peer, KEY, &self.window.key().to_bytes())?;
        let receive = engine.recv_sized(self.peer, KEY, WindowKey::MAX_BYTES, 0)?;
        let key = WindowKey::from_bytes(finish(engine, receive)?.buffer.bytes().unwrap()).unwrap();
        Ok(self.remote.insert(RemoteWindow::new(self.peer, key)).clone())
    }

    fn exchange(&self, engine: &mut Engine) -> Result<(), Error> {
        let (mut open, mut outcome) = (Vec::new(), Ok(()));
        for (index, len) in LENGTHS.into_iter().enumerate() {
            let tag = (self.rounds * LENGTHS.len() as u64 + index as u64) % KEY.0;
            for sending in [true, false] {
                let mut buffer: Payload = match len > LONG {
                    true => engine.allocate(len).unwrap().into(),
                    false => vec![0u8; len].into(),
                };
                let posted = if sending {
                    buffer.bytes_mut().unwrap().copy_from_slice(&pattern(tag, len));
                    engine.send(self.peer, Tag(tag), buffer, tag)
                } else {
                    engine.recv(self.peer, Tag(tag), buffer, tag)
                };
                match posted {
                    Ok(request) => open.push((request, len)),
                    Err(refused) => outcome = Err(refused.error),
                }
            }
        }
        while !open.is_empty() {
            let done =
                engine.wait_completion(Some(wait_limit())).expect("a request never completed");
            let place = open.iter().position(|(request, _)| *request == done.request);
            let (_, len) = open.swap_remove(place.expect("it completed twice"));
            assert_eq!(done.buffer.len(), len, "its buffer did not come back: {done:?}");
            match &done.result {
                Ok(_) => assert_received(&done, done.token, len),
                Err(error) => outcome = Err(error.clone()),
            }
        }
        outcome
    }

    /// Waits until both ends have ended their rounds. If this end is about to `hang_up`, also until the
    /// other knows that.
    pub fn settle(&self, engine: &mut Engine, hang_up: bool) {
        if !hang_up {
            engine.send_copy::<u8>(self.peer, DONE, &[]).unwrap();
        }
        let receive = engine.recv(self.peer, DONE, Vec::<u8>::new(), 0).unwrap();
        drop(finish(engine, receive).unwrap());
        assert!(self.window.load(0).unwrap() >= self.rounds);
        if hang_up {
            engine.send_copy::<u8>(self.peer, DONE, &[]).unwrap();
            engine.flush_blocking(self.peer).unwrap();
        }
    }

    /// Closes the window, once the peer has gone.
    pub fn end(self, engine: &mut Engine) {
        let close = engine.close_window(self.window, 0).unwrap();
        assert_eq!(finish(engine, close).unwrap().buffer.len(), PUT_OFFSET + PUT_BYTES);
    }
}

/// The ways in which a connection ends, which take turns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    ClientDisconnects,
    HostDisconnects,
    ClientAborts,
    HostAborts,
    /// The next connection is from a new engine.
    ClientCloses,
}

impl Parting {
    pub fn of(connection: u64) -> Self {
        use Parting::*;
        [ClientDisconnects, HostDisconnects, ClientAborts, HostAborts, ClientCloses]
            [connection as usize % 5]
    }

    /// Has one round, and parts. A client that is to close its engine does so afterwards.
    pub fn converse(self, engine: &mut Engine, mut talk: Talk, is_host: bool) {
        let ours = matches!(self, Self::HostDisconnects | Self::HostAborts) == is_host;
        talk.round(engine).unwrap();
        talk.settle(engine, ours);
        match self {
            _ if !ours => {}
            Self::ClientCloses => return,
            Self::ClientAborts | Self::HostAborts => engine.abort_peer(talk.peer).unwrap(),
            Self::ClientDisconnects | Self::HostDisconnects => {
                let disconnect = engine.disconnect(talk.peer, 0).unwrap();
                drop(finish(engine, disconnect).unwrap());
            }
        }
        await_left(engine, talk.peer);
        talk.end(engine);
    }
}
