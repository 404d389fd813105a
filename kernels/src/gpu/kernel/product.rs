//! A plain column-major product that takes the very arguments that cuBLASLt does, for where it cannot serve.

use cubecl::prelude::*;

use super::matrix::Matrix;
use crate::gpu::gemm::{Gemm, MatrixLayout};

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

/// A row of `d` is a column of D.
#[cube]
pub fn product(a: &Matrix, b: &Matrix, bias: &Matrix, d: &mut Matrix, #[comptime] gemm: Gemm) {
    let at = d.spot();
    if at.row < comptime![d.shape.rows] {
        let (batch, j) = (at.row / comptime![gemm.d.cols], at.row % comptime![gemm.d.cols]);
        let second = select(at.col + 1 < comptime![gemm.d.rows], at.col + 1, at.col);
        let mut sums = if comptime![gemm.has_bias] { bias.read(0, at.col) } else { d.zeros() };
        for k in 0..comptime![gemm.depth()] {
            let right = element(b, batch, k, j, gemm.b, gemm.transpose_b);
            sums[0] += element(a, batch, at.col, k, gemm.a, gemm.transpose_a) * right;
            sums[1] += element(a, batch, second, k, gemm.a, gemm.transpose_a) * right;
        }
        d.store(at.row, at.col, &mut sums, gemm.add);
    }
}
