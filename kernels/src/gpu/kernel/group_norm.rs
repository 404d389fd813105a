//! Group norm's statistics.

use cubecl::prelude::*;

use super::matrix::Matrix;
use super::norm::inverse_deviation;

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
                factors[i] *= inverse_deviation(f32::max(mean_square - mean * mean, 0.0));
                offsets[i] -= mean * factors[i];
            }
        }
        factor.write(at.row, at.col, &factors);
        offset.write(at.row, at.col, &offsets);
    }
}
