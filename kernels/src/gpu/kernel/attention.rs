//! Attention on tensor cores, with scores that never leave registers (Dao, *FlashAttention-2*, 2023).
//!
//! The queries' gradient has a kernel apart from the keys' and values'. Both make the scores again, but no two cubes
//! then add to one sum, so the order of additions is fixed and a run repeats exactly.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::Chip;
use super::matrix::{Matrix, filled, high_half, low_half, take};
use super::ptx::{await_product, exp2, load_float, store_float};
use super::softmax::LOWEST;
use super::sweep::{Course, Sweep, column};

/// A weight may reach two to this power before the sums are scaled down, so that they seldom are.
const HEADROOM: f32 = 8.0;

impl Course {
    fn scale(self) -> f32 {
        (self.size as f32).sqrt().recip()
    }

    /// From a product of a query and a key to a power of two.
    fn steepness(self) -> f32 {
        LOG2_E * self.scale()
    }
}

/// Leaves log₂ of each softmax's divisor in `log_sums`.
#[cube]
pub fn attend(
    queries: &Matrix,
    keys: &Matrix,
    values: &Matrix,
    extra_key: &Matrix,
    extra_value: &Matrix,
    out: &mut Matrix,
    log_sums: &mut Matrix,
    #[comptime] course: Course,
    #[comptime] chip: Chip,
) {
    let mut sweep = Sweep::new(course, chip);
    sweep.fetch_own(0, queries, queries);
    sweep.fetch_tile(0usize, keys, values, extra_key, extra_value);
    sweep.advance();
    let mut mixed = filled(0.0, comptime![course.size / 2]);
    let mut tops = filled(LOWEST, 2usize);
    let mut sums = filled(0.0, 2usize);
    let last = comptime![course.whole_tiles()].runtime();
    for tile in 0..last {
        sweep.fetch_tile(tile + 1, keys, values, extra_key, extra_value);
        attend_to(&sweep, tile, &mut mixed, &mut tops, &mut sums, comptime![course.tile()]);
        sweep.advance();
    }
    attend_to(&sweep, last, &mut mixed, &mut tops, &mut sums, comptime![course.rest()]);

    #[unroll]
    for half in 0..2usize {
        let (sum, token) = (row_sum(sums[half]), sweep.token(half));
        if token < comptime![course.queries.tokens] && column(0usize) == 0 {
            let at = log_sums.index(sweep.head, token);
            store_float(log_sums, at, tops[half] * comptime![course.steepness()] + f32::ln(sum) * LOG2_E);
        }
        sums[half] = 1.0 / sum;
    }
    sweep.store(0, &mixed, &sums, out, log_sums);
}

/// Takes in a tile's first `count` keys. `mixed` and `sums` are weighted against `tops`, which are near the highest
/// scores so far.
#[cube]
fn attend_to(
    sweep: &Sweep,
    tile: usize,
    mixed: &mut Array<f32>,
    tops: &mut Array<f32>,
    sums: &mut Array<f32>,
    #[comptime] count: usize,
) {
    let (rows, steepness) = (comptime![count.next_multiple_of(16)], comptime![sweep.course.steepness()]);
    let mut weights = sweep.score(tile, 0, rows);
    await_product(&mut weights, comptime![rows / 2], 0usize, sweep.chip);
    mask(&mut weights, count);
    let mut highest = take(tops, 0, 2usize);
    #[unroll]
    for i in 0..comptime![rows / 2] {
        highest[half_of(i)] = f32::max(highest[half_of(i)], weights[i]);
    }
    if plane_any(f32::max(highest[0] - tops[0], highest[1] - tops[1]) * steepness > HEADROOM) {
        let mut fades = Array::<f32>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            let pair = f32::max(highest[half], plane_shuffle_xor(highest[half], 1));
            let top = f32::max(pair, plane_shuffle_xor(pair, 2));
            fades[half] = exp2((tops[half] - top) * steepness);
            tops[half] = top;
            sums[half] *= fades[half];
        }
        #[unroll]
        for i in 0..comptime![sweep.course.size / 2] {
            mixed[i] *= fades[half_of(i)];
        }
    }
    #[unroll]
    for i in 0..comptime![rows / 2] {
        weights[i] = exp2(fma(weights[i], steepness, -tops[half_of(i)] * steepness));
        sums[half_of(i)] += weights[i];
    }
    sweep.mix(mixed, &weights, tile, 1, rows);
    await_product(mixed, comptime![sweep.course.size / 2], 0usize, sweep.chip);
}

