//! From a plan's steps to a GPU's calls.

mod attention;
mod batched;
mod norm;
mod sums;
mod update;

use anyhow::{Result, ensure};
use nwm_graph::{Buffer, Graph, Layout};

use super::gemm::Product;
use super::kernel::{Formula, Gather, Op, Runs, Term, WIDE_LINE};
use super::program::{Action, BINDING_ALIGNMENT, Call, Launch, Operand, Program, Space};
use crate::Precision;
use crate::plan::{Factor, Finish, Map, Pass, Place, Plan, Processor, Step, Target, View};
use crate::ranks::{Exchange, Shards};
use update::flat;
pub use update::{MAX_REPORTS, REPORTS, TALLY_BYTES, controls, read_report};

struct Lowering {
    calls: Vec<Call>,
    /// Of the step in hand.
    name: String,
    /// Temporaries lie above the plan's buffers, and last for one step.
    floor: usize,
    top: usize,
    arena_bytes: usize,
    tensor_cores: bool,
}

impl Program {
    /// With `sending`, each bucket of gradients starts on its way to the other ranks as soon as it is complete.
    pub fn new(
        graph: &Graph,
        layout: &Layout,
        pass: Pass,
        sending: Option<Shards>,
        tensor_cores: bool,
    ) -> Result<Program> {
        let plan = Plan::new(graph, layout, Precision::Bf16, pass, Processor::Gpu);
        let find = |view| operand(&plan, view);
        let mut lowering = Lowering { tensor_cores, ..Lowering::above(plan.arena_bytes) };

        lowering.begin("inputs");
        let inputs: Vec<_> = plan.inputs.iter().map(|input| lowering.dense([input.rows, input.cols])).collect();
        inputs.iter().zip(&plan.inputs).for_each(|(&from, &to)| lowering.copy(from, find(to)));
        let completed = sending.map(|shards| plan.completed(shards)).unwrap_or_default();
        for group in &plan.groups {
            let steps = &plan.steps[group.clone()];
            // Two threads would write the halves of one word.
            let split_word = steps.iter().flat_map(Step::views).any(|view| {
                matches!(view.place, Place::Scratch(_)) && view.precision == Precision::Bf16 && view.offset % 2 == 1
            });
            ensure!(
                !split_word,
                "on a GPU the fused engine needs an even model.width; change it, or pass --engine burn"
            );
            lowering.begin(&Vec::from_iter(steps.iter().map(Step::name)).join(", "));
            lowering.group(&Vec::from_iter(steps.iter().map(|step| step.map(find))))?;
            for bucket in completed.get(group.clone()).into_iter().flatten().flatten() {
                lowering.exchange(Exchange::ReduceScatter, flat(Space::State(Buffer::Gradients), bucket.clone()));
            }
        }
        lowering.begin("output");
        let result = find(plan.output);
        let output = match pass {
            Pass::Forward => Some(lowering.dense(result.shape())).inspect(|&output| lowering.copy(result, output)),
            Pass::Training { accumulate } => {
                lowering.sum_tiles(result, Target { to: update::LOSSES, add: accumulate });
                None
            }
        };
        Ok(Program { inputs, output, ..lowering.finish() })
    }
}

fn operand(plan: &Plan, View { place, precision, offset, rows, cols, stride }: View) -> Operand {
    let (space, base) = match place {
        Place::Scratch(buffer) => (Space::Arena, plan.offsets[buffer]),
        Place::Weights => (Space::State(Buffer::Weights), 0),
        Place::RoundedWeights => (Space::RoundedWeights, 0),
        Place::Gradients => (Space::State(Buffer::Gradients), 0),
    };
    Operand { space, start: base + offset * precision.bytes(), precision, rows, cols, stride }
}

impl Lowering {
    fn above(floor: usize) -> Self {
        Self { calls: Vec::new(), name: String::new(), floor, top: floor, arena_bytes: floor, tensor_cores: false }
    }

    fn finish(self) -> Program {
        Program { calls: self.calls, inputs: Vec::new(), output: None, arena_bytes: self.arena_bytes }
    }

    fn begin(&mut self, name: &str) {
        (self.name, self.top) = (name.into(), self.floor);
    }

    fn reserve(&mut self, operand: Operand) -> Operand {
        let start = self.top;
        self.top += (operand.rows * operand.stride * operand.precision.bytes()).next_multiple_of(BINDING_ALIGNMENT);
        self.arena_bytes = self.arena_bytes.max(self.top);
        Operand { start, ..operand }
    }

    fn dense(&mut self, shape: [usize; 2]) -> Operand {
        self.reserve(Operand::dense(Space::Arena, 0, shape))
    }

    fn temporary(&mut self, shape: [usize; 2], precision: Precision) -> Operand {
        let stride = shape[1].next_multiple_of(WIDE_LINE);
        self.reserve(Operand { precision, stride, ..Operand::dense(Space::Arena, 0, shape) })
    }

    fn launch(&mut self, op: Op, operands: &[Operand]) {
        let largest = operands.iter().map(|it| it.shape()).max_by_key(|[rows, cols]| rows * cols).unwrap_or_default();
        self.calls.push(Call {
            name: format!("{}: {} {largest:?}", self.name, op.name()),
            action: Action::Launch(Launch::new(op, operands)),
        });
    }

