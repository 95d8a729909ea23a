//! The device's part on the housekeeping thread: it dials, accepts, and watches for peers' ends.

mod accepting;
mod calls;
mod dialling;
mod handshake;
#[cfg(all(test, not(loom)))]
mod tests;
mod timers;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tickwire_components::ids::Identity;
use tickwire_components::link::{LinkInfo, PathId, Ticket};
use tickwire_components::poll_batch::DeviceEvent;

use self::calls::Call;
use self::dialling::Dials;
use self::timers::{Timer, Timers};
use super::failure::Failure;
use super::greeting::Local;
use super::layout::Page;
use super::link::{Parts, Slot};
use super::process::Process;
use super::socket::Socket;
use crate::handshake::{Arbiter, Route};
use crate::housekeeping::{Next, Port, Service};
use crate::wake::{Bell, Signal};

/// The listener's token. A socket's token is its slot.
const LISTENER: u32 = u32::MAX;
/// Added to a slot, makes the token of its peer's pidfd.
const EXITED: u32 = 1 << 30;
/// The first pause before something is tried again.
const RETRY: Duration = Duration::from_millis(5);
/// The longest such pause.
const MAX_RETRY: Duration = Duration::from_millis(100);

/// From the device.
pub enum Command {
    Dial {
        peer: Identity,
        path: PathId,
        ticket: Ticket,
    },
    /// The link is closing, so another may take its route.
    Unroute(Slot),
    /// The link is finished.
    Forget(Slot),
    Stop,
}

/// To the device.
pub enum Notice {
    Up(Box<(LinkInfo, Parts)>),
    /// The peer has exited or has let go of the link.
    Gone(Slot),
    Failed(DeviceEvent),
}

/// A socket, and the process at its other end. Both are watched.
struct Connection {
    socket: Socket,
    process: Process,
}

/// An established link.
struct Line {
    /// Until the peer has gone.
    connection: Option<Connection>,
    route: Option<Route>,
    gone: Arc<AtomicBool>,
}

/// Its tables are trees, which shrink as peers leave. No run walks one.
pub struct Switchboard {
    local: Arc<Local>,
    listener: Socket,
    /// A descriptor to give up when there is no other, so that a caller can be told as much.
    spare: Option<Bell>,
    port: Port,
    signal: Signal,
    commands: Receiver<Command>,
    notices: Sender<Notice>,
    arbiter: Arbiter,
    timers: Timers,
    dials: BTreeMap<Identity, Dials>,
    calls: BTreeMap<Slot, Call>,
    /// The callers that have yet to prove the key, oldest first.
    unproven: BTreeSet<(Instant, Slot)>,
    lines: BTreeMap<Slot, Line>,
    /// The peers and rounds of the links that the engine has not closed.
    routes: BTreeSet<(Identity, u64)>,
    free_slots: Vec<Slot>,
    slots_made: u32,
}

/// The next pause for something that has been put off for `waited`, to which it is added.
fn backoff(waited: &mut Duration) -> Duration {
    let pause = (*waited).clamp(RETRY, MAX_RETRY);
    *waited += pause;
    pause
}

impl Switchboard {
    pub fn new(
        local: Arc<Local>,
        port: Port,
        signal: Signal,
        commands: Receiver<Command>,
        notices: Sender<Notice>,
    ) -> io::Result<Self> {
        let listener = Socket::listen(local.identity)?;
        let spare = Some(Bell::new()?);
        port.watch(&listener, LISTENER, EventFlags::IN)?;
        Ok(Self {
            arbiter: Arbiter::new(local.identity),
            local,
            listener,
            spare,
            port,
            signal,
            commands,
            notices,
            timers: Timers::default(),
            dials: BTreeMap::new(),
            calls: BTreeMap::new(),
            unproven: BTreeSet::new(),
            lines: BTreeMap::new(),
            routes: BTreeSet::new(),
            free_slots: Vec::new(),
            slots_made: 0,
        })
    }

    fn notify(&self, notice: Notice) {
        // Without a device, dropping the notice is all there is to do.
        let _ = self.notices.send(notice);
        self.signal.raise();
    }

    /// Finds a new call a slot, and watches its socket.
    fn seat(&mut self, socket: &Socket) -> Result<Slot, Failure> {
        if self.free_slots.is_empty() && self.slots_made < Page::SLOTS {
            self.free_slots.push(Slot(self.slots_made));
            self.slots_made += 1;
        }
        let slot = *self.free_slots.last().ok_or(Failure::Full)?;
        self.port.watch(socket, slot.0, EventFlags::IN)?;
        self.free_slots.pop();
        Ok(slot)
    }

