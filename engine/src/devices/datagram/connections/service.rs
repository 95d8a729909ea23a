//! [`Connections`] on the housekeeping thread, and the device's handle to it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::event::epoll::EventFlags;
use tickwire_components::error::Cause;

use super::{Connections, ControlPorts, DialOrder, Negotiator, Report};
use crate::cm::{Clock, ConnectionId, Liveness, Options};
use crate::devices::Setup;
use crate::housekeeping::{Next, Port, Service};
use crate::key::random;
use crate::trim::Trim;
use crate::wake::Signal;

enum Command {
    Dial(DialOrder),
    Close(ConnectionId, Cause),
    Stop,
}

/// The device's end. Dropping it aborts every link.
pub struct CmHandle {
    commands: Sender<Command>,
    reports: Receiver<Report>,
    rejected: Arc<AtomicU64>,
    port: Port,
}

impl CmHandle {
    /// Starts to answer on `ports`.
    pub fn start<P: ControlPorts>(
        setup: &Setup<'_>,
        ports: P,
        negotiator: Negotiator,
    ) -> io::Result<Self> {
        let port = setup.housekeeper.port();
        for descriptor in ports.descriptors() {
            port.watch(descriptor, 0, EventFlags::IN)?;
        }
        let options = Options {
            identity: setup.identity,
            key: setup.key.clone(),
            timeout: setup.settings.peer.timeout,
            liveness: Liveness::Probes,
            advice: P::ADVICE,
        };
        let ((commands, inbox), (outbox, reports)) = (channel(), channel());
        let rejected = Arc::<AtomicU64>::default();
        port.serve(CmService {
            connections: Connections::new(ports, negotiator, options, random()),
            inbox,
            outbox,
            rejected: rejected.clone(),
            signal: setup.wake.signal(setup.index),
            port: port.clone(),
            clock: Clock::start(),
        });
        Ok(Self { commands, reports, rejected, port })
    }

    pub fn dial(&self, order: DialOrder) {
        self.command(Command::Dial(order));
    }

    /// Ends a connection. Its other end reports `cause`.
    pub fn close(&self, id: ConnectionId, cause: Cause) {
        self.command(Command::Close(id, cause));
    }

    fn command(&self, command: Command) {
        let _ = self.commands.send(command);
        self.port.nudge();
    }

    pub fn next_report(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }

    /// How many control messages were rejected.
    pub fn rejected(&self) -> u64 {
        self.rejected.load(Ordering::Relaxed)
    }
}

impl Drop for CmHandle {
    fn drop(&mut self) {
        self.command(Command::Stop);
    }
}

struct CmService<P: ControlPorts> {
    connections: Connections<P>,
    inbox: Receiver<Command>,
    outbox: Sender<Report>,
    rejected: Arc<AtomicU64>,
    signal: Signal,
    port: Port,
    clock: Clock,
}

impl<P: ControlPorts> CmService<P> {
    /// Carries out the device's commands, and says whether it is still there.
    fn take_commands(&mut self) -> bool {
        for command in self.inbox.try_iter() {
            match command {
                Command::Dial(order) => self.connections.dial(order),
                Command::Close(id, cause) => self.connections.manager.close(id, cause.into()),
                Command::Stop => return false,
            }
        }
        true
    }
}

impl<P: ControlPorts> Service for CmService<P> {
    fn run(&mut self, _: &[u32]) -> Next {
        let now = self.clock.now();
        self.connections.manager.set_time(now);
        if !self.take_commands() {
            return Next::Done;
        }
        let due = self.connections.run(now);
        let Connections { manager, reports } = &mut self.connections;
        self.rejected.store(manager.rejected, Ordering::Relaxed);
        if !reports.is_empty() {
            reports.drain(..).for_each(|report| _ = self.outbox.send(report));
            reports.trim();
            self.signal.raise();
        }
        due.map_or(Next::Idle, |due| Next::At(self.clock.instant(due)))
    }
}

impl<P: ControlPorts> Drop for CmService<P> {
    fn drop(&mut self) {
        // The thread may stop before it has run again. A link that the engine closed in good order
        // must not then look to its peer like a death.
        self.take_commands();
        let manager = &mut self.connections.manager;
        manager.close_all(Cause::Died);
        manager.carrier.ports.descriptors().into_iter().for_each(|port| self.port.unwatch(port));
    }
}
