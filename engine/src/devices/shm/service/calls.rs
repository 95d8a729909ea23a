//! A handshake under way: hearing its messages, sending its descriptors, and timing it.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tickwire_components::error::{Cause, Fault};

use super::handshake::{Joint, Stage, Step};
use super::timers::Timer;
use super::{Connection, Line, Notice, Switchboard, backoff};
use crate::devices::shm::failure::Failure;
use crate::devices::shm::link::Slot;
use crate::devices::shm::process::Process;
use crate::devices::shm::socket::Socket;
use crate::handshake::Route;

/// How many checks in a row find a peer silent before it is given up. There are two in each
/// `peer.timeout`. One would not do: after this process was stopped itself, every deadline has passed.
const SILENT_CHECKS: u32 = 2;

pub(super) struct Call {
    pub(super) connection: Connection,
    pub(super) stage: Stage,
    /// The route that this call holds in the arbiter.
    pub(super) route: Option<Route>,
    pub(super) began: Instant,
    /// The checks since the other end was last heard.
    silent_checks: u32,
    /// The other end was stopped at some check, or there was no telling.
    may_be_stopped: bool,
    /// A message whose descriptors the system has not taken yet, and how long it has been put off.
    unsent: Option<(Vec<u8>, Duration)>,
}

impl Switchboard {
    pub(super) fn begin(&mut self, slot: Slot, socket: Socket, stage: Stage) -> &mut Call {
        self.check_later(slot);
        self.calls.entry(slot).or_insert(Call {
            connection: Connection { socket, process: Process::default() },
            stage,
            route: None,
            began: Instant::now(),
            silent_checks: 0,
            may_be_stopped: false,
            unsent: None,
        })
    }

    /// Takes the messages that have come. Those of a peer that has `exited` count too: the last may
    /// complete a link, whose ring holds the peer's frames.
    pub(super) fn hear(&mut self, slot: Slot, mut call: Call, exited: bool) {
        let failure = loop {
            let step = match call.connection.socket.receive() {
                Ok(Some(message)) => self.step(slot, &mut call, message),
                Ok(None) if exited => Err(Cause::Died.into()),
                Ok(None) => return drop(self.calls.insert(slot, call)),
                Err(error) => Err(error.into()),
            };
            call.silent_checks = 0;
            match step {
                Ok(Step::Next(stage)) => call.stage = stage,
                Ok(Step::HandOver(stage, message)) => {
                    (call.stage, call.unsent) = (stage, Some((message, Duration::ZERO)));
                    if let Err(failure) = self.hand_over(slot, &mut call) {
                        break failure;
                    }
                }
                Ok(Step::Linked(joint)) => return self.establish(slot, call, joint),
                Ok(Step::Again) => return self.hang_up(slot, call, None),
                Err(failure) => break failure,
            }
        };
        self.fail(slot, call, failure);
    }

    /// Tries to send the message that carries our descriptors.
    fn hand_over(&mut self, slot: Slot, call: &mut Call) -> Result<(), Failure> {
        let Some((message, mut waited)) = call.unsent.take() else { return Ok(()) };
        let mut descriptors = self.local.descriptors().to_vec();
        if let Stage::Confirm(_, file) = &call.stage {
            descriptors.push(file.as_fd());
        }
        match call.connection.socket.send(&[&message], &descriptors) {
            // Linux holds all of a user's descriptors that are sent and not yet received to the sender's
            // `ulimit -n`. A job's ranks pass that together as they start, and it clears as they read.
            // The dialler is told before its own patience ends.
            Err(Errno::TOOMANYREFS) if waited < self.local.timeout / 2 => {
                self.timers.set(Timer::Resend(slot), Instant::now() + backoff(&mut waited));
                call.unsent = Some((message, waited));
                Ok(())
            }
            // The other end has hung up. What it said before is still to be read.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(super) fn resend(&mut self, slot: Slot, mut call: Call) {
        match self.hand_over(slot, &mut call) {
            Ok(()) => drop(self.calls.insert(slot, call)),
            Err(failure) => self.fail(slot, call, failure),
        }
    }

    /// Decides whether to go on waiting for the other end.
    pub(super) fn check_call(&mut self, slot: Slot, mut call: Call) {
        let process = &call.connection.process;
        if process.needs_polling() && process.is_reaped() {
            return self.hear(slot, call, true);
        }
        call.silent_checks = call.silent_checks.saturating_add(1);
        let is_late = call.silent_checks >= SILENT_CHECKS;
        match call.stage {
            Stage::Dial(_) if is_late => return self.dismiss(slot, call),
            Stage::Challenge(..) | Stage::Answer(..) => {
                // The kernel reports a death here, so silence is a fault only in a process that runs.
                call.may_be_stopped = call.may_be_stopped || !process.is_running();
                if is_late && !call.may_be_stopped {
                    let guess = "it runs, but gave no answer within peer.timeout: if it is out of \
                                 descriptors, raise its `ulimit -n`";
                    return self.hang_up(slot, call, Some(Fault::new(Cause::TimedOut, guess)));
                }
            }
            // A peer that has proved the key is waited for like one that has a link and does not tick.
            Stage::Dial(_) | Stage::Confirm(..) | Stage::Ready(_) => {}
        }
        self.check_later(slot);
        self.calls.insert(slot, call);
    }

    fn establish(&mut self, slot: Slot, call: Call, (link, gone): Joint) {
        let Call { connection, route, .. } = call;
        if !connection.process.needs_polling() {
            self.timers.cancel(Timer::Check(slot));
        }
        if let Some(route) = route {
            self.arbiter.linked(route);
            self.routes.insert((route.peer, route.round));
            self.end_call(route.peer, slot);
            self.settle(route);
        }
        self.lines.insert(slot, Line { connection: Some(connection), route, gone });
        self.notify(Notice::Up(link));
    }

    fn fail(&mut self, slot: Slot, call: Call, failure: Failure) {
        if matches!(call.stage, Stage::Dial(_) | Stage::Confirm(..)) {
            failure.tell(&call.connection.socket);
        }
        let fault = failure.fault();
        tracing::debug!(%fault, "a shared-memory handshake failed");
        self.hang_up(slot, call, Some(fault));
    }

    /// Ends a call that made no link. If it was our dial, that fails or, with no fault, is repeated.
    pub(super) fn hang_up(&mut self, slot: Slot, call: Call, fault: Option<Fault>) {
        self.unwatch(slot, &call.connection);
        self.unproven.remove(&(call.began, slot));
        self.free_slots.push(slot);
        let Some(route) = call.route else { return };
        self.arbiter.release(route);
        if self.end_call(route.peer, slot) {
            match fault {
                Some(fault) => self.give_up(route, fault),
                None => self.dial_later(route.peer),
            }
        }
    }
}
