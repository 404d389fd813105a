//! The backward pass: the graph's nodes in reverse, each handing its gradient to its operands.

use nwm_graph::{Node, Op, Value};

use super::forward::{Lowering, slots};
use super::{Attended, Factor, Finish, Map, Place, Processor, Step, Target, View};
use crate::Precision;

pub fn append(lowering: &mut Lowering, accumulate: bool, processor: Processor) {
    let (nodes, recomputed) = (lowering.graph.nodes(), lowering.graph.recomputed());
    let mut backward = Backward { lowering, accumulate, processor, gradients: vec![Gradient::default(); nodes.len()] };
    backward.start();
    for node in nodes.iter().rev().skip(1) {
        if let Some(part) = recomputed.iter().find(|part| part.end == node.value.node + 1) {
            backward.lowering.recompute(part.clone());
        }
        backward.hand_back(node);
    }
}

#[derive(Clone, Default)]
struct Gradient {
    buffer: Option<View>,
    /// The parts that hold something. The first write to a part sets it, so nothing is ever zeroed.
    written: Vec<Value>,
}

struct Backward<'a, 'g> {
    lowering: &'a mut Lowering<'g>,
    accumulate: bool,
    processor: Processor,
    /// By node.
    gradients: Vec<Gradient>,
}

impl Backward<'_, '_> {
    fn node(&self, value: Value) -> &Node {
        &self.lowering.graph.nodes()[value.node]
    }

    /// Gradients that products read or write are rounded; the residual stream's and other running sums are not.
    fn precision(&self, value: Value) -> Precision {
        match self.node(value).op {
            Op::Linear { .. } | Op::Attention(_) | Op::Norm(_) => self.lowering.precision,
            _ => Precision::F32,
        }
    }

    /// Where the next contribution to the gradient of `value` goes.
    fn target(&mut self, value: Value) -> Target {
        let (whole, precision) = (self.node(value).value, self.precision(value));
        let result = self.lowering.view(whole);
        let Gradient { buffer, written } = &mut self.gradients[value.node];
        let buffer = *buffer.get_or_insert_with(|| match result.place {
            Place::Weights => View { place: Place::Gradients, ..result },
            _ => self.lowering.scratch(whole.shape(), precision),
        });
        let again = written.contains(&value);
        if !again {
            assert!(!written.iter().any(|&part| overlap(part, value)), "{value:?} is used in overlapping parts");
            written.push(value);
        }
        Target { to: buffer.part(value), add: again || (self.accumulate && buffer.place == Place::Gradients) }
    }

    /// For kernels that cannot add to a gradient.
    fn sole_target(&mut self, value: Value) -> View {
        let target = self.target(value);
        assert!(!target.add, "{value:?} must have no other use");
        target.to
    }

    fn push(&mut self, step: Step) {
        self.lowering.steps.push(step);
    }

    fn copy(&mut self, gradient: View, map: Option<Map>, to: Value) {
        if !self.is_input(to) {
            let out = self.target(to);
            self.push(Step::Map { x: gradient, finish: Finish { keep: None, map, out } });
        }
    }

    fn sum(&mut self, gradient: View, to: Value) {
        if !self.is_input(to) {
            let out = self.target(to);
            self.push(Step::Sum { x: gradient, out });
        }
    }

    fn is_input(&self, value: Value) -> bool {
        matches!(self.node(value).op, Op::Input(_))
    }

    /// Gives `to` a gradient that nothing will read again. Where it can, `to` takes the buffer itself.
    fn pass_on(&mut self, gradient: View, to: Value) {
        let in_scratch = self.lowering.view(to).place != Place::Weights;
        let fits = in_scratch && to == self.node(to).value && self.precision(to) == gradient.precision;
        match &mut self.gradients[to.node] {
            slot if fits && slot.buffer.is_none() => *slot = Gradient { buffer: Some(gradient), written: vec![to] },
            _ => self.copy(gradient, None, to),
        }
    }

