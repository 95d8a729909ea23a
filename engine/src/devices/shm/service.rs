//! The device's part on the housekeeping thread: it dials, accepts, and watches for peers' ends.

mod handshake;
#[cfg(all(test, not(loom)))]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open, test_kill_process};
use tickwire_components::completions::DeviceEvent;
use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::Identity;
use tickwire_components::link::{LinkInfo, PathId, Ticket};

use self::handshake::{Stage, Step};
use super::greeting::{Challenge, Local, fault, kind, refuse};
use super::layout::Page;
use super::link::{Parts, Slot};
use super::socket::Socket;
use crate::handshake::{Arbiter, PREAMBLE, Route};
use crate::housekeeping::{Next, Port, Service};
use crate::key::random;
use crate::wake::{Bell, Signal};

/// The listener's token. A call's token is its slot.
const LISTENER: u32 = u32::MAX;
/// The pause before a dial that crossed another is repeated, or more strangers are let in.
const RETRY: Duration = Duration::from_millis(5);
/// The pause after an accept that failed.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How many callers may be yet to prove the key. Others wait in the listener's backlog.
const MAX_STRANGERS: usize = 256;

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

/// A route that the engine wants a link on.
struct Wish {
    ticket: Ticket,
    deadline: Instant,
    attempt: Attempt,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Due(Instant),
    Calling(Slot),
}

struct Call {
    socket: Socket,
    stage: Stage,
    /// The route that this call holds in the arbiter.
    route: Option<Route>,
    deadline: Instant,
}

/// An established link's socket, and the peer's pidfd: a forked child may keep the socket open.
struct Line {
    watched: Option<(Socket, Option<OwnedFd>)>,
    route: Option<Route>,
    gone: Arc<AtomicBool>,
}

pub struct Switchboard {
    local: Arc<Local>,
    listener: Socket,
    /// A descriptor to give up when there is no other, so that a caller can be told as much.
    spare: Option<Bell>,
    /// When to watch the listener again, after a pause.
    resume_at: Option<Instant>,
    port: Port,
    signal: Signal,
    commands: Receiver<Command>,
    notices: Sender<Notice>,
    arbiter: Arbiter,
    wishes: HashMap<Route, Wish>,
    calls: HashMap<Slot, Call>,
    lines: HashMap<Slot, Line>,
    free_slots: Vec<Slot>,
    slots_made: u32,
}

impl Switchboard {
    pub fn new(
        local: Arc<Local>,
        port: Port,
        signal: Signal,
        commands: Receiver<Command>,
        notices: Sender<Notice>,
    ) -> io::Result<Self> {
        let (listener, arbiter) = (Socket::listen(local.identity)?, Arbiter::new(local.identity));
        let spare = Some(Bell::new()?);
        port.watch(&listener, LISTENER, EventFlags::IN)?;
        let (wishes, calls, lines, free_slots, resume_at, slots_made) = Default::default();
        Ok(Self {
            local,
            listener,
            spare,
            resume_at,
            port,
            signal,
            commands,
            notices,
            arbiter,
            wishes,
            calls,
            lines,
            free_slots,
            slots_made,
        })
    }

    fn notify(&self, notice: Notice) {
        // Without a device, dropping the notice is all there is to do.
        let _ = self.notices.send(notice);
        self.signal.raise();
    }

    /// Finds a new call a slot, and watches its socket.
    fn seat(&mut self, socket: &Socket) -> io::Result<Slot> {
        if self.free_slots.is_empty() && self.slots_made < Page::SLOTS {
            self.free_slots.push(Slot(self.slots_made));
            self.slots_made += 1;
        }
        let full = || io::Error::other(format!("an engine has at most {} links", Page::SLOTS));
        let slot = *self.free_slots.last().ok_or_else(full)?;
        self.port.watch(socket, slot.0, EventFlags::IN)?;
        self.free_slots.pop();
        Ok(slot)
    }

    fn begin(&mut self, slot: Slot, socket: Socket, stage: Stage, route: Option<Route>) {
        let deadline = Instant::now() + self.local.timeout;
        self.calls.insert(slot, Call { socket, stage, route, deadline });
    }

