//! Each operation in Burn's tensor calls.

use std::f32::consts::LN_2;

use burn_autodiff::Autodiff;
use burn_tensor::Tensor;
use burn_tensor::activation::{gelu, sigmoid, softmax};
use burn_tensor::backend::Backend;
use burn_tensor::module::conv2d;
use burn_tensor::ops::ConvOptions;
use nwm_graph::*;

use crate::products::Products;

pub type Matrix<B> = Tensor<Autodiff<B>, 2>;

/// The part of an earlier result that `value` names.
pub fn window<B: Backend>(results: &[Option<Matrix<B>>], value: Value) -> Matrix<B> {
    let whole = results[value.node].clone().expect("a result is kept until its last use");
    if whole.dims() == value.shape() {
        return whole;
    }
    whole.slice([value.row..value.row + value.rows, value.col..value.col + value.cols])
}

pub fn apply<B: Backend>(op: &Op, products: Products, get: impl Fn(Value) -> Matrix<B>) -> Matrix<B> {
    match *op {
        Op::Input(_) | Op::Parameter { .. } => unreachable!("the network supplies these"),
        Op::Linear { x, weight, bias } => products.multiply(get(x), get(weight).transpose()) + get(bias),
        Op::Activate { x, activation: Activation::Silu } => get(x) * sigmoid(get(x)),
        Op::Activate { x, activation: Activation::GeluTanh } => get(x) * approximate_cdf(get(x)),
        Op::Activate { x, activation: Activation::Gelu } => gelu(get(x)),
        Op::Add { x, tile } => (runs(get(x), x.rows / tile.rows) + runs(get(tile), 1)).reshape(x.shape()),
        Op::Gate { x, gate, branch } => {
            get(x) + (runs(get(branch), gate.rows) * runs(get(gate), gate.rows)).reshape(x.shape())
        }
        Op::Join(ref parts) => Tensor::cat(parts.iter().map(|&part| get(part)).collect(), 1),
        Op::Norm(op) => norm(op.map(get)),
        Op::Attention(op) => attention(op.map(get), products),
        Op::Convolution { x, weight, bias, window } => {
            Tensor::from_inner(convolution(get(x).inner(), get(weight).inner(), get(bias).inner(), window))
        }
        Op::GroupNorm { x, scale, shift, grouping } => group_norm(get(x), grouping) * get(scale) + get(shift),
        Op::Loss(op) => loss(op.map(get)),
    }
}

/// `[count · n, cols]` as `[count, n, cols]`.
fn runs<B: Backend>(x: Tensor<B, 2>, count: usize) -> Tensor<B, 3> {
    let [rows, cols] = x.dims();
    x.reshape([count, rows / count, cols])
}

/// The tanh approximation of the normal distribution function.
fn approximate_cdf<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    let cube = x.clone() * x.clone() * x.clone();
    (((x + cube * GELU_CUBIC) * ROOT_2_OVER_PI).tanh() + 1.0) * 0.5
}

fn standardize_rows<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    let centred = x.clone() - x.mean_dim(1);
    centred.clone() / ((centred.clone() * centred).mean_dim(1) + NORM_EPSILON).sqrt()
}

fn norm<B: Backend>(Norm { x, pick, shift, scale, base, tokens }: Norm<Tensor<B, 2>>) -> Tensor<B, 2> {
    let (sources, samples) = (x.dims()[0] / tokens, scale.dims()[0]);
    let mut normal = runs(standardize_rows(x), sources);
    if let Some(pick) = pick {
        normal = normal.select(0, pick.reshape([samples]).int());
    }
    (normal * runs(scale + base, samples) + runs(shift, samples)).flatten(0, 1)
}

