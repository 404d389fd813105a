//! How fused attention moves through memory.
//!
//! A cube owns some rows of one head, of the queries or of the keys, 16 to a warp. The other side passes through
//! shared memory a tile at a time, while the next is on its way. There both are stored line by line: the same eight
//! columns of each row in turn, which is how tensor cores read them.

use cubecl::prelude::*;

use super::Chip;
use super::matrix::{Matrix, WIDE_LINE, Words, unpack};
use super::ptx::{Blocks, await_copies, pack, start_copy, start_product, start_shared_product};

const WARP: usize = 32;
const WARP_ROWS: usize = 16;
/// The tile in hand, and the one on its way.
const STAGES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Forward,
    QueryGradient,
    KeyGradient,
}

/// One side's rows in each sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Side {
    pub tokens: usize,
    /// Whether a row that all samples share comes after the tokens.
    pub extra: bool,
}

impl Side {
    pub fn count(self) -> usize {
        self.tokens + usize::from(self.extra)
    }

    /// Rows past the count repeat the last.
    pub fn padded(self) -> usize {
        self.count().next_multiple_of(WARP_ROWS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Course {
    pub part: Part,
    pub samples: usize,
    pub heads: usize,
    /// Of a head.
    pub size: usize,
    pub queries: Side,
    pub keys: Side,
}

impl Course {
    /// Larger heads would not fit in registers.
    pub const MAX_SIZE: usize = 128;

    /// Whether a thread needs most of the registers that it may have.
    fn is_heavy(self) -> bool {
        self.size > 80
    }

    pub fn threads(self) -> usize {
        if self.part == Part::Forward && self.own().count() > 64 && !self.is_heavy() { 256 } else { 128 }
    }

    /// The cubes that must fit on one multiprocessor, which bounds their registers.
    pub fn residents(self, chip: Chip) -> usize {
        match self.part {
            _ if self.is_heavy() => 1,
            Part::QueryGradient if chip.is_hopper() => 3,
            _ => 2,
        }
    }

    pub fn cubes(self) -> usize {
        self.samples * self.heads * self.cubes_per_head()
    }

    fn cubes_per_head(self) -> usize {
        self.own().count().div_ceil(self.own_rows())
    }

    fn own(self) -> Side {
        if self.part == Part::KeyGradient { self.keys } else { self.queries }
    }

    fn passing(self) -> Side {
        if self.part == Part::KeyGradient { self.queries } else { self.keys }
    }

    fn own_rows(self) -> usize {
        self.threads() / WARP * WARP_ROWS
    }

    pub fn lines(self) -> usize {
        self.size / WIDE_LINE
    }

    /// Rows in a tile.
    pub fn tile(self) -> usize {
        if self.is_heavy() { 32 } else { 64 }
    }

    /// The tiles before the last.
    pub fn whole_tiles(self) -> usize {
        (self.passing().count() - 1) / self.tile()
    }

    /// The rows that count in the last tile.
    pub fn rest(self) -> usize {
        self.passing().count() - self.whole_tiles() * self.tile()
    }

    /// Vectors from one line of a tile to the next. The spare one spreads a row's lines over the banks.
    fn pitch(rows: usize) -> usize {
        rows + 1
    }

    /// A product takes two lines at a time, so an odd one is followed by zeros.
    fn own_lines(self) -> usize {
        self.lines().next_multiple_of(2)
    }

    fn own_vectors(self) -> usize {
        self.own_lines() * Self::pitch(self.own_rows())
    }

    fn tile_vectors(self) -> usize {
        self.lines() * Self::pitch(self.tile())
    }

    /// Two tiles, and two floats for each of their rows.
    fn stage_vectors(self) -> usize {
        2 * self.tile_vectors() + self.tile() / 2
    }

    fn own_matrices(self) -> usize {
        match self.part {
            Part::Forward => 1,
            Part::QueryGradient => 3,
            Part::KeyGradient => 2,
        }
    }
}

/// A cube's place, and its shared memory, in which places count vectors of 16 bytes.
#[derive(CubeType)]
pub struct Sweep {
    shared: SharedMemory<u32>,
    /// Counts through all samples.
    pub head: usize,
    sample: usize,
    col: usize,
    first: usize,
    #[cube(comptime)]
    pub course: Course,
    #[cube(comptime)]
    pub chip: Chip,
}

#[cube]
impl Sweep {
    pub fn new(#[comptime] course: Course, #[comptime] chip: Chip) -> Sweep {
        let vectors = comptime![STAGES * course.stage_vectors() + course.own_matrices() * course.own_vectors()];
        let head = CUBE_POS / comptime![course.cubes_per_head()];
        Sweep {
            shared: SharedMemory::<u32>::new_aligned(comptime![4 * vectors], 128usize),
            head,
            sample: head / comptime![course.heads],
            col: head % comptime![course.heads] * comptime![course.size],
            first: CUBE_POS % comptime![course.cubes_per_head()] * comptime![course.own_rows()],
            course,
            chip,
        }
    }

    /// The token of this thread's upper or lower row.
    pub fn token(&self, half: usize) -> usize {
        self.first + own_row(half)
    }

    fn own_start(&self, slot: usize) -> usize {
        slot * comptime![self.course.own_vectors()] + comptime![STAGES * self.course.stage_vectors()]
    }

    fn tile_start(&self, tile: usize, slot: usize) -> usize {
        tile % STAGES * comptime![self.course.stage_vectors()] + slot * comptime![self.course.tile_vectors()]
    }

    /// The `rows` from token `first` on, which are all `within` the side's tokens or may not be.
    fn fetch(
        &self,
        to: usize,
        x: &Matrix,
        extra: &Matrix,
        first: usize,
        #[comptime] rows: usize,
        #[comptime] side: Side,
        #[comptime] within: bool,
    ) {
        let lines = comptime![self.course.lines()];
        let at_once = comptime![self.course.threads() / lines];
        let (upper, line) = (UNIT_POS as usize / lines, UNIT_POS as usize % lines);
        let (col, start) = (self.col + line * WIDE_LINE, self.sample * side.tokens);
        #[unroll]
        for pass in 0..comptime![rows.div_ceil(at_once)] {
            let row = upper + pass * at_once;
            let (token, place) = (first + row, to + line * comptime![Course::pitch(rows)] + row);
            if upper < at_once && row < rows {
                if within {
                    start_copy(&self.shared, place, x, x.vector(start + token, col));
                } else if token < comptime![side.padded()] {
                    if comptime![side.extra] && token >= side.tokens {
                        start_copy(&self.shared, place, extra, extra.vector(0, col));
                    } else {
                        let token = usize::min(token, comptime![side.tokens - 1]);
                        start_copy(&self.shared, place, x, x.vector(start + token, col));
                    }
                }
            }
        }
    }

    /// They arrive with the first tile.
    pub fn fetch_own(&mut self, slot: usize, x: &Matrix, extra: &Matrix) {
        let rows = comptime![self.course.own_rows()];
        self.fetch(self.own_start(slot), x, extra, self.first, rows, comptime![self.course.own()], false);
        #[unroll]
        for word in comptime![2 * self.course.lines()]..comptime![2 * self.course.own_lines()] {
            let at = self.own_word(slot, word);
            self.shared[at] = 0;
        }
    }

    /// Of both matrices of the passing side.
    pub fn fetch_tile(&self, tile: usize, a: &Matrix, b: &Matrix, extra_a: &Matrix, extra_b: &Matrix) {
        let (rows, side) = (comptime![self.course.tile()], comptime![self.course.passing()]);
        if tile < comptime![side.tokens / rows] {
            self.fetch(self.tile_start(tile, 0), a, extra_a, tile * rows, rows, side, true);
            self.fetch(self.tile_start(tile, 1), b, extra_b, tile * rows, rows, side, true);
        } else if tile <= comptime![self.course.whole_tiles()] {
            self.fetch(self.tile_start(tile, 0), a, extra_a, tile * rows, rows, side, false);
            self.fetch(self.tile_start(tile, 1), b, extra_b, tile * rows, rows, side, false);
        }
    }

    /// Two floats for each row of a tile, from this head's row of `notes`. They arrive with the tile.
    pub fn fetch_notes(&self, tile: usize, notes: &Matrix) {
        let (rows, row) = (comptime![self.course.tile()], 2 * UNIT_POS as usize);
        if row < rows && tile * rows + row < comptime![self.course.passing().padded()] {
            let from = notes.vector(self.head, 2 * (tile * rows + row));
            start_copy(&self.shared, self.tile_start(tile, 2) + row / 2, notes, from);
        }
    }

    /// For the row of the tile that float `index` of a [`Self::score`] belongs to.
    pub fn note(&self, tile: usize, index: usize, which: usize) -> f32 {
        f32::reinterpret(self.shared[4 * self.tile_start(tile, 2) + 2 * column(index) + which])
    }

    /// Waits for the next tile, and until all threads are done with the one before.
    pub fn advance(&self) {
        await_copies(self.chip);
        sync_cube();
    }

    fn own_word(&self, slot: usize, word: usize) -> usize {
        let line = word / 2 * comptime![Course::pitch(self.course.own_rows())];
        4 * (self.own_start(slot) + line + own_row(word % 2)) + UNIT_POS as usize % 4
    }

    /// As the left factor of a product.
    pub fn own(&self, slot: usize) -> Array<u32> {
        let count = comptime![2 * self.course.own_lines()];
        let mut words = Array::<u32>::new(count);
        #[unroll]
        for word in 0..count {
            words[word] = self.shared[self.own_word(slot, word)];
        }
        words
    }

    /// Starts `own · tileᵀ` of one slot, for the tile's first `rows`.
    pub fn score(&self, tile: usize, slot: usize, #[comptime] rows: usize) -> Array<f32> {
        let depth = comptime![(self.course.lines(), Course::pitch(self.course.tile()))];
        let (mut scores, start) = (Array::<f32>::new(comptime![rows / 2]), self.tile_start(tile, slot));
        let blocks = comptime![Blocks { depth, columns: (rows / 8, 8), mixes: false }];
        if comptime![self.chip.is_hopper()] {
            // Some assemblers overwrite registers that `wgmma` reads in every turn of a loop, so they hold no own rows.
            let own = self.own_start(slot) + UNIT_POS as usize / (4 * WARP) * (4 * WARP_ROWS);
            let pitch = comptime![Course::pitch(self.course.own_rows())];
            start_shared_product(&mut scores, own, pitch, &self.shared, start, blocks);
        } else {
            start_product(&mut scores, &self.own(slot), &self.shared, start, blocks, self.chip);
        }
        scores
    }

    /// Starts to add `weights · tile` to `sums`.
    pub fn mix(&self, sums: &mut Array<f32>, weights: &Array<f32>, tile: usize, slot: usize, #[comptime] rows: usize) {
        let mut words = Array::<u32>::new(comptime![rows / 4]);
        #[unroll]
        for word in 0..comptime![rows / 4] {
            words[word] = pack(weights[2 * word], weights[2 * word + 1]);
        }
        let columns = comptime![(self.course.lines(), Course::pitch(self.course.tile()))];
        let blocks = comptime![Blocks { depth: (rows / 8, 8), columns, mixes: true }];
        start_product(sums, &words, &self.shared, self.tile_start(tile, slot), blocks, self.chip);
    }

    /// Writes the own rows, times a factor for the upper and one for the lower. They pass through the warp's part of
    /// `slot`, so as to leave in whole lines. The extra row goes to this sample's row of `extra`, which is float32.
    pub fn store(
        &mut self,
        slot: usize,
        sums: &Array<f32>,
        factors: &Array<f32>,
        out: &mut Matrix,
        extra: &mut Matrix,
    ) {
        let (lines, side) = (comptime![self.course.lines()], comptime![self.course.own()]);
        // Another warp's product may still be reading the slot.
        sync_cube();
        #[unroll]
        for word in 0..comptime![2 * lines] {
            let (at, factor) = (self.own_word(slot, word), factors[word % 2]);
            self.shared[at] = pack(sums[2 * word] * factor, sums[2 * word + 1] * factor);
        }
        sync_plane();
        #[unroll]
        for pass in 0..comptime![lines.div_ceil(2)] {
            let item = UNIT_POS as usize % WARP + pass * WARP;
            let (row, line) = (UNIT_POS as usize / WARP * WARP_ROWS + item / lines, item % lines);
            let (token, col) = (self.first + row, self.col + line * WIDE_LINE);
            if item < comptime![WARP_ROWS * lines] && token < comptime![side.count()] {
                let from = self.own_start(slot) + line * comptime![Course::pitch(self.course.own_rows())] + row;
                let mut words = Vector::<u32, Words>::new(0u32);
                #[unroll]
                for word in 0..4usize {
                    words[word] = self.shared[4 * from + word];
                }
                if comptime![side.extra] && token == comptime![side.tokens] {
                    extra.write(self.sample, col, &unpack(words));
                } else {
                    let to = out.vector(self.sample * comptime![side.tokens] + token, col);
                    out.words[to] = words;
                }
            }
        }
    }
}

#[cube]
fn own_row(half: usize) -> usize {
    UNIT_POS as usize / WARP * WARP_ROWS + UNIT_POS as usize % WARP / 4 + 8 * half
}

/// Of float `index` of this thread's part of a product.
#[cube]
pub fn column(index: usize) -> usize {
    index / 4 * 8 + index % 2 + UNIT_POS as usize % 4 * 2
}
