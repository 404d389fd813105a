//! Products and rounding in AVX-512 BF16.
//!
//! `dpbf16` multiplies pairs of bf16 that are neighbours along the summed axis, so the unit here is the 32-bit pair.
//! The right factor is packed into panels `[pairs][64 columns]`; each pair of the left one is broadcast.

use std::arch::x86_64::*;
use std::iter::repeat;
use std::mem::transmute;

use half::bf16;

use super::matrix::{Matrix, Scratch};
use super::product::{Strip, Term};
use super::tasks::even_runs;
use super::vector::LANES;
use crate::Precision;
use crate::plan::Factor;

const TILE_ROWS: usize = 6;
const TILE_COLS: usize = 4 * LANES;
/// The panel width of a packed left factor: whole vectors, and whole tiles.
const LEFT_PANEL: usize = 48;
/// Elements of the right factor that are packed at once, to stay in the second-level cache.
const PACKED_ELEMENTS: usize = 192 << 10;

pub fn available() -> bool {
    static FOUND: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512dq")
    });
    *FOUND
}

#[inline(always)]
pub fn round(values: &[f32], rounded: &mut [bf16]) {
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    fn convert(values: &[f32], rounded: &mut [bf16]) {
        let (from, to, whole) = (values.as_ptr(), rounded.as_mut_ptr(), values.len() / 32 * 32);
        let mask = low_bits(values.len() - whole);
        // SAFETY: the slices are equally long, and the mask covers their last elements alone.
        unsafe {
            for at in (0..whole).step_by(32) {
                let both = _mm512_cvtne2ps_pbh(_mm512_loadu_ps(from.add(at + 16)), _mm512_loadu_ps(from.add(at)));
                _mm512_storeu_si512(to.add(at).cast(), transmute::<__m512bh, __m512i>(both));
            }
            if mask != 0 {
                let low = _mm512_maskz_loadu_ps(mask as u16, from.add(whole));
                let high = _mm512_maskz_loadu_ps((mask >> 16) as u16, from.wrapping_add(whole + 16));
                let both = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
                _mm512_mask_storeu_epi16(to.add(whole).cast(), mask, both);
            }
        }
    }
    assert_eq!(values.len(), rounded.len());
    // SAFETY: an engine holds bf16 only where `available` is true.
    unsafe { convert(values, rounded) }
}

/// A mask of the first `count` of 32 elements.
#[inline(always)]
fn low_bits(count: usize) -> u32 {
    ((1u64 << count.min(32)) - 1) as u32
}

