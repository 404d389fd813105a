//! Steps that add up rows. A thread sums a short run, and further launches sum the runs: no atomics, so one order.

use nwm_graph::{Grouping, Norm};

use super::{Lowering, picks, styling};
use crate::Precision;
use crate::gpu::kernel::{Formula, Op, Runs, WIDE_LINE};
use crate::gpu::program::Operand;
use crate::plan::{Finish, Map, Target};

impl Lowering {
    fn partial_sums(&mut self, runs: Runs, cols: usize) -> Operand {
        self.temporary([runs.groups * runs.chunks(), cols], Precision::F32)
    }

    /// A row of `out` for each group.
    pub(super) fn sum(&mut self, x: Operand, runs: Runs, squared: bool, out: Target<Operand>) {
        if runs.chunks() == 1 {
            return self.launch(Op::Sum { runs, squared, add: out.add }, &[x, out.to]);
        }
        let partial = self.partial_sums(runs, x.cols);
        self.launch(Op::Sum { runs, squared, add: false }, &[x, partial]);
        self.sum_groups(partial, out);
    }

    fn sum_groups(&mut self, x: Operand, out: Target<Operand>) {
        self.sum(x, Runs::consecutive(x.rows, out.to.rows), false, out);
    }

    pub(super) fn sum_tiles(&mut self, x: Operand, out: Target<Operand>) {
        self.sum(x, Runs::interleaved(x.rows, out.to.rows), false, out);
    }

    pub(super) fn gate_backward(
        &mut self,
        [d_out, gate, branch]: [Operand; 3],
        d_gate: Target<Operand>,
        d_branch: Target<Operand>,
    ) {
        let runs = Runs::consecutive(d_out.rows, gate.rows);
        let partial = self.partial_sums(runs, gate.cols);
        self.launch(Op::GateBackward { runs, add: d_branch.add }, &[d_out, gate, branch, d_branch.to, partial]);
        self.sum_groups(partial, d_gate);
    }

    pub(super) fn norm_backward(
        &mut self,
        op: Norm<Operand>,
        d_out: Operand,
        [d_x, d_shift, d_scale]: [Target<Operand>; 3],
    ) {
        let (styling, moments) = (styling(&op), self.temporary([op.x.rows, WIDE_LINE], Precision::F32));
        self.launch(Op::NormBackward { styling, add: d_x.add }, &[op.x, picks(&op), op.scale, d_out, d_x.to, moments]);
        let runs = Runs::consecutive(d_out.rows, op.scale.rows);
        let [shifts, scales] = [(); 2].map(|_| self.partial_sums(runs, d_out.cols));
        self.launch(Op::StyleBackward { styling, runs }, &[op.x, picks(&op), moments, d_out, shifts, scales]);
        self.sum_groups(shifts, d_shift);
        self.sum_groups(scales, d_scale);
    }

    pub(super) fn group_norm(&mut self, [x, scale, shift]: [Operand; 3], grouping: Grouping, finish: Finish<Operand>) {
        let [sums, squares, factor, offset] =
            [(); 4].map(|_| self.temporary([grouping.images, x.cols], Precision::F32));
        for (squared, total) in [(false, sums), (true, squares)] {
            self.sum(x, Runs::consecutive(x.rows, grouping.images), squared, Target::set(total));
        }
        let op = Op::GroupAffine { size: x.cols / grouping.groups, pixels: x.rows / grouping.images };
        self.launch(op, &[sums, squares, scale, shift, factor, offset]);
        let (activation, finish) = match finish {
            Finish { keep: None, map: Some(Map::Activate(activation)), out } => (Some(activation), Finish::store(out)),
            other => (None, other),
        };
        self.finished(finish, |this, Target { to, add }| {
            this.launch(Op::Map { formula: Formula::Affine(activation), add }, &[x, factor, offset, to]);
        });
    }
}
