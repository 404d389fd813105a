//! Layer norm with a style for each sample, and group norm's statistics.

use cubecl::prelude::*;
use nwm_graph::NORM_EPSILON;

use super::matrix::{Matrix, plane_spot};
use super::sums::{Runs, chunk};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Styling {
    pub tokens: usize,
    pub base_bits: u32,
    /// Whether samples name the run of rows that they read.
    pub picks: bool,
}

#[cube]
fn source(pick: &Matrix, sample: usize, #[comptime] styling: Styling) -> usize {
    if comptime![styling.picks] { usize::cast_from(pick.read(sample, 0)[0]) } else { sample }
}

/// A row's mean, and one over its standard deviation. Sums are taken about its first element, which keeps their
/// difference accurate in a single pass.
#[cube]
fn row_moments(x: &Matrix, row: usize, first_col: usize, #[comptime] plane: usize) -> (f32, f32) {
    let cols = comptime![x.shape.cols];
    let pivot = x.read(row, 0)[0];
    let mut sum = 0.0f32;
    let mut squares = 0.0f32;
    for col in range_stepped(first_col, cols.runtime(), comptime![plane * x.line].runtime()) {
        let values = x.read(row, col);
        #[unroll]
        for i in 0..x.line {
            let gap = select(col + i < cols, values[i] - pivot, 0.0);
            sum += gap;
            squares += gap * gap;
        }
    }
    let mean = plane_sum(sum) / comptime![cols as f32];
    (pivot + mean, inverse_deviation(mean, plane_sum(squares) / comptime![cols as f32]))
}

#[cube]
fn inverse_deviation(mean: f32, mean_square: f32) -> f32 {
    1.0 / f32::sqrt(f32::max(mean_square - mean * mean, 0.0) + NORM_EPSILON)
}

#[cube]
pub fn norm(
    x: &Matrix,
    pick: &Matrix,
    shift: &Matrix,
    scale: &Matrix,
    out: &mut Matrix,
    #[comptime] styling: Styling,
    #[comptime] plane: usize,
) {
    let at = plane_spot(plane, x.line);
    if at.row < comptime![out.shape.rows] {
        let sample = at.row / styling.tokens;
        let row = source(pick, sample, styling) * styling.tokens + at.row % styling.tokens;
        let (mean, inverse) = row_moments(x, row, at.col, plane);
        for col in range_stepped(at.col, comptime![x.shape.cols].runtime(), comptime![plane * x.line].runtime()) {
            let mut values = x.read(row, col);
            let (shifts, scales) = (shift.read(sample, col), scale.read(sample, col));
            #[unroll]
            for i in 0..x.line {
                let factor = scales[i] + comptime![f32::from_bits(styling.base_bits)];
                values[i] = (values[i] - mean) * inverse * factor + shifts[i];
            }
            out.write(at.row, col, &values);
        }
    }
}

/// The gradient of one line of a standardised row, from all the samples that read it.
#[cube]
fn d_normal(
    pick: &Matrix,
    scale: &Matrix,
    d_out: &Matrix,
    row: usize,
    col: usize,
    #[comptime] styling: Styling,
) -> Array<f32> {
    let run = row / styling.tokens;
    let (first, end) = if comptime![styling.picks] {
        (0usize.runtime(), comptime![scale.shape.rows].runtime())
    } else {
        (run, run + 1)
    };
    let mut totals = scale.zeros();
    for sample in first..end {
        if source(pick, sample, styling) == run {
            let (d, scales) =
                (d_out.read(sample * styling.tokens + row % styling.tokens, col), scale.read(sample, col));
            #[unroll]
            for i in 0..scale.line {
                totals[i] += d[i] * (scales[i] + comptime![f32::from_bits(styling.base_bits)]);
            }
        }
    }
    totals
}

