//! One type for all devices, with no virtual call on the paths where one would show.

use tickwire_components::completions::Completions;
use tickwire_components::error::Fault;
use tickwire_components::ids::{Identity, LinkId, QueuePairId};
use tickwire_components::link::{Closing, DeviceKind, Dial, PathId, Receipts};
use tickwire_components::memory::{Incoming, Outgoing, Span};
use tickwire_components::remote::{
    Atomics, Domain, Operation, Registration, RemoteKey, Rights, Verb,
};
use tickwire_systems::device::{Activity, Device, Rest};

use super::shm::Shm;

/// An open device.
#[expect(clippy::large_enum_variant, reason = "a box would add a load to every poll")]
pub enum AnyDevice {
    /// Shared memory, whose calls are inlined into the tick.
    Shm(Shm),
    /// Any other.
    Other(Box<dyn Device>),
}

macro_rules! forward {
    ($($(#[$attribute:meta])* fn $name:ident(self: $This:ty $(, $argument:ident: $Type:ty)*) $(-> $Output:ty)?;)*) => {$(
        $(#[$attribute])*
        fn $name(self: $This $(, $argument: $Type)*) $(-> $Output)? {
            match self {
                Self::Shm(device) => device.$name($($argument),*),
                Self::Other(device) => device.$name($($argument),*),
            }
        }
    )*};
}

impl Device for AnyDevice {
    forward! {
        #[inline]
        fn kind(self: &Self) -> DeviceKind;
        fn address(self: &Self) -> Vec<u8>;
        fn paths(self: &Self, peer: Identity, address: &[u8]) -> Result<Vec<PathId>, Fault>;
        fn connect(self: &mut Self, dial: Dial<'_>);
        fn close(self: &mut Self, link: LinkId, how: Closing);
        fn undelivered(self: &mut Self, link: LinkId, each: &mut dyn FnMut(Incoming<'_>)) -> Receipts;
        fn attend(self: &mut Self, completions: &mut Completions);
        #[inline(always)]
        fn poll(self: &mut Self, completions: &mut Completions) -> Activity;
        #[inline(always)]
        fn lend(self: &mut Self, queue_pair: QueuePairId, len: usize) -> Option<Outgoing<'_>>;
        #[inline(always)]
        fn commit(self: &mut Self, queue_pair: QueuePairId, len: usize);
        fn piece_bytes(self: &Self) -> u32;
        fn post(self: &mut Self, operation: Operation);
        #[inline(always)]
        fn submit(self: &mut Self);
        #[inline(always)]
        fn repost(self: &mut Self, queue_pair: QueuePairId, count: u32);
        #[inline(always)]
        fn refill(self: &mut Self);
        fn domains(self: &Self) -> u8;
        fn register(self: &mut Self, domain: Domain, span: &Span, rights: Rights) -> Result<Registration, Fault>;
        fn deregister(self: &mut Self, registration: Registration);
        fn atomics(self: &Self, domain: Domain, span: &Span) -> Atomics;
        fn expose(self: &mut Self, domain: Domain, span: &Span, rights: Rights) -> Result<Registration, Fault>;
        fn conceal(self: &mut Self, registration: Registration) -> bool;
        #[inline]
        fn put_now(self: &mut Self, link: LinkId, remote: RemoteKey, bytes: &[u8]) -> bool;
        #[inline]
        fn fetch_now(self: &mut Self, link: LinkId, remote: RemoteKey, verb: Verb, into: &mut [u8]) -> bool;
        fn arm(self: &mut Self) -> Rest;
        fn disarm(self: &mut Self);
        fn counters(self: &Self) -> Vec<(&'static str, u64)>;
        fn gauges(self: &Self) -> &'static [&'static str];
        fn describe(self: &Self) -> Vec<String>;
    }
}
