//! [`Control`] on the housekeeping thread, and the device's handle to it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use tickwire_components::time::Time;

use super::{Control, ControlPorts, DialOrder, Name, Offer, Parting, Report};
use crate::devices::Setup;
use crate::housekeeping::{Next, Port, Service};
use crate::trim::Trim;
use crate::wake::Signal;

/// What the device asks for.
pub enum Order {
    Dial(DialOrder),
    Close(Name, Parting),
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
        control_port: impl ControlPorts,
        offer: Offer,
    ) -> io::Result<Self> {
        let port = setup.housekeeper.port();
        for descriptor in control_port.descriptors() {
            port.watch(descriptor, 0, EventFlags::IN)?;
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

struct Keeping<P: ControlPorts> {
    control: Control<P>,
    inbox: Receiver<Option<Order>>,
    outbox: Sender<Report>,
    rejected: Arc<AtomicU64>,
    signal: Signal,
    port: Port,
    epoch: Instant,
    due: Option<Time>,
}

impl<P: ControlPorts> Keeping<P> {
    fn time(&self, instant: Instant) -> Time {
        Time(0) + (instant - self.epoch)
    }

    /// Carries out the device's orders, and says whether it is still there.
    fn obey(&mut self, now: Time) -> bool {
        for order in self.inbox.try_iter() {
            match order {
                Some(Order::Dial(order)) => self.control.dial(order, now),
                Some(Order::Close(name, parting)) => self.control.close(name, parting, now),
                None => return false,
            }
        }
        true
    }
}

impl<P: ControlPorts> Service for Keeping<P> {
    fn run(&mut self, _: &[u32]) -> Next {
        let now = self.time(Instant::now());
        self.control.excuse(now - self.due.unwrap_or(now));
        if !self.obey(now) {
            return Next::Done;
        }
        self.due = self.control.run(now);
        self.rejected.store(self.control.rejected, Ordering::Relaxed);
        let raise = !self.control.reports.is_empty();
        for report in self.control.reports.drain(..) {
            let _ = self.outbox.send(report);
        }
        self.control.reports.trim();
        if raise {
            self.signal.raise();
        }
        self.due.map_or(Next::Idle, |due| Next::At(self.epoch + Duration::from_nanos(due.0)))
    }
}

impl<P: ControlPorts> Drop for Keeping<P> {
    fn drop(&mut self) {
        let now = self.time(Instant::now());
        self.obey(now);
        self.control.close_all(now);
        self.control.port.descriptors().into_iter().for_each(|port| self.port.unwatch(port));
    }
}
