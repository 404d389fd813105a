//! Elementwise formulas.

use std::f32::consts::FRAC_1_SQRT_2;

use cubecl::prelude::*;
use nwm_graph::{Activation, GELU_CUBIC, ROOT_2_OVER_PI};

use super::matrix::Matrix;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    Copy,
    Activate(Activation),
    /// `x` times the slope at `a`.
    Slope(Activation),
    /// `x + a`, with `a` repeated down the rows.
    Add,
    /// `a + b * x`. A row of `b` serves a run of rows.
    Gate,
    /// `a * x + b`, and then an activation. A row of `a` and `b` serves a run of rows.
    Affine(Option<Activation>),
}

impl Formula {
    fn activation(self) -> Option<Activation> {
        match self {
            Formula::Activate(activation) => Some(activation),
            Formula::Affine(activation) => activation,
            _ => None,
        }
    }

    fn slope(self) -> Option<Activation> {
        if let Formula::Slope(activation) = self { Some(activation) } else { None }
    }
}

#[cube]
pub fn map(x: &Matrix, a: &Matrix, b: &Matrix, out: &mut Matrix, #[comptime] formula: Formula, #[comptime] add: bool) {
    let at = out.spot();
    if at.row < comptime![out.shape.rows] {
        let run = at.row / comptime![(x.shape.rows / b.shape.rows).max(1)];
        let mut values = x.read(at.row, at.col);
        if comptime![formula == Formula::Add] {
            let tile = a.read(at.row % comptime![a.shape.rows], at.col);
            #[unroll]
            for i in 0..out.line {
                values[i] += tile[i];
            }
        } else if comptime![formula == Formula::Gate] {
            multiply_add(&mut values, &b.read(run, at.col), &a.read(at.row, at.col), out.line);
        } else if comptime![matches!(formula, Formula::Affine(_))] {
            multiply_add(&mut values, &a.read(run, at.col), &b.read(run, at.col), out.line);
        } else if comptime![formula.slope().is_some()] {
            let before = a.read(at.row, at.col);
            #[unroll]
            for i in 0..out.line {
                values[i] *= slope(before[i], comptime![formula.slope()]);
            }
        }
        if comptime![formula.activation().is_some()] {
            #[unroll]
            for i in 0..out.line {
                let (gate, _derivative) = gate(values[i], comptime![formula.activation()]);
                values[i] *= gate;
            }
        }
        out.store(at.row, at.col, &mut values, add);
    }
}

#[cube]
fn multiply_add(values: &mut Array<f32>, factor: &Array<f32>, term: &Array<f32>, #[comptime] line: usize) {
    #[unroll]
    for i in 0..line {
        values[i] = values[i] * factor[i] + term[i];
    }
}

#[cube]
pub fn slope(x: f32, #[comptime] activation: Option<Activation>) -> f32 {
    let (gate, derivative) = gate(x, activation);
    gate + x * derivative
}

/// Every activation is `x · gate(x)`. This gives the gate and its derivative.
#[cube]
fn gate(x: f32, #[comptime] activation: Option<Activation>) -> (f32, f32) {
    if comptime![activation == Some(Activation::Gelu)] {
        (0.5 + 0.5 * Erf::erf(x * FRAC_1_SQRT_2), f32::exp(-0.5 * x * x) * comptime![0.5 * ROOT_2_OVER_PI])
    } else if comptime![activation == Some(Activation::GeluTanh)] {
        let gate = sigmoid(x * (1.0 + x * x * GELU_CUBIC) * comptime![2.0 * ROOT_2_OVER_PI]);
        (gate, gate * (1.0 - gate) * (1.0 + x * x * comptime![3.0 * GELU_CUBIC]) * comptime![2.0 * ROOT_2_OVER_PI])
    } else {
        let gate = sigmoid(x);
        (gate, gate * (1.0 - gate))
    }
}

/// Exact division would take longer than memory does.
#[cube(fast_math = FastMath::all())]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + f32::exp(-x))
}
