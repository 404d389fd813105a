//! Matrix products and convolutions, whose results are handed on a row at a time while still in cache.

use std::ops::Range;

use nwm_graph::Window;

use super::elementwise::Finisher;
use super::matrix::{Matrix, Scratch};
use super::tasks::{even_runs, for_each};
use super::vector::{self, LANES, vectorized};
use crate::Precision;
use crate::plan::Factor;

/// Finished rows of a product.
pub struct Strip<'a> {
    pub first: usize,
    pub sums: &'a mut [f32],
    pub stride: usize,
}

/// Computes `left · rightᵀ` on this thread. `finish`, an `#[inline(always)]` closure, is given each row in turn,
/// padded with arbitrary values to whole vectors.
#[inline(always)]
pub fn multiply(left: Factor<Matrix>, right: Factor<Matrix>, mut finish: impl FnMut(usize, &mut [f32])) {
    assert_eq!(left.shape()[1], right.shape()[1]);
    let finish = &mut |Strip { first, sums, stride }: Strip| {
        vectorized(
            #[inline(always)]
            || {
                for (i, row) in sums.chunks_exact_mut(stride).enumerate() {
                    finish(first + i, row);
                }
            },
        )
    };
    match left.stored.precision {
        Precision::F32 => multiply_f32(left, right, finish),
        Precision::Bf16 => super::bf16::multiply(left, right, finish),
    }
}

fn multiply_f32(left: Factor<Matrix>, right: Factor<Matrix>, finish: &mut dyn FnMut(Strip)) {
    assert_eq!([left.stored.precision, right.stored.precision], [Precision::F32; 2]);
    let ([rows, depth], [cols, _]) = (left.shape(), right.shape());
    let steps = |factor: Factor<Matrix>| {
        let stride = factor.stored.stride as isize;
        if factor.transposed { (1, stride) } else { (stride, 1) }
    };
    let ((left_row, left_depth), (right_row, right_depth)) = (steps(left), steps(right));
    let (mut scratch, stride) = (Scratch::default(), cols.next_multiple_of(LANES));
    let sums = scratch.floats(rows * stride);
    let (left, right) = (left.stored.address(0, 0).cast::<f32>(), right.stored.address(0, 0).cast::<f32>());
    // SAFETY: the shapes and strides are those of the three matrices.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, cols, depth,
            sums.as_mut_ptr(), 1, stride as isize, false,
            left, left_depth, left_row,
            right, right_row, right_depth,
            0.0, 1.0, false, false, false, gemm::Parallelism::None,
        );
    };
    finish(Strip { first: 0, sums, stride });
}

/// Cuts a result into blocks of at most `limit`, and further until every thread has an equal share.
fn blocks([rows, cols]: [usize; 2], limit: [usize; 2], precision: Precision) -> Vec<[Range<usize>; 2]> {
    // Float32 sums in an order that depends on the block, so its blocks must not depend on the machine.
    let threads = if precision == Precision::Bf16 { rayon::current_num_threads() } else { 4 };
    let (mut down, mut across) = (rows.div_ceil(limit[0]), cols.div_ceil(limit[1]));
    while !(down * across).is_multiple_of(threads) && down * across < 8 * threads {
        match (rows / down, cols / across) {
            (height, width) if width >= 128 && width > height / 2 => across += 1,
            (96.., _) => down += 1,
            _ => break,
        }
    }
    let columns = even_runs(cols, across, 64);
    let strips = even_runs(rows, down, 6).into_iter();
    strips.flat_map(|rows| columns.iter().map(move |cols| [rows.clone(), cols.clone()])).collect()
}

fn multiply_block(
    left: Factor<Matrix>,
    right: Factor<Matrix>,
    bias: Option<Matrix>,
    finisher: &Finisher,
    [rows, cols]: [Range<usize>; 2],
) {
    let mut scratch = Scratch::default();
    let spare = scratch.floats(cols.len());
    multiply(
        left,
        right.part(cols.clone(), 0..right.shape()[1]),
        #[inline(always)]
        |row, sums| {
            let sums = &mut sums[..cols.len()];
            if let Some(bias) = bias {
                vector::zip(sums, &bias.row(0)[cols.clone()], |sum, bias| sum + bias);
            }
            finisher.apply(rows.start + row, cols.start, sums, spare);
        },
    );
}

pub fn product(left: Factor<Matrix>, right: Factor<Matrix>, bias: Option<Matrix>, finisher: &Finisher) {
    let ([rows, depth], [cols, _]) = (left.shape(), right.shape());
    let limit = if left.transposed { [384, 384] } else { [800, (196_608 / depth).clamp(128, 512) / 64 * 64] };
    let blocks = blocks([rows, cols], limit, left.stored.precision);
    for_each(blocks.len(), |at| {
        multiply_block(left.part(blocks[at][0].clone(), 0..depth), right, bias, finisher, blocks[at].clone());
    });
}

/// Each block of pixels gathers its 3×3 neighbourhoods into rows, and multiplies those.
pub fn convolution(x: Matrix, weight: Matrix, bias: Matrix, window: Window, finisher: &Finisher) {
    let (side, out_side) = (window.input_side(), window.output_side());
    // The input coordinate under tap `tap` of output coordinate `at`.
    let source = |at: usize, tap: usize| {
        match window {
            Window::Same(_) => (at + tap).checked_sub(1),
            Window::Halve(_) => Some(2 * at + tap),
            Window::Double(_) => (at + tap).checked_sub(1).map(|doubled| doubled / 2),
        }
        .filter(|&found| found < side)
    };
    let pixels = out_side * out_side;
    // Images are cut alike, so that a result does not depend on its batch.
    let blocks = blocks([pixels, weight.rows], [weight.rows.clamp(96, 384), 512], x.precision);
    for_each(x.rows / (side * side) * blocks.len(), |task| {
        let (image, [rows, cols]) = (task / blocks.len(), blocks[task % blocks.len()].clone());
        let mut scratch = Scratch::default();
        let patches = scratch.matrix([rows.len(), weight.cols], x.precision);
        for (row, pixel) in rows.clone().enumerate() {
            for tap in 0..9 {
                let found = source(pixel / out_side, tap / 3).zip(source(pixel % out_side, tap % 3));
                patches.copy_row(row, tap * x.cols, x, found.map(|(y, x)| (image * side + y) * side + x));
            }
        }
        let rows = image * pixels + rows.start..image * pixels + rows.end;
        multiply_block(Factor::plain(patches), Factor::plain(weight), Some(bias), finisher, [rows, cols]);
    });
}