    /// Challenges the next caller, or turns it away.
    fn greet(&mut self) -> io::Result<()> {
        self.spare = self.spare.take().or_else(|| Bell::new().ok());
        let socket = match self.listener.accept() {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock && self.spare.is_some() => {
                self.spare = None;
                let refused = self.listener.accept().map(|socket| refuse(&socket, &fault(error)));
                self.spare = Bell::new().ok();
                return refused;
            }
            accepted => accepted?,
        };
        match self.seat(&socket) {
            Ok(slot) => {
                let challenge: Challenge = random();
                // A caller that has gone already is noticed like any other.
                let _ = socket.send(&[&PREAMBLE, &[kind::CHALLENGE], &challenge], &[]);
                self.begin(slot, socket, Stage::Dial(challenge), None);
            }
            Err(error) => refuse(&socket, &fault(error)),
        }
        Ok(())
    }

    fn accept(&mut self, now: Instant) {
        let strangers = self.calls.values().filter(|call| call.route.is_none()).count();
        let greeted = (strangers..MAX_STRANGERS).try_for_each(|_| self.greet());
        let pause = match greeted {
            Ok(()) => RETRY,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            Err(_) => ACCEPT_PAUSE,
        };
        self.port.unwatch(&self.listener);
        self.resume_at = Some(now + pause);
    }

    fn dial(&mut self, route: Route, ticket: Ticket, now: Instant) {
        let mut attempt = Attempt::Due(now + RETRY);
        if self.arbiter.dial(route) {
            match Socket::connect(route.peer).and_then(|to| Ok((self.seat(&to)?, to))) {
                Ok((slot, socket)) => {
                    self.begin(slot, socket, Stage::Challenge(route, ticket), Some(route));
                    attempt = Attempt::Calling(slot);
                }
                Err(error) => {
                    self.arbiter.release(route);
                    if error.kind() != io::ErrorKind::WouldBlock {
                        self.give_up(route, fault(error));
                    }
                }
            }
        }
        self.wishes.entry(route).and_modify(|wish| wish.attempt = attempt);
    }

    fn give_up(&mut self, route: Route, fault: Fault) {
        if let Some(Wish { ticket, .. }) = self.wishes.remove(&route) {
            let Route { peer, path, .. } = route;
            self.notify(Notice::Failed(DeviceEvent::DialFailed { peer, path, ticket, fault }));
        }
    }

    /// Ends a call that made no link. If it was our dial, that fails or, with no fault, is repeated.
    fn hang_up(&mut self, slot: Slot, call: Call, fault: Option<Fault>) {
        self.port.unwatch(&call.socket);
        self.free_slots.push(slot);
        let Some(route) = call.route else { return };
        self.arbiter.release(route);
        let wish = self.wishes.get_mut(&route);
        match (wish.filter(|wish| wish.attempt == Attempt::Calling(slot)), fault) {
            (Some(_), Some(fault)) => self.give_up(route, fault),
            (Some(wish), None) => wish.attempt = Attempt::Due(Instant::now() + RETRY),
            (None, _) => {}
        }
    }

    fn hear(&mut self, slot: Slot, mut call: Call) {
        let step = match call.socket.receive() {
            Ok(None) => return drop(self.calls.insert(slot, call)),
            Ok(Some(message)) => self.step(slot, &mut call, message),
            Err(error) => Err(fault(error)),
        };
        match step {
            Ok(Step::Next(stage)) => drop(self.calls.insert(slot, Call { stage, ..call })),
            Ok(Step::Linked((link, gone))) => {
                let Call { socket, route, .. } = call;
                let pidfd = socket.peer_process().map(|pid| pidfd_open(pid, PidfdFlags::empty()));
                // A peer that has exited and been reaped already may have left a child with the socket.
                gone.store(matches!(pidfd, Some(Err(Errno::SRCH))), Ordering::Release);
                let pidfd = pidfd
                    .and_then(Result::ok)
                    .filter(|fd| self.port.watch(fd, slot.0, EventFlags::IN).is_ok());
                if let Some(route) = route {
                    self.arbiter.linked(route);
                    self.wishes.remove(&route);
                }
                self.lines.insert(slot, Line { watched: Some((socket, pidfd)), route, gone });
                self.notify(Notice::Up(link));
            }
            Ok(Step::Crossed) => self.hang_up(slot, call, None),
            Err(fault) => {
                if matches!(call.stage, Stage::Dial(_) | Stage::Confirm(..)) {
                    refuse(&call.socket, &fault);
                }
                tracing::debug!(%fault, "a shared-memory handshake failed");
                self.hang_up(slot, call, Some(fault));
            }
        }
    }

