//! Attention in the fused kernels, if the device has tensor cores and the heads are whole lines of bf16.

use super::Lowering;
use crate::Precision::{Bf16, F32};
use crate::gpu::kernel::{Course, Op, Part, Side, WIDE_LINE};
use crate::gpu::program::Operand;
use crate::plan::Attended;

fn suits(matrix: &Operand) -> bool {
    matrix.precision == Bf16 && matrix.is_wide()
}

impl Lowering {
    /// With the matrices that all three kernels start with.
    fn course(&self, Attended { op, out, .. }: Attended<Operand>) -> Option<(Course, [Operand; 5])> {
        let [extra_key, extra_value] = op.extra.unwrap_or([op.keys; 2]).map(Operand::rounded);
        let (matrices, size) = ([op.queries, op.keys, op.values, extra_key?, extra_value?], out.cols / op.heads);
        let course = Course {
            part: Part::Forward,
            samples: op.samples,
            heads: op.heads,
            size,
            queries: Side { tokens: op.queries.rows / op.samples, extra: false },
            keys: Side { tokens: op.keys.rows / op.samples, extra: op.extra.is_some() },
        };
        let fits = size.is_multiple_of(WIDE_LINE) && size <= Course::MAX_SIZE;
        (self.tensor_cores && fits && matrices.iter().chain([&out]).all(suits)).then_some((course, matrices))
    }

    pub(super) fn attention(&mut self, attended @ Attended { op, out, log_sums }: Attended<Operand>) {
        let Some((course, matrices)) = self.course(attended) else { return self.attention_by_products(op, out) };
        self.launch(Op::Attention(course), &[&matrices[..], &[out, log_sums.padded()]].concat());
    }

    pub(super) fn attention_backward(
        &mut self,
        forward @ Attended { op, out, log_sums }: Attended<Operand>,
        d_out: Operand,
        d_qkv @ [d_queries, d_keys, d_values]: [Operand; 3],
        d_extra: Option<Operand>,
    ) {
        let Some((course, matrices)) = self.course(forward).filter(|_| d_qkv.iter().chain([&d_out]).all(suits)) else {
            return self.attention_backward_by_products(op, d_out, d_qkv, d_extra);
        };
        let notes = self.temporary([log_sums.rows, 2 * course.queries.padded()], F32);
        let [d_extra_key, d_extra_value] =
            [0, 1].map(|which| d_extra.map_or(notes, |both| both.columns(which * out.cols, out.cols)));
        for (part, rest) in [
            (Part::QueryGradient, &[out, log_sums.padded(), d_out, notes, d_queries][..]),
            (Part::KeyGradient, &[d_out, notes, d_keys, d_values, d_extra_key, d_extra_value]),
        ] {
            self.launch(Op::Attention(Course { part, ..course }), &[&matrices[..], rest].concat());
        }
    }
}