/// Leaves two `notes` for each query, padding included: its log-sum, and the mean of its weights' gradients.
#[cube]
pub fn query_gradient(
    queries: &Matrix,
    keys: &Matrix,
    values: &Matrix,
    extra_key: &Matrix,
    extra_value: &Matrix,
    out: &Matrix,
    log_sums: &Matrix,
    d_out: &Matrix,
    notes: &mut Matrix,
    d_queries: &mut Matrix,
    #[comptime] course: Course,
    #[comptime] chip: Chip,
) {
    let mut sweep = Sweep::new(course, chip);
    sweep.fetch_own(0, queries, queries);
    sweep.fetch_own(1, d_out, d_out);
    sweep.fetch_own(2, out, out);
    sweep.fetch_tile(0usize, keys, values, extra_key, extra_value);
    // Padding gets no weight.
    let mut logs = filled(-LOWEST, 2usize);
    #[unroll]
    for half in 0..2usize {
        if sweep.token(half) < comptime![course.queries.tokens] {
            logs[half] = load_float(log_sums, log_sums.index(sweep.head, sweep.token(half)));
        }
    }
    sweep.advance();
    let (d_own, mixed) = (sweep.own(1), sweep.own(2));
    let mut means = filled(0.0, 2usize);
    #[unroll]
    for half in 0..2usize {
        #[unroll]
        for line in 0..comptime![course.lines()] {
            let (a, b) = (mixed[2 * line + half], d_own[2 * line + half]);
            means[half] += low_half(a) * low_half(b) + high_half(a) * high_half(b);
        }
        means[half] = row_sum(means[half]);
        let which = UNIT_POS as usize % 4;
        if sweep.token(half) < comptime![course.queries.padded()] && which < 2 {
            let at = notes.index(sweep.head, 2 * sweep.token(half) + which);
            store_float(notes, at, select(which == 0, logs[half], means[half]));
        }
    }

    let mut gradient = filled(0.0, comptime![course.size / 2]);
    let last = comptime![course.whole_tiles()].runtime();
    for tile in 0..last {
        sweep.fetch_tile(tile + 1, keys, values, extra_key, extra_value);
        from_keys(&sweep, tile, &logs, &means, &mut gradient, comptime![course.tile()]);
        sweep.advance();
    }
    from_keys(&sweep, last, &logs, &means, &mut gradient, comptime![course.rest()]);
    sweep.store(0, &gradient, &filled(comptime![course.scale()], 2usize), d_queries, notes);
}

#[cube]
fn from_keys(
    sweep: &Sweep,
    tile: usize,
    logs: &Array<f32>,
    means: &Array<f32>,
    gradient: &mut Array<f32>,
    #[comptime] count: usize,
) {
    let rows = comptime![count.next_multiple_of(16)];
    let mut weights = sweep.score(tile, 0, rows);
    let mut d_weights = sweep.score(tile, 1, rows);
    await_product(&mut weights, comptime![rows / 2], 1usize, sweep.chip);
    mask(&mut weights, count);
    #[unroll]
    for i in 0..comptime![rows / 2] {
        weights[i] = exp2(fma(weights[i], comptime![sweep.course.steepness()], -logs[half_of(i)]));
    }
    await_product(&mut d_weights, comptime![rows / 2], 0usize, sweep.chip);
    #[unroll]
    for i in 0..comptime![rows / 2] {
        weights[i] *= d_weights[i] - means[half_of(i)];
    }
    sweep.mix(gradient, &weights, tile, 0, rows);
    await_product(gradient, comptime![sweep.course.size / 2], 0usize, sweep.chip);
}

