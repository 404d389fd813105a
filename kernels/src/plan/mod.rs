//! The fused engine's form of a graph: a list of kernel calls over buffers that are laid out ahead.
//!
//! Nothing here knows of a device.

mod backward;
mod forward;
mod fuse;
mod memory;
mod step;

use std::ops::Range;

use nwm_graph::{Graph, Layout};

use crate::Precision;
use crate::ranks::Shards;
use forward::Lowering;
pub use step::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    Forward,
    /// Forward and backward. The gradients are replaced, or added to if `accumulate` is set.
    Training {
        accumulate: bool,
    },
}

/// What a plan is suited to.
#[derive(Clone, Copy, PartialEq)]
pub enum Processor {
    /// The backward pass makes the results of norms and activations again. They are a quarter of the memory, and
    /// cheap beside a CPU's products.
    Cpu,
    /// Its products are a library's, so gates and their gradients go with the norms instead.
    Gpu,
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// The steps that run as one.
    pub groups: Vec<Range<usize>>,
    pub inputs: Vec<View>,
    pub output: View,
    /// Where each [`Place::Scratch`] buffer starts in the arena, in bytes.
    pub offsets: Vec<usize>,
    pub arena_bytes: usize,
}

impl Plan {
    /// For each step, the buckets of gradients that are complete after it. They come in the same order in every plan.
    pub fn completed(&self, shards: Shards) -> Vec<Vec<Range<usize>>> {
        let gradients = |step: &Step| step.views().into_iter().filter(|view| view.place == Place::Gradients);
        let ends = self
            .steps
            .iter()
            .map(|step| gradients(step).map(|view| view.offset + (view.rows - 1) * view.stride + view.cols).max());
        let ends: Vec<_> = ends.collect();
        let mut completed = vec![Vec::new(); self.steps.len()];
        for bucket in shards.buckets() {
            completed[ends.iter().rposition(|&end| end > Some(bucket.start)).unwrap_or(0)].push(bucket);
        }
        completed
    }

    pub fn new(graph: &Graph, layout: &Layout, precision: Precision, pass: Pass, processor: Processor) -> Plan {
        let mut lowering = Lowering::forward(graph, layout, precision);
        if let Pass::Training { accumulate } = pass {
            backward::append(&mut lowering, accumulate, processor);
        }
        let output = lowering.view(graph.output());
        let Lowering { steps, inputs, buffer_bytes, .. } = lowering;
        let steps = fuse::merge_maps(steps, output, processor);
        let grouped = match processor {
            Processor::Cpu => steps.into_iter().map(|step| vec![step]).collect(),
            Processor::Gpu => fuse::group(steps),
        };
        let (offsets, arena_bytes) = memory::lay_out(&grouped, &inputs, output, &buffer_bytes);
        let groups = grouped.iter().scan(0, |end, group| Some(std::mem::replace(end, *end + group.len())..*end));
        Plan { steps: grouped.concat(), groups: groups.collect(), inputs, output, offsets, arena_bytes }
    }
}
