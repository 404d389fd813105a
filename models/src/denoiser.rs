//! A CDiT on an engine: turns latents and moves into the graph's inputs, and its output back into latents.

use std::iter::repeat_n;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use nwm_kernels::{Engine, Graph, Loss, LossTerms, Network, Recorder, Value, Weights};
use wide::f32x8;

use crate::cdit::{BatchShape, Cdit, SCALAR_FEATURES};
use crate::layers::{Graphs, Patches};
use crate::objective::Example;
use crate::sampler::{Estimate, Sampler};

/// A move in the model's units: forward, left, turn and time offset.
pub type Move = [f32; 4];

/// What a batch's predictions are conditioned on.
#[derive(Clone, Default)]
pub struct Conditions {
    /// `[observations, context, side, side, channels]`
    pub contexts: Vec<f32>,
    /// For each sample, its observation and its move.
    pub samples: Vec<(usize, Move)>,
    /// The observations of which only the time offset is known, and not the motion.
    pub without_actions: Vec<usize>,
}

/// A graph's inputs. Making them needs no engine, so a loader's threads can.
pub struct Batch {
    shape: BatchShape,
    inputs: Vec<Vec<f32>>,
}

impl Batch {
    fn for_prediction(model: &Cdit, conditions: &Conditions, noisy: &[&[f32]], levels: &[f32]) -> Batch {
        let Conditions { contexts, samples, without_actions } = conditions;
        let observations = contexts.len() / (model.context * model.latent_len());
        let observation = samples.iter().map(|&(observation, _)| observation as f32).collect();
        let scalars = samples.iter().zip(levels);
        let scalars =
            scalars.flat_map(|(&(_, [forward, left, turn, time]), &level)| [level, time, forward, left, turn]);
        let (patches, mut has_action) = (patches(model, model.channels), Vec::new());
        for (observation, _) in samples {
            has_action.extend(repeat_n(f32::from(!without_actions.contains(observation)), model.architecture.width));
        }
        Batch {
            shape: BatchShape { observations, samples: samples.len() },
            inputs: vec![
                patches.planar(noisy),
                patches.planar(&[contexts]),
                observation,
                features(scalars),
                has_action,
            ],
        }
    }

    pub fn for_training(model: &Cdit, conditions: &Conditions, examples: &[Example]) -> Batch {
        let each = |part: fn(&Example) -> &[f32]| Vec::from_iter(examples.iter().map(part));
        let levels: Vec<f32> = examples.iter().map(|example| example.level).collect();
        let mut batch = Batch::for_prediction(model, conditions, &each(|example| &example.noisy), &levels);
        let answers = [each(|example| &example.target), each(|example| &example.clean)];
        batch.inputs.extend(answers.map(|latents| patches(model, model.channels).interleaved(&latents)));
        batch.inputs.push(examples.iter().flat_map(|example| example.terms.to_row()).collect());
        batch
    }

    fn inputs(&self) -> Vec<&[f32]> {
        self.inputs.iter().map(Vec::as_slice).collect()
    }
}

fn patches(model: &Cdit, channels: usize) -> Patches {
    Patches { side: model.side, patch: model.architecture.patch, channels }
}

fn features(scalars: impl Iterator<Item = f32>) -> Vec<f32> {
    const COUNT: usize = SCALAR_FEATURES / 2;
    static RATES: LazyLock<[f32; COUNT]> =
        LazyLock::new(|| std::array::from_fn(|i| (i as f32 * (-1e4f64.ln() / COUNT as f64) as f32).exp()));
    let mut features = Vec::new();
    for scalar in scalars {
        let waves: [_; COUNT / 8] =
            std::array::from_fn(|i| (f32x8::from_array(RATES.as_chunks().0[i]) * scalar).sin_cos());
        features.extend_from_slice(bytemuck::cast_slice(&[waves.map(|(_, cos)| cos), waves.map(|(sin, _)| sin)]));
    }
    features
}

fn with_loss(model: &Cdit, g: &mut Recorder, shape: BatchShape, recompute: bool) -> Value {
    g.recompute = recompute;
    let prediction = model.forward(g, shape);
    let [target, clean] = [(); 2].map(|_| g.input(prediction.rows, prediction.cols / 2));
    let terms = g.input(shape.samples, LossTerms::COLUMNS);
    g.loss(Loss { prediction, target, clean, terms, channels: model.channels })
}

pub fn training_graph(model: &Cdit, shape: BatchShape, recompute: bool) -> Graph {
    Graph::record(|g| with_loss(model, g, shape, recompute))
}

pub struct Denoiser {
    pub model: Cdit,
    pub network: Box<dyn Network>,
    predicting: Graphs<BatchShape>,
    training: Graphs<BatchShape>,
}

impl Denoiser {
    pub fn new(model: Cdit, engine: Engine, weights: Weights) -> Result<Self> {
        Ok(Self::over(model, engine.load(weights)?))
    }

    pub fn over(model: Cdit, network: Box<dyn Network>) -> Self {
        Self { model, network, predicting: Graphs::new(), training: Graphs::new() }
    }

    /// One model call. `noisy` is `[samples, side, side, channels]`, with a level for each sample.
    pub fn estimate(&mut self, conditions: &Conditions, noisy: &[f32], levels: &[f32]) -> Result<Estimate> {
        let (model, channels) = (&self.model, self.model.channels);
        let batch = Batch::for_prediction(model, conditions, &[noisy], levels);
        let graph = self.predicting.get(batch.shape, |g| model.forward(g, batch.shape));
        let pixels = patches(model, 2 * channels).images(&self.network.forward(graph, &batch.inputs())?);
        let half = |at: usize| pixels.chunks_exact(channels).skip(at).step_by(2).flatten().copied().collect();
        Ok(Estimate { value: half(0), variance_logit: half(1) })
    }

    /// Draws a latent for each sample. `noise` gives `[samples, side, side, channels]`, first for the start.
    /// It fails at the next model call once `cancelled` holds.
    pub fn sample(
        &mut self,
        sampler: Sampler,
        conditions: &Conditions,
        mut noise: impl FnMut() -> Vec<f32>,
        cancelled: impl Fn() -> bool,
    ) -> Result<Vec<f32>> {
        let model = |noisy: &[f32], level| {
            ensure!(!cancelled(), "sampling was cancelled");
            self.estimate(conditions, noisy, &vec![level; conditions.samples.len()])
        };
        sampler.sample(noise(), model, noise)
    }

    /// Each example's mean squared error and variational bound.
    pub fn losses(&mut self, batch: &Batch) -> Result<(Vec<f32>, Vec<f32>)> {
        let graph = self.training.get(batch.shape, |g| with_loss(&self.model, g, batch.shape, false));
        Ok(self.network.forward(graph, &batch.inputs())?.chunks_exact(3).map(|row| (row[0], row[1])).unzip())
    }

    /// Takes now what the device needs to train on batches of this shape, and settles whether their blocks are
    /// recomputed in the backward pass.
    pub fn reserve(&mut self, shape: BatchShape, recompute: bool) -> Result<()> {
        self.network.reserve(self.training.get(shape, |g| with_loss(&self.model, g, shape, recompute)))
    }

    /// Adds a batch's gradients to those of the step under way.
    pub fn accumulate(&mut self, batch: &Batch, ends_step: bool) -> Result<()> {
        let graph = self.training.get(batch.shape, |g| with_loss(&self.model, g, batch.shape, false));
        self.network.accumulate(graph, &batch.inputs(), ends_step)
    }
}
