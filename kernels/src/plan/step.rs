//! The kernel calls that a plan is made of.

use std::cell::RefCell;

use nwm_graph::{Activation, Attention, Grouping, Loss, Norm, Value, Window};

use crate::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Scratch(usize),
    Weights,
    /// The bf16 copy of the weights.
    RoundedWeights,
    Gradients,
}

/// A row-major matrix in a buffer. `offset` and `stride` count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub place: Place,
    pub precision: Precision,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl View {
    pub fn part(self, Value { row, rows, col, cols, .. }: Value) -> View {
        View { offset: self.offset + row * self.stride + col, rows, cols, ..self }
    }
}

/// Where a kernel's result goes, and whether it is added to what is there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target<T = View> {
    pub to: T,
    pub add: bool,
}

impl<T> Target<T> {
    pub fn set(to: T) -> Self {
        Self { to, add: false }
    }

    fn map<U>(self, f: impl Fn(T) -> U) -> Target<U> {
        Target { to: f(self.to), add: self.add }
    }
}

/// A function of each element `v` of a result.
#[derive(Clone, Copy, Debug)]
pub enum Map<T = View> {
    Activate(Activation),
    /// `v` times the activation's slope at `at`.
    Slope {
        activation: Activation,
        at: T,
    },
    /// `v + tile`.
    Add {
        tile: T,
    },
    /// `x + gate * v`.
    Gate {
        x: T,
        gate: T,
    },
}

/// What a kernel does with its result while that is still in cache.
#[derive(Clone, Copy, Debug)]
pub struct Finish<T = View> {
    /// Receives the result as it is before the map.
    pub keep: Option<T>,
    pub map: Option<Map<T>>,
    pub out: Target<T>,
}

impl<T> Finish<T> {
    pub fn store(out: Target<T>) -> Self {
        Self { keep: None, map: None, out }
    }

    fn map<U>(self, f: impl Fn(T) -> U) -> Finish<U> {
        let map = self.map.map(|map| match map {
            Map::Activate(activation) => Map::Activate(activation),
            Map::Slope { activation, at } => Map::Slope { activation, at: f(at) },
            Map::Add { tile } => Map::Add { tile: f(tile) },
            Map::Gate { x, gate } => Map::Gate { x: f(x), gate: f(gate) },
        });
        Finish { keep: self.keep.map(&f), map, out: self.out.map(f) }
    }
}

/// A factor of a product, as stored or transposed.
#[derive(Clone, Copy, Debug)]
pub struct Factor<T = View> {
    pub stored: T,
    pub transposed: bool,
}

impl<T> Factor<T> {
    pub fn plain(stored: T) -> Self {
        Self { stored, transposed: false }
    }

    pub fn transposed(stored: T) -> Self {
        Self { stored, transposed: true }
    }

