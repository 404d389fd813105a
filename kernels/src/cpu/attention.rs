//! Attention, one head to a task, so that its scores never leave the cache. The backward pass computes them again.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use nwm_graph::Attention;

use super::matrix::{Matrix, Scratch};
use super::product::multiply;
use super::tasks::{even_runs, for_each};
use super::vector::{self, exp2, vectorized};
use crate::plan::{Attended, Factor};

/// Queries that a forward task takes.
const QUERY_RUN: usize = 272;

/// One head of one sample.
struct Head<'a> {
    op: &'a Attention<Matrix<'a>>,
    sample: usize,
    cols: Range<usize>,
    /// With the extra one.
    keys: usize,
    scale: f32,
}

impl<'a> Head<'a> {
    fn new(op: &'a Attention<Matrix<'a>>, index: usize) -> Self {
        let (size, head) = (op.queries.cols / op.heads, index % op.heads);
        let keys = op.keys.rows / op.samples + usize::from(op.extra.is_some());
        let scale = (size as f32).sqrt().recip();
        Self { op, sample: index / op.heads, cols: head * size..(head + 1) * size, keys, scale }
    }

    fn of<'m>(&self, all: Matrix<'m>) -> Matrix<'m> {
        let tokens = all.rows / self.op.samples;
        all.part(self.sample * tokens..(self.sample + 1) * tokens, self.cols.clone())
    }

    /// The keys and the values, each with its extra row.
    fn gather<'s>(&self, scratch: &'s mut [Scratch; 2]) -> [Matrix<'s>; 2]
    where
        'a: 's,
    {
        let given = [self.op.keys, self.op.values].map(|all| self.of(all));
        let Some(extra) = self.op.extra else { return given };
        let joined = scratch.each_mut().map(|scratch| scratch.matrix([self.keys, self.cols.len()], given[0].precision));
        for ((joined, given), extra) in joined.into_iter().zip(given).zip(extra) {
            (0..given.rows).for_each(|row| joined.copy_row(row, 0, given, Some(row)));
            joined.write(given.rows, 0, &extra.row(0)[self.cols.clone()]);
        }
        joined
    }
}

pub fn forward(Attended { op, out, log_sums }: Attended<Matrix>) {
    let runs = even_runs(log_sums.cols, log_sums.cols.div_ceil(QUERY_RUN), 6);
    for_each(log_sums.rows * runs.len(), |task| {
        let (index, run) = (task / runs.len(), runs[task % runs.len()].clone());
        let head = Head::new(&op, index);
        let size = head.cols.len();
        let [queries, out] = [op.queries, out].map(|all| head.of(all).part(run.clone(), 0..size));
        let (mut gathered, mut scratch) = (Default::default(), Scratch::default());
        let [keys, values] = head.gather(&mut gathered);
        let weights = scratch.matrix([run.len(), head.keys], keys.precision);
        let (mut sums, to_bits) = (vec![0.0; run.len()], head.scale * LOG2_E);

        multiply(
            Factor::plain(queries),
            Factor::plain(keys),
            #[inline(always)]
            |row, scores| {
                scores[head.keys..].fill(f32::NEG_INFINITY);
                let top = vector::max(scores) * to_bits;
                vector::map(
                    scores,
                    #[inline(always)]
                    |score| exp2(score.mul_add(to_bits, -top)),
                );
                sums[row] = vector::sum(scores);
                weights.write(row, 0, &scores[..head.keys]);
                log_sums.write(index, run.start + row, &[top + sums[row].log2()]);
            },
        );
        multiply(
            Factor::plain(weights),
            Factor::transposed(values),
            #[inline(always)]
            |row, mixed| {
                let inverse = sums[row].recip();
                vector::map(mixed, |value| value * inverse);
                out.write(row, 0, &mixed[..size]);
            },
        );
    });
}

pub fn backward(
    Attended { op, out, log_sums }: Attended<Matrix>,
    d_out: Matrix,
    d_qkv: [Matrix; 3],
    d_extra: Option<Matrix>,
) {
    for_each(log_sums.rows, |index| {
        let head = Head::new(&op, index);
        let size = head.cols.len();
        let [queries, out, d_out] = [op.queries, out, d_out].map(|all| head.of(all));
        let [d_queries, d_keys, d_values] = d_qkv.map(|all| head.of(all));
        let (mut gathered, mut squares, mut rows) = (Default::default(), <[Scratch; 2]>::default(), Scratch::default());
        let [keys, values] = head.gather(&mut gathered);
        let [weights, d_scores] = squares.each_mut().map(|s| s.matrix([queries.rows, head.keys], keys.precision));
        let [spare, other] = rows.rows(head.keys.max(size));
        let (log_sums, to_bits) = (log_sums.row(index), head.scale * LOG2_E);
        // Row `row` of the keys' (0) or the values' (1) gradient.
        let store = |which: usize, row: usize, gradient: &mut [f32]| match d_extra {
            Some(d_extra) if row == d_keys.rows => {
                d_extra.write(head.sample, which * op.keys.cols + head.cols.start, &gradient[..size])
            }
            _ => [d_keys, d_values][which].write(row, 0, &gradient[..size]),
        };

        let mut expected = vec![0.0; queries.rows];
        vectorized(
            #[inline(always)]
            || {
                for (row, expected) in expected.iter_mut().enumerate() {
                    *expected =
                        vector::dot(out.read(row, 0, &mut spare[..size]), d_out.read(row, 0, &mut other[..size]));
                }
            },
        );
        multiply(
            Factor::plain(queries),
            Factor::plain(keys),
            #[inline(always)]
            |row, scores| {
                let log_sum = log_sums[row];
                vector::map(
                    scores,
                    #[inline(always)]
                    |score| exp2(score.mul_add(to_bits, -log_sum)),
                );
                weights.write(row, 0, &scores[..head.keys]);
            },
        );
        multiply(
            Factor::transposed(weights),
            Factor::transposed(d_out),
            #[inline(always)]
            |row, d| store(1, row, d),
        );
        multiply(
            Factor::plain(d_out),
            Factor::plain(values),
            #[inline(always)]
            |row, d_weights| {
                let (weights, expected) = (weights.read(row, 0, &mut spare[..head.keys]), expected[row]);
                vector::zip(d_weights, weights, |d, weight| (d - expected) * weight * head.scale);
                d_scores.write(row, 0, &d_weights[..head.keys]);
            },
        );
        multiply(
            Factor::plain(d_scores),
            Factor::transposed(keys),
            #[inline(always)]
            |row, d| d_queries.write(row, 0, &d[..size]),
        );
        multiply(
            Factor::transposed(d_scores),
            Factor::transposed(queries),
            #[inline(always)]
            |row, d| store(0, row, d),
        );
    });
}
