//! Matrix products, whose results are handed on a row at a time while still in cache.

use std::ops::Range;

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

/// `left · rightᵀ`.
pub type Term<'a> = [Factor<Matrix<'a>>; 2];

/// Computes `left · rightᵀ` on this thread. `finish`, an `#[inline(always)]` closure, is given each row in turn,
/// padded with arbitrary values to whole vectors.
#[inline(always)]
pub fn multiply(left: Factor<Matrix>, right: Factor<Matrix>, finish: impl FnMut(usize, &mut [f32])) {
    add_up(&[[left, right]], finish)
}

/// As [`multiply`], for a sum of products that are shaped alike.
#[inline(always)]
fn add_up(terms: &[Term], mut finish: impl FnMut(usize, &mut [f32])) {
    let form = |term: &Term| term.map(|factor| (factor.shape(), factor.transposed, factor.stored.precision));
    let [([_, depth], _, precision), ([_, right_depth], _, right_precision)] = form(&terms[0]);
    assert!((depth, precision) == (right_depth, right_precision) && terms.iter().all(|it| form(it) == form(&terms[0])));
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
    match precision {
        Precision::F32 => add_up_f32(terms, finish),
        Precision::Bf16 => super::bf16::add_up(terms, finish),
    }
}

fn add_up_f32(terms: &[Term], finish: &mut dyn FnMut(Strip)) {
    let [[rows, depth], [cols, _]] = terms[0].map(Factor::shape);
    let (mut scratch, stride) = (Scratch::default(), cols.next_multiple_of(LANES));
    let sums = scratch.floats(rows * stride);
    for (number, term) in terms.iter().enumerate() {
        let [(left, left_row, left_depth), (right, right_row, right_depth)] = term.map(|factor| {
            let (start, stride) = (factor.stored.address(0, 0).cast::<f32>(), factor.stored.stride as isize);
            if factor.transposed { (start, 1, stride) } else { (start, stride, 1) }
        });
        // SAFETY: the shapes and strides are those of the three matrices.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, cols, depth,
                sums.as_mut_ptr(), 1, stride as isize, number > 0,
                left, left_depth, left_row,
                right, right_row, right_depth,
                1.0, 1.0, false, false, false, gemm::Parallelism::None,
            );
        };
    }
    finish(Strip { first: 0, sums, stride });
}

/// The largest block of a result whose left factor is not transposed.
pub fn plain_block(depth: usize) -> [usize; 2] {
    [800, (196_608 / depth).clamp(128, 512) / 64 * 64]
}

/// Cuts a result into blocks of at most `limit`, and further until every thread has an equal share.
pub fn blocks([rows, cols]: [usize; 2], limit: [usize; 2], precision: Precision) -> Vec<[Range<usize>; 2]> {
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

/// Computes a block of a result from `first_col` on. `place` says which row of the result, if any, each of its own is.
pub fn finish_block(
    terms: &[Term],
    bias: Option<Matrix>,
    finisher: &Finisher,
    first_col: usize,
    place: impl Fn(usize) -> Option<usize>,
) {
    let mut scratch = Scratch::default();
    let spare = scratch.floats(terms[0][1].shape()[0]);
    add_up(
        terms,
        #[inline(always)]
        |row, sums| {
            let (Some(row), sums) = (place(row), &mut sums[..spare.len()]) else { return };
            if let Some(bias) = bias {
                vector::zip(sums, &bias.row(0)[first_col..], |sum, bias| sum + bias);
            }
            finisher.apply(row, first_col, sums, spare);
        },
    );
}

pub fn product(left: Factor<Matrix>, right: Factor<Matrix>, bias: Option<Matrix>, finisher: &Finisher) {
    let ([rows, depth], [cols, _]) = (left.shape(), right.shape());
    let limit = if left.transposed { [384, 384] } else { plain_block(depth) };
    let blocks = blocks([rows, cols], limit, left.stored.precision);
    for_each(blocks.len(), |at| {
        let [rows, cols] = &blocks[at];
        let term = [left.part(rows.clone(), 0..depth), right.part(cols.clone(), 0..depth)];
        finish_block(&[term], bias, finisher, cols.start, |row| Some(rows.start + row));
    });
}
