//! Layer norm with a style for each sample, merged with the gated residual that comes before it.
//!
//! A cube takes a band of one sample's rows, a few at a time, and each of its threads one line of every row. So
//! everything is read once, and sums down the columns stay in registers.

use cubecl::prelude::*;
use nwm_graph::NORM_EPSILON;

use super::matrix::{Matrix, filled, put, take};

/// Samples that read one run of rows, and whose sums fit in registers together.
const READERS_AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Styling {
    pub tokens: usize,
    pub base_bits: u32,
    /// Whether samples name the run of rows that they read.
    pub picks: bool,
    pub gated: bool,
    /// Rows that are in registers together, and in a band.
    pub at_once: usize,
    pub band: usize,
}

impl Styling {
    /// In each run of rows.
    pub fn bands(self) -> usize {
        self.tokens.div_ceil(self.band)
    }
}

/// A thread's place in its cube's band.
#[derive(CubeType)]
struct Band {
    run: usize,
    number: usize,
    first: usize,
    end: usize,
    /// Threads past the row's end read its start, and count for nothing.
    col: usize,
    in_row: bool,
}

#[cube]
impl Band {
    fn new(x: &Matrix, #[comptime] styling: Styling) -> Band {
        let (number, col) = (CUBE_POS % comptime![styling.bands()], UNIT_POS as usize * x.line);
        let (first, in_row) = (number * styling.band, col < comptime![x.shape.cols]);
        let end = usize::min(first + styling.band, comptime![styling.tokens].runtime());
        Band { run: CUBE_POS / comptime![styling.bands()], number, first, end, col: select(in_row, col, 0), in_row }
    }

    fn holds(&self, token: usize) -> bool {
        self.in_row && token < self.end
    }

    /// This thread's lines of the rows from `token` on. Past the band, its last row is read again.
    fn read(&self, x: &Matrix, run: usize, token: usize, #[comptime] styling: Styling) -> Array<f32> {
        let mut lines = Array::<f32>::new(comptime![styling.at_once * x.line]);
        #[unroll]
        for row in 0..styling.at_once {
            put(
                &mut lines,
                row,
                &x.read(run * styling.tokens + usize::min(token + row, self.end - 1), self.col),
                x.line,
            );
        }
        lines
    }

    fn write(&self, out: &mut Matrix, token: usize, lines: &Array<f32>, #[comptime] styling: Styling) {
        #[unroll]
        for row in 0..styling.at_once {
            if self.holds(token + row) {
                out.write(self.run * styling.tokens + token + row, self.col, &take(lines, row, out.line));
            }
        }
    }

    /// This band's part of a sample's sums.
    fn write_part(&self, parts: &mut Matrix, sample: usize, sums: &Array<f32>, #[comptime] styling: Styling) {
        if self.in_row {
            parts.write(sample * comptime![styling.bands()] + self.number, self.col, sums);
        }
    }

    /// The means of `count` rows shaped like those of `x`, from each thread's lines.
    ///
    /// Each call has its own shared memory, so another must come between two turns of a loop.
    fn means(&self, x: &Matrix, lines: &Array<f32>, #[comptime] count: usize) -> Array<f32> {
        let (plane, cols) = (comptime![x.chip.plane], comptime![x.shape.cols]);
        let planes = comptime![cols.div_ceil(plane * x.line)];
        let mut by_plane = SharedMemory::<f32>::new_aligned(comptime![planes * count], 16usize);
        let mut means = filled(0.0, count);
        #[unroll]
        for row in 0..count {
            let mut own = 0.0f32;
            #[unroll]
            for i in 0..x.line {
                own += if comptime![cols % x.line <= i && cols % x.line > 0] {
                    select(self.col + i < cols, lines[row * x.line + i], 0.0)
                } else {
                    lines[row * x.line + i]
                };
            }
            by_plane[UNIT_POS as usize / plane * count + row] = plane_sum(select(self.in_row, own, 0.0));
        }
        sync_cube();
        #[unroll]
        for at in 0..comptime![planes * count] {
            means[at % count] += by_plane[at] * comptime![(cols as f32).recip()];
        }
        means
    }

