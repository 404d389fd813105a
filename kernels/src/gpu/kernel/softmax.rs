//! Attention's softmax, a row to a plane. Scores are divided by the root of the head's `size`.

use cubecl::prelude::*;

use super::matrix::{Matrix, plane_spot};

/// Below any score, and finite, so that differences with it are never NaN.
pub const LOWEST: f32 = -1e30;

/// Columns from `keys` on are padding, and get no weight.
#[cube]
pub fn softmax(
    scores: &Matrix,
    weights: &mut Matrix,
    #[comptime] keys: usize,
    #[comptime] size: usize,
    #[comptime] plane: usize,
) {
    let at = plane_spot(plane, scores.line);
    if at.row < comptime![scores.shape.rows] {
        let (cols, step) = (comptime![scores.shape.cols].runtime(), comptime![plane * scores.line].runtime());
        let scale = comptime![(size as f32).sqrt().recip()];
        let mut own_top = LOWEST.runtime();
        let mut own_sum = 0.0f32;
        for col in range_stepped(at.col, cols, step) {
            let values = scores.read(at.row, col);
            let mut top = own_top;
            #[unroll]
            for i in 0..scores.line {
                top = f32::max(top, select(col + i < keys, values[i], LOWEST));
            }
            own_sum *= f32::exp((own_top - top) * scale);
            own_top = top;
            #[unroll]
            for i in 0..scores.line {
                own_sum += select(col + i < keys, f32::exp((values[i] - top) * scale), 0.0);
            }
        }
        let top = plane_max(own_top);
        let inverse = 1.0 / plane_sum(own_sum * f32::exp((own_top - top) * scale));
        for col in range_stepped(at.col, cols, step) {
            let mut values = scores.read(at.row, col);
            #[unroll]
            for i in 0..scores.line {
                values[i] = select(col + i < keys, f32::exp((values[i] - top) * scale) * inverse, 0.0);
            }
            weights.write(at.row, col, &values);
        }
    }
}

/// Replaces the weights with the scores' gradient.
#[cube]
pub fn softmax_backward(d_weights: &Matrix, weights: &mut Matrix, #[comptime] size: usize, #[comptime] plane: usize) {
    let at = plane_spot(plane, d_weights.line);
    if at.row < comptime![d_weights.shape.rows] {
        let (cols, step) = (comptime![d_weights.shape.cols].runtime(), comptime![plane * d_weights.line].runtime());
        let mut own = 0.0f32;
        let mut own_mass = 0.0f32;
        for col in range_stepped(at.col, cols, step) {
            let (d, values) = (d_weights.read(at.row, col), weights.read(at.row, col));
            #[unroll]
            for i in 0..d_weights.line {
                own += d[i] * values[i];
                own_mass += values[i];
            }
        }
        // Rounded weights do not quite sum to one. Dividing by what they do sum to keeps the gradient's sum at zero.
        let expected = plane_sum(own) / plane_sum(own_mass);
        for col in range_stepped(at.col, cols, step) {
            let d = d_weights.read(at.row, col);
            let mut values = weights.read(at.row, col);
            #[unroll]
            for i in 0..d_weights.line {
                values[i] *= (d[i] - expected) * comptime![(size as f32).sqrt().recip()];
            }
            weights.write(at.row, col, &values);
        }
    }
}
