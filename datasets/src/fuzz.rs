//! Seeded damage, for the tests of parsers.

use rand::RngExt;

use crate::draws::{Purpose, stream};

/// Copies of `whole` with bytes changed, removed, repeated or cut off. `NWM_FUZZ` multiplies their `count`.
pub fn mutations(whole: &[u8], count: u64) -> impl Iterator<Item = Vec<u8>> {
    let factor = std::env::var("NWM_FUZZ").map_or(1, |factor| factor.parse().expect("NWM_FUZZ is a number"));
    let mut rng = stream(0, Purpose::World, 0);
    (0..count * factor).map(move |_| {
        let mut bytes = whole.to_vec();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..=bytes.len());
            let (span, other) = (at..bytes.len().min(at + rng.random_range(1..9)), rng.random_range(0..whole.len()));
            let replacement = match rng.random_range(0..8) {
                0 => Vec::new(),
                1 => bytes[span.clone()].repeat(2),
                2 => vec![[0, 0xff, 0x7f][other % 3]; span.len()],
                3 => whole[other..].iter().take(span.len()).copied().collect(),
                4 => return bytes[..at].into(),
                _ => [rng.random()].into_iter().chain(bytes[span.clone()].iter().copied().skip(1)).collect(),
            };
            bytes.splice(span, replacement);
        }
        bytes
    })
}
