//! What each operation computes. The structs are generic so that an engine can restate them over its own buffers.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Value;

pub const NORM_EPSILON: f32 = 1e-6;

/// The tanh approximation of the normal distribution function is `(1 + tanh(√(2/π) · (x + cubic · x³))) / 2`.
pub const ROOT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
pub const GELU_CUBIC: f32 = 0.044715;

/// The loss scores a clean value by the mass within this distance of it, and counts at least the least mass.
pub const BIN_RADIUS: f32 = 1.0 / 255.0;
pub const LEAST_MASS: f32 = 1e-12;
/// Values beyond plus or minus this have open-ended bins.
pub const OPEN_BIN: f32 = 0.999;

#[derive(Clone, Debug)]
pub enum Op {
    /// The caller's n-th input.
    Input(usize),
    Parameter {
        name: String,
        shape: Vec<usize>,
    },
    /// `x · weightᵀ + bias`.
    Linear {
        x: Value,
        weight: Value,
        bias: Value,
    },
    Activate {
        x: Value,
        activation: Activation,
    },
    /// `x + tile`, with `tile` repeated down the rows.
    Add {
        x: Value,
        tile: Value,
    },
    /// `x + gate * branch`. Each row of `gate` serves an equal run of rows.
    Gate {
        x: Value,
        gate: Value,
        branch: Value,
    },
    /// Matrices side by side.
    Join(Vec<Value>),
    Norm(Norm<Value>),
    Attention(Attention<Value>),
    /// A 3×3 convolution of channels-last images `[pixels, in]` with `weight` `[out, 3·3·in]`. Forward only.
    Convolution {
        x: Value,
        weight: Value,
        bias: Value,
        window: Window,
    },
    /// Forward only.
    GroupNorm {
        x: Value,
        scale: Value,
        shift: Value,
        grouping: Grouping,
    },
    Loss(Loss<Value>),
}

impl Op {
    pub fn operands(&self) -> Vec<Value> {
        match *self {
            Op::Input(_) | Op::Parameter { .. } => vec![],
            Op::Linear { x, weight, bias } | Op::Convolution { x, weight, bias, .. } => vec![x, weight, bias],
            Op::Activate { x, .. } => vec![x],
            Op::Add { x, tile } => vec![x, tile],
            Op::Gate { x, gate, branch } => vec![x, gate, branch],
            Op::Join(ref parts) => parts.clone(),
            Op::Norm(norm) => norm.operands(),
            Op::Attention(attention) => attention.operands(),
            Op::GroupNorm { x, scale, shift, .. } => vec![x, scale, shift],
            Op::Loss(loss) => loss.operands(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
    GeluTanh,
    /// The exact GELU.
    Gelu,
}

/// Layer norm of each row, times `base + scale`, plus `shift`. Each row of `scale` and `shift` styles one sample.
#[derive(Clone, Copy, Debug)]
pub struct Norm<T> {
    pub x: T,
    /// `[samples, 1]`: which run of `tokens` rows of `x` each sample reads. Without it, sample n reads run n.
    pub pick: Option<T>,
    pub shift: T,
    pub scale: T,
    pub base: f32,
    pub tokens: usize,
}

impl<T: Copy> Norm<T> {
    pub fn operands(&self) -> Vec<T> {
        [self.x, self.shift, self.scale].into_iter().chain(self.pick).collect()
    }

    pub fn map<U>(self, f: impl Fn(T) -> U) -> Norm<U> {
        let Self { x, pick, shift, scale, base, tokens } = self;
        Norm { x: f(x), pick: pick.map(&f), shift: f(shift), scale: f(scale), base, tokens }
    }
}

/// Softmax attention within each sample and head. Rows are tokens; heads lie side by side.
#[derive(Clone, Copy, Debug)]
pub struct Attention<T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
    /// One more key and value, each `[1, width]`, that follow those of every sample.
    pub extra: Option<[T; 2]>,
    pub samples: usize,
    pub heads: usize,
}

impl<T: Copy> Attention<T> {
    pub fn operands(&self) -> Vec<T> {
        [self.queries, self.keys, self.values].into_iter().chain(self.extra.into_iter().flatten()).collect()
    }

    pub fn map<U>(self, f: impl Fn(T) -> U) -> Attention<U> {
        let Self { queries, keys, values, extra, samples, heads } = self;
        let extra = extra.map(|pair| pair.map(&f));
        Attention { queries: f(queries), keys: f(keys), values: f(values), extra, samples, heads }
    }
}

/// How a 3×3 convolution moves over square images whose side is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Window {
    /// Zeros all round.
    Same(usize),
    /// Stride 2, with zeros to the right and below.
    Halve(usize),
    /// Nearest-neighbour doubling, then as `Same`.
    Double(usize),
}

impl Window {
    pub fn input_side(self) -> usize {
        let (Window::Same(side) | Window::Halve(side) | Window::Double(side)) = self;
        side
    }

    pub fn output_side(self) -> usize {
        match self {
            Window::Same(side) => side,
            Window::Halve(side) => side / 2,
            Window::Double(side) => side * 2,
        }
    }
}

/// Group norm is taken over each image's pixels and each group's channels.
#[derive(Clone, Copy, Debug)]
pub struct Grouping {
    pub images: usize,
    pub groups: usize,
}

/// The loss of a denoiser with a learned variance. Its result is `[samples, 3]`: the mean squared error, the
/// variational bound in bits, and their sum times the sample's weight. Training minimises the total of the last.
#[derive(Clone, Copy, Debug)]
pub struct Loss<T> {
    /// Runs of `channels` estimates, each followed by as many variance logits.
    pub prediction: T,
    pub target: T,
    /// Shaped like `target`.
    pub clean: T,
    /// A row of [`LossTerms`] for each sample.
    pub terms: T,
    pub channels: usize,
}

impl<T: Copy> Loss<T> {
    pub fn operands(&self) -> Vec<T> {
        vec![self.prediction, self.target, self.clean, self.terms]
    }

    pub fn map<U>(self, f: impl Fn(T) -> U) -> Loss<U> {
        let Self { prediction, target, clean, terms, channels } = self;
        Loss { prediction: f(prediction), target: f(target), clean: f(clean), terms: f(terms), channels }
    }
}

/// One sample's constants. The bound trains the logits alone: it treats the estimates as given.
#[derive(Clone, Copy, Debug, Default)]
pub struct LossTerms<T = f32> {
    pub weight: T,
    /// Turns an estimate's error into the error of the reverse step's mean.
    pub gap: T,
    /// The log-variances that logits of −1 and 1 stand for.
    pub log_var_low: T,
    pub log_var_high: T,
    /// 1 where the bound is the divergence from a Gaussian of the low variance, else 0.
    pub divergence: T,
    /// 1 where the bound is the likelihood of the clean value's bin, else 0.
    pub likelihood: T,
}

impl LossTerms {
    pub const COLUMNS: usize = 6;
}

impl<T> LossTerms<T> {
    pub fn to_row(self) -> [T; LossTerms::COLUMNS] {
        [self.weight, self.gap, self.log_var_low, self.log_var_high, self.divergence, self.likelihood]
    }

    pub fn from_columns(column: impl FnMut(usize) -> T) -> Self {
        let [weight, gap, log_var_low, log_var_high, divergence, likelihood] = std::array::from_fn(column);
        Self { weight, gap, log_var_low, log_var_high, divergence, likelihood }
    }
}