fn attention<B: Backend>(op: Attention<Tensor<B, 2>>, products: Products) -> Tensor<B, 2> {
    let Attention { queries, keys, values, extra, samples, heads } = op;
    let [rows, width] = queries.dims();
    let by_head = |x: Tensor<B, 2>, extra: Option<Tensor<B, 2>>| {
        let last = extra.map(|row| runs(row, 1).expand([samples, 1, width]));
        let tokens = Tensor::cat([runs(x, samples)].into_iter().chain(last).collect(), 1);
        let count = tokens.dims()[1];
        tokens.reshape([samples, count, heads, width / heads]).swap_dims(1, 2)
    };
    let (extra_key, extra_value) = extra.map(|[key, value]| (key, value)).unzip();
    let scores = products.multiply(by_head(queries, None), by_head(keys, extra_key).swap_dims(2, 3));
    let weights = softmax(scores / ((width / heads) as f32).sqrt(), 3);
    products.multiply(weights, by_head(values, extra_value)).swap_dims(1, 2).reshape([rows, width])
}

fn convolution<B: Backend>(x: Tensor<B, 2>, weight: Tensor<B, 2>, bias: Tensor<B, 2>, window: Window) -> Tensor<B, 2> {
    let ([pixels, channels], outputs, side) = (x.dims(), weight.dims()[0], window.input_side());
    let images = pixels / (side * side);
    let planes = x.reshape([images, side, side, channels]).permute([0, 3, 1, 2]);
    let (planes, stride, padding) = match window {
        Window::Same(_) => (planes, 1, 1),
        Window::Halve(_) => {
            let padded = Tensor::zeros([images, channels, side + 1, side + 1], &planes.device());
            (padded.slice_assign([0..images, 0..channels, 0..side, 0..side], planes), 2, 0)
        }
        Window::Double(_) => {
            let spread = planes.reshape([images * channels, side, 1, side, 1]);
            let doubled = spread.expand([images * channels, side, 2, side, 2]);
            (doubled.reshape([images, channels, 2 * side, 2 * side]), 1, 1)
        }
    };
    let filters = weight.reshape([outputs, 3, 3, channels]).permute([0, 3, 1, 2]);
    let options = ConvOptions::new([stride; 2], [padding; 2], [1; 2], 1);
    conv2d(planes, filters, None, options).permute([0, 2, 3, 1]).flatten::<2>(0, 2) + bias
}

fn group_norm<B: Backend>(x: Tensor<B, 2>, Grouping { images, groups }: Grouping) -> Tensor<B, 2> {
    let [rows, channels] = x.dims();
    let planes = runs(x, images).swap_dims(1, 2);
    let normal = standardize_rows(planes.reshape([images * groups, rows / images * channels / groups]));
    normal.reshape([images, channels, rows / images]).swap_dims(1, 2).reshape([rows, channels])
}

fn loss<B: Backend>(Loss { prediction, target, clean, terms, channels }: Loss<Tensor<B, 2>>) -> Tensor<B, 2> {
    let samples = terms.dims()[0];
    let size = target.shape().num_elements() / samples;
    let pixels = prediction.reshape([samples * size / channels, 2 * channels]);
    let [estimate, logit] = [0, channels].map(|at| pixels.clone().narrow(1, at, channels).reshape([samples, size]));
    let terms = LossTerms::from_columns(|column| terms.clone().narrow(1, column, 1));
    let (error, clean) = (estimate - target.reshape([samples, size]), clean.reshape([samples, size]));

    let gap = error.clone().detach() * terms.gap;
    let ratio = (logit + 1.0) * 0.5 * (terms.log_var_low.clone() - terms.log_var_high);
    let log_var = ratio.clone().neg() + terms.log_var_low;
    let divergence = (ratio.clone().exp() - ratio - 1.0 + gap.clone() * gap.clone() / log_var.clone().exp()) * 0.5;
    let edge = |offset: f32| approximate_cdf((gap.clone() + offset) * (log_var.clone() * -0.5).exp());
    let upper = edge(BIN_RADIUS).mask_fill(clean.clone().greater_elem(OPEN_BIN), 1.0);
    let lower = edge(-BIN_RADIUS).mask_fill(clean.lower_elem(-OPEN_BIN), 0.0);
    let surprise = (upper - lower).clamp_min(LEAST_MASS).log().neg();

    let squared = (error.clone() * error).mean_dim(1);
    let bound = (divergence * terms.divergence + surprise * terms.likelihood).mean_dim(1) / LN_2;
    Tensor::cat(vec![squared.clone(), bound.clone(), (squared + bound) * terms.weight], 1)
}
