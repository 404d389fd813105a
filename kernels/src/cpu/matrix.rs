//! Matrices in host memory, read and written a row at a time as float32.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::vector;
use crate::Precision;
use crate::plan::{Factor, Target};

/// Threads share a matrix, and write to it, through copies of this handle. Bounds are checked. What is not is that
/// no element is written while another thread uses it, or while a slice of it is held: a plan never gives a step
/// overlapping buffers, and each kernel hands its tasks disjoint parts of what it writes.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    start: *mut u8,
    pub precision: Precision,
    pub rows: usize,
    pub cols: usize,
    /// In elements.
    pub stride: usize,
    memory: PhantomData<&'a mut [u8]>,
}

// SAFETY: see the type's comment.
unsafe impl Send for Matrix<'_> {}
// SAFETY: see the type's comment.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    /// All of `memory` as one row.
    pub fn over<T: Pod>(memory: &'a mut [T], precision: Precision) -> Self {
        let cols = size_of_val(memory) / precision.bytes();
        Self { start: memory.as_mut_ptr().cast(), precision, rows: 1, cols, stride: cols, memory: PhantomData }
    }

    /// A matrix within this one's first row, starting `bytes` into it.
    pub fn carve(self, bytes: usize, precision: Precision, [rows, cols]: [usize; 2], stride: usize) -> Self {
        let end = bytes + ((rows - 1) * stride + cols) * precision.bytes();
        assert!(end <= self.cols * self.precision.bytes() && bytes.is_multiple_of(precision.bytes()));
        Self { start: self.start.wrapping_add(bytes), precision, rows, cols, stride, ..self }
    }

    #[inline(always)]
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        Self { start: self.address(rows.start, cols.start), rows: rows.len(), cols: cols.len(), ..self }
    }

    #[inline(always)]
    pub fn address(self, row: usize, col: usize) -> *mut u8 {
        self.start.wrapping_add((row * self.stride + col) * self.precision.bytes())
    }

    #[inline(always)]
    fn elements_mut<T: Pod>(self, row: usize, col: usize, len: usize) -> &'a mut [T] {
        assert!(row < self.rows && col + len <= self.cols && size_of::<T>() == self.precision.bytes());
        // SAFETY: in bounds and aligned, by the assertions here and in `carve`. For aliasing, see the type's comment.
        unsafe { std::slice::from_raw_parts_mut(self.address(row, col).cast(), len) }
    }

    /// A row of a float32 matrix.
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        self.elements(row, 0, self.cols)
    }

    #[inline(always)]
    fn elements<T: Pod>(self, row: usize, col: usize, len: usize) -> &'a [T] {
        assert!(row < self.rows && col + len <= self.cols && size_of::<T>() == self.precision.bytes());
        // SAFETY: as in `elements_mut`.
        unsafe { std::slice::from_raw_parts(self.address(row, col).cast(), len) }
    }

    /// `spare.len()` elements of a row, widened into `spare` if they are not float32 already.
    #[inline(always)]
    pub fn read<'s>(self, row: usize, col: usize, spare: &'s mut [f32]) -> &'s [f32]
    where
        'a: 's,
    {
        if self.precision == Precision::F32 {
            return self.elements(row, col, spare.len());
        }
        self.read_into(row, col, spare);
        spare
    }

    #[inline(always)]
    pub fn read_into(self, row: usize, col: usize, values: &mut [f32]) {
        match self.precision {
            Precision::F32 => values.copy_from_slice(self.elements(row, col, values.len())),
            Precision::Bf16 => {
                let stored: &[bf16] = self.elements(row, col, values.len());
                values.iter_mut().zip(stored).for_each(|(value, &stored)| *value = widen(stored));
            }
        }
    }

    #[inline(always)]
    pub fn write(self, row: usize, col: usize, values: &[f32]) {
        match self.precision {
            Precision::F32 => self.elements_mut(row, col, values.len()).copy_from_slice(values),
            Precision::Bf16 => super::bf16::round(values, self.elements_mut(row, col, values.len())),
        }
    }

    /// Copies a row of a matrix of the same precision to column `col` of `row`, or zeros where there is none.
    #[inline(always)]
    pub fn copy_row(self, row: usize, col: usize, from: Matrix, from_row: Option<usize>) {
        #[inline(always)]
        fn copy<T: Pod>(to: &mut [T], from: Matrix, from_row: Option<usize>) {
            match from_row {
                Some(row) => to.copy_from_slice(from.elements(row, 0, from.cols)),
                None => to.fill(T::zeroed()),
            }
        }
        match self.precision {
            Precision::F32 => copy::<f32>(self.elements_mut(row, col, from.cols), from, from_row),
            Precision::Bf16 => copy::<bf16>(self.elements_mut(row, col, from.cols), from, from_row),
        }
    }
}

#[inline(always)]
fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

impl Target<Matrix<'_>> {
    /// May change `values`.
    #[inline(always)]
    pub fn store(self, row: usize, col: usize, values: &mut [f32]) {
        match (self.add, self.to.precision) {
            (false, _) => self.to.write(row, col, values),
            (true, Precision::F32) => vector::zip(self.to.elements_mut(row, col, values.len()), values, |a, b| a + b),
            (true, Precision::Bf16) => {
                let stored: &[bf16] = self.to.elements(row, col, values.len());
                values.iter_mut().zip(stored).for_each(|(value, &stored)| *value += widen(stored));
                self.to.write(row, col, values);
            }
        }
    }
}

impl Factor<Matrix<'_>> {
    /// Its rows, and the length that a product sums over.
    pub fn shape(self) -> [usize; 2] {
        let Matrix { rows, cols, .. } = self.stored;
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    pub fn part(self, rows: Range<usize>, depth: Range<usize>) -> Self {
        let stored = if self.transposed { self.stored.part(depth, rows) } else { self.stored.part(rows, depth) };
        Self { stored, ..self }
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

// SAFETY: 64 plain bytes, with no padding.
unsafe impl Zeroable for CacheLine {}
// SAFETY: as above.
unsafe impl Pod for CacheLine {}

thread_local! {
    static SPARE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Working memory that its thread uses again and again, so it stays in cache. It starts with stale contents.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

impl Scratch {
    pub fn floats(&mut self, len: usize) -> &mut [f32] {
        if self.0.is_empty() {
            self.0 = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        let lines = len.div_ceil(vector::LANES);
        if self.0.len() < lines {
            self.0.resize(lines, CacheLine::zeroed());
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }

    /// `N` rows that each start a cache line.
    pub fn rows<const N: usize>(&mut self, len: usize) -> [&mut [f32]; N] {
        let stride = len.next_multiple_of(vector::LANES);
        let mut rows = self.floats(N * stride).chunks_exact_mut(stride);
        std::array::from_fn(|_| &mut rows.next().expect("there are N")[..len])
    }

    pub fn matrix(&mut self, [rows, cols]: [usize; 2], precision: Precision) -> Matrix<'_> {
        let stride = cols.next_multiple_of(2 * vector::LANES);
        let memory = self.floats(rows * stride * precision.bytes() / size_of::<f32>());
        Matrix::over(memory, precision).carve(0, precision, [rows, cols], stride)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.0)));
        }
    }
}