    fn multiply(&mut self, product: Product) {
        let gemm = product.gemm();
        let name = format!("{}: {} × [{}, {}, {}]", self.name, gemm.batch, gemm.d.cols, gemm.depth(), gemm.d.rows);
        self.calls.push(Call { name, action: Action::Multiply(product) });
    }

    fn exchange(&mut self, exchange: Exchange, span: Operand) {
        self.calls.push(Call { name: format!("{exchange:?}"), action: Action::Exchange(exchange, span) });
    }

    fn await_exchanges(&mut self) {
        self.calls.push(Call { name: "waiting for the other ranks".into(), action: Action::AwaitExchanges });
    }

    /// Converts if the precisions differ.
    fn copy(&mut self, from: Operand, to: Operand) {
        self.map(from, None, Target::set(to));
    }

    fn map(&mut self, x: Operand, map: Option<Map<Operand>>, Target { to, add }: Target<Operand>) {
        let (formula, a, b) = match map {
            None => (Formula::Copy, x, x),
            Some(Map::Activate(activation)) => (Formula::Activate(activation), x, x),
            Some(Map::Slope { activation, at }) => (Formula::Slope(activation), at, x),
            Some(Map::Add { tile }) => (Formula::Add, tile, x),
            Some(Map::Gate { x: stream, gate }) => (Formula::Gate, stream, gate),
        };
        self.launch(Op::Map { formula, add }, &[x, a, b, to]);
    }

    /// For a kernel that cannot apply a map itself: `produce` writes the plain result, and a second kernel maps it.
    fn finished(&mut self, finish: Finish<Operand>, produce: impl FnOnce(&mut Self, Target<Operand>)) {
        let Finish { keep, map, out } = finish;
        if keep.is_none() && map.is_none() {
            return produce(self, out);
        }
        let precision = if matches!(map, None | Some(Map::Add { .. })) { Precision::F32 } else { Precision::Bf16 };
        let plain = keep.unwrap_or_else(|| self.temporary(out.to.shape(), precision));
        produce(self, Target::set(plain));
        self.map(plain, map, out);
    }

    fn product(
        &mut self,
        left: Factor<Operand>,
        right: Factor<Operand>,
        bias: Option<Operand>,
        finish: Finish<Operand>,
    ) {
        self.finished(finish, |this, out| {
            // cuBLASLt is asked for a bias only in its common form: bf16 throughout, and aligned.
            let common = out.to.precision == Precision::Bf16
                && [left.stored, right.stored, out.to].iter().all(|it| it.is_wide());
            let rounded = bias.and_then(Operand::rounded).filter(|bias| common && bias.is_wide());
            this.multiply(Product { left, right, bias: rounded, out, batch: 1 });
            if let (Some(tile), None) = (bias, rounded) {
                this.map(out.to, Some(Map::Add { tile }), Target::set(out.to));
            }
        });
    }

    fn group(&mut self, steps: &[Step<Operand>]) -> Result<()> {
        match *steps {
            [ref before @ .., Step::Norm { op, out }] => return self.norm(before, op, out),
            [Step::NormBackward { op, d_out, d_x, d_shift, d_scale }, ref after @ ..] => {
                return self.norm_backward(op, d_out, [d_x, d_shift, d_scale], after);
            }
            [Step::Product { left, right, bias, finish }, Step::Sum { x, out }] => {
                let Some(Map::Slope { activation, at }) = finish.map else { unreachable!("only a slope is summed") };
                let plain = self.temporary(x.shape(), Precision::Bf16);
                self.product(left, right, bias, Finish::store(Target::set(plain)));
                self.sum([plain, at, at, x], Runs::consecutive(x.rows, 1), Term::Sloped(activation), out);
            }
            [step] => self.step(step),
            _ => unreachable!("a plan has no other groups"),
        }
        Ok(())
    }

    fn step(&mut self, step: Step<Operand>) {
        match step {
            Step::Product { left, right, bias, finish } => self.product(left, right, bias, finish),
            Step::Convolution { x, weight, bias, window, finish } => {
                let patches = self.temporary([finish.out.to.rows, weight.cols], Precision::Bf16);
                self.launch(Op::Gather(Gather::Patches(window)), &[x, x, patches]);
                self.product(Factor::plain(patches), Factor::plain(weight), Some(bias), finish);
            }
            Step::GroupNorm { x, scale, shift, grouping, finish } => {
                self.group_norm([x, scale, shift], grouping, finish)
            }
            Step::Map { x, finish } => self.map(x, finish.map, finish.out),
            Step::Sum { x, out } => self.sum_tiles(x, out),
            Step::GateBackward { d_out, gate, branch, d_gate, d_branch } => {
                let (runs, term) = (Runs::consecutive(d_out.rows, gate.rows), Term::Gated { add: d_branch.add });
                self.sum([d_out, branch, gate, d_branch.to], runs, term, d_gate)
            }
            Step::Norm { .. } | Step::NormBackward { .. } => unreachable!("a norm is lowered with its group"),
            Step::Attention(attended) => self.attention(attended),
            Step::AttentionBackward { forward, d_out, d_qkv, d_extra } => {
                self.attention_backward(forward, d_out, d_qkv, d_extra)
            }
            Step::Loss { op, out, d_prediction } => {
                let operands = [op.operands(), vec![out, d_prediction.unwrap_or(out)]].concat();
                self.launch(Op::Loss { channels: op.channels, differentiate: d_prediction.is_some() }, &operands);
            }
        }
    }
}