    fn map<U>(self, f: impl Fn(T) -> U) -> Factor<U> {
        Factor { stored: f(self.stored), transposed: self.transposed }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Attended<T = View> {
    pub op: Attention<T>,
    pub out: T,
    /// `[samples·heads, queries]`: log₂ of each softmax's divisor, from which the backward pass rebuilds it.
    pub log_sums: T,
}

impl<T: Copy> Attended<T> {
    fn map<U>(self, f: impl Fn(T) -> U) -> Attended<U> {
        Attended { op: self.op.map(&f), out: f(self.out), log_sums: f(self.log_sums) }
    }
}

/// No step writes memory that it also reads, except through a [`Target`] that adds.
#[derive(Clone, Copy, Debug)]
pub enum Step<T = View> {
    /// `left · rightᵀ + bias`.
    Product {
        left: Factor<T>,
        right: Factor<T>,
        bias: Option<T>,
        finish: Finish<T>,
    },
    Convolution {
        x: T,
        weight: T,
        bias: T,
        window: Window,
        finish: Finish<T>,
    },
    GroupNorm {
        x: T,
        scale: T,
        shift: T,
        grouping: Grouping,
        finish: Finish<T>,
    },
    Map {
        x: T,
        finish: Finish<T>,
    },
    /// Adds up the tiles of `x` that are shaped like `out`.
    Sum {
        x: T,
        out: Target<T>,
    },
    GateBackward {
        d_out: T,
        gate: T,
        branch: T,
        d_gate: Target<T>,
        d_branch: Target<T>,
    },
    Norm {
        op: Norm<T>,
        out: T,
    },
    NormBackward {
        op: Norm<T>,
        d_out: T,
        d_x: Target<T>,
        d_shift: Target<T>,
        d_scale: Target<T>,
    },
    Attention(Attended<T>),
    /// `d_extra` is `[samples, 2·width]`: each sample's gradients of the extra key and value.
    AttentionBackward {
        forward: Attended<T>,
        d_out: T,
        d_qkv: [T; 3],
        d_extra: Option<T>,
    },
    Loss {
        op: Loss<T>,
        out: T,
        d_prediction: Option<T>,
    },
}

impl Step {
    pub fn name(&self) -> &'static str {
        match self {
            Step::Product { left, .. } if left.transposed => "weight gradient",
            Step::Product { right, .. } if right.transposed => "input gradient",
            Step::Product { .. } => "linear",
            Step::Convolution { .. } => "convolution",
            Step::GroupNorm { .. } => "group norm",
            Step::Map { .. } => "elementwise",
            Step::Sum { .. } => "bias gradient",
            Step::GateBackward { .. } => "gate backward",
            Step::Norm { .. } => "norm",
            Step::NormBackward { .. } => "norm backward",
            Step::Attention(_) => "attention",
            Step::AttentionBackward { .. } => "attention backward",
            Step::Loss { .. } => "loss",
        }
    }

    /// The same step over a device's own handles.
    pub fn map<U>(self, f: impl Fn(View) -> U) -> Step<U> {
        let f = &f;
        match self {
            Step::Product { left, right, bias, finish } => {
                Step::Product { left: left.map(f), right: right.map(f), bias: bias.map(f), finish: finish.map(f) }
            }
            Step::Convolution { x, weight, bias, window, finish } => {
                Step::Convolution { x: f(x), weight: f(weight), bias: f(bias), window, finish: finish.map(f) }
            }
            Step::GroupNorm { x, scale, shift, grouping, finish } => {
                Step::GroupNorm { x: f(x), scale: f(scale), shift: f(shift), grouping, finish: finish.map(f) }
            }
            Step::Map { x, finish } => Step::Map { x: f(x), finish: finish.map(f) },
            Step::Sum { x, out } => Step::Sum { x: f(x), out: out.map(f) },
            Step::GateBackward { d_out, gate, branch, d_gate, d_branch } => {
                let (d_gate, d_branch) = (d_gate.map(f), d_branch.map(f));
                Step::GateBackward { d_out: f(d_out), gate: f(gate), branch: f(branch), d_gate, d_branch }
            }
            Step::Norm { op, out } => Step::Norm { op: op.map(f), out: f(out) },
            Step::NormBackward { op, d_out, d_x, d_shift, d_scale } => {
                let [d_x, d_shift, d_scale] = [d_x, d_shift, d_scale].map(|target| target.map(f));
                Step::NormBackward { op: op.map(f), d_out: f(d_out), d_x, d_shift, d_scale }
            }
            Step::Attention(attended) => Step::Attention(attended.map(f)),
            Step::AttentionBackward { forward, d_out, d_qkv, d_extra } => {
                let (d_qkv, d_extra) = (d_qkv.map(f), d_extra.map(f));
                Step::AttentionBackward { forward: forward.map(f), d_out: f(d_out), d_qkv, d_extra }
            }
            Step::Loss { op, out, d_prediction } => {
                Step::Loss { op: op.map(f), out: f(out), d_prediction: d_prediction.map(f) }
            }
        }
    }

    /// Everything that the step reads or writes.
    pub fn views(&self) -> Vec<View> {
        let views = RefCell::new(Vec::new());
        self.map(|view| views.borrow_mut().push(view));
        views.into_inner()
    }
}
