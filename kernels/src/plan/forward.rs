//! Gives each node of a graph a buffer, and the steps that fill it.

use std::collections::HashMap;
use std::ops::Range;

use nwm_graph::{Graph, Layout, Node, Op, Value};

use super::{Attended, Factor, Finish, Map, Place, Step, Target, View};
use crate::Precision;

/// Rows of scratch buffers start on multiples of this many elements: 16 bytes of bf16, as tensor cores want.
const ROW_ALIGNMENT: usize = 8;

pub struct Lowering<'a> {
    pub graph: &'a Graph,
    /// Of the factors of products.
    pub precision: Precision,
    pub steps: Vec<Step>,
    pub inputs: Vec<View>,
    pub buffer_bytes: Vec<usize>,
    /// By node.
    pub attended: HashMap<usize, Attended>,
    results: Vec<View>,
}

impl<'a> Lowering<'a> {
    pub fn forward(graph: &'a Graph, layout: &Layout, precision: Precision) -> Self {
        let (steps, inputs, buffer_bytes, attended, results) = Default::default();
        let mut lowering = Self { graph, precision, steps, inputs, buffer_bytes, attended, results };
        for (node, rounded) in graph.nodes().iter().zip(rounded_results(graph)) {
            let [rows, cols] = node.value.shape();
            let result = match &node.op {
                Op::Parameter { name, shape } => {
                    let offset = layout.parameters()[layout.position(name, shape)].range.start;
                    View { place: Place::Weights, precision: Precision::F32, offset, rows, cols, stride: cols }
                }
                _ => lowering.scratch([rows, cols], if rounded { precision } else { Precision::F32 }),
            };
            lowering.results.push(result);
            lowering.compute(node, result);
        }
        lowering
    }

    /// Computes these nodes again, into new buffers, so that the old ones need not have lasted.
    pub fn recompute(&mut self, nodes: Range<usize>) {
        for node in self.graph.nodes()[nodes].iter().filter(|node| !node.op.operands().is_empty()) {
            let result = self.scratch(node.value.shape(), self.results[node.value.node].precision);
            self.results[node.value.node] = result;
            self.compute(node, result);
        }
    }

    pub fn scratch(&mut self, [rows, cols]: [usize; 2], precision: Precision) -> View {
        let (place, stride) = (Place::Scratch(self.buffer_bytes.len()), cols.next_multiple_of(ROW_ALIGNMENT));
        self.buffer_bytes.push(rows * stride * precision.bytes());
        View { place, precision, offset: 0, rows, cols, stride }
    }

    pub fn view(&self, value: Value) -> View {
        self.results[value.node].part(value)
    }

    /// `value` as a product reads it.
    pub fn factor(&self, value: Value) -> View {
        match (self.view(value), self.precision) {
            (view @ View { place: Place::Weights, .. }, precision @ Precision::Bf16) => {
                View { place: Place::RoundedWeights, precision, ..view }
            }
            (view, _) => view,
        }
    }

    fn compute(&mut self, node: &Node, out: View) {
        let view = |value| self.view(value);
        let finish = Finish::store(Target::set(out));
        let mapped = |x, map| Step::Map { x: view(x), finish: Finish { map: Some(map), ..finish } };
        let step = match node.op {
            Op::Parameter { .. } => return,
            Op::Input(_) => return self.inputs.push(out),
            Op::Join(ref parts) => return self.join(parts, out),
            Op::Linear { x, weight, bias } => {
                let [left, right] = [x, weight].map(|value| Factor::plain(self.factor(value)));
                Step::Product { left, right, bias: Some(view(bias)), finish }
            }
            Op::Activate { x, activation } => mapped(x, Map::Activate(activation)),
            Op::Add { x, tile } => mapped(x, Map::Add { tile: view(tile) }),
            Op::Gate { x, gate, branch } => mapped(branch, Map::Gate { x: view(x), gate: view(gate) }),
            Op::Norm(op) => Step::Norm { op: op.map(view), out },
            Op::Attention(op) => {
                let (shape, op) = ([op.samples * op.heads, op.queries.rows / op.samples], op.map(view));
                let attended = Attended { op, out, log_sums: self.scratch(shape, Precision::F32) };
                self.attended.insert(node.value.node, attended);
                Step::Attention(attended)
            }
            Op::Convolution { x, weight, bias, window } => {
                Step::Convolution { x: view(x), weight: self.factor(weight), bias: view(bias), window, finish }
            }
            Op::GroupNorm { x, scale, shift, grouping } => {
                Step::GroupNorm { x: view(x), scale: view(scale), shift: view(shift), grouping, finish }
            }
            Op::Loss(op) => Step::Loss { op: op.map(view), out, d_prediction: None },
        };
        self.steps.push(step);
    }

    fn join(&mut self, parts: &[Value], out: View) {
        for (&part, slot) in parts.iter().zip(slots(out, parts)) {
            self.steps.push(Step::Map { x: self.view(part), finish: Finish::store(Target::set(slot)) });
        }
    }
}

/// The columns of `joined` that each part takes.
pub fn slots(mut joined: View, parts: &[Value]) -> impl Iterator<Item = View> {
    parts.iter().map(move |part| {
        joined.offset += part.cols;
        View { offset: joined.offset - part.cols, cols: part.cols, ..joined }
    })
}

/// Which results are held in the products' precision: their factors, and the wide results that a backward pass keeps.
fn rounded_results(graph: &Graph) -> Vec<bool> {
    let mut rounded = vec![false; graph.nodes().len()];
    let from_product = |value: Value| matches!(graph.nodes()[value.node].op, Op::Linear { .. });
    for node in graph.nodes() {
        let operands = match node.op {
            Op::Linear { x, .. } | Op::Convolution { x, .. } => vec![x],
            Op::Attention(op) => vec![op.queries, op.keys, op.values],
            Op::Activate { x, .. } | Op::Gate { branch: x, .. } if from_product(x) => vec![x],
            _ => vec![],
        };
        operands.iter().for_each(|operand| rounded[operand.node] = true);
    }
    rounded
}
