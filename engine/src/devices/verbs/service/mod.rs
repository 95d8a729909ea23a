//! The device's service on the housekeeping thread.
//!
//! Each link has a TCP connection, which the [connection manager](crate::cm) runs. The kernel closes
//! it when a process dies, which no queue pair would notice. This service makes and connects the
//! queue pairs of each connection that the manager admits, so neither end need be ticking. It also
//! reads the adapters' events.

mod interfaces;
mod librdmacm;
mod probe;
mod rdma_cm;
mod setup;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use tickwire_components::error::{Cause, Fault, FaultExt};
use tickwire_components::link::Ticket;

pub use self::interfaces::Interfaces;
use self::rdma_cm::RdmaCm;
use self::setup::{Message, Setup};
use super::address::{Path, Section};
use super::budget::CompletionBudget;
use super::connection::{Connection, LocalEnd, Offer};
use super::fabric::{AdapterEvent, CompletionChannel};
use super::local::Local;
use super::window_guard::GuardAddresses;
use crate::cm::stream::Streams;
use crate::cm::{ConnectionId, Dial, Event, Liveness, Options, Route};
use crate::housekeeping::{self, Next, Port};
use crate::key::JobKey;
use crate::trim::Trim;
use crate::wake::Signal;

/// The tokens of the service's descriptors. An adapter adds its domain to each of the last two.
const STREAMS: u32 = 0;
const RDMA_CM: u32 = 1;
const ADAPTER_EVENTS: u32 = 1 << 8;
const PROBE_COMPLETIONS: u32 = 2 << 8;

/// What the engine's thread asks of the service.
pub enum Command {
    /// Connect to the engine whose address has this section.
    Dial { route: Route, ticket: Ticket, section: Vec<u8> },
    /// The engine has closed the link, having been given so many frames. Tell the other end.
    Taken(ConnectionId, u64),
    /// The link is lingering, and its route may have another.
    Release(ConnectionId),
    /// The link has ended here. Tell the other end why.
    End(ConnectionId, Fault),
}

/// What the service tells the engine's thread.
pub enum Notice {
    /// A link's queue pairs take packets. This comes before any of their completions.
    Up(Box<Connection>),
    /// So do the peer's, and the link may send.
    Ready(ConnectionId, GuardAddresses),
    /// The peer's engine has closed a link, having been given so many frames.
    Taken(ConnectionId, u64),
    /// The peer has ended a link, or is gone.
    Ended(ConnectionId, Fault),
    /// A dial has come to nothing.
    DialFailed { route: Route, ticket: Ticket, fault: Fault },
    /// An adapter has reported something.
    Event { domain: usize, event: AdapterEvent },
}

/// The engine's end of the service. Dropping it ends the service and all its connections.
pub struct ServiceHandle {
    commands: Option<Sender<Command>>,
    notices: Receiver<Notice>,
    port: Port,
}

impl ServiceHandle {
    pub fn command(&self, command: Command) {
        if self.commands.as_ref().is_some_and(|commands| commands.send(command).is_ok()) {
            self.port.nudge();
        }
    }

    pub fn next_notice(&self) -> Option<Notice> {
        self.notices.try_recv().ok()
    }
}

impl Drop for ServiceHandle {
    fn drop(&mut self) {
        // The service must find the channel closed when it is nudged.
        self.commands = None;
        self.port.nudge();
    }
}

/// What the service is started with.
pub struct Start {
    pub local: Arc<Local>,
    pub key: JobKey,
    pub interfaces: Interfaces,
    pub listeners: Vec<TcpListener>,
    pub port: Port,
    /// Tells the engine's thread that it has notices.
    pub signal: Signal,
}

struct Service {
    local: Arc<Local>,
    interfaces: Interfaces,
    port: Port,
    commands: Receiver<Command>,
    notices: Sender<Notice>,
    signal: Signal,
    streams: Streams<Offer>,
    /// The connections whose queue pairs the engine does not have yet.
    setups: HashMap<ConnectionId, Setup>,
    /// For each adapter, its completion queues.
    budgets: Vec<CompletionBudget>,
    /// For each adapter, the channel on which its path probes complete.
    probe_channels: Vec<Arc<CompletionChannel>>,
    /// Opened by the first link that needs it.
    rdma_cm: Option<RdmaCm>,
}

/// Starts the service.
pub fn start(start: Start) -> io::Result<ServiceHandle> {
    let Start { local, key, interfaces, listeners, port, signal } = start;
    let (command_sender, commands) = mpsc::channel();
    let (notices, notice_receiver) = mpsc::channel();
    let options = Options {
        identity: local.identity,
        key,
        timeout: local.timeout,
        liveness: Liveness::Probes,
        advice: "verbs shakes hands over TCP: check net.include, and any firewall",
    };
    let channels = local.contexts.iter().map(|context| CompletionChannel::new(&context.adapter));
    let service = Service {
        probe_channels: channels.collect::<io::Result<_>>()?,
        budgets: local.contexts.iter().map(|_| CompletionBudget::default()).collect(),
        streams: Streams::new(options, listeners.into_iter().map(Into::into).collect())?,
        local,
        interfaces,
        port: port.clone(),
        commands,
        notices,
        signal,
        setups: HashMap::new(),
        rdma_cm: None,
    };
    port.watch(&service.streams, STREAMS, EventFlags::IN)?;
    for (token, context) in (ADAPTER_EVENTS..).zip(&service.local.contexts) {
        port.watch(&context.adapter, token, EventFlags::IN)?;
    }
    for (token, channel) in (PROBE_COMPLETIONS..).zip(&service.probe_channels) {
        port.watch(channel, token, EventFlags::IN)?;
    }
    port.serve(service);
    Ok(ServiceHandle { commands: Some(command_sender), notices: notice_receiver, port })
}

