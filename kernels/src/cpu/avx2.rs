//! Float32 products in AVX2.

use std::arch::x86_64::*;

use super::matrix::{Matrix, Scratch};
use super::packed::{self, Pack, Source, TILE_ROWS, Tile, Tiling, prefetch};
use super::product::{Strip, Term};
use super::vector::LANES;
use crate::Precision;
use crate::plan::Factor;

/// Floats in a register.
const HALF: usize = LANES / 2;

fn available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Whether the processor has these vectors, and no wider ones.
pub fn is_widest() -> bool {
    available() && !is_x86_feature_detected!("avx512f")
}

pub fn add_up(terms: &[Term], finish: &mut dyn FnMut(Strip)) {
    assert!(available() && terms.as_flattened().iter().all(|factor| factor.stored.precision == Precision::F32));
    // SAFETY: just checked.
    unsafe { packed::add_up::<Floats>(terms, finish) }
}

struct Floats;

impl Tiling for Floats {
    const PER_WORD: usize = 1;
    const TILE_COLS: usize = LANES;
    const PACKED_ELEMENTS: usize = 64 << 10;
    const TILES: &[Tile] = &[tile];
    const PACK: Pack = pack;
}

/// # Safety
/// Each row of `source` must hold what `source` says it does.
#[target_feature(enable = "avx2,fma")]
unsafe fn tile(source: &Source, panel: &[u32], sums: &mut [f32], stride: usize, resume: bool) {
    assert!(sums.len() >= (TILE_ROWS - 1) * stride + LANES && panel.len() >= source.words * LANES);
    let (panel, sums) = (panel.as_ptr().cast::<f32>(), sums.as_mut_ptr());
    // SAFETY: `sums` and `panel` were just checked, and the caller vouches for the rows.
    unsafe {
        let mut totals = [_mm256_setzero_ps(); 2 * TILE_ROWS];
        let place = |at: usize| sums.add(at / 2 * stride + at % 2 * HALF);
        for (at, total) in totals.iter_mut().enumerate() {
            if resume {
                *total = _mm256_loadu_ps(place(at));
            }
            prefetch(place(at).wrapping_add(LANES));
        }
        for word in 0..source.words {
            let right = [_mm256_loadu_ps(panel.add(word * LANES)), _mm256_loadu_ps(panel.add(word * LANES + HALF))];
            for (totals, row) in totals.as_chunks_mut::<2>().0.iter_mut().zip(source.rows) {
                let left = _mm256_set1_ps(*row.add(word * source.step).cast());
                *totals = [_mm256_fmadd_ps(left, right[0], totals[0]), _mm256_fmadd_ps(left, right[1], totals[1])];
            }
        }
        for (at, &total) in totals.iter().enumerate() {
            _mm256_storeu_ps(place(at), total);
        }
    }
}

/// A factor as panels `[depth][width]`. Zeros fill the last [`LANES`] columns.
#[target_feature(enable = "avx2")]
fn pack<'s>(factor: Factor<Matrix>, width: usize, scratch: &'s mut Scratch) -> &'s [u32] {
    let ([count, depth], stored) = (factor.shape(), factor.stored);
    let panels = scratch.floats(count.next_multiple_of(width) * depth);
    let starts =
        (0..count.next_multiple_of(LANES)).step_by(HALF).map(|at| (at, at / width * width * depth + at % width));
    // Zeros for whatever lies outside the matrix.
    let load = |row: usize, col: usize| {
        let values = if row < stored.rows { stored.row(row).get(col..).unwrap_or_default() } else { &[] };
        let padded = || std::array::from_fn(|at| values.get(at).copied().unwrap_or(0.0));
        bytemuck::cast::<[f32; HALF], __m256>(values.first_chunk().copied().unwrap_or_else(padded))
    };
    let mut store =
        |at: usize, vector| panels[at..at + HALF].copy_from_slice(&bytemuck::cast::<__m256, [f32; HALF]>(vector));
    if factor.transposed {
        let starts = Vec::from_iter(starts);
        for word in 0..depth {
            for &(col, start) in &starts {
                prefetch(stored.address(word + 4, col));
                store(start + word * width, load(word, col));
            }
        }
    } else {
        for (first, start) in starts {
            for first_word in (0..depth).step_by(HALF) {
                let mut block = [_mm256_setzero_ps(); HALF];
                for (i, row) in block.iter_mut().enumerate() {
                    *row = load(first + i, first_word);
                    prefetch(stored.address(first + HALF + i, first_word));
                }
                (first_word..depth)
                    .zip(transpose(block))
                    .for_each(|(word, vector)| store(start + word * width, vector));
            }
        }
    }
    bytemuck::cast_slice(panels)
}

/// Two perfect shuffles transpose the four corners, and then two corners change places.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose(mut rows: [__m256; HALF]) -> [__m256; HALF] {
    for _ in 0..2 {
        for four in rows.as_chunks_mut::<4>().0 {
            let [a, b, c, d] = *four;
            *four = [
                _mm256_unpacklo_ps(a, c),
                _mm256_unpackhi_ps(a, c),
                _mm256_unpacklo_ps(b, d),
                _mm256_unpackhi_ps(b, d),
            ];
        }
    }
    for i in 0..4 {
        let (upper, lower) = (rows[i], rows[i + 4]);
        (rows[i], rows[i + 4]) =
            (_mm256_permute2f128_ps::<0x20>(upper, lower), _mm256_permute2f128_ps::<0x31>(upper, lower));
    }
    rows
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// A processor with wider vectors reaches this code in no other test.
    #[test]
    fn products_of_whole_numbers_are_exact_at_any_shape() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for case in 0..200 {
            let [rows, cols, depth] =
                [60, 300, 700].map(|limit| rng.random_range(1..if case % 3 == 0 { limit } else { 20 }));
            let mut values =
                [rows, cols].map(|count| Vec::from_iter((0..count * depth).map(|_| rng.random_range(-9..9) as f32)));
            let (turned, counts) = ([case % 2 == 1, case % 4 > 1], [rows, cols]);
            let at = |side: usize, i: usize, k: usize| {
                values[side][if turned[side] { k * counts[side] + i } else { i * depth + k }]
            };
            let expected = (0..rows * cols)
                .map(|n| (0..depth).map(|k| 2.0 * at(0, n / cols, k) * at(1, n % cols, k)).sum::<f32>());
            let (expected, mut found) = (Vec::from_iter(expected), Vec::<f32>::new());
            let matrices = values.each_mut().map(|values| Matrix::over(values, Precision::F32));
            let term = [0, 1].map(|side| {
                let shape = if turned[side] { [depth, counts[side]] } else { [counts[side], depth] };
                Factor { stored: matrices[side].carve(0, Precision::F32, shape, shape[1]), transposed: turned[side] }
            });
            add_up(&[term, term], &mut |strip| {
                strip.sums.chunks(strip.stride).for_each(|row| found.extend(&row[..cols]))
            });
            assert_eq!(found, expected, "{rows} {cols} {depth} {turned:?}");
        }
    }
}
