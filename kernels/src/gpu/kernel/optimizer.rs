//! Clipping, AdamW, the EMA and the bf16 copy, with each element read once.

use cubecl::prelude::*;

use super::matrix::Matrix;

/// `controls` holds what `lower::controls` makes; the elements of `squares` add up to the squared gradient norm.
#[cube]
pub fn optimize(
    weights: &mut Matrix,
    gradients: &Matrix,
    first_moment: &mut Matrix,
    second_moment: &mut Matrix,
    ema: &mut Matrix,
    rounded: &mut Matrix,
    controls: &Matrix,
    squares: &Matrix,
) {
    let at = gradients.spot();
    let parts = squares.read(0, 0);
    let mut total = 0.0f32;
    #[unroll]
    for i in 0..squares.line {
        total += parts[i];
    }
    let finite = (u32::reinterpret(total) & 0x7f80_0000u32) != 0x7f80_0000u32;
    if finite && at.row < comptime![gradients.shape.rows] {
        let given = controls.read(0, 0);
        let (limit, blend_first, blend_second, blend_ema) = (given[0], given[1], given[2], given[3]);
        let (shrink, step_size, correction, epsilon) = (given[4], given[5], given[6], given[7]);
        let clip = select(limit > 0.0, f32::min(limit / (f32::sqrt(total) + 1e-6), 1.0), 1.0);

        let gradient = gradients.read(at.row, at.col);
        let mut weight = weights.read(at.row, at.col);
        let mut first = first_moment.read(at.row, at.col);
        let mut second = second_moment.read(at.row, at.col);
        let mut average = ema.read(at.row, at.col);
        #[unroll]
        for i in 0..gradients.line {
            let clipped = gradient[i] * clip;
            first[i] += (clipped - first[i]) * blend_first;
            second[i] += (clipped * clipped - second[i]) * blend_second;
            weight[i] = weight[i] * shrink - first[i] / (f32::sqrt(second[i]) * correction + epsilon) * step_size;
            average[i] += (weight[i] - average[i]) * blend_ema;
        }
        weights.write(at.row, at.col, &weight);
        first_moment.write(at.row, at.col, &first);
        second_moment.write(at.row, at.col, &second);
        ema.write(at.row, at.col, &average);
        rounded.write(at.row, at.col, &weight);
    }
}
