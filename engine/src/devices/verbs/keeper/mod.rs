//! The device's service on the housekeeping thread.
//!
//! Each link has a TCP connection, which carries its handshake and then only liveness probes and
//! a farewell. The kernel closes it when a process dies, which no queue pair would notice. The
//! service makes a link's queue pairs and posts their buffers, so neither end need be ticking. It
//! also reads the adapters' events.

mod accepting;
mod agenda;
mod dialling;
mod handshake;
mod librdmacm;
mod rdma_cm;
mod reach;
mod scout;
pub(crate) mod wire;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Instant;

use hashbrown::{HashMap, HashSet};
use rustix::event::epoll::EventFlags;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::link::Ticket;

use self::agenda::Agenda;
use self::dialling::Dialling;
use self::handshake::Stage;
pub use self::reach::Reach;
use self::wire::{Message, Wire};
use super::budget::CompletionBudget;
use super::connection::Connection;
use super::fabric::{AdapterEvent, CompletionChannel};
use super::local::Local;
use super::window_guard::GuardAddresses;
use super::work_id::Serial;
use crate::handshake::{Arbiter, Route};
use crate::housekeeping::{Next, Port, Service};
use crate::trim::Trim;
use crate::wake::Signal;

/// Sessions' tokens are their serials, which are below these.
const FIRST_LISTENER: u32 = Serial::LIMIT;
const FIRST_ADAPTER: u32 = 2 * Serial::LIMIT;
const RDMA_CM: u32 = 3 * Serial::LIMIT;
const FIRST_SCOUT_CHANNEL: u32 = 4 * Serial::LIMIT;

/// A link times out when this many probes, spread over `peer.timeout`, go unanswered. Counting
/// probes, not time, spares the peers of a process that was itself stopped for a while.
const PROBES: u32 = 8;

/// From the engine's thread.
pub enum Command {
    /// Connect to the engine with this address section.
    Dial(Route, Ticket, Vec<u8>),
    /// The engine has closed the link, having been given so many frames. Tell the other end.
    Taken(Serial, u64),
    /// The link is lingering, and its route may have another.
    Release(Serial),
    /// The link has ended here. Tell the other end this.
    End(Serial, Fault),
}

/// To the engine's thread.
pub enum Notice {
    /// A link's queue pairs take packets. It comes before any of their completions.
    Up(Box<Connection>),
    /// So do the peer's, and the link may send.
    Ready(Serial, GuardAddresses),
    /// The peer's engine has closed a link, having been given so many frames.
    Taken(Serial, u64),
    /// The peer has ended a link, or is gone.
    Ended(Serial, Fault),
    DialFailed(Route, Ticket, Fault),
    /// From the adapter of this domain.
    Event(usize, AdapterEvent),
}

/// The engine's end of the service. Dropping it ends the service and all its connections.
pub struct KeeperHandle {
    commands: Option<Sender<Command>>,
    notices: Receiver<Notice>,
    port: Port,
}

impl KeeperHandle {
    pub fn command(&self, command: Command) {
        if self.commands.as_ref().is_some_and(|commands| commands.send(command).is_ok()) {
            self.port.nudge();
        }
    }

    pub fn next_notice(&self) -> Option<Notice> {
        self.notices.try_recv().ok()
    }
}

impl Drop for KeeperHandle {
    fn drop(&mut self) {
        self.commands = None;
        self.port.nudge();
    }
}

/// One TCP connection.
struct Session {
    wire: Wire,
    stage: Stage,
    /// The route that it holds in the arbiter, or is dialling.
    route: Option<Route>,
    dialled: bool,
    unanswered: u32,
    /// The peer's, which it gives right after the hellos.
    addresses: Option<GuardAddresses>,
    scout: Option<scout::Scout>,
    cm_ids: Vec<librdmacm::Id>,
}

struct Keeper {
    local: Arc<Local>,
    reach: Reach,
    port: Port,
    commands: Receiver<Command>,
    notices: Sender<Notice>,
    signal: Signal,
    listeners: Vec<TcpListener>,
    resume_accepting: Option<Instant>,
    arbiter: Arbiter,
    dials: HashMap<Route, Dialling>,
    /// When each dial that is between two calls makes the next.
    next_calls: Agenda<Route>,
    /// The routes of incoming dials that were accepted and are not links yet.
    accepting: HashSet<Route>,
    sessions: HashMap<Serial, Session>,
    /// When each session that is still shaking hands is given up.
    deadlines: Agenda<Serial>,
    /// The sessions that were accepted and may have yet to prove the key.
    strangers: Vec<Serial>,
    /// The sessions whose scouts may have a write under way.
    scouting: Vec<Serial>,
    /// The accepted sessions that wait for RDMA CM's requests, by the names of their links.
    awaiting_cm: HashMap<u64, Serial>,
    last_serial: Serial,
    next_probe: Instant,
    budgets: Vec<CompletionBudget>,
    /// For each adapter, the channel that its scouts ring.
    scout_channels: Vec<Arc<CompletionChannel>>,
    cm: Option<rdma_cm::Manager>,
}

