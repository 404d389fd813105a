//! Weights and optimizer state in host memory, and the plans that have been run over them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use nwm_graph::{Buffer, Graph, Layout, Network, Pages, StepReport, Update, Weights};
use rayon::prelude::*;

use super::execute::Memory;
use super::matrix::Matrix;
use super::{has_bf16, optimizer};
use crate::plan::{Pass, Plan, Processor};
use crate::ranks::{Collective, Exchange, OverTcp, Ranks, Shards, Slice};
use crate::{Precision, profile};

/// With the buckets of gradients that each step completes.
type Prepared = (Plan, Vec<Vec<Range<usize>>>);

pub struct CpuNetwork {
    precision: Precision,
    layout: Arc<Layout>,
    shards: Shards,
    /// None if this rank is alone.
    collective: Option<Box<dyn Collective>>,
    weights: Weights,
    rounded_weights: Option<Pages>,
    /// Memory that is never touched costs nothing, so a network that never trains does not pay for these.
    gradients: Weights,
    /// This rank's slices of the two moments and the EMA.
    sharded: [Pages; 3],
    /// Until it is written or updated, the EMA is the weights.
    has_ema: bool,
    /// Shared by all plans, and as large as the largest.
    arena: Pages,
    plans: HashMap<(u64, Pass), Prepared>,
    /// Present once a pass has run since the last update.
    loss: Option<f32>,
    reports: Vec<StepReport>,
}

impl CpuNetwork {
    pub fn new(weights: Weights, precision: Precision, ranks: Option<&Ranks>) -> Result<Self> {
        assert!(precision == Precision::F32 || has_bf16());
        let layout = weights.layout().clone();
        let shards = ranks.map_or(Shards::alone(&layout), |ranks| Shards::new(&layout, ranks.rank(), ranks.count()));
        let own = || Pages::zeroed(4 * shards.own_len());
        let mut network = Self {
            precision,
            shards,
            collective: ranks.map(|ranks| Box::new(OverTcp::new(ranks.clone())) as _),
            weights,
            rounded_weights: (precision == Precision::Bf16).then(|| Pages::zeroed(2 * shards.len)).transpose()?,
            gradients: Weights::zeroed(&layout)?,
            sharded: [own()?, own()?, own()?],
            has_ema: false,
            arena: Pages::zeroed(64)?,
            plans: HashMap::new(),
            loss: None,
            reports: Vec::new(),
            layout,
        };
        network.round_weights();
        Ok(network)
    }

    fn round_weights(&mut self) {
        if let Some(rounded) = as_bf16(&mut self.rounded_weights) {
            optimizer::round(self.weights.flat(), rounded);
        }
    }

    fn run(&mut self, graph: &Graph, pass: Pass, inputs: &[&[f32]], send_gradients: bool) -> Result<Vec<f32>> {
        let (plan, completed) = self.plans.entry((graph.id(), pass)).or_insert_with(|| {
            let plan = Plan::new(graph, &self.layout, self.precision, pass, Processor::Cpu);
            let completed = plan.completed(self.shards);
            (plan, completed)
        });
        if self.arena.as_slice::<u8>().len() < plan.arena_bytes {
            self.arena = Pages::zeroed(plan.arena_bytes)?;
        }
        let memory = Memory {
            arena: Matrix::over(self.arena.as_mut_slice::<f32>(), Precision::F32),
            weights: Matrix::over(self.weights.flat_mut(), Precision::F32),
            rounded_weights: as_bf16(&mut self.rounded_weights),
            gradients: Matrix::over(self.gradients.padded_mut(self.shards.len), Precision::F32),
        };
        let Some(collective) = self.collective.as_mut().filter(|_| send_gradients) else {
            return Ok(memory.run(plan, inputs, |_| {}));
        };
        let mut started = Vec::new();
        let output = memory.run(plan, inputs, |step| {
            started.extend(completed[step].iter().map(|bucket| {
                let address = memory.gradients.address(0, bucket.start) as usize;
                // SAFETY: no later step touches this bucket, and the exchange is finished below.
                unsafe { collective.start(Exchange::ReduceScatter, address, bucket.len()) }
            }));
        });
        profile::timed(|| "waiting for gradients".into(), || collective.finish())?;
        started.into_iter().collect::<Result<()>>().map(|()| output)
    }

    /// Of the sum over all ranks. Every rank gets the same number.
    fn gradient_norm(&mut self) -> Result<f32> {
        let (gradients, mut squares) = (self.gradients.padded(self.shards.len), vec![0.0; self.shards.ranks]);
        squares[self.shards.rank] =
            self.shards.slices().map(|slice| optimizer::sum_of_squares(&gradients[slice.whole])).sum();
        all_gather(&mut self.collective, &mut squares, std::iter::once(0..self.shards.ranks))?;
        Ok(squares.iter().sum::<f32>().sqrt())
    }

