//! The ways in which an application holds its engine, and the blocking calls that end or change them.

use std::ops::{Deref, DerefMut};

use tickwire::sim::{Call, Stepped};
use tickwire::{Engine, Error, Job};
use tickwire_components::time::Time;

use crate::actor::Actor;
use crate::history::{Fate, History};
use crate::inspect::Inspect;
use crate::served::Clients;
use crate::watchdog::Watchdog;

/// It dereferences to the engine, unless that is in a call or has ended.
pub enum Drive {
    Inline(Box<Engine>),
    Rank(Box<Job>),
    Served(Box<Stepped>),
    InCall(Call<Outcome>, Watchdog),
    Ended,
}

/// What a blocking call gave.
pub enum Outcome {
    Closed(Result<(), Error>),
    Dropped,
    Engine(Box<Engine>),
}

/// How an application ends its use of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Close,
    Drop,
    /// As `Close`, but a rank first waits for the others.
    Finish,
}

impl Deref for Drive {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        match self {
            Self::Inline(engine) => engine,
            Self::Rank(job) => job,
            Self::Served(server) => server.engine(),
            Self::InCall(..) | Self::Ended => panic!("the engine is out of reach"),
        }
    }
}

impl DerefMut for Drive {
    fn deref_mut(&mut self) -> &mut Engine {
        match self {
            Self::Inline(engine) => engine,
            Self::Rank(job) => job,
            // SAFETY: no step of a simulation replaces an engine through this.
            Self::Served(server) => unsafe { server.engine_mut() },
            Self::InCall(..) | Self::Ended => panic!("the engine is out of reach"),
        }
    }
}

impl Drive {
    pub fn is_in_reach(&self) -> bool {
        !matches!(self, Self::InCall(..) | Self::Ended)
    }

    fn exit(self, exit: Exit) -> Outcome {
        match (self, exit) {
            (Self::Served(server), Exit::Drop) => server.let_go(),
            (drive, Exit::Drop) => drop(drive),
            (Self::Inline(engine), _) => return Outcome::Closed(engine.close()),
            (Self::Served(server), _) => return Outcome::Closed(server.close()),
            (Self::Rank(job), Exit::Finish) => return Outcome::Closed(job.finish()),
            (Self::Rank(job), _) => return Outcome::Closed(job.into_parts().unwrap().0.close()),
            (Self::InCall(..) | Self::Ended, _) => panic!("the engine is out of reach"),
        }
        Outcome::Dropped
    }
}

impl Actor {
    /// Starts to close or drop the engine, with whatever it has under way.
    pub fn exit(&mut self, history: &mut History, exit: Exit) {
        self.take_events(history);
        self.collectives.abandon();
        // The close, the abort after it, and a server's giving up on what is left.
        let (close, cancel) = (self.close_timeout, self.cancel_timeout);
        self.call(Watchdog::new([close, cancel, cancel, cancel]), move |drive| drive.exit(exit));
    }

    /// Starts a server if the engine owes no completion, or takes the engine back from one.
    pub fn switch_drive(&mut self, history: &mut History) {
        if self.clients.is_some() {
            let take_back = |drive| match drive {
                Drive::Served(server) => Outcome::Engine(Box::new(server.into_engine())),
                _ => panic!("an engine with clients has a server"),
            };
            return self.call(Watchdog::new([]), take_back);
        }
        self.take_events(history);
        if matches!(self.engine, Drive::Inline(_))
            && self.engine.core().owed().next().is_none()
            && let Drive::Inline(engine) = std::mem::replace(&mut self.engine, Drive::Ended)
        {
            let server = Stepped::start(*engine);
            self.clients = Some(Clients::new(&server));
            self.engine = Drive::Served(Box::new(server));
            self.crowded.clear();
        }
    }

    fn call(&mut self, watchdog: Watchdog, call: impl FnOnce(Drive) -> Outcome + Send + 'static) {
        let drive = std::mem::replace(&mut self.engine, Drive::Ended);
        self.engine = Drive::InCall(Call::new(move || call(drive)), watchdog);
    }

    /// Lets the blocking call tick once.
    pub fn step_call(&mut self, history: &mut History, now: Time) {
        let Drive::InCall(call, watchdog) = &mut self.engine else { return };
        let Some(outcome) = call.step() else {
            let overdue = watchdog.is_overdue(now);
            return assert!(!overdue, "past its time-out: the call of engine {}", self.index);
        };
        self.engine = Drive::Ended;
        history.clock += 1;
        if self.clients.is_some() {
            self.take_replies(history);
            assert!(self.open.is_empty(), "a server has ended, and left {:?}", self.open);
            self.clients = None;
        }
        let delivered = match outcome {
            Outcome::Engine(engine) => return self.engine = Drive::Inline(engine),
            Outcome::Closed(result) => {
                if self.trace {
                    println!("engine {} has closed: {result:?}", self.index);
                }
                match &result {
                    // An error for a message would have come first.
                    Err(Error::Denied(_) | Error::Indeterminate(_))
                        if history.windows.may_have_denied(self.index) =>
                    {
                        true
                    }
                    Err(error) => {
                        assert!(!self.calm, "a false alarm at {}: {error}", self.index);
                        history.count(self.index, error);
                        false
                    }
                    Ok(()) => true,
                }
            }
            Outcome::Dropped => {
                let report = self.reports.try_iter().find(|report| report.contains("was dropped"));
                let is_excused = !self.calm || history.windows.may_have_denied(self.index);
                assert!(report.is_none() || is_excused, "a false alarm: {report:?}");
                report.is_none()
            }
        };
        self.forsake_all(history);
        // An engine that ends does not answer for its messages to itself.
        for message in &mut history.messages {
            if (message.conversation.0, message.to) == (self.index, self.index)
                && message.fate == Fate::Accepted
            {
                message.fate = Fate::Reported;
            }
        }
        let fate = if delivered { Fate::Delivered } else { Fate::Reported };
        history.tell((self.index, None), history.messages.len(), fate);
    }
}
