//! What a fuzz target is. `scripts/fuzz` runs each under libFuzzer, and `cargo test` briefly.

/// Feeds one reader of outside bytes.
#[derive(Clone, Copy)]
pub struct Target {
    /// What `scripts/fuzz` calls it.
    pub name: &'static str,
    /// Inputs that are accepted, made by the product's own writers where it has any.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says whether an input was accepted, and panics over a fault.
    pub run: fn(&[u8]) -> bool,
}

/// An input that is a script. Past its end it reads as zeros.
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    /// The next bytes.
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let (mut bytes, front) = ([0; N], self.slice(N));
        bytes[..front.len()].copy_from_slice(front);
        bytes
    }

    /// Up to `len` of the next bytes.
    pub fn slice(&mut self, len: usize) -> &'a [u8] {
        let front;
        (front, self.0) = self.0.split_at(len.min(self.0.len()));
        front
    }

    /// The next step, unless the script has ended.
    pub fn step<const N: usize>(&mut self) -> Option<[u8; N]> {
        (!self.0.is_empty()).then(|| self.take())
    }
}

/// The choice that a byte stands for, if there is any.
pub fn pick<T>(choices: &[T], byte: u8) -> Option<&T> {
    choices.get(usize::from(byte).checked_rem(choices.len())?)
}

/// Runs a target on its seeds, which it must accept, and on `count` damaged ones, which it must not
/// all accept. So a target that no longer reaches its parser fails.
#[cfg(test)]
pub fn rehearse(Target { name, seeds, run }: Target, count: usize) {
    use rand::{Rng, SeedableRng};

    let (seeds, mut random) = (seeds(), rand::rngs::SmallRng::seed_from_u64(1));
    for (index, seed) in seeds.iter().enumerate() {
        assert!(run(seed), "{name} refuses its seed {index}");
    }
    let damaged = seeds.iter().cycle().take(count).map(|seed| {
        let mut input = seed.clone();
        for _ in 0..random.random_range(1..=4) {
            let at = random.random_range(0..=input.len());
            let end = input.len().min(at + random.random_range(0..=4));
            let len = if random.random_ratio(1, 4) { random.random_range(0..=8) } else { end - at };
            input.splice(at..end, (0..len).map(|_| random.random::<u8>()));
        }
        input
    });
    assert!(damaged.filter(|input| !run(input)).count() > 0, "{name} refuses nothing");
}