/// Starts the service.
pub fn start(
    local: Arc<Local>,
    reach: Reach,
    listeners: Vec<TcpListener>,
    port: Port,
    signal: Signal,
) -> io::Result<KeeperHandle> {
    let (command, commands) = mpsc::channel();
    let (notice, notices) = mpsc::channel();
    let scout_channels =
        local.contexts.iter().map(|context| CompletionChannel::new(&context.adapter));
    let keeper = Keeper {
        scout_channels: scout_channels.collect::<io::Result<_>>()?,
        arbiter: Arbiter::new(local.identity),
        budgets: local.contexts.iter().map(|_| CompletionBudget::default()).collect(),
        local,
        reach,
        port: port.clone(),
        commands,
        notices: notice,
        signal,
        listeners,
        resume_accepting: None,
        dials: HashMap::new(),
        accepting: HashSet::new(),
        sessions: HashMap::new(),
        next_calls: Agenda::new(),
        deadlines: Agenda::new(),
        strangers: Vec::new(),
        scouting: Vec::new(),
        awaiting_cm: HashMap::new(),
        last_serial: Serial(Serial::LIMIT - 3),
        next_probe: Instant::now(),
        cm: None,
    };
    keeper.watch_listeners(EventFlags::IN)?;
    for (token, context) in (FIRST_ADAPTER..).zip(&keeper.local.contexts) {
        port.watch(&context.adapter, token, EventFlags::IN)?;
    }
    for (token, channel) in (FIRST_SCOUT_CHANNEL..).zip(&keeper.scout_channels) {
        port.watch(channel, token, EventFlags::IN)?;
    }
    port.serve(keeper);
    Ok(KeeperHandle { commands: Some(command), notices, port })
}

impl Service for Keeper {
    fn run(&mut self, ready: &[u32]) -> Next {
        loop {
            match self.commands.try_recv() {
                Ok(command) => self.obey(command),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Next::Done,
            }
        }
        for &token in ready {
            match token {
                FIRST_SCOUT_CHANNEL.. => self.hear_scouts((token - FIRST_SCOUT_CHANNEL) as usize),
                RDMA_CM.. => self.take_cm_events(),
                FIRST_ADAPTER.. => self.take_events((token - FIRST_ADAPTER) as usize),
                FIRST_LISTENER.. => self.accept((token - FIRST_LISTENER) as usize),
                _ => self.converse(Serial(token)),
            }
        }
        self.keep_time(Instant::now()).map_or(Next::Idle, Next::At)
    }
}

impl Keeper {
    fn obey(&mut self, command: Command) {
        match command {
            Command::Dial(route, ticket, address) => self.dial(route, ticket, &address),
            Command::Taken(serial, frames) => {
                if let Some(session) = self.sessions.get_mut(&serial) {
                    session.wire.send(&Message::Taken(frames));
                }
            }
            Command::Release(serial) => {
                let route = self.sessions.get_mut(&serial).and_then(|session| session.route.take());
                route.into_iter().for_each(|route| self.release(route));
            }
            Command::End(serial, fault) => {
                if let Some(mut session) = self.sessions.remove(&serial) {
                    session.wire.send(&Message::End(fault.cause(), particulars(&fault)));
                    self.deadlines.remove(serial);
                    session.route.into_iter().for_each(|route| self.release(route));
                }
            }
        }
    }

    fn notify(&self, notice: Notice) {
        if self.notices.send(notice).is_ok() {
            self.signal.raise();
        }
    }

    fn take_events(&mut self, domain: usize) {
        let adapter = &self.local.contexts[domain].adapter;
        while let Some(event) = adapter.next_event() {
            if event == AdapterEvent::Gone {
                // The descriptor of an adapter that was unplugged stays ready for ever.
                self.port.unwatch(adapter);
                self.port.unwatch(&self.scout_channels[domain]);
            }
            if event != AdapterEvent::Other {
                self.notify(Notice::Event(domain, event));
            }
        }
    }

