//! Layer norms, with the gates that a plan has grouped with them, and group norms.

use anyhow::{Result, ensure};
use nwm_graph::{Grouping, Norm};

use super::Lowering;
use crate::Precision;
use crate::gpu::kernel::{Formula, MAX_THREADS, Op, Runs, Styling, Term, WIDE_LINE};
use crate::gpu::program::Operand;
use crate::plan::{Finish, Map, Step, Target};

/// Cuts `rows` into about `cubes` bands.
fn styling(op: &Norm<Operand>, gated: bool, rows: usize, [cubes, at_once]: [usize; 2]) -> Styling {
    let bands = (cubes * op.tokens / rows).max(1);
    let band = op.tokens.div_ceil(bands).next_multiple_of(at_once);
    Styling { tokens: op.tokens, base_bits: op.base.to_bits(), picks: op.pick.is_some(), gated, at_once, band }
}

/// Any matrix stands in where there is none.
fn picks(op: &Norm<Operand>) -> Operand {
    op.pick.map_or(op.x, Operand::padded)
}

impl Lowering {
    fn launch_norm(&mut self, op: Op, operands: &[Operand]) -> Result<()> {
        let line = if operands.iter().all(|operand| operand.is_wide()) { WIDE_LINE } else { 2 };
        ensure!(
            operands[0].cols <= MAX_THREADS * line,
            "on a GPU the fused engine takes a model.width of up to {}, or {} in multiples of {WIDE_LINE}; \
             change it, or pass --engine burn",
            2 * MAX_THREADS,
            WIDE_LINE * MAX_THREADS
        );
        self.launch(op, operands);
        Ok(())
    }

    pub(super) fn norm(&mut self, before: &[Step<Operand>], op: Norm<Operand>, out: Operand) -> Result<()> {
        let [x, gate, branch] = match *before {
            [Step::Map { x: branch, finish: Finish { map: Some(Map::Gate { x, gate }), .. } }] => [x, gate, branch],
            _ => [op.x, op.scale, op.x],
        };
        let styling = styling(&op, !before.is_empty(), out.rows, [2048, 4]);
        self.launch_norm(Op::Norm(styling), &[x, picks(&op), op.shift, op.scale, gate, branch, op.x, out])
    }

    pub(super) fn norm_backward(
        &mut self,
        op: Norm<Operand>,
        d_out: Operand,
        [d_x, d_shift, d_scale]: [Target<Operand>; 3],
        after: &[Step<Operand>],
    ) -> Result<()> {
        let tuning = [512, if op.pick.is_some() { 1 } else { 2 }];
        let (styling, cols) = (styling(&op, !after.is_empty(), op.x.rows, tuning), op.x.cols);
        let parts = self.temporary([op.scale.rows * styling.bands(), 4 * cols], Precision::F32);
        let [shifts, scales, gates, biases] = [0, 1, 2, 3].map(|which| parts.columns(which * cols, cols));
        let [gate, branch, d_branch] = match *after {
            [Step::GateBackward { gate, branch, d_branch, .. }, ..] => [gate, branch, d_branch.to],
            _ => [op.x; 3],
        };
        let operands =
            [op.x, picks(&op), op.scale, d_out, gate, branch, shifts, scales, gates, biases, d_branch, d_x.to];
        self.launch_norm(Op::NormBackward { styling, add: d_x.add }, &operands)?;

        if d_scale == (Target { to: d_shift.to.columns(cols, cols), ..d_shift }) {
            self.sum_groups(parts.columns(0, 2 * cols), Target { to: d_shift.to.columns(0, 2 * cols), ..d_shift });
        } else {
            self.sum_groups(shifts, d_shift);
            self.sum_groups(scales, d_scale);
        }
        for step in after {
            match *step {
                Step::GateBackward { d_gate, .. } => self.sum_groups(gates, d_gate),
                Step::Sum { out, .. } => self.sum_groups(biases, out),
                _ => unreachable!("nothing else follows a norm's gradient"),
            }
        }
        Ok(())
    }

    pub(super) fn group_norm(&mut self, [x, scale, shift]: [Operand; 3], grouping: Grouping, finish: Finish<Operand>) {
        let [sums, squares, factor, offset] =
            [(); 4].map(|_| self.temporary([grouping.images, x.cols], Precision::F32));
        for (term, total) in [(Term::Plain, sums), (Term::Square, squares)] {
            self.sum([x; 4], Runs::consecutive(x.rows, grouping.images), term, Target::set(total));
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
