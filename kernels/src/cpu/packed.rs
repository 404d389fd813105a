//! Products by tiles that are held in registers, for any instruction set of x86-64.
//!
//! The unit is the 32-bit word. The right factor is packed into panels `[words][a tile's columns]`, and each word of
//! the left one is broadcast.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::iter::repeat;

use super::matrix::{Matrix, Scratch};
use super::product::{Strip, Term};
use super::tasks::even_runs;
use super::vector::LANES;
use crate::plan::Factor;

pub const TILE_ROWS: usize = 6;
/// The panel width of a packed left factor: whole vectors, and whole tiles.
const LEFT_PANEL: usize = 48;

/// Multiplies the rows by a panel into the sums, which have a stride, and are either added to or replaced.
pub type Tile = unsafe fn(&Source, &[u32], &mut [f32], usize, bool);
/// Makes panels of a width.
pub type Pack = for<'s> unsafe fn(Factor<Matrix>, usize, &'s mut Scratch) -> &'s [u32];

pub trait Tiling {
    /// Elements, which are neighbours along the summed axis.
    const PER_WORD: usize;
    const TILE_COLS: usize;
    /// Of the right factor that are packed at once, to stay in the second-level cache.
    const PACKED_ELEMENTS: usize;
    /// For each multiple of [`LANES`] columns.
    const TILES: &[Tile];
    const PACK: Pack;
}

#[inline(always)]
pub fn prefetch<T>(address: *mut T) {
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// # Safety
/// The processor must have the instructions of `T`, and the factors its precision.
pub unsafe fn add_up<T: Tiling>(terms: &[Term], finish: &mut dyn FnMut(Strip)) {
    let [[rows, depth], [cols, _]] = terms[0].map(Factor::shape);
    let stride = cols.next_multiple_of(LANES);
    let budget = if terms[0][0].transposed { T::PACKED_ELEMENTS / 2 } else { T::PACKED_ELEMENTS };
    // The runs depend on the shape alone and continue one sum, so how a product is cut never changes its result.
    let runs = even_runs(depth, depth.div_ceil((budget / stride).max(128)), 32);
    let [mut sums, mut packed_left, mut packed_right] = <[Scratch; 3]>::default();
    let last = terms.len() * runs.len() - 1;
    let kept_rows = if last > 0 { rows.next_multiple_of(TILE_ROWS) } else { TILE_ROWS };
    let sums = sums.floats(kept_rows * stride);

    for (number, ([left, right], run)) in terms.iter().flat_map(|term| repeat(term).zip(&runs)).enumerate() {
        let (left, words) = (left.part(0..rows, run.clone()), run.len().div_ceil(T::PER_WORD));
        // SAFETY: the caller vouches for the instructions.
        let (panels, left_panels) = unsafe {
            let panels = T::PACK(right.part(0..cols, run.clone()), T::TILE_COLS, &mut packed_right);
            (panels, left.transposed.then(|| T::PACK(left, LEFT_PANEL, &mut packed_left)))
        };
        for first in (0..rows).step_by(TILE_ROWS) {
            let count = TILE_ROWS.min(rows - first);
            let sums = &mut sums[first % kept_rows * stride..][..TILE_ROWS * stride];
            // A short strip repeats its last row.
            let row = |i: usize| first + i.min(count - 1);
            let source = match left_panels {
                Some(panels) => {
                    let start =
                        |row: usize| &raw const panels[row / LEFT_PANEL * LEFT_PANEL * words + row % LEFT_PANEL];
                    Source { rows: std::array::from_fn(|i| start(row(i))), step: LEFT_PANEL, words, odd: false }
                }
                None => {
                    let rows = std::array::from_fn(|i| left.stored.address(row(i), 0).cast_const().cast());
                    Source { rows, step: 1, words: run.len() / T::PER_WORD, odd: run.len() % T::PER_WORD > 0 }
                }
            };
            let lines = words.div_ceil(LANES);
            let share = lines.div_ceil(stride.div_ceil(T::TILE_COLS));
            for (index, col) in (0..stride).step_by(T::TILE_COLS).enumerate() {
                if !left.transposed {
                    for line in index * share..lines.min((index + 1) * share) {
                        for next in first + TILE_ROWS..first + 2 * TILE_ROWS {
                            prefetch(left.stored.address(next, LANES * T::PER_WORD * line));
                        }
                    }
                }
                let (panel, sums) = (&panels[col * words..][..T::TILE_COLS * words], &mut sums[col..]);
                let tile = T::TILES[(stride - col).min(T::TILE_COLS) / LANES - 1];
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
pub struct Source {
    pub rows: [*const u32; TILE_ROWS],
    /// From one word to the next.
    pub step: usize,
    pub words: usize,
    /// Whether a lone element follows the words.
    pub odd: bool,
}
