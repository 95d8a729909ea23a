//! The connection between one application thread and a progress thread: a ring each way, the
//! wake-ups, and what happens when either end goes.

use std::collections::VecDeque;

use crate::rings::{Consumer, Producer, Sleeper, ring};
use crate::sync::{Arc, AtomicBool, Mutex, Ordering, lock};

/// What was still on a line when its service ended, each in its order.
pub struct Remains<C, R> {
    /// Replies that the client had not taken.
    pub replies: Vec<(u32, R)>,
    /// Commands that were never served.
    pub commands: Vec<(u32, C)>,
}

/// The service's own parts, which it bequeaths to the client.
struct Estate<C, R> {
    commands: Consumer<C>,
    /// Replies for which the ring had no room.
    backlog: VecDeque<(u32, R)>,
}

#[repr(align(128))]
struct Shared<C, R> {
    client: Sleeper,
    client_gone: AtomicBool,
    service_gone: AtomicBool,
    estate: Mutex<Option<Estate<C, R>>>,
}

/// The two ends of a line. `thread` is where the progress thread sleeps, for all its lines.
pub fn line<C, R>(capacity: u32, thread: Arc<Sleeper>) -> (Client<C, R>, Service<C, R>) {
    let ((commands, served), (answered, replies)) = (ring(capacity), ring(capacity));
    let shared = Arc::new(Shared {
        client: Sleeper::default(),
        client_gone: AtomicBool::new(false),
        service_gone: AtomicBool::new(false),
        estate: Mutex::new(None),
    });
    let estate = Some(Estate { commands: served, backlog: VecDeque::new() });
    (
        Client { commands, replies, shared: shared.clone(), thread },
        Service { estate, replies: answered, shared, has_news: false },
    )
}

/// The application's end.
pub struct Client<C, R> {
    commands: Producer<C>,
    replies: Consumer<R>,
    shared: Arc<Shared<C, R>>,
    thread: Arc<Sleeper>,
}

impl<C, R> Client<C, R> {
    /// Whether a command can be sent.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.commands.has_room()
    }

    /// Sends a command, once [`has_room`](Self::has_room) has said that it can.
    #[inline(always)]
    pub fn send(&mut self, label: u32, command: C) {
        self.commands.push(label, command);
        self.thread.wake();
    }

    /// Takes the oldest reply.
    #[inline(always)]
    pub fn receive(&mut self) -> Option<(u32, R)> {
        let reply = self.replies.pop()?;
        if self.replies.release() {
            self.thread.wake();
        }
        Some(reply)
    }

    /// Where this end sleeps. It is woken for a reply, for room, and when the service ends.
    pub fn sleeper(&self) -> &Sleeper {
        &self.shared.client
    }

    /// Whether the service has ended.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.shared.service_gone.load(Ordering::Acquire)
    }

    /// What was left when the service ended. It is there once, from when the line
    /// [`is_closed`](Self::is_closed).
    pub fn remains(&mut self) -> Option<Remains<C, R>> {
        let Estate { mut commands, backlog } = lock(&self.shared.estate).take()?;
        Some(Remains {
            replies: std::iter::from_fn(|| self.replies.pop()).chain(backlog).collect(),
            commands: std::iter::from_fn(|| commands.pop()).collect(),
        })
    }
}

impl<C, R> Drop for Client<C, R> {
    fn drop(&mut self) {
        self.shared.client_gone.store(true, Ordering::Release);
        self.thread.wake();
    }
}

/// The progress thread's end. It never waits for the client. Dropping it closes the line.
pub struct Service<C, R> {
    /// There until the drop.
    estate: Option<Estate<C, R>>,
    replies: Producer<R>,
    shared: Arc<Shared<C, R>>,
    has_news: bool,
}

impl<C, R> Service<C, R> {
    /// Takes the oldest command.
    #[inline(always)]
    pub fn receive(&mut self) -> Option<(u32, C)> {
        let commands = &mut self.estate.as_mut()?.commands;
        let command = commands.pop()?;
        self.has_news |= commands.release();
        Some(command)
    }

    /// Sends a reply, or keeps it until there is room. [`flush`](Self::flush) must follow.
    #[inline(always)]
    pub fn reply(&mut self, label: u32, reply: R) {
        let Some(Estate { backlog, .. }) = &mut self.estate else { return };
        if backlog.is_empty() && self.replies.has_room() {
            self.replies.push(label, reply);
            self.has_news = true;
        } else {
            backlog.push_back((label, reply));
        }
    }

    /// Drops all but the newest `keep` of the kept replies that are `expendable`, and counts them.
    pub fn shed(&mut self, keep: usize, expendable: impl Fn(&R) -> bool) -> usize {
        let Some(Estate { backlog, .. }) = &mut self.estate else { return 0 };
        let count = backlog.iter().filter(|(_, reply)| expendable(reply)).count();
        let mut excess = 0..count.saturating_sub(keep);
        backlog.retain(|(_, reply)| !expendable(reply) || excess.next().is_none());
        excess.end
    }

    /// Sends the kept replies that now fit, and wakes the client if it has anything new.
    #[inline(always)]
    pub fn flush(&mut self) {
        if let Some(Estate { backlog, .. }) = &mut self.estate {
            while let Some((label, reply)) = backlog.pop_front_if(|_| self.replies.has_room()) {
                self.replies.push(label, reply);
                self.has_news = true;
            }
        }
        if std::mem::take(&mut self.has_news) {
            self.shared.client.wake();
        }
    }

    /// Whether the client has gone and its last command has been taken.
    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.shared.client_gone.load(Ordering::Acquire) && !self.has_commands()
    }

    /// Whether the thread must stay awake for this line.
    pub fn has_work(&mut self) -> bool {
        let kept = self.estate.as_ref().is_some_and(|estate| !estate.backlog.is_empty());
        self.has_commands() || self.is_finished() || kept && self.replies.has_room()
    }

    #[inline(always)]
    fn has_commands(&self) -> bool {
        self.estate.as_ref().is_some_and(|estate| !estate.commands.is_empty())
    }
}

impl<C, R> Drop for Service<C, R> {
    fn drop(&mut self) {
        *lock(&self.shared.estate) = self.estate.take();
        self.shared.service_gone.store(true, Ordering::Release);
        self.shared.client.wake();
    }
}