/// The extra rows' gradients have a row for each sample.
#[cube]
pub fn key_gradient(
    queries: &Matrix,
    keys: &Matrix,
    values: &Matrix,
    extra_key: &Matrix,
    extra_value: &Matrix,
    d_out: &Matrix,
    notes: &Matrix,
    d_keys: &mut Matrix,
    d_values: &mut Matrix,
    d_extra_key: &mut Matrix,
    d_extra_value: &mut Matrix,
    #[comptime] course: Course,
    #[comptime] chip: Chip,
) {
    let mut sweep = Sweep::new(course, chip);
    sweep.fetch_own(0, keys, extra_key);
    sweep.fetch_own(1, values, extra_value);
    sweep.fetch_notes(0usize, notes);
    sweep.fetch_tile(0usize, queries, d_out, queries, d_out);
    sweep.advance();
    let mut by_key = filled(0.0, comptime![course.size / 2]);
    let mut by_value = filled(0.0, comptime![course.size / 2]);
    let last = comptime![course.whole_tiles()].runtime();
    for tile in 0..last {
        sweep.fetch_notes(tile + 1, notes);
        sweep.fetch_tile(tile + 1, queries, d_out, queries, d_out);
        from_queries(&sweep, tile, &mut by_key, &mut by_value, comptime![course.tile()]);
        sweep.advance();
    }
    from_queries(&sweep, last, &mut by_key, &mut by_value, comptime![course.rest()]);
    sweep.store(0, &by_key, &filled(comptime![course.scale()], 2usize), d_keys, d_extra_key);
    sweep.store(1, &by_value, &filled(1.0, 2usize), d_values, d_extra_value);
}

#[cube]
fn from_queries(
    sweep: &Sweep,
    tile: usize,
    by_key: &mut Array<f32>,
    by_value: &mut Array<f32>,
    #[comptime] count: usize,
) {
    let rows = comptime![count.next_multiple_of(16)];
    let mut weights = sweep.score(tile, 0, rows);
    let mut d_weights = sweep.score(tile, 1, rows);
    await_product(&mut weights, comptime![rows / 2], 1usize, sweep.chip);
    #[unroll]
    for i in 0..comptime![rows / 2] {
        weights[i] = exp2(fma(weights[i], comptime![sweep.course.steepness()], -sweep.note(tile, i, 0)));
    }
    await_product(&mut d_weights, comptime![rows / 2], 0usize, sweep.chip);
    #[unroll]
    for i in 0..comptime![rows / 2] {
        d_weights[i] = weights[i] * (d_weights[i] - sweep.note(tile, i, 1));
    }
    sweep.mix(by_value, &weights, tile, 1, rows);
    sweep.mix(by_key, &d_weights, tile, 0, rows);
    await_product(by_value, comptime![sweep.course.size / 2], 0usize, sweep.chip);
    await_product(by_key, comptime![sweep.course.size / 2], 0usize, sweep.chip);
}

/// Whether float `index` of a product is of this thread's upper or lower row.
#[cube]
fn half_of(index: usize) -> usize {
    index / 2 % 2
}

/// Over the four threads that share a row.
#[cube]
fn row_sum(part: f32) -> f32 {
    let pair = part + plane_shuffle_xor(part, 1);
    pair + plane_shuffle_xor(pair, 2)
}

/// Leaves no weight for the keys from `count` on.
#[cube]
fn mask(scores: &mut Array<f32>, #[comptime] count: usize) {
    #[unroll]
    for i in comptime![count / 8 * 4]..comptime![count.next_multiple_of(16) / 2] {
        scores[i] = select(column(i) < count, scores[i], LOWEST);
    }
}
