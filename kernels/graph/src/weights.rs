//! One flat float32 buffer with a table of names. Gradients, moments and the EMA share the weights' table.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use crate::{Graph, Op, Pages};

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
}

/// Parameters lie in order of first use, so a backward pass finishes their gradients from the end to the start.
#[derive(Debug, Default, PartialEq)]
pub struct Layout {
    parameters: Vec<Parameter>,
    by_name: HashMap<String, usize>,
    padded_len: usize,
}

impl Layout {
    /// Parameters start on multiples of this many elements, which suits vector loads in any precision.
    pub const ALIGNMENT: usize = 128;

    pub fn of(graph: &Graph) -> Arc<Layout> {
        let mut layout = Layout::default();
        for node in graph.nodes() {
            if let Op::Parameter { name, shape } = &node.op {
                let known = layout.by_name.insert(name.clone(), layout.parameters.len());
                assert!(known.is_none(), "{name} is declared twice");
                let range = layout.padded_len..layout.padded_len + shape.iter().product::<usize>();
                layout.padded_len = range.end.next_multiple_of(Self::ALIGNMENT);
                layout.parameters.push(Parameter { name: name.clone(), shape: shape.clone(), range });
            }
        }
        Arc::new(layout)
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Where a graph's parameter stands in [`Layout::parameters`]. Panics if the graph is another network's.
    pub fn position(&self, name: &str, shape: &[usize]) -> usize {
        let found = self.by_name.get(name).filter(|&&at| self.parameters[at].shape == shape);
        *found.unwrap_or_else(|| panic!("the weights hold no {name} of shape {shape:?}"))
    }

    /// The number of weights, without padding.
    pub fn count(&self) -> usize {
        self.parameters.iter().map(|parameter| parameter.range.len()).sum()
    }

    pub fn padded_len(&self) -> usize {
        self.padded_len
    }
}

pub const MAX_RANKS: usize = 1024;
/// Room for padding to equal slices. Memory that is never touched costs nothing.
const SLACK: usize = MAX_RANKS * Layout::ALIGNMENT;

pub struct Weights {
    layout: Arc<Layout>,
    values: Pages,
}

impl Weights {
    pub fn zeroed(layout: &Arc<Layout>) -> Result<Self> {
        Ok(Self { layout: layout.clone(), values: Pages::zeroed((layout.padded_len + SLACK) * size_of::<f32>())? })
    }

    /// Fills the parameters in parallel.
    pub fn build(layout: &Arc<Layout>, fill: impl Fn(&Parameter, &mut [f32]) -> Result<()> + Sync) -> Result<Self> {
        let mut weights = Self::zeroed(layout)?;
        let mut rest = weights.flat_mut();
        let mut pieces = Vec::new();
        for parameter in layout.parameters.iter().rev() {
            let (before, piece) = rest.split_at_mut(parameter.range.start);
            pieces.push((parameter, &mut piece[..parameter.range.len()]));
            rest = before;
        }
        let outcomes: Vec<_> = pieces.into_par_iter().rev().map(|(parameter, piece)| fill(parameter, piece)).collect();
        // The first failure in the table's order, whichever thread met it.
        outcomes.into_iter().collect::<Result<()>>()?;
        Ok(weights)
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn get(&self, parameter: &Parameter) -> &[f32] {
        &self.flat()[parameter.range.clone()]
    }

    pub fn flat(&self) -> &[f32] {
        self.padded(self.layout.padded_len)
    }

    pub fn flat_mut(&mut self) -> &mut [f32] {
        self.padded_mut(self.layout.padded_len)
    }

    /// With zeros up to `len`, so that it can be cut into equal slices for the ranks.
    pub fn padded(&self, len: usize) -> &[f32] {
        &self.values.as_slice()[..len]
    }

    pub fn padded_mut(&mut self, len: usize) -> &mut [f32] {
        &mut self.values.as_mut_slice()[..len]
    }
}