    /// Starts a session that we `dialled`, or else that we accepted.
    fn open_session(
        &mut self,
        stream: std::net::TcpStream,
        dialled: Option<Route>,
        deadline: Instant,
    ) -> io::Result<Serial> {
        let serial = loop {
            self.last_serial = Serial((self.last_serial.0 + 1) % Serial::LIMIT);
            if !self.sessions.contains_key(&self.last_serial) {
                break self.last_serial;
            }
        };
        let (stage, events) = match dialled {
            Some(_) => (Stage::Connecting, EventFlags::OUT),
            None => (Stage::Accepted, EventFlags::IN),
        };
        let session = Session {
            wire: Wire::new(stream, &self.port, serial, events)?,
            stage,
            route: dialled,
            dialled: dialled.is_some(),
            unanswered: 0,
            addresses: None,
            scout: None,
            cm_ids: Vec::new(),
        };
        self.sessions.insert(serial, session);
        self.deadlines.set(serial, deadline);
        Ok(serial)
    }

    /// Takes a step with a session, and ends the session if the step fails.
    fn advance(
        &mut self,
        serial: Serial,
        step: impl FnOnce(&mut Self, &mut Session) -> Result<(), Stop>,
    ) {
        let Some(mut session) = self.sessions.remove(&serial) else { return };
        match step(self, &mut session) {
            Ok(()) => drop(self.sessions.insert(serial, session)),
            Err(stop) => self.end(serial, session, stop),
        }
    }

    fn end(&mut self, serial: Serial, mut session: Session, stop: Stop) {
        self.deadlines.remove(serial);
        if let Stop::Fault(fault) = &stop {
            session.wire.send(&Message::End(fault.cause(), particulars(fault)));
        }
        let linked = matches!(session.stage, Stage::Linked);
        match session.route {
            Some(route) if session.dialled && !linked => self.attempt_failed(route, &stop),
            Some(route) => self.release(route),
            None => {}
        }
        if let (true, Stop::Fault(fault) | Stop::Told(fault)) = (linked, stop) {
            self.notify(Notice::Ended(serial, fault));
        }
    }

    /// Does what is due, and says when more will be.
    fn keep_time(&mut self, now: Instant) -> Option<Instant> {
        while let Some(serial) = self.deadlines.take_due(now) {
            // Hanging up without a word would pass for our death.
            self.advance(serial, |keeper, session| Err(session.lateness(&keeper.local).into()));
        }
        let next_dial = self.drive_dials(now);
        if self.next_probe <= now {
            self.next_probe = now + self.local.timeout / (PROBES + 1);
            self.probe();
            self.forget_ended_handshakes();
        }
        self.sessions.trim();
        self.dials.trim();
        self.accepting.trim();
        if self.resume_accepting.take_if(|resume| *resume <= now).is_some() {
            let _ = self.watch_listeners(EventFlags::IN);
        }
        let next_probe = (!self.sessions.is_empty()).then_some(self.next_probe);
        let times = [self.deadlines.next(), next_dial, next_probe, self.resume_accepting];
        times.into_iter().flatten().min()
    }

    /// A handshake can end in many places, so the lists that name one are cleaned here.
    fn forget_ended_handshakes(&mut self) {
        let goes_on = |serial: &Serial| self.deadlines.get(*serial).is_some();
        self.scouting.retain(goes_on);
        self.scouting.trim();
        self.awaiting_cm.retain(|_, serial| goes_on(serial));
        self.awaiting_cm.trim();
    }

    fn probe(&mut self) {
        let mut silent = Vec::new();
        for (&serial, session) in &mut self.sessions {
            if matches!(session.stage, Stage::Linked) {
                session.unanswered += 1;
                match session.unanswered {
                    // It has been heard from since the last round.
                    1 => {}
                    2..=PROBES => session.wire.send(&Message::Ping),
                    _ => silent.push(serial),
                }
            }
        }
        for serial in silent {
            self.advance(serial, |_, _| Err(Stop::Told(Cause::TimedOut.into())));
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.listeners.iter().for_each(|listener| self.port.unwatch(listener));
        self.local.contexts.iter().for_each(|context| self.port.unwatch(&context.adapter));
        self.scout_channels.iter().for_each(|channel| self.port.unwatch(channel));
        self.cm.iter().for_each(|manager| self.port.unwatch(manager));
    }
}

/// Why a session ends.
enum Stop {
    /// We found a fault, which the other end is told.
    Fault(Fault),
    /// The other end gave this reason, or cannot be told.
    Told(Fault),
    /// The two ends' dials crossed.
    Crossed,
}

impl<T: Into<Fault>> From<T> for Stop {
    fn from(fault: T) -> Self {
        Self::Fault(fault.into())
    }
}

/// What a fault says beyond its cause.
fn particulars(fault: &Fault) -> String {
    let (text, cause) = (fault.to_string(), format!("{} (", fault.cause()));
    text.strip_prefix(&cause).and_then(|rest| rest.strip_suffix(')')).unwrap_or_default().to_owned()
}
