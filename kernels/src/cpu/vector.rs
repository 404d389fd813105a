//! Float32 arithmetic on rows, written so that the compiler vectorises it for the instruction set chosen at run time.
//!
//! Everything here is inlined into [`vectorized`], which is what gives it that instruction set.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use nwm_graph::{Activation, GELU_CUBIC, ROOT_2_OVER_PI};

pub const LANES: usize = 16;

/// Runs `work`, which must be an `#[inline(always)]` closure, with the widest vectors that this processor has.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        if super::has_bf16() {
            // SAFETY: `has_bf16` has found these features.
            return unsafe { avx512(work) };
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the features were just detected.
            return unsafe { avx2(work) };
        }
    }
    work()
}

/// Folds `term(a[i], b[i])` in a fixed order, with one running value for each lane.
#[inline(always)]
fn fold(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a_runs.iter().zip(b_runs) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    // Seeing the halving below, the compiler would split the loop above into narrow vectors.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    a_rest.iter().zip(b_rest).fold(lanes[0], |total, (&a, &b)| join(total, term(a, b)))
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    fold(values, values, 0.0, |value, _| value, |a, b| a + b)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    fold(values, values, f32::NEG_INFINITY, |value, _| value, |a, b| if a > b { a } else { b })
}

/// `values[i] = f(values[i])`.
#[inline(always)]
pub fn map(values: &mut [f32], f: impl Fn(f32) -> f32) {
    for value in values {
        *value = f(*value);
    }
}

/// `values[i] = f(values[i], a[i])`.
#[inline(always)]
pub fn zip(values: &mut [f32], a: &[f32], f: impl Fn(f32, f32) -> f32) {
    for (value, &a) in values.iter_mut().zip(a) {
        *value = f(*value, a);
    }
}

/// `values[i] = f(values[i], a[i], b[i])`.
#[inline(always)]
pub fn zip2(values: &mut [f32], a: &[f32], b: &[f32], f: impl Fn(f32, f32, f32) -> f32) {
    for ((value, &a), &b) in values.iter_mut().zip(a).zip(b) {
        *value = f(*value, a, b);
    }
}

/// 2ˣ to a relative 2e-7, held within 2^±126. NaN stays NaN.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let x = x.clamp(-125.0, 126.0);
    let shifted = x + ROUNDER;
    let fraction = x - (shifted - ROUNDER);
    let power = polynomial(fraction, [1.3276472e-3, 9.675541e-3, 5.5507134e-2, 0.2402212, 0.69314694, 1.0000001]);
    power * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// The coefficients run from the highest power down.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut total = coefficients[0];
    for &coefficient in &coefficients[1..] {
        total = total.mul_add(x, coefficient);
    }
    total
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp2(x * -LOG2_E))
}

/// Every activation is `x · gate(x)`. These give the gate and its derivative.
#[inline(always)]
fn silu_gate(x: f32) -> [f32; 2] {
    let gate = sigmoid(x);
    [gate, gate * (1.0 - gate)]
}

#[inline(always)]
fn gelu_tanh_gate(x: f32) -> [f32; 2] {
    const LINEAR: f32 = 2.0 * ROOT_2_OVER_PI;
    let [gate, slope] = silu_gate(x * (x * x).mul_add(LINEAR * GELU_CUBIC, LINEAR));
    [gate, slope * (x * x).mul_add(3.0 * LINEAR * GELU_CUBIC, LINEAR)]
}

/// By Abramowitz and Stegun's formula 7.1.26 for erf, which is good to 1.5e-7.
#[inline(always)]
fn gelu_gate(x: f32) -> [f32; 2] {
    let bell = exp2(x * x * (-0.5 * LOG2_E));
    let t = 1.0 / x.abs().mul_add(0.3275911 * FRAC_1_SQRT_2, 1.0);
    let tail = 0.5 * bell * t * polynomial(t, [1.0614054, -1.4531521, 1.4214138, -0.28449672, 0.2548296]);
    [if x < 0.0 { tail } else { 1.0 - tail }, bell * (0.5 * ROOT_2_OVER_PI)]
}

#[inline(always)]
pub fn activate(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::Silu => map(
            values,
            #[inline(always)]
            |x| x * silu_gate(x)[0],
        ),
        Activation::GeluTanh => map(
            values,
            #[inline(always)]
            |x| x * gelu_tanh_gate(x)[0],
        ),
        Activation::Gelu => map(
            values,
            #[inline(always)]
            |x| x * gelu_gate(x)[0],
        ),
    }
}

#[inline(always)]
pub fn scale_by_slope(activation: Activation, values: &mut [f32], at: &[f32]) {
    #[inline(always)]
    fn slope(x: f32, [gate, derivative]: [f32; 2]) -> f32 {
        x.mul_add(derivative, gate)
    }
    match activation {
        Activation::Silu => zip(
            values,
            at,
            #[inline(always)]
            |v, x| v * slope(x, silu_gate(x)),
        ),
        Activation::GeluTanh => zip(
            values,
            at,
            #[inline(always)]
            |v, x| v * slope(x, gelu_tanh_gate(x)),
        ),
        Activation::Gelu => zip(
            values,
            at,
            #[inline(always)]
            |v, x| v * slope(x, gelu_gate(x)),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp2_is_accurate_over_its_range() {
        for x in (-125_000..126_000).map(|i| i as f32 / 1000.0) {
            assert!((f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(exp2(f32::NAN).is_nan());
        assert!(exp2(f32::NEG_INFINITY) < 1e-37);
    }
}