impl housekeeping::Service for Service {
    fn run(&mut self, ready: &[u32]) -> Next {
        self.streams.poll();
        loop {
            match self.commands.try_recv() {
                Ok(command) => self.take_command(command),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Next::Done,
            }
        }
        for &token in ready {
            match token {
                PROBE_COMPLETIONS.. => self.poll_probes((token - PROBE_COMPLETIONS) as usize),
                ADAPTER_EVENTS.. => self.take_adapter_events((token - ADAPTER_EVENTS) as usize),
                RDMA_CM.. => self.take_rdma_cm_events(),
                STREAMS => {}
            }
        }
        while let Some(event) = self.streams.next_event() {
            self.take_event(event);
        }
        self.setups.trim();
        self.streams.due().map_or(Next::Idle, Next::At)
    }
}

impl Service {
    fn take_command(&mut self, command: Command) {
        match command {
            Command::Dial { route, ticket, section } => {
                if let Err(fault) = self.dial(route, ticket, &section) {
                    self.notify(Notice::DialFailed { route, ticket, fault });
                }
            }
            Command::Taken(id, frames) => self.streams.send(id, &Message::Taken(frames)),
            Command::Release(id) => self.streams.manager.release(id),
            Command::End(id, fault) => self.close(id, fault),
        }
    }

    fn dial(&mut self, route: Route, ticket: Ticket, section: &[u8]) -> Result<(), Fault> {
        let section = Section::decode(section).ok_or(Cause::Protocol)?;
        let path = Path::from_id(route.path, self.local.identity, route.peer);
        let far_port = section.ports.get(usize::from(path.far)).ok_or(Cause::Protocol)?;
        let targets = self.interfaces.targets(&section.listeners, far_port.gid.ip());
        if targets.is_empty() {
            let why =
                "net.include and net.exclude allow none of the addresses for its verbs handshake";
            return Err(Fault::new(Cause::Unreachable, why));
        }
        let offer = LocalEnd::new(&self.local, path)?.offer(&self.local);
        let Route { peer, path, .. } = route;
        self.streams.manager.dial(Dial { peer, path, ticket, targets, offer });
        Ok(())
    }

    fn take_event(&mut self, event: Event<Offer>) {
        match event {
            Event::Request { id, theirs } => {
                self.accept(id, &theirs).unwrap_or_else(|fault| self.close(id, fault));
            }
            Event::Accepted { id, ours, theirs } => {
                self.accepted(id, &ours, &theirs).unwrap_or_else(|fault| self.close(id, fault));
            }
            Event::Data { id, data } => self.receive(id, data.decode()),
            Event::Ended { id, fault } => {
                // The engine never had a link that was still being set up. If we dialled it, the
                // manager tries the next address or fails the dial.
                if !self.setups.contains_key(&id) {
                    self.notify(Notice::Ended(id, fault));
                }
                self.forget(id);
            }
            Event::DialFailed { route, ticket, fault } => {
                self.notify(Notice::DialFailed { route, ticket, fault });
            }
        }
    }

    fn take_adapter_events(&mut self, domain: usize) {
        let adapter = &self.local.contexts[domain].adapter;
        while let Some(event) = adapter.next_event() {
            if event == AdapterEvent::Gone {
                // The descriptors of an adapter that was unplugged stay ready for ever.
                self.port.unwatch(adapter);
                self.port.unwatch(&self.probe_channels[domain]);
            }
            if event != AdapterEvent::Other {
                self.notify(Notice::Event { domain, event });
            }
        }
    }

    /// Ends a connection, and tells the other end why.
    fn close(&mut self, id: ConnectionId, fault: Fault) {
        self.streams.manager.close(id, fault);
        self.forget(id);
    }

    fn forget(&mut self, id: ConnectionId) {
        self.setups.remove(&id);
        self.rdma_cm.iter_mut().for_each(|rdma_cm| rdma_cm.forget(id));
    }

    fn notify(&self, notice: Notice) {
        if self.notices.send(notice).is_ok() {
            self.signal.raise();
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.port.unwatch(&self.streams);
        self.local.contexts.iter().for_each(|context| self.port.unwatch(&context.adapter));
        self.probe_channels.iter().for_each(|channel| self.port.unwatch(channel));
        self.rdma_cm.iter().for_each(|rdma_cm| self.port.unwatch(rdma_cm));
    }
}
