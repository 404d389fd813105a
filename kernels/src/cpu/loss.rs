//! The denoising loss and its gradient, in one pass.

use std::f32::consts::LN_2;

use nwm_graph::{BIN_RADIUS, GELU_CUBIC, LEAST_MASS, Loss, LossTerms, OPEN_BIN, ROOT_2_OVER_PI};

use super::matrix::Matrix;
use super::tasks::for_each;

pub fn loss(Loss { prediction, target, clean, terms, channels }: Loss<Matrix>, out: Matrix, gradient: Option<Matrix>) {
    let rows = target.rows / terms.rows;
    let count = (rows * target.cols) as f32;
    for_each(terms.rows, |sample| {
        let terms = LossTerms::from_columns(|column| terms.row(sample)[column]);
        let share = terms.weight / count;
        let (mut squares, mut nats, mut d_row) = (0.0, 0.0, vec![0.0; prediction.cols]);
        for row in sample * rows..(sample + 1) * rows {
            let prediction = prediction.row(row);
            for (col, (target, &clean)) in target.row(row).iter().zip(clean.row(row)).enumerate() {
                let at = col + col / channels * channels;
                let error = prediction[at] - target;
                let [bound, d_logit] = bound(&terms, error, prediction[at + channels], clean);
                squares += f64::from(error * error);
                nats += f64::from(bound);
                (d_row[at], d_row[at + channels]) = (2.0 * error * share, d_logit * share / LN_2);
            }
            if let Some(gradient) = gradient {
                gradient.write(row, 0, &d_row);
            }
        }
        let (squared, bits) = (squares as f32 / count, nats as f32 / count / LN_2);
        out.write(sample, 0, &[squared, bits, terms.weight * (squared + bits)]);
    });
}

/// One element's variational bound in nats, and its derivative by the logit.
fn bound(terms: &LossTerms, error: f32, logit: f32, clean: f32) -> [f32; 2] {
    let span = (terms.log_var_high - terms.log_var_low) / 2.0;
    let (gap, ratio) = (terms.gap * error, -(logit + 1.0) * span);
    let log_var = terms.log_var_low - ratio;
    if terms.divergence != 0.0 {
        let (excess, distance) = (ratio.exp() - 1.0, gap * gap / log_var.exp());
        return [(excess - ratio + distance) / 2.0, -(excess + distance) / 2.0 * span];
    }
    if terms.likelihood == 0.0 {
        return [0.0; 2];
    }
    // The distribution function at a bin's edge, and its derivative by the log-variance.
    let edge = |offset: f32| {
        let z = (gap + offset) * (-log_var / 2.0).exp();
        let tanh = (ROOT_2_OVER_PI * (z + GELU_CUBIC * z * z * z)).tanh();
        let density = (1.0 - tanh * tanh) / 2.0 * ROOT_2_OVER_PI * (1.0 + 3.0 * GELU_CUBIC * z * z);
        [(1.0 + tanh) / 2.0, -density * z / 2.0]
    };
    let [upper, d_upper] = if clean > OPEN_BIN { [1.0, 0.0] } else { edge(BIN_RADIUS) };
    let [lower, d_lower] = if clean < -OPEN_BIN { [0.0, 0.0] } else { edge(-BIN_RADIUS) };
    match upper - lower {
        mass if mass < LEAST_MASS => [-LEAST_MASS.ln(), 0.0],
        mass => [-mass.ln(), (d_lower - d_upper) / mass * span],
    }
}
