//! What every engine does with a set of weights.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;

use crate::{Graph, Layout, Weights};

/// Weights on a device. Inputs and outputs are row-major matrices.
pub trait Network: Send {
    fn layout(&self) -> &Arc<Layout>;

    fn forward(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<Vec<f32>>;

    /// Takes now whatever a device needs to train on `graph`, so that a lack of it shows before the first step.
    fn reserve(&mut self, _graph: &Graph) -> Result<()> {
        Ok(())
    }

    /// Runs a graph that ends in a loss, and adds its gradients to those gathered since the last update. In the
    /// pass that `ends_step`, they start on their way to the other ranks.
    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]], ends_step: bool) -> Result<()>;

    /// Clips the gradients, and applies AdamW and the EMA. Changes nothing if their norm is not finite.
    fn update(&mut self, update: &Update) -> Result<()>;

    /// One report for each update since the last call. Training waits for a device only here.
    fn reports(&mut self) -> Result<Vec<StepReport>>;

    /// Until the first update, the moments are zero and the EMA equals the weights. Where ranks share a network,
    /// they read together, and between steps.
    fn read_into(&mut self, buffer: Buffer, values: &mut Weights) -> Result<()>;

    fn read(&mut self, buffer: Buffer) -> Result<Weights> {
        let mut values = Weights::zeroed(self.layout())?;
        self.read_into(buffer, &mut values).map(|()| values)
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Weights,
    Gradients,
    FirstMoment,
    SecondMoment,
    Ema,
}

impl Buffer {
    /// Whether a rank holds only its own slices of it.
    pub fn is_sharded(self) -> bool {
        !matches!(self, Buffer::Weights | Buffer::Gradients)
    }

    pub const ALL: [Buffer; 5] =
        [Buffer::Weights, Buffer::Gradients, Buffer::FirstMoment, Buffer::SecondMoment, Buffer::Ema];
}

#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// Counts from 1.
    pub step: u64,
    pub rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub clip: Option<f64>,
    pub ema_decay: f64,
}

impl Update {
    /// What gradients of this norm are multiplied by.
    pub fn clip_factor(&self, norm: f32) -> f32 {
        self.clip.map_or(1.0, |clip| (clip as f32 / (norm + 1e-6)).min(1.0))
    }

    /// The rate over the first moment's bias correction.
    pub fn step_size(&self) -> f32 {
        (self.rate / (1.0 - self.betas[0].powf(self.step as f64))) as f32
    }

    /// The bias correction that multiplies the second moment's square root.
    pub fn root_correction(&self) -> f32 {
        (1.0 - self.betas[1].powf(self.step as f64)).sqrt().recip() as f32
    }

    /// What weight decay leaves of a weight.
    pub fn shrink(&self) -> f32 {
        (1.0 - self.rate * self.weight_decay) as f32
    }

    /// How far the first moment, the second moment and the EMA move toward their new values.
    pub fn blends(&self) -> [f32; 3] {
        [self.betas[0], self.betas[1], self.ema_decay].map(|decay| (1.0 - decay) as f32)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StepReport {
    /// This rank's share.
    pub loss: f32,
    /// Before clipping.
    pub gradient_norm: f32,
}

/// A device or library failed, through no fault of the input.
#[derive(Debug)]
pub struct EngineFailure(pub String);

impl fmt::Display for EngineFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for EngineFailure {}
