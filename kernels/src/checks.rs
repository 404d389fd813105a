//! Each operation alone, on awkward sizes, against the plain engine on the CPU.

use anyhow::Result;
use nwm_graph::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Engine;

/// ‖found − expected‖ / ‖expected‖.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let gap: f64 = found.iter().zip(expected).map(|(&a, &b)| f64::from(a - b).powi(2)).sum();
    let size: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    if gap == 0.0 { 0.0 } else { (gap / size).sqrt().abs() }
}

/// The largest error of any one parameter. NaN is the largest of all.
pub fn worst_error(found: &Weights, expected: &Weights) -> f64 {
    let each = expected.layout().parameters().iter().map(|it| relative_error(found.get(it), expected.get(it)));
    each.max_by(f64::total_cmp).unwrap_or(0.0)
}

/// Records a case, and makes up its inputs.
struct Bench<'a> {
    g: &'a mut Recorder,
    inputs: Vec<Vec<f32>>,
    parameters: usize,
    rng: ChaCha8Rng,
}

impl Bench<'_> {
    fn given(&mut self, rows: usize, values: Vec<f32>) -> Value {
        let cols = values.len() / rows;
        self.inputs.push(values);
        self.g.input(rows, cols)
    }

    fn input(&mut self, rows: usize, cols: usize) -> Value {
        let values = (0..rows * cols).map(|_| self.rng.random_range(-2.0..2.0)).collect();
        self.given(rows, values)
    }

    fn parameter(&mut self, rows: usize, cols: usize) -> Value {
        self.parameters += 1;
        self.g.weight(&self.parameters.to_string(), &[rows, cols])
    }

    fn dense(&mut self, x: Value, cols: usize) -> Value {
        let (weight, bias) = (self.parameter(cols, x.cols), self.parameter(1, cols));
        self.g.linear(x, weight, bias)
    }

    /// A matrix whose gradient shows in those of parameters.
    fn operand(&mut self, rows: usize, cols: usize) -> Value {
        let x = self.input(rows, 13);
        self.dense(x, cols)
    }

    /// With both kinds of bound, where there are samples enough.
    fn loss(&mut self, x: Value) -> Value {
        let samples = if x.rows.is_multiple_of(3) { 3 } else { 1 };
        let terms = (0..samples).flat_map(|sample| {
            let [divergence, likelihood] = [0, 1].map(|kind| f32::from(sample == kind));
            let gap = if sample == 1 { 0.002 } else { 0.005 };
            LossTerms { weight: 0.7, gap, log_var_low: -9.0, log_var_high: -8.8, divergence, likelihood }.to_row()
        });
        let (prediction, target, clean) = (self.dense(x, 12), self.input(x.rows, 6), self.input(x.rows, 6));
        let terms = self.given(samples, terms.collect());
        self.g.loss(Loss { prediction, target, clean, terms, channels: 3 })
    }

    fn attention(&mut self, [samples, heads, size, queries, keys]: [usize; 5], extra: bool, gain: f32) -> Value {
        let width = heads * size;
        let queries = self.input(samples * queries, 13);
        self.inputs.last_mut().into_iter().flatten().for_each(|value| *value *= gain);
        let queries = self.dense(queries, width);
        // A bias shifts all of a query's scores alike, and so has no gradient. The values lend it one.
        let [keys, values] = self.operand(samples * keys, 2 * width).chunks();
        let extra = extra.then(|| [self.parameter(1, width), self.parameter(1, width)]);
        self.g.attention(Attention { queries, keys, values, extra, samples, heads })
    }
}

type Record = Box<dyn Fn(&mut Bench) -> Value>;

pub struct Check {
    pub name: String,
    record: Record,
    pub trains: bool,
}

