//! A row-major product restated in the column-major terms of cuBLASLt.

use super::kernel::Op;
use super::program::{Launch, Operand};
use crate::Precision;
use crate::plan::{Factor, Target};

/// `left · rightᵀ + bias`, for each of `batch` equal runs of the three matrices' stored rows.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub left: Factor<Operand>,
    pub right: Factor<Operand>,
    /// In the output's precision.
    pub bias: Option<Operand>,
    pub out: Target<Operand>,
    pub batch: usize,
}

/// A column-major matrix. Lengths count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixLayout {
    pub precision: Precision,
    pub rows: usize,
    pub cols: usize,
    pub leading: usize,
    pub batch_stride: usize,
    /// Of every column's address, in bytes.
    pub alignment: usize,
}

/// `D = op(A) · op(B) + bias`, plus `D` itself if `add` is set. The bias has an element for each row of `D`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub a: MatrixLayout,
    pub b: MatrixLayout,
    pub d: MatrixLayout,
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub batch: usize,
    pub has_bias: bool,
    pub add: bool,
}

impl Product {
    /// A, B and D. Read column by column, a row-major matrix is its own transpose, so `D = right · leftᵀ`.
    pub fn matrices(&self) -> [Operand; 3] {
        [self.right.stored, self.left.stored, self.out.to]
    }

    /// As a plain kernel, for where cuBLASLt is missing or has no algorithm.
    pub(super) fn plain(&self) -> Launch {
        let [a, b, d] = self.matrices();
        Launch::new(Op::Product(self.gemm()), &[a, b, self.bias.unwrap_or(a), d])
    }

    pub fn gemm(&self) -> Gemm {
        let [a, b, d] = self.matrices().map(|Operand { start, precision, rows, cols, stride, .. }| {
            let alignment = 1 << (start | (stride * precision.bytes()) | 256).trailing_zeros();
            let runs = rows / self.batch;
            MatrixLayout { precision, rows: cols, cols: runs, leading: stride, batch_stride: runs * stride, alignment }
        });
        let (transpose_a, transpose_b) = (!self.right.transposed, self.left.transposed);
        Gemm { a, b, d, transpose_a, transpose_b, batch: self.batch, has_bias: self.bias.is_some(), add: self.out.add }
    }
}

impl Gemm {
    /// The length that is summed over.
    pub fn depth(&self) -> usize {
        if self.transpose_a { self.a.rows } else { self.a.cols }
    }
}