    /// Stops watching a link, and says whether it was watched.
    fn unwatch(&mut self, slot: Slot) -> bool {
        let watched = self.lines.get_mut(&slot).and_then(|line| line.watched.take());
        watched.is_some_and(|(socket, pidfd)| {
            self.port.unwatch(socket);
            pidfd.into_iter().for_each(|pidfd| self.port.unwatch(pidfd));
            true
        })
    }

    /// Obeys the device, and says whether to go on.
    fn obey(&mut self, now: Instant) -> bool {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Dial { peer, path, ticket } => {
                    let route = Route { peer, path, round: ticket.round };
                    if !self.lines.values().any(|line| line.route == Some(route)) {
                        let (deadline, attempt) = (now + self.local.timeout, Attempt::Due(now));
                        self.wishes.entry(route).or_insert(Wish { ticket, deadline, attempt });
                    }
                }
                Command::Unroute(slot) => {
                    if let Some(route) =
                        self.lines.get_mut(&slot).and_then(|line| line.route.take())
                    {
                        self.arbiter.release(route);
                    }
                }
                Command::Forget(slot) => {
                    self.unwatch(slot);
                    self.free_slots.extend(self.lines.remove(&slot).map(|_| slot));
                }
                Command::Stop => return false,
            }
        }
        true
    }

    fn keep_time(&mut self, now: Instant) {
        // The acceptor may have its link already, and be in our windows: only its word or its end can
        // undo the call. That it is slow to answer is no different from a peer that does not tick.
        for call in self.calls.values_mut().filter(|call| call.deadline <= now) {
            let exited = |pid| test_kill_process(pid) == Err(Errno::SRCH);
            if matches!(call.stage, Stage::Ready(_))
                && !call.socket.peer_process().is_some_and(exited)
            {
                call.deadline = now + self.local.timeout;
            }
        }
        let late: Vec<_> = self.calls.extract_if(|_, call| call.deadline <= now).collect();
        for (slot, call) in late {
            let guess = "no answer within peer.timeout: is it stopped, or out of descriptors?";
            self.hang_up(slot, call, Some(Fault::new(Cause::TimedOut, guess)));
        }
        let due = |(&route, wish): (&Route, &Wish)| {
            matches!(wish.attempt, Attempt::Due(at) if at <= now).then_some((
                route,
                wish.ticket,
                wish.deadline,
            ))
        };
        for (route, ticket, deadline) in self.wishes.iter().filter_map(due).collect::<Vec<_>>() {
            if deadline <= now {
                self.give_up(route, Cause::TimedOut.into());
            } else {
                self.dial(route, ticket, now);
            }
        }
        if self.resume_at.is_some_and(|at| at <= now) {
            let watching = self.port.watch(&self.listener, LISTENER, EventFlags::IN);
            self.resume_at = watching.is_err().then(|| now + RETRY);
        }
    }
}

impl Service for Switchboard {
    fn run(&mut self, ready: &[u32]) -> Next {
        let now = Instant::now();
        // Calls and lines go first, while each token still means the descriptor that was ready.
        for slot in ready.iter().map(|&token| Slot(token)) {
            if let Some(call) = self.calls.remove(&slot) {
                self.hear(slot, call);
            } else if self.unwatch(slot) {
                // Nothing is sent after the handshake, so readiness can only mean the end.
                self.lines[&slot].gone.store(true, Ordering::Release);
                self.notify(Notice::Gone(slot));
            }
        }
        if ready.contains(&LISTENER) {
            self.accept(now);
        }
        if !self.obey(now) {
            return Next::Done;
        }
        self.keep_time(now);
        let retries = self.wishes.values().filter_map(|wish| match wish.attempt {
            Attempt::Due(at) => Some(at),
            Attempt::Calling(_) => None,
        });
        let deadlines = self.calls.values().map(|call| call.deadline);
        retries.chain(deadlines).chain(self.resume_at).min().map_or(Next::Idle, Next::At)
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.port.unwatch(&self.listener);
        self.calls.values().for_each(|call| self.port.unwatch(&call.socket));
        for slot in self.lines.keys().copied().collect::<Vec<_>>() {
            self.unwatch(slot);
        }
    }
}