/// Sizes sit on either side of the vectors', tiles' and blocks' edges.
pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name: String, trains, record: Record| checks.push(Check { name, record, trains });
    for sizes @ [rows, depth, cols] in
        [[1, 1, 1], [7, 33, 17], [66, 64, 80], [9, 1301, 530], [905, 50, 401], [8200, 8, 8]]
    {
        add(
            format!("linear {sizes:?}"),
            true,
            Box::new(move |b| {
                let x = b.operand(rows, depth);
                b.dense(x, cols)
            }),
        );
    }
    for activation in [Activation::Silu, Activation::GeluTanh, Activation::Gelu] {
        add(
            format!("{activation:?}"),
            true,
            Box::new(move |b| {
                let x = b.operand(21, 77);
                b.g.activate(x, activation)
            }),
        );
    }
    for sizes @ [samples, tokens, width] in [[2, 3, 6], [3, 37, 72], [3, 70, 1160]] {
        add(
            format!("add and join {sizes:?}"),
            true,
            Box::new(move |b| {
                let parts = [b.operand(samples * tokens, 3), b.operand(samples * tokens, width - 3)];
                let (x, tile) = (b.g.join(&parts), b.parameter(tokens, width));
                b.g.add(x, tile)
            }),
        );
        add(
            format!("gate {sizes:?}"),
            true,
            Box::new(move |b| {
                let [x, gate, branch] =
                    [samples * tokens, samples, samples * tokens].map(|rows| b.operand(rows, width));
                b.g.gate(x, gate, branch)
            }),
        );
        add(
            format!("styled norm {sizes:?}"),
            true,
            Box::new(move |b| {
                let (x, [shift, scale]) = (b.operand(samples * tokens, width), b.operand(samples, 2 * width).chunks());
                b.g.styled_norm(x, shift, scale)
            }),
        );
        add(
            format!("gate and norm {sizes:?}"),
            true,
            Box::new(move |b| {
                let [x, gate, shift, scale, branch] =
                    [tokens, 1, 1, 1, tokens].map(|rows| b.operand(samples * rows, width));
                let x = b.g.gate(x, gate, branch);
                let normed = b.g.styled_norm(x, shift, scale);
                b.g.add(x, normed)
            }),
        );
        add(
            format!("shared norm {sizes:?}"),
            true,
            Box::new(move |b| {
                // Nothing reads the second of the three sources.
                let pick = Some(b.given(4, vec![2.0, 0.0, 2.0, 2.0]));
                let (x, [shift, scale]) = (b.operand(3 * tokens, width), b.operand(4, 2 * width).chunks());
                b.g.norm(Norm { x, pick, shift, scale, base: 0.0, tokens })
            }),
        );
    }
    for (sizes, extra) in [([2, 2, 5, 7, 9], true), ([3, 2, 72, 17, 64], true), ([1, 2, 16, 290, 131], false)] {
        add(format!("attention {sizes:?}"), true, Box::new(move |b| b.attention(sizes, extra, 1.0)));
    }
    // Large queries make the highest score keep rising.
    for (sizes, extra, gain) in [
        ([2, 3, 72, 196, 784], true, 1.0),
        ([2, 1, 64, 70, 192], true, 3.0),
        ([1, 2, 128, 33, 97], false, 1.0),
        ([5, 2, 8, 1, 3], false, 1.0),
    ] {
        let Check { name, trains, record } = Check::attention(sizes, extra, gain);
        add(name, trains, record);
    }
    for (window, channels, outputs) in
        [(Window::Same(9), 3, 70), (Window::Halve(22), 40, 8), (Window::Double(7), 16, 3)]
    {
        add(
            format!("convolution {window:?}"),
            false,
            Box::new(move |b| {
                let x = b.input(2 * window.input_side().pow(2), channels);
                let (weight, bias) = (b.parameter(outputs, 9 * channels), b.parameter(1, outputs));
                b.g.convolution(x, weight, bias, window)
            }),
        );
    }
    for sizes @ [images, pixels, groups, channels] in [[1, 3, 1, 5], [3, 700, 8, 48]] {
        add(
            format!("group norm {sizes:?}"),
            false,
            Box::new(move |b| {
                let (x, scale, shift) =
                    (b.operand(images * pixels, channels), b.parameter(1, channels), b.parameter(1, channels));
                b.g.group_norm(x, scale, shift, Grouping { images, groups })
            }),
        );
    }
    checks
}

impl Check {
    /// `sizes` are the samples, the heads, their size, the queries and the keys. A product after it has the result
    /// rounded, as in a model.
    pub fn attention(sizes: [usize; 5], extra: bool, gain: f32) -> Check {
        let record = move |b: &mut Bench| {
            let x = b.attention(sizes, extra, gain);
            b.dense(x, 8)
        };
        Check { name: format!("attention and linear {sizes:?}"), record: Box::new(record), trains: true }
    }

    /// With its inputs.
    pub fn record(&self, with_loss: bool) -> (Graph, Vec<Vec<f32>>) {
        let mut inputs = Vec::new();
        let graph = Graph::record(|g| {
            let mut bench = Bench { g, inputs: Vec::new(), parameters: 0, rng: ChaCha8Rng::seed_from_u64(0) };
            let result = (self.record)(&mut bench);
            let output = if with_loss { bench.loss(result) } else { result };
            inputs = bench.inputs;
            output
        });
        (graph, inputs)
    }

    /// The operation's result, and the gradients of two passes added up.
    fn outcome(&self, engine: Engine) -> Result<(Vec<f32>, Weights)> {
        let ((forward, forward_inputs), (training, inputs)) = (self.record(false), self.record(self.trains));
        let mut network = engine.load(Weights::build(&Layout::of(&training), |parameter, values| {
            let mut rng = ChaCha8Rng::seed_from_u64(parameter.range.start as u64);
            let limit = if parameter.shape[0] == 1 { 1.0 } else { (2.0 / parameter.shape[1] as f32).sqrt() };
            values.fill_with(|| rng.random_range(-limit..limit));
            Ok(())
        })?)?;
        let result = network.forward(&forward, &Vec::from_iter(forward_inputs.iter().map(Vec::as_slice)))?;
        for _ in 0..2 * usize::from(self.trains) {
            network.accumulate(&training, &Vec::from_iter(inputs.iter().map(Vec::as_slice)), false)?;
        }
        Ok((result, network.read(Buffer::Gradients)?))
    }

    /// The relative errors of the result and of the worst gradient.
    pub fn errors(&self, engine: Engine) -> Result<[f64; 2]> {
        let (found, expected) = (self.outcome(engine)?, self.outcome(Engine::PLAIN)?);
        Ok([relative_error(&found.0, &expected.0), worst_error(&found.1, &expected.1)])
    }
}
