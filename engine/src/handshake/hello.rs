//! The message in which an end introduces itself and proves the job key.

use arrayvec::ArrayVec;
use tickwire_components::error::{Cause, wire_version};
use tickwire_components::ids::{Identity, MAX_QUEUES};
use tickwire_components::link::{LinkInfo, PathId, QueueLayout, QueueLimits, Ticket};
use tickwire_components::version::WIRE_VERSION;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Route;
use crate::key::{JobKey, Proof};

/// How every handshake message starts, in every wire version: a magic number and the version.
pub const PREAMBLE: [u8; 6] = {
    let [low, high] = WIRE_VERSION.to_le_bytes();
    [b't', b'k', b'w', b'r', low, high]
};

/// Returns what follows the preamble.
pub fn check_preamble(message: &[u8]) -> Result<&[u8], Cause> {
    match message.split_first_chunk() {
        Some((&PREAMBLE, rest)) => Ok(rest),
        Some((&[b't', b'k', b'w', b'r', low, high], _)) => {
            Err(wire_version(u16::from_le_bytes([low, high])))
        }
        _ => Err(Cause::Protocol),
    }
}

/// One end's introduction. The answer to a dial repeats its ticket, path and name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The engine that speaks.
    pub from: Identity,
    /// The engine that it means to speak to.
    pub to: Identity,
    /// The dial's ticket.
    pub ticket: Ticket,
    /// The dial's path.
    pub path: PathId,
    /// A random number chosen by the dialler, which becomes the link's name.
    pub name: u64,
    /// The longest message that the speaker takes eagerly.
    pub eager_limit: u32,
    /// The speaker's receive queues.
    pub queues: ArrayVec<QueueLimits, MAX_QUEUES>,
    /// The speaker's address section for this device, up to 255 bytes.
    pub address: Vec<u8>,
    /// Whatever else the device must say, up to 65,535 bytes.
    pub extra: Vec<u8>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fixed {
    from: U64,
    to: U64,
    path: U64,
    name: U64,
    round: U64,
    eager_limit: U32,
    extra_len: U16,
    address_len: u8,
    queues: u8,
    resume: u8,
}

impl Hello {
    /// What the receiver's arbiter knows this link by.
    pub fn route(&self) -> Route {
        Route { peer: self.from, path: self.path, round: self.ticket.round }
    }

    /// The link to the speaker, for an end with these receive queues and this eager limit. It has
    /// no remote access and the least speed, until its device says otherwise.
    pub fn link(&self, queues: &[QueueLimits], eager_limit: usize) -> LinkInfo {
        let at =
            |queues: &[QueueLimits], index: usize| queues.get(index).copied().unwrap_or_default();
        let layout = |index: usize| QueueLayout {
            send: at(&self.queues, index),
            receive: at(queues, index),
            gated: false,
        };
        LinkInfo {
            peer: self.from,
            address: self.address.clone(),
            path: self.path,
            ticket: self.ticket,
            name: self.name,
            send_eager_limit: self.eager_limit as usize,
            receive_eager_limit: eager_limit,
            queues: (0..queues.len().max(self.queues.len())).map(layout).collect(),
            remote: Default::default(),
            local_domain: Default::default(),
            remote_domain: Default::default(),
            replaceable: false,
            megabits_per_second: 1,
        }
    }

    /// The message, with a proof that covers it and the other end's `challenge`.
    pub fn seal(&self, key: &JobKey, challenge: &[u8]) -> Vec<u8> {
        let fixed = Fixed {
            from: self.from.0.into(),
            to: self.to.0.into(),
            path: self.path.0.into(),
            name: self.name.into(),
            round: self.ticket.round.into(),
            eager_limit: self.eager_limit.into(),
            extra_len: u16::try_from(self.extra.len()).expect("extra bytes fit").into(),
            address_len: u8::try_from(self.address.len()).expect("an address section fits"),
            queues: self.queues.len() as u8,
            resume: self.ticket.resume.into(),
        };
        let mut message = [&PREAMBLE[..], fixed.as_bytes()].concat();
        for queue in &self.queues {
            let QueueLimits { frame_bytes, credits, window, repost_batch, reserve } = *queue;
            message.extend(
                [frame_bytes, credits, window, repost_batch, reserve].map(U32::new).as_bytes(),
            );
        }
        message.extend(self.address.iter().chain(&self.extra));
        message.extend(key.prove(&[b"hello", challenge, &message]));
        message
    }

