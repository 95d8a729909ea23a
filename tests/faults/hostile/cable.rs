//! A device that joins two engines, and leaves the frames between them open to tampering.
//!
//! Its remote operations report an outcome and move nothing, so no forged key can do harm.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use tickwire_components::error::{Cause, Fault};
use tickwire_components::ids::{DeviceIndex, Identity, LinkId, QueuePairId};
use tickwire_components::link::{Closing, DeviceKind, Dial, LinkInfo, PathId};
use tickwire_components::memory::{Incoming, Outgoing, Span};
use tickwire_components::poll_batch::{DeviceEvent, PollBatch};
use tickwire_components::remote::{Domain, Operation, Outcome, Registration, RemoteKey, Rights};
use tickwire_engine::kinds;
use tickwire_systems::device::{Activity, Device, Frames, Registrar, RemoteAccess, Rest};

/// A frame on its way.
#[derive(Clone)]
pub struct Frame {
    pub rail: usize,
    pub queue: usize,
    pub bytes: Vec<u8>,
}

/// What lies between the two engines. Each array has an entry for each of them.
pub struct Cable {
    /// The frames that it has yet to receive.
    pub arriving: [VecDeque<Frame>; 2],
    /// For each rail, whether it has been cut or closed.
    pub severed: Vec<bool>,
    /// How many registrations it holds.
    pub registrations: [usize; 2],
    /// How remote operations end.
    pub outcome: Outcome,
}

/// One end's rail.
#[derive(Clone, Copy, PartialEq)]
enum Rail {
    Up(LinkId),
    Down(LinkId),
    Closed,
}

pub struct Plug {
    cable: Arc<Mutex<Cable>>,
    side: usize,
    index: DeviceIndex,
    /// What each rail is like, but for its path and name.
    info: LinkInfo,
    rails: Vec<Rail>,
    events: Vec<DeviceEvent>,
    reserved: Vec<u8>,
    /// Frames that the engine is reading. Each is an allocation of its own, for a sanitizer's sake.
    reported: Vec<Box<[u8]>>,
}

impl Plug {
    pub fn new(cable: Arc<Mutex<Cable>>, side: usize, index: DeviceIndex, info: LinkInfo) -> Self {
        let (rails, events, reserved, reported) = Default::default();
        Self { cable, side, index, info, rails, events, reserved, reported }
    }

    fn cable(&self) -> MutexGuard<'_, Cable> {
        self.cable.lock().unwrap()
    }

    fn rail_of(&self, link: LinkId) -> Option<usize> {
        self.rails.iter().position(|rail| [Rail::Up(link), Rail::Down(link)].contains(rail))
    }
}

impl Device for Plug {
    fn kind(&self) -> DeviceKind {
        kinds::SIM
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn paths(&self, _: Identity, _: &[u8]) -> Result<Vec<PathId>, Fault> {
        Ok((0..self.cable().severed.len() as u64).map(PathId).collect())
    }

    /// Every rail comes up in the first poll, and none comes back.
    fn connect(&mut self, Dial { peer, path, ticket, .. }: Dial<'_>) {
        let fault = Cause::LinkFailed.into();
        self.events.push(DeviceEvent::DialFailed { device: kinds::SIM, peer, path, ticket, fault });
    }

    fn close(&mut self, link: LinkId, _: Closing) {
        let Some(rail) = self.rail_of(link) else { return };
        self.cable().severed[rail] = true;
        self.rails[rail] = Rail::Closed;
        self.events.push(DeviceEvent::Closed(link));
    }

    fn arm(&mut self) -> Rest {
        Rest::Busy
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    fn describe(&self) -> Vec<String> {
        Vec::new()
    }

    fn remote_access(&mut self) -> Option<&mut dyn RemoteAccess> {
        Some(self)
    }

    fn registrar(&mut self) -> Option<&mut dyn Registrar> {
        Some(self)
    }
}

impl Frames for Plug {
    fn poll(&mut self, batch: &mut PollBatch) -> Activity {
        let cable = &mut *self.cable.lock().unwrap();
        for rail in self.rails.len() as u64..cable.severed.len() as u64 {
            let info = LinkInfo { path: PathId(rail), name: rail + 1, ..self.info.clone() };
            self.rails.push(Rail::Up(batch.link_up(self.index, info)));
        }
        batch.events.append(&mut self.events);
        let arriving = &mut cable.arriving[self.side];
        while let Some(frame) = arriving.pop_front_if(|_| batch.room() > 0) {
            let Rail::Up(link) = self.rails[frame.rail] else { continue };
            self.reported.push(frame.bytes.into());
            let bytes = &self.reported[self.reported.len() - 1];
            // SAFETY: the bytes stay where they are until `refill`.
            let bytes = unsafe { Incoming::new(bytes.as_ptr(), bytes.len()) };
            batch.frame(link.queue_pair(frame.queue), bytes);
        }
        for (rail, &severed) in self.rails.iter_mut().zip(&cable.severed) {
            if let (Rail::Up(link), true) = (*rail, severed && arriving.is_empty()) {
                batch.event(DeviceEvent::Down(link, Cause::LinkFailed.into()));
                *rail = Rail::Down(link);
            }
        }
        Activity::Awake
    }

    fn reserve(&mut self, queue_pair: QueuePairId, len: usize) -> Option<Outgoing<'_>> {
        assert!(len <= self.info.queues[queue_pair.queue()].send.frame_bytes as usize);
        self.reserved = vec![0; len];
        Some(Outgoing::from(&mut self.reserved[..]))
    }

    fn commit(&mut self, queue_pair: QueuePairId, len: usize) {
        let rail = self.rail_of(queue_pair.link()).expect("a closed link is not used");
        let frame = Frame { rail, queue: queue_pair.queue(), bytes: self.reserved[..len].to_vec() };
        let mut cable = self.cable();
        if !cable.severed[rail] {
            cable.arriving[1 - self.side].push_back(frame);
        }
    }

    fn submit(&mut self) {}

    fn refill(&mut self) {
        self.reported.clear();
    }
}

impl RemoteAccess for Plug {
    fn post(&mut self, operation: Operation) {
        assert!(self.rail_of(operation.link).is_some(), "a closed link is not used");
        let outcome = self.cable().outcome;
        self.events.push(DeviceEvent::Finished(operation.id, outcome));
    }
}

impl Registrar for Plug {
    fn domains(&self) -> u8 {
        1
    }

    fn register(&mut self, _: Domain, _: &Span, _: Rights) -> Result<Registration, Fault> {
        self.cable().registrations[self.side] += 1;
        Ok(Registration { handle: 0, remote: RemoteKey::default() })
    }

    fn deregister(&mut self, _: Registration) {
        self.cable().registrations[self.side] -= 1;
    }
}
