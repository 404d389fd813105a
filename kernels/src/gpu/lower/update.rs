//! The end of a step, and the tally that lets it run without the host: settings go up, and reports wait in rows.

use nwm_graph::{Buffer, Layout, StepReport, Update};

use super::Lowering;
use crate::Precision;
use crate::gpu::kernel::{Op, Runs, WIDE_LINE};
use crate::gpu::program::{BINDING_ALIGNMENT, Operand, Program, Space};
use crate::plan::Target;

/// Steps that may pass before the host must collect their reports.
pub const MAX_REPORTS: usize = 1024;
const ROW_BYTES: usize = BINDING_ALIGNMENT;
pub const TALLY_BYTES: usize = (2 + MAX_REPORTS) * ROW_BYTES;

pub const CONTROLS: Operand = Operand::dense(Space::Tally, 0, [1, WIDE_LINE]);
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

/// One of a network's flat buffers.
pub fn flat(space: Space, layout: &Layout) -> Operand {
    let precision = if space == Space::RoundedWeights { Precision::Bf16 } else { Precision::F32 };
    Operand { precision, ..Operand::dense(space, 0, [layout.padded_len() / Layout::ALIGNMENT, Layout::ALIGNMENT]) }
}

impl Program {
    /// Leaves its report in row `slot`.
    pub fn update(layout: &Layout, slot: usize) -> Program {
        let mut lowering = Lowering::above(0);
        lowering.begin("gradient norm");
        let (gradients, columns) =
            (flat(Space::State(Buffer::Gradients), layout), lowering.dense([1, Layout::ALIGNMENT]));
        lowering.sum(gradients, Runs::consecutive(gradients.rows, 1), true, Target::set(columns));
        let folded = Operand::dense(Space::Arena, columns.start, [columns.cols / WIDE_LINE, WIDE_LINE]);
        lowering.sum_tiles(folded, Target::set(SQUARES));

        lowering.begin("optimizer");
        let spaces = Buffer::ALL.map(Space::State).into_iter().chain([Space::RoundedWeights]);
        lowering
            .launch(Op::Optimize, &Vec::from_iter(spaces.map(|space| flat(space, layout)).chain([CONTROLS, SQUARES])));
        lowering.copy(REPORT, Operand { start: REPORTS.start + slot * ROW_BYTES, ..REPORT });
        lowering.finish()
    }
}
