//! A plain column-major product that takes the very arguments that cuBLASLt does, for where it cannot serve.

use cubecl::prelude::*;

use super::matrix::{Matrix, put, take};
use crate::gpu::gemm::{Gemm, MatrixLayout};

/// Columns of D that share a thread's reads of A.
const BAND: usize = 8;

impl Gemm {
    /// In each matrix of the batch.
    pub(super) fn bands(&self) -> usize {
        self.d.cols.div_ceil(BAND)
    }
}

/// Element `(i, j)` of one matrix of a batch, or of its transpose.
#[cube]
fn element(
    matrix: &Matrix,
    batch: usize,
    i: usize,
    j: usize,
    #[comptime] layout: MatrixLayout,
    #[comptime] transpose: bool,
) -> f32 {
    let within = if transpose { j + i * layout.leading } else { i + j * layout.leading };
    matrix.get(0, batch * layout.batch_stride + within)
}

/// A row of `d` is a column of D. A thread takes one line of a few of them.
#[cube]
pub fn product(a: &Matrix, b: &Matrix, bias: &Matrix, d: &mut Matrix, #[comptime] gemm: Gemm) {
    let (at, bands, cols) = (d.spot(), comptime![gemm.bands()], comptime![gemm.d.cols]);
    let (batch, first) = (at.row / bands, at.row % bands * BAND);
    if batch < comptime![gemm.batch] {
        let second = select(at.col + 1 < comptime![gemm.d.rows], at.col + 1, at.col);
        let mut sums = Array::<f32>::new(2 * BAND);
        #[unroll]
        for j in 0..BAND {
            put(&mut sums, j, &if comptime![gemm.has_bias] { bias.read(0, at.col) } else { d.zeros() }, 2usize);
        }
        for k in 0..comptime![gemm.depth()] {
            let upper = element(a, batch, at.col, k, gemm.a, gemm.transpose_a);
            let lower = element(a, batch, second, k, gemm.a, gemm.transpose_a);
            #[unroll]
            for j in 0..BAND {
                let right = element(b, batch, k, usize::min(first + j, comptime![cols - 1]), gemm.b, gemm.transpose_b);
                sums[2 * j] += upper * right;
                sums[2 * j + 1] += lower * right;
            }
        }
        #[unroll]
        for j in 0..BAND {
            if first + j < cols {
                d.store(batch * cols + first + j, at.col, &mut take(&sums, j, 2usize), gemm.add);
            }
        }
    }
}
