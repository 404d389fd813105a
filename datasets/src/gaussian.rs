//! Normal draws from random bits, in arithmetic that the compiler turns into this processor's widest vectors.
//!
//! Nothing here branches, calls the system's maths library or fuses a product, so every machine gets the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2, LOG2_E};

use pulp::Arch;

/// Adding this to a small number leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// By Box and Muller's transform. The first half of a group gives the radii, and the second the angles.
pub fn from_bits(groups: &mut [[[u32; 8]; 2]]) {
    Arch::new().dispatch(
        #[inline(always)]
        || {
            for [first, second] in groups {
                for (first, second) in first.iter_mut().zip(second) {
                    let (radius, [sin, cos]) = ((-2.0 * ln(uniform(*first))).sqrt(), sin_cos(uniform(*second)));
                    (*first, *second) = ((radius * sin).to_bits(), (radius * cos).to_bits());
                }
            }
        },
    )
}

/// Gives standard normal `values` these means and variances.
pub fn spread(values: &mut [f32], mean: &[f32], log_variance: &[f32]) {
    Arch::new().dispatch(
        #[inline(always)]
        || {
            for ((value, mean), log_variance) in values.iter_mut().zip(mean).zip(log_variance) {
                *value = mean + exp(0.5 * log_variance) * *value;
            }
        },
    )
}

/// In (0, 1), from 23 bits.
#[inline(always)]
fn uniform(bits: u32) -> f32 {
    ((bits >> 9) as i32 as f32 + 0.5) / (1 << 23) as f32
}

/// The terms run from the lowest power up.
#[inline(always)]
fn series<const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    terms[..N - 1].iter().rev().fold(terms[N - 1], |total, term| total * x + term)
}

#[inline(always)]
fn ln(x: f32) -> f32 {
    let octaves = x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let near_one = f32::from_bits(x.to_bits().wrapping_sub((octaves << 23) as u32));
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    octaves as f32 * LN_2 + ratio * series(ratio * ratio, [1.0, 3.0, 5.0, 7.0].map(|odd| 2.0 / odd))
}

#[inline(always)]
fn exp(x: f32) -> f32 {
    let power = (x * LOG2_E).clamp(-126.0, 126.0);
    let rounded = power + ROUNDER;
    let rest = (power - (rounded - ROUNDER)) * LN_2;
    let whole = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    whole * series(rest, [1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0].map(f32::recip))
}

#[inline(always)]
fn sin_cos(turns: f32) -> [f32; 2] {
    let rounded = 4.0 * turns + ROUNDER;
    let (quarters, angle) = (rounded.to_bits(), (4.0 * turns - (rounded - ROUNDER)) * FRAC_PI_2);
    let sin = angle * series(angle * angle, [1.0, -6.0, 120.0, -5040.0].map(f32::recip));
    let cos = series(angle * angle, [1.0, -2.0, 24.0, -720.0, 40320.0].map(f32::recip));
    let (sin, cos) = if quarters & 1 == 0 { (sin, cos) } else { (cos, -sin) };
    let half_turn = (quarters & 2) << 30;
    [f32::from_bits(sin.to_bits() ^ half_turn), f32::from_bits(cos.to_bits() ^ half_turn)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_functions_agree_with_the_standard_library() {
        for x in (0..=u32::MAX).step_by(65_535).map(uniform) {
            let (exact, far) = (f64::from(x), 40.0 * (x - 0.5));
            assert!((f64::from(ln(x)) / exact.ln() - 1.0).abs() < 4e-7, "{x}");
            assert!((f64::from(exp(far)) / f64::from(far).exp() - 1.0).abs() < 2e-6, "{far}");
            let (found, (sin, cos)) = (sin_cos(x).map(f64::from), (exact * std::f64::consts::TAU).sin_cos());
            assert!((found[0] - sin).hypot(found[1] - cos) < 5e-7, "{x}");
        }
    }
}
