//! Elementwise maps, and the sums down columns that their gradients need.

use super::matrix::{Matrix, Scratch};
use super::tasks::{over_rows, sum_over_rows};
use super::vector;
use crate::plan::{Finish, Map, Target};

pub type Finisher<'a> = Finish<Matrix<'a>>;

impl Finisher<'_> {
    /// Finishes part of a row. `spare` is as long as `values`.
    #[inline(always)]
    pub fn apply(&self, row: usize, col: usize, values: &mut [f32], spare: &mut [f32]) {
        if let Some(keep) = self.keep {
            keep.write(row, col, values);
        }
        match self.map {
            None => {}
            Some(Map::Activate(activation)) => vector::activate(activation, values),
            Some(Map::Slope { activation, at }) => vector::scale_by_slope(activation, values, at.read(row, col, spare)),
            Some(Map::Add { tile }) => vector::zip(values, tile.read(row % tile.rows, col, spare), |v, tile| v + tile),
            Some(Map::Gate { x, gate }) => {
                let gate = &gate.row(row * gate.rows / x.rows)[col..];
                vector::zip2(values, gate, x.read(row, col, spare), f32::mul_add);
            }
        }
        self.out.store(row, col, values);
    }
}

pub fn map(x: Matrix, finisher: &Finisher) {
    over_rows(
        1,
        [x.rows, x.cols],
        #[inline(always)]
        |_, rows| {
            let mut scratch = Scratch::default();
            let [values, spare] = scratch.rows(x.cols);
            for row in rows {
                x.read_into(row, 0, values);
                finisher.apply(row, 0, values, spare);
            }
        },
    );
}

pub fn sum(x: Matrix, out: Target<Matrix>) {
    let tile_rows = out.to.rows;
    let totals = sum_over_rows(
        tile_rows,
        [x.rows / tile_rows, x.cols],
        #[inline(always)]
        |row, tiles| {
            let (mut total, mut scratch) = (vec![0.0; x.cols], Scratch::default());
            let spare = scratch.floats(x.cols);
            for tile in tiles {
                vector::zip(&mut total, x.read(tile * tile_rows + row, 0, spare), |a, b| a + b);
            }
            total
        },
    );
    totals.enumerate().for_each(|(row, mut total)| out.store(row, 0, &mut total));
}

pub fn gate_backward(d_out: Matrix, gate: Matrix, branch: Matrix, d_gate: Target<Matrix>, d_branch: Target<Matrix>) {
    let tokens = d_out.rows / gate.rows;
    let totals = sum_over_rows(
        gate.rows,
        [tokens, gate.cols],
        #[inline(always)]
        |sample, run| {
            let (mut total, mut scratch) = (vec![0.0; gate.cols], Scratch::default());
            let [gated, spare_out, spare_branch] = scratch.rows(gate.cols);
            for row in run.map(|token| sample * tokens + token) {
                let d_out = d_out.read(row, 0, spare_out);
                vector::zip2(&mut total, d_out, branch.read(row, 0, spare_branch), |total, d, b| d.mul_add(b, total));
                vector::zip2(gated, d_out, gate.row(sample), |_, d, gate| d * gate);
                d_branch.store(row, 0, gated);
            }
            total
        },
    );
    totals.enumerate().for_each(|(sample, mut total)| d_gate.store(sample, 0, &mut total));
}
