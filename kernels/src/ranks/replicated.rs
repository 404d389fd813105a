//! Many ranks for an engine that knows nothing of them: each sums all the gradients and makes the whole update.

use std::sync::Arc;

use anyhow::Result;
use nwm_graph::{Buffer, Graph, Layout, Network, StepReport, Update, Weights, pulse};

use super::collective::{Exchange, perform};
use super::{Ranks, Shards};

pub struct Replicated(pub Box<dyn Network>, pub Ranks);

impl Network for Replicated {
    fn forward(&mut self, graph: &Graph, inputs: &[&[f32]]) -> Result<Vec<f32>> {
        self.0.forward(graph, inputs)
    }

    fn accumulate(&mut self, graph: &Graph, inputs: &[&[f32]], ends_step: bool) -> Result<()> {
        self.0.accumulate(graph, inputs, ends_step)
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let Replicated(network, ranks) = self;
        let mut gradients = network.read(Buffer::Gradients)?;
        let shards = Shards::new(gradients.layout(), ranks.rank(), ranks.count());
        for bucket in shards.buckets() {
            for exchange in [Exchange::ReduceScatter, Exchange::AllGather] {
                pulse::patiently(|| perform(ranks, exchange, &mut gradients.padded_mut(shards.len)[bucket.clone()]))?;
            }
        }
        network.write(Buffer::Gradients, gradients)?;
        network.update(update)
    }

    fn reports(&mut self) -> Result<Vec<StepReport>> {
        self.0.reports()
    }

    fn layout(&self) -> &Arc<Layout> {
        self.0.layout()
    }

    fn read_into(&mut self, buffer: Buffer, values: &mut Weights) -> Result<()> {
        self.0.read_into(buffer, values)
    }

    fn write(&mut self, buffer: Buffer, values: Weights) -> Result<()> {
        self.0.write(buffer, values)
    }
}
