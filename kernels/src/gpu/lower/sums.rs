//! Steps that add up rows. A launch sums chunks, and further launches sum those: no atomics, so one order.

use super::Lowering;
use crate::Precision;
use crate::gpu::kernel::{Op, Runs, Term};
use crate::gpu::program::Operand;
use crate::plan::Target;

impl Lowering {
    /// A row of `out` for each group. The operands are those of the kernel.
    pub(super) fn sum(&mut self, [x, a, gate, passed]: [Operand; 4], runs: Runs, term: Term, out: Target<Operand>) {
        if runs.chunks() == 1 {
            return self.launch(Op::Sum { runs, term, add: out.add }, &[x, a, gate, passed, out.to]);
        }
        let partial = self.temporary([runs.groups * runs.chunks(), x.cols], Precision::F32);
        self.launch(Op::Sum { runs, term, add: false }, &[x, a, gate, passed, partial]);
        self.sum_groups(partial, out);
    }

    pub(super) fn sum_groups(&mut self, x: Operand, out: Target<Operand>) {
        self.sum([x; 4], Runs::consecutive(x.rows, out.to.rows), Term::Plain, out);
    }

    pub(super) fn sum_tiles(&mut self, x: Operand, out: Target<Operand>) {
        self.sum([x; 4], Runs::interleaved(x.rows, out.to.rows), Term::Plain, out);
    }
}
