//! Simulated accesses to windows. As on a reliable connection, one that is refused kills its link,
//! and one that was given up may still land until its target has closed that link.

use rand::Rng;
use tickwire_components::error::Cause;
use tickwire_components::memory::apply;
use tickwire_components::remote::{Domain, Outcome, Rights, Verb};

use super::connection::Phase;
use super::memory::Bytes;
use super::network::{Action, Network};
use super::operations::Flight;

impl Network {
    /// The bytes that an access is for, or its outcome if it cannot have them.
    fn window(&mut self, flight: &Flight) -> Result<Bytes, Outcome> {
        let connection = self.connections.get(&flight.from.name).ok_or(Outcome::Lost)?;
        let (end, operation) = (&connection.ends[1 - flight.from.side], &flight.operation);
        let node = &mut self.nodes[end.node];
        if !node.alive || end.phase >= Phase::Fenced {
            return Err(Outcome::Lost);
        }
        let needs = match operation.verb {
            Verb::Read => Rights::READ,
            Verb::Write => Rights::WRITE,
            _ => Rights { atomic: true, ..Rights::LOCAL },
        };
        let (len, domain) = (operation.local.size(), Domain(connection.rail));
        node.memory.resolve(operation.remote, len, domain, needs).ok_or(Outcome::Denied)
    }

    /// Lands an access whose initiator is alive.
    pub fn land_access(&mut self, flight: &mut Flight) {
        let (connection, local) =
            (&self.connections[&flight.from.name], Bytes::of(&flight.operation));
        let (node, severed) = (connection.ends[flight.from.side].node, connection.severed);
        if let Some(bytes) = &flight.bytes {
            assert!(local.read() == bytes, "sim: the source of a put changed in flight");
        }
        if severed {
            let due = self.now + self.delay(node) * self.random.random_range(0..16);
            return self.schedule(due, Action::LandLate(Box::new(flight.clone())));
        }
        let window = self.window(flight);
        flight.outcome = window.as_ref().err().copied().unwrap_or(Outcome::Done);
        match (window, flight.operation.verb) {
            (Ok(window), Verb::Read) => local.write(window.read()),
            (Ok(window), Verb::Write) => window.write(local.read()),
            (Ok(window), verb) => local.write(&apply(window.word(), verb).to_ne_bytes()),
            (Err(_), _) => self.sever(flight.from.name, Cause::LinkFailed),
        }
    }

    /// Lands some or all of a put, or perhaps an atomic operation, that was given up.
    pub fn land_access_late(&mut self, flight: &Flight) {
        let Ok(window) = self.window(flight) else { return };
        if let Some(bytes) = &flight.bytes {
            window.write(&bytes[..self.random.random_range(0..=2 * bytes.len()).min(bytes.len())]);
        } else if flight.operation.verb.is_atomic() && self.random.random() {
            apply(window.word(), flight.operation.verb);
        }
    }
}