    /// Gives rows of `x` a mean of zero and a deviation of one, and returns what each was multiplied by.
    fn standardize(&self, x: &Matrix, lines: &mut Array<f32>, #[comptime] count: usize) -> Array<f32> {
        let means = self.means(x, lines, count);
        let mut squares = Array::<f32>::new(comptime![count * x.line]);
        #[unroll]
        for at in 0..comptime![count * x.line] {
            lines[at] -= means[at / x.line];
            squares[at] = lines[at] * lines[at];
        }
        let mut factors = self.means(x, &squares, count);
        #[unroll]
        for row in 0..count {
            factors[row] = inverse_deviation(factors[row]);
        }
        #[unroll]
        for at in 0..comptime![count * x.line] {
            lines[at] *= factors[at / x.line];
        }
        factors
    }
}

#[cube]
pub fn inverse_deviation(variance: f32) -> f32 {
    f32::inverse_sqrt(variance + NORM_EPSILON)
}

#[cube]
fn source(pick: &Matrix, sample: usize, #[comptime] styling: Styling) -> usize {
    if comptime![styling.picks] { usize::cast_from(pick.read(sample, 0)[0]) } else { sample }
}

#[cube]
fn factors(scale: &Matrix, sample: usize, col: usize, #[comptime] styling: Styling) -> Array<f32> {
    let mut factors = scale.read(sample, col);
    #[unroll]
    for i in 0..scale.line {
        factors[i] += comptime![f32::from_bits(styling.base_bits)];
    }
    factors
}

/// If gated, `x + gate · branch` goes to `stream`, and is what the norm is taken of.
#[cube]
pub fn norm(
    x: &Matrix,
    pick: &Matrix,
    shift: &Matrix,
    scale: &Matrix,
    gate: &Matrix,
    branch: &Matrix,
    stream: &mut Matrix,
    out: &mut Matrix,
    #[comptime] styling: Styling,
) {
    let band = Band::new(x, styling);
    let (sample, count) = (band.run, comptime![styling.at_once * x.line]);
    let run = source(pick, sample, styling);
    let (shifts, factors) = (shift.read(sample, band.col), factors(scale, sample, band.col, styling));
    let gates = gate.read(sample, band.col);
    for token in range_stepped(band.first, band.end, comptime![styling.at_once].runtime()) {
        let mut lines = band.read(x, run, token, styling);
        if comptime![styling.gated] {
            let branches = band.read(branch, run, token, styling);
            #[unroll]
            for at in 0..count {
                lines[at] += gates[at % x.line] * branches[at];
            }
            band.write(stream, token, &lines, styling);
        }
        band.standardize(x, &mut lines, styling.at_once);
        #[unroll]
        for at in 0..count {
            lines[at] = lines[at] * factors[at % x.line] + shifts[at % x.line];
        }
        band.write(out, token, &lines, styling);
    }
}

