//! Matrices as kernels see them: 32-bit words, each one float32 or two bf16.
//!
//! The kernels never name bf16 as a type, so they also run on devices that lack it.

use cubecl::prelude::*;

use super::{Chip, ptx};

pub const WIDE_LINE: usize = 8;

// Words in one access: half a line.
define_size!(pub Words);

/// Lengths count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// bf16, or else float32.
    pub rounded: bool,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl Shape {
    pub fn lines(self, line: usize) -> usize {
        self.rows * self.cols.div_ceil(line)
    }
}

#[derive(CubeType)]
pub struct Matrix {
    pub words: Array<Vector<u32, Words>>,
    #[cube(comptime)]
    pub shape: Shape,
    #[cube(comptime)]
    pub line: usize,
    #[cube(comptime)]
    pub chip: Chip,
}

/// The line of a matrix that this thread is to write, if `row` is within it.
#[derive(CubeType)]
pub struct Spot {
    pub row: usize,
    pub col: usize,
}

#[cube]
impl Matrix {
    pub fn spot(&self) -> Spot {
        self.spot_of(ABSOLUTE_POS)
    }

    pub fn spot_of(&self, line: usize) -> Spot {
        let across = comptime![self.shape.cols.div_ceil(self.line)];
        Spot { row: line / across, col: line % across * self.line }
    }

    pub fn index(&self, row: usize, col: usize) -> usize {
        row * comptime![self.shape.stride] + col + comptime![self.shape.offset]
    }

    /// Of the 16 bytes that start at an element. Only for kernels whose lines are wide.
    pub fn vector(&self, row: usize, col: usize) -> usize {
        let per_vector = comptime![if self.shape.rounded { 8 } else { 4 }];
        row * comptime![self.shape.stride / per_vector] + col / per_vector + comptime![self.shape.offset / per_vector]
    }

    /// One element. Only for kernels whose lines are two long.
    pub fn get(&self, row: usize, col: usize) -> f32 {
        let at = self.index(row, col);
        if comptime![self.shape.rounded] {
            let word = u32::cast_from(self.words[at / 2]);
            select(at % 2 == 1, high_half(word), low_half(word))
        } else {
            f32::reinterpret(u32::cast_from(self.words[at]))
        }
    }

    pub fn zeros(&self) -> Array<f32> {
        filled(0.0, self.line)
    }

    /// The line that starts at `col`, with a zero for what lies past the row's end.
    pub fn read(&self, row: usize, col: usize) -> Array<f32> {
        let mut values = self.zeros();
        if comptime![self.line < WIDE_LINE] {
            values[0] = self.get(row, col);
            if col + 1 < comptime![self.shape.cols] {
                values[1] = self.get(row, col + 1);
            }
        } else if comptime![self.shape.rounded] {
            put(&mut values, 0, &unpack(self.words[self.vector(row, col)]), WIDE_LINE);
        } else {
            #[unroll]
            for half in 0..2usize {
                let words = self.words[self.vector(row, col) + half];
                #[unroll]
                for i in 0..4usize {
                    values[4 * half + i] = f32::reinterpret(words[i]);
                }
            }
        }
        values
    }

    /// What lies past the row's end is left as it is.
    pub fn write(&mut self, row: usize, col: usize, values: &Array<f32>) {
        let at = if comptime![self.line < WIDE_LINE] { self.index(row, col) } else { self.vector(row, col) };
        if comptime![self.line < WIDE_LINE] {
            self.write_pair(at, values, col + 1 < comptime![self.shape.cols]);
        } else if comptime![self.shape.rounded] {
            let mut words = Vector::<u32, Words>::new(0u32);
            #[unroll]
            for i in 0..4usize {
                words[i] = pack(values[2 * i], values[2 * i + 1], self.chip);
            }
            self.words[at] = words;
        } else {
            #[unroll]
            for half in 0..2usize {
                let mut words = Vector::<u32, Words>::new(0u32);
                #[unroll]
                for i in 0..4usize {
                    words[i] = u32::reinterpret(values[4 * half + i]);
                }
                self.words[at + half] = words;
            }
        }
    }

    fn write_pair(&mut self, at: usize, values: &Array<f32>, both: bool) {
        if comptime![self.shape.rounded] {
            let mut word = pack(values[0], values[1], self.chip);
            if !both {
                word = (word & 0xffffu32) | (u32::cast_from(self.words[at / 2]) & 0xffff_0000u32);
            }
            self.words[at / 2] = Vector::new(word);
        } else {
            self.words[at] = Vector::new(u32::reinterpret(values[0]));
            if both {
                self.words[at + 1] = Vector::new(u32::reinterpret(values[1]));
            }
        }
    }

    /// Writes the line, or adds it to the one that is there.
    pub fn store(&mut self, row: usize, col: usize, values: &mut Array<f32>, #[comptime] add: bool) {
        if add {
            let before = self.read(row, col);
            #[unroll]
            for i in 0..self.line {
                values[i] += before[i];
            }
        }
        self.write(row, col, values);
    }
}

#[cube]
pub fn filled(value: f32, #[comptime] count: usize) -> Array<f32> {
    let mut values = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        values[i] = value;
    }
    values
}

/// Makes `from` run number `at` of `values`.
#[cube]
pub fn put(values: &mut Array<f32>, at: usize, from: &Array<f32>, #[comptime] count: usize) {
    #[unroll]
    for i in 0..count {
        values[at * count + i] = from[i];
    }
}

#[cube]
pub fn take(values: &Array<f32>, at: usize, #[comptime] count: usize) -> Array<f32> {
    let mut run = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        run[i] = values[at * count + i];
    }
    run
}

#[cube]
pub fn low_half(word: u32) -> f32 {
    f32::reinterpret(word << 16)
}

#[cube]
pub fn high_half(word: u32) -> f32 {
    f32::reinterpret(word & 0xffff_0000u32)
}

/// A wide line of bf16.
#[cube]
pub fn unpack(words: Vector<u32, Words>) -> Array<f32> {
    let mut values = Array::<f32>::new(WIDE_LINE);
    #[unroll]
    for i in 0..4usize {
        values[2 * i] = low_half(words[i]);
        values[2 * i + 1] = high_half(words[i]);
    }
    values
}

#[cube]
fn pack(low: f32, high: f32, #[comptime] chip: Chip) -> u32 {
    if comptime![chip.capability.is_some()] { ptx::pack(low, high) } else { (round(low) >> 16) | round(high) }
}

/// To the nearest bf16, ties to even, in the word's high half.
#[cube]
fn round(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    // A NaN may have every bit of its fraction set, and rounding it up would give −0.
    let is_nan = (bits & 0x7fff_ffffu32) > 0x7f80_0000u32;
    select(is_nan, 0x7fc0_0000u32, (bits + 0x7fffu32 + ((bits >> 16) & 1u32)) & 0xffff_0000u32)
}

/// The row that this thread's plane takes, and the first column of this thread's lines. The others follow at steps
/// of `plane` lines.
#[cube]
pub fn plane_spot(#[comptime] plane: usize, #[comptime] line: usize) -> Spot {
    Spot { row: ABSOLUTE_POS / plane, col: ABSOLUTE_POS % plane * line }
}