pub fn add_up(terms: &[Term], finish: &mut dyn FnMut(Strip)) {
    assert!(available() && terms.as_flattened().iter().all(|factor| factor.stored.precision == Precision::Bf16));
    // SAFETY: just checked.
    unsafe { add_up_packed(terms, finish) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn add_up_packed(terms: &[Term], finish: &mut dyn FnMut(Strip)) {
    let [[rows, depth], [cols, _]] = terms[0].map(Factor::shape);
    let stride = cols.next_multiple_of(LANES);
    let budget = if terms[0][0].transposed { PACKED_ELEMENTS / 2 } else { PACKED_ELEMENTS };
    // The runs depend on the shape alone and continue one sum, so how a product is cut never changes its result.
    let runs = even_runs(depth, depth.div_ceil((budget / stride).max(128)), 32);
    let [mut sums, mut packed_left, mut packed_right] = <[Scratch; 3]>::default();
    let last = terms.len() * runs.len() - 1;
    let kept_rows = if last > 0 { rows.next_multiple_of(TILE_ROWS) } else { TILE_ROWS };
    let sums = sums.floats(kept_rows * stride);

    for (number, ([left, right], run)) in terms.iter().flat_map(|term| repeat(term).zip(&runs)).enumerate() {
        let (left, pairs) = (left.part(0..rows, run.clone()), run.len().div_ceil(2));
        let panels = pack(right.part(0..cols, run.clone()), TILE_COLS, &mut packed_right);
        let left_panels = left.transposed.then(|| pack(left, LEFT_PANEL, &mut packed_left));
        for first in (0..rows).step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(rows - first);
            let sums = &mut sums[first % kept_rows * stride..][..TILE_ROWS * stride];
            // A short strip repeats its last row.
            let row = |i: usize| first + i.min(count - 1);
            let source = match left_panels {
                Some(panels) => {
                    let start =
                        |row: usize| &raw const panels[row / LEFT_PANEL * LEFT_PANEL * pairs + row % LEFT_PANEL];
                    Source { rows: std::array::from_fn(|i| start(row(i))), step: LEFT_PANEL, pairs, odd: false }
                }
                None => {
                    let rows = std::array::from_fn(|i| left.stored.address(row(i), 0).cast_const().cast());
                    Source { rows, step: 1, pairs: run.len() / 2, odd: run.len() % 2 == 1 }
                }
            };
            let lines = (2 * run.len()).div_ceil(64);
            let share = lines.div_ceil(stride.div_ceil(TILE_COLS));
            for (index, col) in (0..stride).step_by(TILE_COLS).enumerate() {
                if !left.transposed {
                    for line in index * share..lines.min((index + 1) * share) {
                        for next in first + TILE_ROWS..first + 2 * TILE_ROWS {
                            _mm_prefetch::<_MM_HINT_T0>(left.stored.address(next, 32 * line).cast());
                        }
                    }
                }
                let (panel, sums) = (&panels[col * pairs..][..TILE_COLS * pairs], &mut sums[col..]);
                let tile = [tile::<1>, tile::<2>, tile::<3>, tile::<4>][(stride - col).min(TILE_COLS) / LANES - 1];
                // SAFETY: `source` names rows of `left`, or of its panels, that hold the whole run.
                unsafe { tile(&source, panel, sums, stride, number > 0) };
            }
            if number == last {
                finish(Strip { first, sums: &mut sums[..count * stride], stride });
            }
        }
    }
}

/// The rows of the left factor that one tile reads.
struct Source {
    rows: [*const u32; TILE_ROWS],
    /// From one pair to the next.
    step: usize,
    pairs: usize,
    /// Whether a lone element follows the pairs.
    odd: bool,
}

/// Six rows by `V` vectors of sums, held in registers.
///
/// # Safety
/// Each row of `source` must hold what `source` says it does, and `panel` as many pairs.
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
unsafe fn tile<const V: usize>(source: &Source, panel: &[u32], sums: &mut [f32], stride: usize, resume: bool) {
    assert!(sums.len() >= (TILE_ROWS - 1) * stride + V * LANES);
    let (panel, sums) = (panel.as_ptr(), sums.as_mut_ptr());
    // SAFETY: `sums` was just checked, and the caller vouches for the factors.
    unsafe {
        let mut totals = [[_mm512_setzero_ps(); V]; TILE_ROWS];
        if resume {
            for (row, totals) in totals.iter_mut().enumerate() {
                for (v, total) in totals.iter_mut().enumerate() {
                    *total = _mm512_loadu_ps(sums.add(row * stride + v * LANES));
                }
            }
        }
        macro_rules! add_pair {
            ($pair:expr, $unit:ty) => {
                let mut right = [_mm512_setzero_si512(); V];
                for (v, right) in right.iter_mut().enumerate() {
                    *right = _mm512_loadu_si512(panel.add($pair * TILE_COLS + v * LANES).cast());
                }
                for (totals, row) in totals.iter_mut().zip(source.rows) {
                    let left = _mm512_set1_epi32(row.add($pair * source.step).cast::<$unit>().read_unaligned().into());
                    for (total, right) in totals.iter_mut().zip(right) {
                        let [left, right] = transmute::<[__m512i; 2], [__m512bh; 2]>([left, right]);
                        *total = _mm512_dpbf16_ps(*total, left, right);
                    }
                }
            };
        }
        for pair in 0..source.pairs {
            add_pair!(pair, i32);
        }
        if source.odd {
            add_pair!(source.pairs, u16);
        }
        for (row, totals) in totals.iter().enumerate() {
            for (v, &total) in totals.iter().enumerate() {
                _mm512_storeu_ps(sums.add(row * stride + v * LANES), total);
            }
        }
    }
}

/// A factor as panels `[pairs][width]`. Zeros fill an odd depth and the last vector.
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
fn pack<'s>(factor: Factor<Matrix>, width: usize, scratch: &'s mut Scratch) -> &'s [u32] {
    let ([count, depth], stored) = (factor.shape(), factor.stored);
    let pairs = depth.div_ceil(2);
    let panels: &mut [u32] = bytemuck::cast_slice_mut(scratch.floats(count.next_multiple_of(width) * pairs));
    let base = panels.as_mut_ptr();
    let column = |at: usize| base.wrapping_add(at / width * width * pairs + at % width);
    // Up to 32 elements, and zeros for whatever lies outside the matrix.
    let load = |row: usize, col: usize| {
        let mask = if row < stored.rows { low_bits(stored.cols - col) } else { 0 };
        // SAFETY: the mask covers elements of the matrix alone.
        unsafe { _mm512_maskz_loadu_epi16(mask, stored.address(row, col).cast()) }
    };
    // SAFETY (both stores): a vector's columns lie in one panel, and `pair < pairs`.
    if factor.transposed {
        let weave = |half: usize| {
            let order: [u16; 32] = std::array::from_fn(|i| (16 * half + i / 2 + 32 * (i % 2)) as u16);
            bytemuck::cast::<_, __m512i>(order)
        };
        let (low, high) = (weave(0), weave(1));
        let columns: Vec<*mut u32> = (0..count).step_by(LANES).map(column).collect();
        for pair in 0..pairs {
            for (block, columns) in columns.chunks(2).enumerate() {
                let (even, odd) = (load(2 * pair, 32 * block), load(2 * pair + 1, 32 * block));
                for ahead in [8, 9] {
                    _mm_prefetch::<_MM_HINT_T0>(stored.address(2 * pair + ahead, 32 * block).cast());
                }
                for (column, order) in columns.iter().zip([low, high]) {
                    let woven = _mm512_permutex2var_epi16(even, order, odd);
                    unsafe { _mm512_storeu_si512(column.add(pair * width).cast(), woven) };
                }
            }
        }
    } else {
        for first in (0..count).step_by(LANES) {
            let column = column(first);
            for first_pair in (0..pairs).step_by(LANES) {
                let mut block = [_mm512_setzero_si512(); LANES];
                for (i, row) in block.iter_mut().enumerate() {
                    *row = load(first + i, 2 * first_pair);
                    _mm_prefetch::<_MM_HINT_T1>(stored.address(first + LANES + i, 2 * first_pair).cast());
                }
                for (pair, vector) in (first_pair..pairs).zip(transpose(block)) {
                    unsafe { _mm512_storeu_si512(column.add(pair * width).cast(), vector) };
                }
            }
        }
    }
    panels
}

/// Four perfect shuffles transpose 16 × 16 pairs.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose(mut rows: [__m512i; LANES]) -> [__m512i; LANES] {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for _ in 0..4 {
        let before = rows;
        for i in 0..LANES / 2 {
            rows[2 * i] = _mm512_permutex2var_epi32(before[i], low, before[i + 8]);
            rows[2 * i + 1] = _mm512_permutex2var_epi32(before[i], high, before[i + 8]);
        }
    }
    rows
}