/// A band is of a run of `x`, and the samples that read it are taken a few at a time. If gated, the gradient of `x`
/// goes on through the gate that made it. `parts` get a row for each band of each sample.
#[cube]
pub fn norm_backward(
    x: &Matrix,
    pick: &Matrix,
    scale: &Matrix,
    d_out: &Matrix,
    gate: &Matrix,
    branch: &Matrix,
    d_shift_parts: &mut Matrix,
    d_scale_parts: &mut Matrix,
    d_gate_parts: &mut Matrix,
    d_bias_parts: &mut Matrix,
    d_branch: &mut Matrix,
    d_x: &mut Matrix,
    #[comptime] styling: Styling,
    #[comptime] add: bool,
) {
    let band = Band::new(x, styling);
    let (line, samples) = (comptime![x.line], comptime![scale.shape.rows]);
    let (count, few) =
        (comptime![styling.at_once * line], comptime![d_out.shape.rows.div_ceil(x.shape.rows).min(READERS_AT_ONCE)]);
    let gates = gate.read(band.run, band.col);
    let mut next =
        next_reader(pick, select(comptime![styling.picks].runtime(), 0, band.run), band.run, samples, styling);
    let mut adding = add.runtime();
    loop {
        let mut readers = Array::<usize>::new(few);
        let mut scales = filled(0.0, comptime![few * line]);
        #[unroll]
        for reader in 0..few {
            readers[reader] = next;
            if next < samples {
                put(&mut scales, reader, &factors(scale, next, band.col, styling), line);
                next = next_reader(pick, next + 1, band.run, samples, styling);
            }
        }
        let mut d_shifts = filled(0.0, comptime![few * line]);
        let mut d_scales = filled(0.0, comptime![few * line]);
        let mut d_gates = x.zeros();
        let mut d_biases = x.zeros();
        for token in range_stepped(band.first, band.end, comptime![styling.at_once].runtime()) {
            let mut normal = band.read(x, band.run, token, styling);
            let mut d_outs = filled(0.0, comptime![few * count]);
            #[unroll]
            for reader in 0..few {
                let sample = usize::min(readers[reader], comptime![samples - 1]);
                put(&mut d_outs, reader, &band.read(d_out, sample, token, styling), count);
            }
            let branches = band.read(branch, band.run, token, styling);
            let mut d_stream = filled(0.0, count);
            if adding {
                put(&mut d_stream, 0, &band.read(d_x, band.run, token, styling), count);
            }

            let inverses = band.standardize(x, &mut normal, styling.at_once);
            // The gradients of the standardized rows, and then their products with those rows.
            let mut d_normal = filled(0.0, comptime![2 * count]);
            #[unroll]
            for at in 0..count {
                #[unroll]
                for reader in 0..few {
                    let d = select(token + at / line < band.end, d_outs[reader * count + at], 0.0);
                    let own = reader * line + at % line;
                    d_shifts[own] += d;
                    d_scales[own] += d * normal[at];
                    d_normal[at] += d * scales[own];
                }
                d_normal[count + at] = d_normal[at] * normal[at];
            }
            let means = band.means(x, &d_normal, comptime![2 * styling.at_once]);
            #[unroll]
            for at in 0..count {
                let row = at / line;
                d_stream[at] += (d_normal[at] - means[row] - normal[at] * means[styling.at_once + row]) * inverses[row];
            }
            band.write(d_x, token, &d_stream, styling);
            if comptime![styling.gated] {
                #[unroll]
                for at in 0..count {
                    let d = select(token + at / line < band.end, d_stream[at], 0.0);
                    d_stream[at] = d * gates[at % line];
                    d_gates[at % line] += d * branches[at];
                    d_biases[at % line] += d_stream[at];
                }
                band.write(d_branch, token, &d_stream, styling);
            }
        }
        #[unroll]
        for reader in 0..few {
            if readers[reader] < samples {
                band.write_part(d_shift_parts, readers[reader], &take(&d_shifts, reader, line), styling);
                band.write_part(d_scale_parts, readers[reader], &take(&d_scales, reader, line), styling);
            }
        }
        if comptime![styling.gated] {
            band.write_part(d_gate_parts, band.run, &d_gates, styling);
            band.write_part(d_bias_parts, band.run, &d_biases, styling);
        }
        if comptime![!styling.picks] || next >= samples {
            break;
        }
        adding = true;
    }
}

/// The first sample from `first` on that reads `run`, or else `samples`. Without picks, `first` itself.
#[cube]
fn next_reader(
    pick: &Matrix,
    first: usize,
    run: usize,
    #[comptime] samples: usize,
    #[comptime] styling: Styling,
) -> usize {
    let mut sample = first;
    if comptime![styling.picks] {
        while sample < samples && source(pick, usize::min(sample, comptime![samples - 1]), styling) != run {
            sample += 1;
        }
    }
    sample
}