/// Also leaves each row's mean and inverse deviation in `moments`.
#[cube]
pub fn norm_backward(
    x: &Matrix,
    pick: &Matrix,
    scale: &Matrix,
    d_out: &Matrix,
    d_x: &mut Matrix,
    moments: &mut Matrix,
    #[comptime] styling: Styling,
    #[comptime] add: bool,
    #[comptime] plane: usize,
) {
    let at = plane_spot(plane, x.line);
    if at.row < comptime![x.shape.rows] {
        let (cols, step) = (comptime![x.shape.cols].runtime(), comptime![plane * x.line].runtime());
        let (mean, inverse) = row_moments(x, at.row, at.col, plane);
        let mut sum = 0.0f32;
        let mut along = 0.0f32;
        for col in range_stepped(at.col, cols, step) {
            let (d, values) = (d_normal(pick, scale, d_out, at.row, col, styling), x.read(at.row, col));
            #[unroll]
            for i in 0..x.line {
                sum += d[i];
                along += d[i] * (values[i] - mean) * inverse;
            }
        }
        let d_mean = plane_sum(sum) / f32::cast_from(cols);
        let d_along = plane_sum(along) / f32::cast_from(cols);
        for col in range_stepped(at.col, cols, step) {
            let mut d = d_normal(pick, scale, d_out, at.row, col, styling);
            let values = x.read(at.row, col);
            #[unroll]
            for i in 0..x.line {
                d[i] = (d[i] - d_mean - (values[i] - mean) * inverse * d_along) * inverse;
            }
            d_x.store(at.row, col, &mut d, add);
        }
        if at.col == 0 {
            let mut pair = x.zeros();
            pair[0] = mean;
            pair[1] = inverse;
            moments.write(at.row, 0, &pair);
        }
    }
}

#[cube]
pub fn style_backward(
    x: &Matrix,
    pick: &Matrix,
    moments: &Matrix,
    d_out: &Matrix,
    d_shift_parts: &mut Matrix,
    d_scale_parts: &mut Matrix,
    #[comptime] styling: Styling,
    #[comptime] runs: Runs,
) {
    let at = d_scale_parts.spot();
    if at.row < comptime![d_scale_parts.shape.rows] {
        let chunk = chunk(at.row, runs);
        let first_row = source(pick, chunk.group, styling) * styling.tokens;
        let mut shifts = x.zeros();
        let mut scales = x.zeros();
        for token in chunk.first..chunk.end {
            let (values, pair) = (x.read(first_row + token, at.col), moments.read(first_row + token, 0));
            let d = d_out.read(chunk.group * styling.tokens + token, at.col);
            #[unroll]
            for i in 0..x.line {
                shifts[i] += d[i];
                scales[i] += d[i] * (values[i] - pair[0]) * pair[1];
            }
        }
        d_shift_parts.write(at.row, at.col, &shifts);
        d_scale_parts.write(at.row, at.col, &scales);
    }
}

/// From each image's sums by channel, the factor and offset that group norm applies. A group has `size` channels.
#[cube]
pub fn group_affine(
    sums: &Matrix,
    squares: &Matrix,
    scale: &Matrix,
    shift: &Matrix,
    factor: &mut Matrix,
    offset: &mut Matrix,
    #[comptime] size: usize,
    #[comptime] pixels: usize,
) {
    let at = offset.spot();
    if at.row < comptime![offset.shape.rows] {
        let mut factors = scale.read(0, at.col);
        let mut offsets = shift.read(0, at.col);
        #[unroll]
        for i in 0..scale.line {
            if at.col + i < comptime![scale.shape.cols] {
                let first = (at.col + i) / size * size;
                let mut mean = 0.0f32;
                let mut mean_square = 0.0f32;
                for channel in first..first + size {
                    mean += sums.get(at.row, channel) / comptime![(size * pixels) as f32];
                    mean_square += squares.get(at.row, channel) / comptime![(size * pixels) as f32];
                }
                factors[i] *= inverse_deviation(mean, mean_square);
                offsets[i] -= mean * factors[i];
            }
        }
        factor.write(at.row, at.col, &factors);
        offset.write(at.row, at.col, &offsets);
    }
}
