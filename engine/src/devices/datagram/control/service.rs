//! [`Control`] on the housekeeping thread, and the device's handle to it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tickwire_components::time::Time;

use super::{Control, ControlPort, DialOrder, Name, Offer, Parting, Report};
use crate::devices::Setup;
use crate::housekeeping::{Next, Port, Service};
use crate::wake::Signal;

/// The tokens of the control and the data descriptors.
const CONTROL: u32 = 0;
const DATA: u32 = 1;

/// What the device asks for.
pub enum Order {
    Dial(DialOrder),
    Close(Name, Parting),
    /// Raise the device's signal at this time.
    Alarm(Instant),
}

/// The device's end. Dropping it aborts every link.
pub struct Keeper {
    orders: Sender<Option<Order>>,
    reports: Receiver<Report>,
    rejected: Arc<AtomicU64>,
    port: Port,
}

impl Keeper {
    /// Starts to answer on `control_port`.
    pub fn start(
        setup: &Setup<'_>,
        control_port: impl ControlPort,
        offer: Offer,
    ) -> io::Result<Self> {
        let port = setup.housekeeper.port();
        for descriptor in control_port.descriptors() {
            port.watch(descriptor, CONTROL, EventFlags::IN)?;
        }
        let ((orders, inbox), (outbox, reports)) = (channel(), channel());
        let rejected = Arc::<AtomicU64>::default();
        port.serve(Keeping {
            control: Control::new(control_port, offer),
            inbox,
            outbox,
            rejected: rejected.clone(),
            signal: setup.wake.signal(setup.index),
            port: port.clone(),
            epoch: Instant::now(),
            due: None,
            alarm: None,
        });
        Ok(Self { orders, reports, rejected, port })
    }

    pub fn order(&self, order: Order) {
        let _ = self.orders.send(Some(order));
        self.port.nudge();
    }

    pub fn next_report(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }

    /// Raises the device's signal once, when `descriptor` is readable.
    pub fn watch_once(&self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        self.port.watch(descriptor, DATA, EventFlags::IN | EventFlags::ONESHOT)
    }

    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        self.port.unwatch(descriptor);
    }

    /// How many control messages were rejected.
    pub fn rejected(&self) -> u64 {
        self.rejected.load(Ordering::Relaxed)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.orders.send(None);
        self.port.nudge();
    }
}

struct Keeping<P: ControlPort> {
    control: Control<P>,
    inbox: Receiver<Option<Order>>,
    outbox: Sender<Report>,
    rejected: Arc<AtomicU64>,
    signal: Signal,
    port: Port,
    epoch: Instant,
    due: Option<Time>,
    alarm: Option<Instant>,
}

impl<P: ControlPort> Keeping<P> {
    fn time(&self, instant: Instant) -> Time {
        Time(0) + (instant - self.epoch)
    }

    /// Carries out the device's orders, and says whether it is still there.
    fn obey(&mut self, now: Time) -> bool {
        for order in self.inbox.try_iter() {
            match order {
                Some(Order::Dial(order)) => self.control.dial(order, now),
                Some(Order::Close(name, parting)) => self.control.close(name, parting, now),
                Some(Order::Alarm(alarm)) => self.alarm = Some(alarm),
                None => return false,
            }
        }
        true
    }
}

impl<P: ControlPort> Service for Keeping<P> {
    fn run(&mut self, ready: &[u32]) -> Next {
        let instant = Instant::now();
        let now = self.time(instant);
        self.control.excuse(now - self.due.unwrap_or(now));
        if !self.obey(now) {
            return Next::Done;
        }
        self.due = self.control.run(now);
        self.rejected.store(self.control.rejected, Ordering::Relaxed);
        let rang = self.alarm.take_if(|alarm| *alarm <= instant).is_some();
        let raise = rang || ready.contains(&DATA) || !self.control.reports.is_empty();
        for report in self.control.reports.drain(..) {
            let _ = self.outbox.send(report);
        }
        if raise {
            self.signal.raise();
        }
        let due = self.due.map(|due| self.epoch + Duration::from_nanos(due.0));
        due.into_iter().chain(self.alarm).min().map_or(Next::Idle, Next::At)
    }
}

impl<P: ControlPort> Drop for Keeping<P> {
    fn drop(&mut self) {
        let now = self.time(Instant::now());
        self.obey(now);
        self.control.close_all(now);
        self.control.port.descriptors().into_iter().for_each(|port| self.port.unwatch(port));
    }
}
