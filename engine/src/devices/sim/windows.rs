//! Simulated accesses to windows. As on a reliable connection, one that is refused kills its link,
//! and one that was given up may still land until its target has closed that link.

use rand::Rng;
use tickwire_components::error::Cause;
use tickwire_components::memory::{Cells, WORD};
use tickwire_components::remote::{Domain, Outcome, Rights, Verb};

use super::connection::Phase;
use super::memory::Bytes;
use super::network::{Action, Network};
use super::operations::Flight;

fn atomic((window, at): (Cells<'_>, usize), flight: &Flight) -> u64 {
    let operation = &flight.operation;
    assert!(
        operation.local.size() == WORD && at % WORD == 0,
        "sim: an atomic operation on no word"
    );
    operation.verb.apply(&window.words()[at / WORD])
}

impl Network {
    /// The window that an access is for and its offset there, or its outcome if it cannot have them.
    fn window(&self, flight: &Flight) -> Result<(Cells<'_>, usize), Outcome> {
        let connection = self.connections.get(&flight.from.name).ok_or(Outcome::Lost)?;
        let (end, operation) = (&connection.ends[1 - flight.from.side], &flight.operation);
        let node = &self.nodes[end.node];
        if !node.alive || end.phase >= Phase::Fenced {
            return Err(Outcome::Lost);
        }
        let needs = match operation.verb {
            Verb::Read => Rights::READ,
            Verb::Write => Rights::WRITE,
            _ => Rights { atomic: true, ..Rights::LOCAL },
        };
        let (len, domain) = (operation.local.size(), Domain(connection.rail));
        node.memory.window(operation.remote, len, domain, needs).ok_or(Outcome::Denied)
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
            (Ok((window, at)), Verb::Read) => {
                let mut bytes = vec![0; flight.operation.local.size()];
                window.read(at..at + bytes.len(), &mut bytes.as_mut_slice().into());
                local.write(&bytes);
            }
            (Ok((window, at)), Verb::Write) => window.write(at, local.read().into()),
            (Ok(place), _) => local.write(&atomic(place, flight).to_ne_bytes()),
            (Err(_), _) => self.sever(flight.from.name, Cause::LinkFailed),
        }
    }

    /// Lands some or all of a put, or perhaps an atomic operation, that was given up.
    pub fn land_access_late(&mut self, flight: &Flight) {
        let (share, applied) = (self.random.random_range(0.0..2.0), self.random.random());
        let Ok((window, at)) = self.window(flight) else { return };
        if let Some(bytes) = &flight.bytes {
            let len = bytes.len().min((share * bytes.len() as f64) as usize);
            window.write(at, bytes[..len].into());
        } else if flight.operation.verb.is_atomic() && applied {
            atomic((window, at), flight);
        }
    }
}
