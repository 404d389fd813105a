//! Matrices as kernels see them: 32-bit words, each one float32 or two bf16.
//!
//! bf16 is converted with bit operations, so that the same kernels run on devices that lack the type.

use cubecl::prelude::*;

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
        let across = comptime![self.shape.cols.div_ceil(self.line)];
        Spot { row: ABSOLUTE_POS / across, col: ABSOLUTE_POS % across * self.line }
    }

    fn index(&self, row: usize, col: usize) -> usize {
        row * comptime![self.shape.stride] + col + comptime![self.shape.offset]
    }

    /// One element. Only for kernels whose lines are two long.
    pub fn get(&self, row: usize, col: usize) -> f32 {
        let at = self.index(row, col);
        if comptime![self.shape.rounded] {
            let word = u32::cast_from(self.words[at / 2]);
            f32::reinterpret(select(at % 2 == 1, word & 0xffff_0000u32, word << 16))
        } else {
            f32::reinterpret(u32::cast_from(self.words[at]))
        }
    }

    pub fn zeros(&self) -> Array<f32> {
        let mut values = Array::<f32>::new(self.line);
        #[unroll]
        for i in 0..self.line {
            values[i] = 0.0;
        }
        values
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
            let words = self.words[self.index(row, col) / 8];
            #[unroll]
            for i in 0..4usize {
                values[2 * i] = f32::reinterpret(words[i] << 16);
                values[2 * i + 1] = f32::reinterpret(words[i] & 0xffff_0000u32);
            }
        } else {
            #[unroll]
            for half in 0..2usize {
                let words = self.words[self.index(row, col) / 4 + half];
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
        let at = self.index(row, col);
        if comptime![self.line < WIDE_LINE] {
            self.write_pair(at, values, col + 1 < comptime![self.shape.cols]);
        } else if comptime![self.shape.rounded] {
            let mut words = Vector::<u32, Words>::new(0u32);
            #[unroll]
            for i in 0..4usize {
                words[i] = (round(values[2 * i]) >> 16) | round(values[2 * i + 1]);
            }
            self.words[at / 8] = words;
        } else {
            #[unroll]
            for half in 0..2usize {
                let mut words = Vector::<u32, Words>::new(0u32);
                #[unroll]
                for i in 0..4usize {
                    words[i] = u32::reinterpret(values[4 * half + i]);
                }
                self.words[at / 4 + half] = words;
            }
        }
    }

    fn write_pair(&mut self, at: usize, values: &Array<f32>, both: bool) {
        if comptime![self.shape.rounded] {
            let mut high = round(values[1]);
            if !both {
                high = u32::cast_from(self.words[at / 2]) & 0xffff_0000u32;
            }
            self.words[at / 2] = Vector::new((round(values[0]) >> 16) | high);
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

/// To the nearest bf16, ties to even, in the word's high half.
#[cube]
fn round(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    // NVIDIA's NaN has every bit of its fraction set, and rounding it up would give −0.
    let is_nan = (bits & 0x7fff_ffffu32) > 0x7f80_0000u32;
    select(is_nan, 0x7fc0_0000u32, (bits + 0x7fffu32 + ((bits >> 16) & 1u32)) & 0xffff_0000u32)
}

/// The row that this thread's plane takes, and the first column of this thread's lines. The others follow at steps
/// of `plane` lines.
#[cube]
pub fn plane_spot(#[comptime] plane: usize, #[comptime] line: usize) -> Spot {
    Spot { row: ABSOLUTE_POS / plane, col: ABSOLUTE_POS % plane * line }
}