    fn step(&mut self, update: &Update, clip: f32) -> Result<()> {
        let (weights, gradients) =
            (self.weights.padded_mut(self.shards.len), self.gradients.padded_mut(self.shards.len));
        // Alone, the same pass rounds the weights. Otherwise most of them are yet to arrive.
        let rounded = as_bf16(&mut self.rounded_weights).filter(|_| self.collective.is_none());
        for Slice { whole, own } in self.shards.slices() {
            let [first, second, ema] = self.sharded.each_mut().map(|all| &mut all.as_mut_slice()[own.clone()]);
            if !self.has_ema {
                copy(&weights[whole.clone()], ema);
            }
            optimizer::step(
                update,
                clip,
                [&mut weights[whole.clone()], &mut gradients[whole], first, second, ema],
                rounded,
            );
        }
        self.has_ema = true;
        if self.collective.is_some() {
            all_gather(&mut self.collective, weights, self.shards.buckets())?;
            self.round_weights();
        }
        Ok(())
    }

    fn own(&mut self, buffer: Buffer) -> &mut [f32] {
        self.sharded[buffer as usize - Buffer::FirstMoment as usize].as_mut_slice()
    }
}

fn all_gather(
    collective: &mut Option<Box<dyn Collective>>,
    values: &mut [f32],
    spans: impl IntoIterator<Item = Range<usize>>,
) -> Result<()> {
    let Some(collective) = collective else { return Ok(()) };
    let (start, len) = (values.as_mut_ptr() as usize, values.len());
    let started = spans.into_iter().try_for_each(|span| {
        assert!(span.end <= len);
        // SAFETY: `values` stays borrowed until the exchanges are finished.
        unsafe { collective.start(Exchange::AllGather, start + 4 * span.start, span.len()) }
    });
    collective.finish().and(started)
}

fn copy(from: &[f32], to: &mut [f32]) {
    const RUN: usize = 1 << 19;
    to.par_chunks_mut(RUN).zip(from.par_chunks(RUN)).for_each(|(to, from)| to.copy_from_slice(from));
}

fn as_bf16(pages: &mut Option<Pages>) -> Option<Matrix<'_>> {
    pages.as_mut().map(|pages| Matrix::over(pages.as_mut_slice::<u16>(), Precision::Bf16))
}

impl Network for CpuNetwork {
    fn forward(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        self.run(graph, Pass::Forward, inputs, false)
    }

    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]], ends_step: bool) -> Result<()> {
        let losses = self.run(graph, Pass::Training { accumulate: self.loss.is_some() }, inputs, ends_step)?;
        *self.loss.get_or_insert(0.0) += losses.chunks_exact(3).map(|sample| sample[2]).sum::<f32>();
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let gradient_norm = profile::timed(|| "gradient norm".into(), || self.gradient_norm())?;
        if gradient_norm.is_finite() {
            profile::timed(|| "optimizer".into(), || self.step(update, update.clip_factor(gradient_norm)))?;
        }
        self.reports.push(StepReport { loss: self.loss.take().unwrap_or(0.0), gradient_norm });
        Ok(())
    }

    fn reports(&mut self) -> Result<Vec<StepReport>> {
        Ok(std::mem::take(&mut self.reports))
    }

    fn read_into(&mut self, buffer: Buffer, values: &mut Weights) -> Result<()> {
        let (shards, values) = (self.shards, values.padded_mut(self.shards.len));
        match buffer {
            Buffer::Gradients => copy(self.gradients.padded(shards.len), values),
            Buffer::Weights => copy(self.weights.padded(shards.len), values),
            Buffer::Ema if !self.has_ema => copy(self.weights.padded(shards.len), values),
            _ => {
                shards.slices().for_each(|slice| copy(&self.own(buffer)[slice.own], &mut values[slice.whole]));
                all_gather(&mut self.collective, values, shards.buckets())?;
            }
        }
        Ok(())
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()> {
        assert_eq!(*values.layout(), self.layout);
        let shards = self.shards;
        match buffer {
            Buffer::Gradients => self.gradients = values,
            Buffer::Weights => {
                self.weights = values;
                self.round_weights();
            }
            _ => shards
                .slices()
                .for_each(|slice| copy(&values.padded(shards.len)[slice.whole], &mut self.own(buffer)[slice.own])),
        }
        self.has_ema |= buffer == Buffer::Ema;
        Ok(())
    }

    fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }
}
