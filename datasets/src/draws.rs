//! Randomness without state: every draw is a function of the seed, its purpose and its position.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use xxhash_rust::xxh3::xxh3_64;

use crate::gaussian;

pub type Stream = ChaCha8Rng;

/// The numbers are part of what a seed means.
#[derive(Clone, Copy)]
pub enum Purpose {
    Observation = 1,
    Noise = 2,
    EvaluationCase = 3,
    EvaluationNoise = 4,
    World = 5,
    Candidates = 6,
}

pub fn stream(seed: u64, purpose: Purpose, position: u64) -> Stream {
    Stream::from_seed(bytemuck::cast([seed, purpose as u64, position, 0].map(u64::to_le)))
}

pub fn normal(rng: &mut impl Rng, len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len.next_multiple_of(16)];
    rng.fill_bytes(bytemuck::cast_slice_mut(&mut values));
    gaussian::from_bits(bytemuck::cast_slice_mut(&mut values));
    values.truncate(len);
    values
}

/// Entry `position` of an endless sequence that passes through `0..len` in a new order each time.
pub fn shuffled(seed: u64, len: usize, position: u64) -> usize {
    let (len, epoch) = (len as u64, position / len as u64);
    // A Feistel network permutes the next power of four; entries past the end are sent through it again.
    let half_bits = len.next_power_of_two().ilog2().div_ceil(2);
    let mask = (1 << half_bits) - 1;
    let mut index = position % len;
    loop {
        let (mut high, mut low) = (index >> half_bits, index & mask);
        for round in 0..8 {
            (high, low) = (low, high ^ (xxh3_64(bytemuck::bytes_of(&[seed, epoch, round, low])) & mask));
        }
        index = high << half_bits | low;
        if index < len {
            return index as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_draws_have_the_right_tails_and_no_correlation() {
        let values = normal(&mut stream(0, Purpose::Noise, 0), 1_000_003);
        let count = values.len() as f64;
        for (bound, expected) in [(-3.0, 0.00135), (-1.0, 0.15866), (0.0, 0.5), (0.5, 0.69146), (2.0, 0.97725)] {
            let share = values.iter().filter(|&&value| value < bound).count() as f64 / count;
            assert!((share - expected).abs() < 4.0 * (expected * (1.0 - expected) / count).sqrt(), "{bound}: {share}");
        }
        for (lag, power, expected) in [(1, 1, 0.0), (8, 1, 0.0), (8, 2, 1.0), (16, 1, 0.0)] {
            let products = values.iter().zip(&values[lag..]).map(|(a, b)| f64::from(a * b).powi(power));
            assert!((products.sum::<f64>() / count - expected).abs() < 0.005 * f64::from(power.pow(2)), "{lag}");
        }
    }

    #[test]
    fn every_epoch_visits_every_entry_once_in_its_own_order() {
        for len in (1..70).chain([255, 256, 257, 1000]) {
            let epoch =
                |n: usize| -> Vec<_> { (n * len..(n + 1) * len).map(|at| shuffled(7, len, at as u64)).collect() };
            let (mut first, second) = (epoch(0), epoch(1));
            assert!(len < 10 || first != second);
            first.sort();
            assert_eq!(first, Vec::from_iter(0..len));
        }
    }
}