    /// The loss's kernel writes the first gradient as it goes.
    fn start(&mut self) {
        let Op::Loss(loss) = self.node(self.lowering.graph.output()).op else {
            panic!("a training graph ends in a loss");
        };
        let gradient = self.sole_target(loss.prediction);
        if let Some(Step::Loss { d_prediction, .. }) = self.lowering.steps.last_mut() {
            *d_prediction = Some(gradient);
        }
    }

    fn hand_back(&mut self, node: &Node) {
        if self.is_input(node.value) {
            return;
        }
        let Gradient { buffer, written } = &self.gradients[node.value.node];
        let covered: usize = written.iter().map(|part| part.rows * part.cols).sum();
        assert_eq!(covered, node.value.rows * node.value.cols, "the loss does not use all of {:?}", node.op);
        let d_out = buffer.expect("a gradient was written");
        match node.op {
            Op::Input(_) | Op::Parameter { .. } => {}
            Op::Linear { x, weight, bias } => self.linear(d_out, x, weight, bias),
            Op::Activate { x, activation } => {
                self.copy(d_out, Some(Map::Slope { activation, at: self.lowering.view(x) }), x)
            }
            Op::Add { x, tile } => {
                self.sum(d_out, tile);
                self.pass_on(d_out, x);
            }
            Op::Gate { x, gate, branch } => {
                let [d_gate, d_branch] = [gate, branch].map(|value| self.target(value));
                let [gate, branch] = [gate, branch].map(|value| self.lowering.view(value));
                self.push(Step::GateBackward { d_out, gate, branch, d_gate, d_branch });
                self.pass_on(d_out, x);
            }
            Op::Join(ref parts) => {
                parts.iter().zip(slots(d_out, parts)).for_each(|(&part, slot)| self.copy(slot, None, part))
            }
            Op::Norm(op) => {
                let [d_x, d_shift, d_scale] = [op.x, op.shift, op.scale].map(|value| self.target(value));
                let op = op.map(|value| self.lowering.view(value));
                self.push(Step::NormBackward { op, d_out, d_x, d_shift, d_scale });
            }
            Op::Attention(op) => {
                let forward: Attended = self.lowering.attended[&node.value.node];
                let d_qkv = [op.queries, op.keys, op.values].map(|value| self.sole_target(value));
                let d_extra = op.extra.map(|_| self.lowering.scratch([op.samples, 2 * d_out.cols], Precision::F32));
                self.push(Step::AttentionBackward { forward, d_out, d_qkv, d_extra });
                if let (Some(extra), Some(d_extra)) = (op.extra, d_extra) {
                    extra.iter().zip(slots(d_extra, &extra)).for_each(|(&row, slot)| self.sum(slot, row));
                }
            }
            Op::Convolution { .. } | Op::GroupNorm { .. } | Op::Loss(_) => panic!("{:?} has no backward", node.op),
        }
    }

    fn linear(&mut self, d_out: View, x: Value, weight: Value, bias: Value) {
        self.sum(d_out, bias);
        if self.processor == Processor::Cpu && matches!(self.node(x).op, Op::Norm(_) | Op::Activate { .. }) {
            self.lowering.recompute(x.node..x.node + 1);
        }
        let mut product = |left, other, to| {
            if !self.is_input(to) {
                let (right, finish) = (Factor::transposed(self.lowering.factor(other)), Finish::store(self.target(to)));
                self.push(Step::Product { left, right, bias: None, finish });
            }
        };
        product(Factor::transposed(d_out), x, weight);
        // Last, so that the slope of an activation before `x` can merge into it.
        product(Factor::plain(d_out), weight, x);
    }
}

fn overlap(a: Value, b: Value) -> bool {
    a.row < b.row + b.rows && b.row < a.row + a.rows && a.col < b.col + b.cols && b.col < a.col + a.cols
}
