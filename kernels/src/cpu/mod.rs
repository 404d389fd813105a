//! The fused engine on the CPU.

mod attention;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_bf16.rs")]
mod bf16;
mod elementwise;
mod execute;
mod loss;
mod matrix;
mod norm;
mod optimizer;
mod product;
mod tasks;
mod vector;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use nwm_graph::{Buffer, Graph, Layout, Network, Pages, StepReport, Update, Weights};

use crate::plan::{Pass, Plan};
use crate::{Precision, profile};
pub use bf16::available as has_bf16;
use execute::Memory;
use matrix::Matrix;

pub struct CpuNetwork {
    precision: Precision,
    layout: Arc<Layout>,
    /// Indexed by [`Buffer`]; all but the weights appear when first used.
    buffers: [Option<Weights>; 5],
    rounded_weights: Option<Pages>,
    /// Shared by all plans, and as large as the largest.
    arena: Pages,
    plans: HashMap<(u64, Pass), Plan>,
    /// Present once a pass has run since the last update.
    loss: Option<f32>,
    reports: Vec<StepReport>,
}

impl CpuNetwork {
    pub fn new(weights: Weights, precision: Precision) -> Result<Self> {
        assert!(precision == Precision::F32 || has_bf16());
        let (layout, arena) = (weights.layout().clone(), Pages::zeroed(64)?);
        let rounded = || Pages::zeroed(layout.padded_len() * precision.bytes());
        let rounded_weights = (precision == Precision::Bf16).then(rounded).transpose()?;
        let (buffers, plans, loss, reports) = Default::default();
        let mut network = Self { precision, layout, buffers, rounded_weights, arena, plans, loss, reports };
        network.write(Buffer::Weights, weights)?;
        Ok(network)
    }

    fn allocate(&mut self, buffer: Buffer) -> Result<()> {
        if self.buffers[buffer as usize].is_none() {
            self.buffers[buffer as usize] = Some(self.read(buffer)?);
        }
        Ok(())
    }

    fn run(&mut self, graph: &Graph, pass: Pass, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        let entry = self.plans.entry((graph.id(), pass));
        let plan = entry.or_insert_with(|| Plan::new(graph, &self.layout, self.precision, pass));
        if self.arena.as_slice::<u8>().len() < plan.arena_bytes {
            self.arena = Pages::zeroed(plan.arena_bytes)?;
        }
        let [weights, gradients, ..] =
            self.buffers.each_mut().map(|held| held.as_mut().map(|all| Matrix::over(all.flat_mut(), Precision::F32)));
        let memory = Memory {
            arena: Matrix::over(self.arena.as_mut_slice::<f32>(), Precision::F32),
            weights: weights.expect("a network has weights"),
            rounded_weights: as_bf16(&mut self.rounded_weights),
            gradients,
        };
        Ok(memory.run(plan, inputs))
    }
}

fn as_bf16(pages: &mut Option<Pages>) -> Option<Matrix<'_>> {
    pages.as_mut().map(|pages| Matrix::over(pages.as_mut_slice::<u16>(), Precision::Bf16))
}

impl Network for CpuNetwork {
    fn forward(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        self.run(graph, Pass::Forward, inputs)
    }

    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<()> {
        self.allocate(Buffer::Gradients)?;
        let losses = self.run(graph, Pass::Training { accumulate: self.loss.is_some() }, inputs)?;
        *self.loss.get_or_insert(0.0) += losses.chunks_exact(3).map(|sample| sample[2]).sum::<f32>();
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        for buffer in [Buffer::FirstMoment, Buffer::SecondMoment, Buffer::Ema] {
            self.allocate(buffer)?;
        }
        let buffers = self.buffers.each_mut().map(|held| held.as_mut().expect("an update follows a pass").flat_mut());
        let gradient_norm =
            profile::timed(|| "gradient norm".into(), || optimizer::norm(buffers[Buffer::Gradients as usize]));
        if gradient_norm.is_finite() {
            let (clip, rounded) = (update.clip_factor(gradient_norm), as_bf16(&mut self.rounded_weights));
            profile::timed(|| "optimizer".into(), || optimizer::step(update, clip, buffers, rounded));
        }
        self.reports.push(StepReport { loss: self.loss.take().unwrap_or(0.0), gradient_norm });
        Ok(())
    }

    fn reports(&mut self) -> Result<Vec<StepReport>> {
        Ok(std::mem::take(&mut self.reports))
    }

    fn read(&mut self, buffer: Buffer) -> Result<Weights> {
        match &self.buffers[buffer as usize] {
            Some(values) => values.try_clone(),
            None if buffer == Buffer::Ema => self.read(Buffer::Weights),
            None => Weights::zeroed(&self.layout),
        }
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()> {
        assert_eq!(*values.layout(), self.layout);
        if let (Buffer::Weights, Some(rounded)) = (buffer, as_bf16(&mut self.rounded_weights)) {
            optimizer::round(values.flat(), rounded);
        }
        self.buffers[buffer as usize] = Some(values);
        Ok(())
    }
}
