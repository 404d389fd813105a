//! The two passes over the flat buffers that end a step.

use nwm_graph::Update;
use rayon::prelude::*;

use super::matrix::Matrix;
use super::vector::{self, vectorized};

/// Elements for each task.
const RUN: usize = 16 << 10;

pub fn sum_of_squares(gradients: &[f32]) -> f32 {
    let squares = gradients.par_chunks(RUN).map(|run| {
        vectorized(
            #[inline(always)]
            || vector::dot(run, run),
        )
    });
    squares.collect::<Vec<_>>().into_iter().map(f64::from).sum::<f64>() as f32
}

/// Clipping, AdamW, the EMA and the bf16 copy, with each element read once.
pub fn step(
    update: &Update,
    clip: f32,
    [weights, gradients, first, second, ema]: [&mut [f32]; 5],
    rounded: Option<Matrix>,
) {
    let [blend_first, blend_second, blend_ema] = update.blends();
    let (shrink, step_size, correction) = (update.shrink(), update.step_size(), update.root_correction());
    let epsilon = update.epsilon as f32;
    let [weights, gradients, first, second, ema] =
        [weights, gradients, first, second, ema].map(|all| all.par_chunks_mut(RUN));
    (weights, gradients, first, second, ema).into_par_iter().enumerate().for_each(|(run, buffers)| {
        let (weights, gradients, first, second, ema) = buffers;
        vectorized(
            #[inline(always)]
            || {
                let state = first.iter_mut().zip(second).zip(ema);
                for ((weight, gradient), ((first, second), ema)) in weights.iter_mut().zip(gradients).zip(state) {
                    let gradient = *gradient * clip;
                    *first += (gradient - *first) * blend_first;
                    *second += (gradient * gradient - *second) * blend_second;
                    *weight = *weight * shrink - *first / (second.sqrt() * correction + epsilon) * step_size;
                    *ema += (*weight - *ema) * blend_ema;
                }
                if let Some(rounded) = rounded {
                    rounded.write(0, run * RUN, weights);
                }
            },
        )
    });
}

pub fn round(weights: &[f32], rounded: Matrix) {
    weights.par_chunks(RUN).enumerate().for_each(|(run, weights)| rounded.write(0, run * RUN, weights));
}