    /// Likewise, and watches the process at the socket's other end.
    fn seat_with_process(&mut self, socket: &Socket) -> Result<(Slot, Process), Failure> {
        let slot = self.seat(socket)?;
        self.watch_process(slot, socket).map(|process| (slot, process)).inspect_err(|_| {
            self.port.unwatch(socket);
            self.free_slots.push(slot);
        })
    }

    fn watch_process(&self, slot: Slot, socket: &Socket) -> Result<Process, Failure> {
        let process = Process::behind(socket)?;
        if let Some(pidfd) = &process.pidfd {
            self.port.watch(pidfd, slot.0 | EXITED, EventFlags::IN)?;
        }
        Ok(process)
    }

    fn unwatch(&mut self, slot: Slot, connection: &Connection) {
        self.port.unwatch(&connection.socket);
        connection.process.pidfd.iter().for_each(|pidfd| self.port.unwatch(pidfd));
        self.timers.cancel(Timer::Check(slot));
        self.timers.cancel(Timer::Resend(slot));
    }

    fn check_later(&mut self, slot: Slot) {
        self.timers.set(Timer::Check(slot), Instant::now() + self.local.timeout / 2);
    }

    /// Tells the device that a link's peer has gone, unless it has been told.
    fn end_line(&mut self, slot: Slot) {
        let Some(line) = self.lines.get_mut(&slot) else { return };
        if let Some(connection) = line.connection.take() {
            line.gone.store(true, Ordering::Release);
            self.unwatch(slot, &connection);
            self.notify(Notice::Gone(slot));
        }
    }

    fn check(&mut self, slot: Slot) {
        if let Some(call) = self.calls.remove(&slot) {
            return self.check_call(slot, call);
        }
        match self.lines.get(&slot).and_then(|line| line.connection.as_ref()) {
            Some(connection) if connection.process.is_reaped() => self.end_line(slot),
            Some(_) => self.check_later(slot),
            None => {}
        }
    }

    /// Obeys the device, and says whether to go on.
    fn obey(&mut self) -> bool {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Dial { peer, path, ticket } => self.want(peer, path, ticket),
                Command::Unroute(slot) => {
                    if let Some(route) =
                        self.lines.get_mut(&slot).and_then(|line| line.route.take())
                    {
                        self.arbiter.release(route);
                        self.routes.remove(&(route.peer, route.round));
                    }
                }
                Command::Forget(slot) => {
                    if let Some(line) = self.lines.remove(&slot) {
                        line.connection.inspect(|connection| self.unwatch(slot, connection));
                        self.free_slots.push(slot);
                    }
                }
                Command::Stop => return false,
            }
        }
        true
    }

    fn fire_timers(&mut self) {
        let now = Instant::now();
        while let Some(timer) = self.timers.pop(now) {
            match timer {
                Timer::Dial(peer) => self.dial(peer),
                Timer::Check(slot) => self.check(slot),
                Timer::Resend(slot) => {
                    if let Some(call) = self.calls.remove(&slot) {
                        self.resend(slot, call);
                    }
                }
                Timer::Listen => self.resume(now),
            }
        }
    }
}

impl Service for Switchboard {
    fn run(&mut self, ready: &[u32]) -> Next {
        // Calls and lines go first, while each token still means the descriptor that was ready.
        for &token in ready.iter().filter(|&&token| token != LISTENER) {
            let slot = Slot(token & !EXITED);
            match self.calls.remove(&slot) {
                Some(call) => self.hear(slot, call, token & EXITED != 0),
                // Nothing is sent after the handshake, so readiness can only mean the end.
                None => self.end_line(slot),
            }
        }
        if ready.contains(&LISTENER) {
            self.accept(Instant::now());
        }
        if !self.obey() {
            return Next::Done;
        }
        self.fire_timers();
        self.timers.next().map_or(Next::Idle, Next::At)
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.port.unwatch(&self.listener);
        self.listener.turn_away_backlog();
        for (slot, call) in std::mem::take(&mut self.calls) {
            self.unwatch(slot, &call.connection);
        }
        for (slot, line) in std::mem::take(&mut self.lines) {
            line.connection.inspect(|connection| self.unwatch(slot, connection));
        }
    }
}
