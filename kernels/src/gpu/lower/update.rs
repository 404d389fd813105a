//! The end of a step, and the tally that lets it run without the host: settings go up, and reports wait in rows.

use std::ops::Range;

use nwm_graph::{Buffer, Layout, StepReport, Update};

use super::Lowering;
use crate::Precision;
use crate::gpu::kernel::{Op, Runs, Term, WIDE_LINE};
use crate::gpu::program::{BINDING_ALIGNMENT, Operand, Program, Space};
use crate::plan::Target;
use crate::ranks::{Exchange, Shards, Slice};

/// Steps that may pass before the host must collect their reports.
pub const MAX_REPORTS: usize = 1024;
const ROW_BYTES: usize = BINDING_ALIGNMENT;
pub const TALLY_BYTES: usize = (2 + MAX_REPORTS) * ROW_BYTES;

const CONTROLS: Operand = Operand::dense(Space::Tally, 0, [1, WIDE_LINE]);
/// The step under way: eight partial sums of the squared gradient, and then the loss's three totals.
const REPORT: Operand = Operand::dense(Space::Tally, ROW_BYTES, [1, 2 * WIDE_LINE]);
const SQUARES: Operand = Operand { cols: WIDE_LINE, ..REPORT };
pub const LOSSES: Operand = Operand { start: ROW_BYTES + 4 * WIDE_LINE, cols: 3, ..REPORT };
/// Copies of [`REPORT`].
pub const REPORTS: Operand = Operand::dense(Space::Tally, 2 * ROW_BYTES, [MAX_REPORTS, ROW_BYTES / 4]);

/// In the order that the optimizer's kernel reads.
pub fn controls(update: &Update) -> [f32; WIDE_LINE] {
    let ([first, second, ema], clip) = (update.blends(), update.clip.map_or(0.0, |clip| clip as f32));
    [clip, first, second, ema, update.shrink(), update.step_size(), update.root_correction(), update.epsilon as f32]
}

pub fn read_report(row: &[f32]) -> StepReport {
    StepReport { loss: row[WIDE_LINE + 2], gradient_norm: row[..WIDE_LINE].iter().sum::<f32>().sqrt() }
}

/// Part of one of a network's flat buffers.
pub fn flat(space: Space, part: Range<usize>) -> Operand {
    let precision = if space == Space::RoundedWeights { Precision::Bf16 } else { Precision::F32 };
    let shape = [part.len() / Layout::ALIGNMENT, Layout::ALIGNMENT];
    Operand { precision, ..Operand::dense(space, part.start * precision.bytes(), shape) }
}

/// This rank's slice of a bucket, in any of the buffers.
fn slice_of(buffer: Buffer, slice: &Slice) -> Operand {
    flat(Space::State(buffer), if buffer.is_sharded() { slice.own.clone() } else { slice.whole.clone() })
}

impl Lowering {
    fn all_gather(&mut self, shards: Shards, spans: impl Iterator<Item = Operand>) {
        if shards.ranks > 1 {
            spans.for_each(|span| self.exchange(Exchange::AllGather, span));
            self.await_exchanges();
        }
    }

    fn gather_buffer(&mut self, shards: Shards, buffer: Buffer) {
        self.all_gather(shards, shards.buckets().map(|bucket| flat(Space::State(buffer), bucket)));
    }

    fn round_weights(&mut self, shards: Shards) {
        self.copy(flat(Space::State(Buffer::Weights), 0..shards.len), flat(Space::RoundedWeights, 0..shards.len));
    }

    /// Leaves the same [`SQUARES`] on every rank.
    fn gradient_norm(&mut self, shards: Shards) {
        let (columns, by_rank) = (self.dense([1, Layout::ALIGNMENT]), self.dense([shards.ranks, WIDE_LINE]));
        for (number, slice) in shards.slices().enumerate() {
            let gradients = slice_of(Buffer::Gradients, &slice);
            let total = Target { to: columns, add: number > 0 };
            self.sum([gradients; 4], Runs::consecutive(gradients.rows, 1), Term::Square, total);
        }
        let folded = Operand::dense(Space::Arena, columns.start, [columns.cols / WIDE_LINE, WIDE_LINE]);
        let own = Operand::dense(Space::Arena, by_rank.start + shards.rank * 4 * WIDE_LINE, [1, WIDE_LINE]);
        self.sum_tiles(folded, Target::set(own));
        self.all_gather(shards, [by_rank].into_iter());
        self.sum_tiles(by_rank, Target::set(SQUARES));
    }
}

impl Program {
    fn of(name: &str, lower: impl FnOnce(&mut Lowering)) -> Program {
        let mut lowering = Lowering::above(0);
        lowering.begin(name);
        lower(&mut lowering);
        lowering.finish()
    }

    /// Leaves its report in row `slot`.
    pub fn update(shards: Shards, slot: usize) -> Program {
        let program = Program::of("gradient norm", |lowering| {
            lowering.await_exchanges();
            lowering.gradient_norm(shards);
            lowering.begin("optimizer");
            for slice in shards.slices() {
                let rest = [flat(Space::RoundedWeights, slice.whole.clone()), CONTROLS, SQUARES];
                lowering
                    .launch(Op::Optimize, &[&Buffer::ALL.map(|buffer| slice_of(buffer, &slice))[..], &rest].concat());
            }
            lowering.copy(REPORT, Operand { start: REPORTS.start + slot * ROW_BYTES, ..REPORT });
            if shards.ranks > 1 {
                lowering.gather_buffer(shards, Buffer::Weights);
                lowering.round_weights(shards);
            }
        });
        Program { inputs: vec![CONTROLS], ..program }
    }

    pub(in crate::gpu) fn round_weights(shards: Shards) -> Program {
        Program::of("rounding the weights", |lowering| lowering.round_weights(shards))
    }

    /// Copies this rank's slices. A whole buffer then gets the other ranks' too.
    pub(in crate::gpu) fn copy_slices(shards: Shards, from: Buffer, to: Buffer) -> Program {
        Program::of("copying state", |lowering| {
            shards.slices().for_each(|slice| lowering.copy(slice_of(from, &slice), slice_of(to, &slice)));
            if !to.is_sharded() {
                lowering.gather_buffer(shards, to);
            }
        })
    }
}
