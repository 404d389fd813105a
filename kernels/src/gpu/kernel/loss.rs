//! The denoising loss and its gradient, a sample to a plane.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use nwm_graph::{BIN_RADIUS, GELU_CUBIC, LEAST_MASS, OPEN_BIN, ROOT_2_OVER_PI};

use super::matrix::{Matrix, plane_spot};

#[cube]
pub fn loss(
    prediction: &Matrix,
    target: &Matrix,
    clean: &Matrix,
    terms: &Matrix,
    out: &mut Matrix,
    gradient: &mut Matrix,
    #[comptime] channels: usize,
    #[comptime] differentiate: bool,
    #[comptime] plane: usize,
) {
    let at = plane_spot(plane, out.line);
    if at.row < comptime![terms.shape.rows] {
        let (sample, rows) = (at.row, comptime![target.shape.rows / terms.shape.rows].runtime());
        let cols = comptime![prediction.shape.cols];
        let share = 1.0 / f32::cast_from(rows * comptime![target.shape.cols]);
        let weight = terms.get(sample, 0);
        let mut squares = 0.0f32;
        let mut nats = 0.0f32;
        for first in range_stepped(at.col, rows * cols, comptime![plane * out.line].runtime()) {
            let row = sample * rows + first / cols;
            let mut d = out.zeros();
            #[unroll]
            for i in 0..out.line {
                let col = first % cols + i;
                let (pixel, channel) = (col / channels / 2, col % channels);
                let answer = pixel * channels + channel;
                let error = prediction.get(row, answer + pixel * channels) - target.get(row, answer);
                if col == answer + pixel * channels {
                    squares += error * error;
                    d[i] = 2.0 * error * share * weight;
                } else {
                    let (bound, d_logit) =
                        bound(terms, sample, error, prediction.get(row, col), clean.get(row, answer));
                    nats += bound;
                    d[i] = d_logit * share * weight * LOG2_E;
                }
            }
            if differentiate {
                gradient.write(row, first % cols, &d);
            }
        }
        let mut results = out.zeros();
        results[0] = plane_sum(squares) * share;
        results[1] = plane_sum(nats) * share * LOG2_E;
        if at.col == 0 {
            out.write(sample, 0, &results);
            results[0] = weight * (results[0] + results[1]);
            out.write(sample, 2, &results);
        }
    }
}

/// One element's variational bound in nats, and its derivative by the logit. The columns are those of `LossTerms`.
#[cube]
fn bound(terms: &Matrix, sample: usize, error: f32, logit: f32, clean: f32) -> (f32, f32) {
    let (gap, log_var_low) = (terms.get(sample, 1) * error, terms.get(sample, 2));
    let span = (terms.get(sample, 3) - log_var_low) / 2.0;
    let ratio = -(logit + 1.0) * span;
    let log_var = log_var_low - ratio;
    let mut nats = 0.0f32;
    let mut slope = 0.0f32;
    if terms.get(sample, 4) != 0.0 {
        let (excess, distance) = (f32::exp(ratio) - 1.0, gap * gap / f32::exp(log_var));
        nats = (excess - ratio + distance) / 2.0;
        slope = -(excess + distance) / 2.0;
    } else if terms.get(sample, 5) != 0.0 {
        let (upper, d_upper) = edge(gap + BIN_RADIUS, log_var);
        let (lower, d_lower) = edge(gap - BIN_RADIUS, log_var);
        let (open_above, open_below) = (clean > OPEN_BIN, -clean > OPEN_BIN);
        let mass = select(open_above, 1.0, upper) - select(open_below, 0.0, lower);
        nats = -f32::ln(f32::max(mass, LEAST_MASS));
        if mass >= LEAST_MASS {
            slope = (select(open_below, 0.0, d_lower) - select(open_above, 0.0, d_upper)) / mass;
        }
    }
    (nats, slope * span)
}

/// The distribution function at a bin's edge, and its derivative by the log-variance.
#[cube]
fn edge(distance: f32, log_var: f32) -> (f32, f32) {
    let z = distance * f32::exp(-log_var / 2.0);
    // Some devices' tanh overflows far out, where it is ±1 anyway.
    let tanh = f32::tanh(f32::clamp((z + z * z * z * GELU_CUBIC) * ROOT_2_OVER_PI, -20.0, 20.0));
    let density = (1.0 - tanh * tanh) / 2.0 * ROOT_2_OVER_PI * (1.0 + 3.0 * z * z * GELU_CUBIC);
    ((1.0 + tanh) / 2.0, -density * z / 2.0)
}
