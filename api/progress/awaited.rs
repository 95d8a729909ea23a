//! The progress thread's side of futures.

use std::task::Poll;

use hashbrown::HashMap;
use tickwire_components::envelope::Ordinal;
use tickwire_components::ids::Id;
use tickwire_engine::rings::{Giver, Taker};
use tickwire_systems::operations::completion;
use tickwire_systems::protocol::give_back::Forsaken;

use super::protocol::Owner;
use crate::{Completion, Engine, Error, Payload, Refused, Request};

/// A call that posts an operation, given its buffer and token.
pub trait PostOnce:
    FnOnce(&mut Engine, Payload, u64) -> Result<Request, Refused> + Send + 'static
{
}

impl<F> PostOnce for F where
    F: FnOnce(&mut Engine, Payload, u64) -> Result<Request, Refused> + Send + 'static
{
}

/// A completion, and for a receive its message's place, in case the future is dropped unpolled.
pub type Outcome = (Completion, Option<Ordinal>);

/// A future's operation, on its way to the thread.
pub struct Awaited {
    pub serial: u64,
    pub post: Box<dyn PostOnce>,
    pub buffer: Payload,
    pub giver: Giver<Outcome>,
}

fn refusal(error: Error, buffer: Payload) -> Outcome {
    (completion(Request::NONE, 0, Err(error), buffer), None)
}

impl Awaited {
    pub fn refuse(self, error: Error) {
        self.giver.give(refusal(error, self.buffer));
    }
}

/// The operations that futures wait for, by serial.
#[derive(Default)]
pub struct Futures(HashMap<u64, (Request, Giver<Outcome>)>);

impl Futures {
    pub fn start(&mut self, engine: &mut Engine, operation: Awaited) {
        let Awaited { serial, post, buffer, giver } = operation;
        // Each operation has a future that waits for it, which bounds them.
        match engine.unbounded(|engine| post(engine, buffer, Owner::Future { serial }.token())) {
            Ok(request) => _ = self.0.insert(serial, (request, giver)),
            Err(Refused { error, buffer }) => giver.give(refusal(error, buffer)),
        }
    }

    #[inline(never)]
    pub fn complete(&mut self, serial: u64, outcome: Outcome) {
        if let Some((_, giver)) = self.0.remove(&serial) {
            giver.give(outcome);
        }
    }

    pub fn cancel(&self, engine: &mut Engine, serial: u64) {
        if let Some((request, _)) = self.0.get(&serial) {
            let _ = engine.cancel(*request);
        }
    }

    /// Has a receive throw its message away. Any other operation is treated as dropped.
    pub fn discard(&mut self, engine: &mut Engine, serial: u64, mut taker: Taker<Outcome>) {
        match self.0.get(&serial).map(|(request, _)| engine.discard(*request)) {
            Some(Ok(())) => _ = self.0.remove(&serial),
            Some(Err(_)) => self.forsake(engine, serial, taker),
            // Only a receive's completion has an ordinal.
            None => {
                if let Poll::Ready(Some((done, None))) = taker.try_take() {
                    let mut forsaken = Forsaken::default();
                    forsaken.completion(&mut engine.core.world, done, None);
                    forsaken.finish(&mut engine.core.world);
                }
            }
        }
    }

    /// Cancels the operation of a future that was dropped, and takes back what it has received.
    pub fn forsake(&mut self, engine: &mut Engine, serial: u64, mut taker: Taker<Outcome>) {
        let mut forsaken = Forsaken::default();
        if let Some((request, _)) = self.0.remove(&serial) {
            let _ = engine.cancel(request);
            forsaken.request(&mut engine.core.world, request, false);
        } else if let Poll::Ready(Some((done, ordinal))) = taker.try_take() {
            forsaken.completion(&mut engine.core.world, done, ordinal);
        }
        forsaken.finish(&mut engine.core.world);
    }
}
