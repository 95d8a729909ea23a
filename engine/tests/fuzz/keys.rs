//! Addresses and window keys. Each input gets the checksum that it needs, which no fuzzer would
//! find, and is tried without one too.

use sha2::{Digest, Sha256};
use tickwire_components::envelope::fold;
use tickwire_components::ids::{Id, Identity, WindowId};
use tickwire_components::link::DeviceKind;
use tickwire_components::remote::{Domain, RemoteKey, Verb};
use tickwire_components::tables::endpoints::Endpoints;
use tickwire_components::window::{
    Allow, AllowExt, KeyEntry, MAX_KEY_ENTRIES, WindowKey, WindowKeyExt,
};

use super::Target;
use crate::address::{Address, AddressExt};
use crate::kinds;

pub const TARGETS: &[Target] = &[
    Target { name: "address", seeds: addresses, run: address },
    Target { name: "window-key", seeds: window_keys, run: window_key },
];

const KINDS: [DeviceKind; 4] = [kinds::SHM, kinds::VERBS, kinds::UD, kinds::UDP];

fn without_last(count: usize, bytes: &[u8]) -> Vec<u8> {
    bytes[..bytes.len() - count].to_vec()
}

fn addresses() -> Vec<Vec<u8>> {
    let address =
        |len| Address::new(Identity(7), KINDS.map(|kind| (kind, vec![9; len])).into_iter());
    let forms =
        |address: Address| [without_last(4, address.as_bytes()), address.to_string().into()];
    [0, 8, 255].map(address).map(forms).concat()
}

fn address(input: &[u8]) -> bool {
    let summed = [input, &Sha256::digest(input)[..4]].concat();
    let text = String::from_utf8_lossy(input);
    let read = [Address::from_bytes(input), Address::from_bytes(&summed), text.parse()];
    for address in read.iter().flatten() {
        let text = address.to_string();
        assert!(text.len() <= crate::bootstrap::ADDRESS_MAX_BYTES);
        assert_eq!(text.parse().as_ref(), Ok(address));
        let mut endpoints = Endpoints::new(Identity(1));
        let peer = endpoints.insert(address.identity(), address.sections().into(), 0);
        let sections = KINDS.into_iter().filter_map(|kind| endpoints.section(peer, kind));
        assert!(sections.map(|bytes| 2 + bytes.len()).sum::<usize>() <= address.sections().len());
    }
    read.iter().any(Result::is_ok)
}

fn window_keys() -> Vec<Vec<u8>> {
    let entry = KeyEntry::new(KINDS[0], Domain(0), true, RemoteKey { address: 64, key: 3 });
    let key = |count| {
        let entries = std::iter::repeat_n(entry, count).collect();
        WindowKey::new((Identity(5), WindowId::new(3, 1)), 4096, Allow::ALL, entries)
    };
    [0, 1, MAX_KEY_ENTRIES].map(|count| without_last(8, &key(count).to_bytes())).into()
}

fn window_key(input: &[u8]) -> bool {
    let sum = input.iter().fold(input.len() as u64, |sum, &byte| fold(sum ^ u64::from(byte)));
    let check = |bytes: &[u8]| {
        let Ok(key) = WindowKey::from_bytes(bytes) else { return false };
        assert!(key.to_bytes() == bytes && bytes.len() <= WindowKey::MAX_BYTES);
        for verb in [Verb::Read, Verb::Write, Verb::Swap(1)] {
            let last_word = (key.size().wrapping_sub(8), 8);
            let range = key.allows().check(key.size(), verb, last_word);
            assert!(range.ok().is_none_or(|range| range.end <= key.size()));
            std::hint::black_box(KINDS.map(|kind| key.remote_key(kind, Domain(0), verb)));
        }
        true
    };
    check(input) | check(&[input, &sum.to_le_bytes()].concat())
}