    /// Checks a message's version, proof and queues, allocating nothing unless the proof holds.
    /// The caller checks `to`, and for an answer `from` and `name`.
    pub fn open(message: &[u8], key: &JobKey, challenge: &[u8]) -> Result<Hello, Cause> {
        check_preamble(message)?;
        let (body, proof): (_, &Proof) = message.split_last_chunk().ok_or(Cause::Protocol)?;
        if !key.verify(&[b"hello", challenge, body], proof) {
            return Err(Cause::WrongKey);
        }
        Self::parse(check_preamble(body)?).ok_or(Cause::Protocol)
    }

    fn parse(bytes: &[u8]) -> Option<Hello> {
        let (fixed, mut rest) = Fixed::read_from_prefix(bytes).ok()?;
        let mut queues = ArrayVec::new();
        for _ in 0..fixed.queues {
            let fields;
            (fields, rest) = <[U32; 5]>::read_from_prefix(rest).ok()?;
            let [frame_bytes, credits, window, repost_batch, reserve] = fields.map(U32::get);
            queues
                .try_push(QueueLimits { frame_bytes, credits, window, repost_batch, reserve })
                .ok()?;
        }
        let (address, extra) = rest.split_at_checked(fixed.address_len.into())?;
        let sound =
            extra.len() == usize::from(fixed.extra_len.get()) && QueueLimits::usable(&queues);
        sound.then(|| Hello {
            from: Identity(fixed.from.get()),
            to: Identity(fixed.to.get()),
            ticket: Ticket { round: fixed.round.get(), resume: fixed.resume != 0 },
            path: PathId(fixed.path.get()),
            name: fixed.name.get(),
            eager_limit: fixed.eager_limit.get(),
            queues,
            address: address.to_vec(),
            extra: extra.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn hello() -> Hello {
        let queue =
            QueueLimits { frame_bytes: 512, credits: 8, window: 4, repost_batch: 2, reserve: 2 };
        Hello {
            from: Identity(1),
            to: Identity(2),
            ticket: Ticket { round: 3, resume: true },
            path: PathId(4),
            name: 5,
            eager_limit: 6,
            queues: [queue].into_iter().collect(),
            address: vec![7, 8],
            extra: vec![9],
        }
    }

    #[test]
    fn only_the_right_key_challenge_and_version_open_a_hello() {
        let key = JobKey::new(b"right");
        let mut sealed = hello().seal(&key, b"fresh");
        assert_eq!(Hello::open(&sealed, &key, b"fresh"), Ok(hello()));
        assert_eq!(Hello::open(&sealed, &JobKey::new(b"wrong"), b"fresh"), Err(Cause::WrongKey));
        assert_eq!(Hello::open(&sealed, &key, b"replayed"), Err(Cause::WrongKey));
        sealed[4] = 99;
        assert_eq!(Hello::open(&sealed, &key, b"fresh"), Err(wire_version(99)));
    }

    #[test]
    fn a_damaged_body_is_refused_or_has_usable_queues() {
        let sealed = hello().seal(&JobKey::new(b"key"), b"");
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let mut body = sealed[PREAMBLE.len()..sealed.len() - size_of::<Proof>()].to_vec();
            let at = random.random_range(0..body.len());
            body[at] = random.random();
            body.truncate(random.random_range(0..body.len() * 2));
            assert!(Hello::parse(&body).is_none_or(|hello| QueueLimits::usable(&hello.queues)));
        }
    }
}
