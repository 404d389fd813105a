//! 3×3 convolutions as products.
//!
//! In lines of pixels that lie end to end with zeros between them, the pixels under one row of a filter are
//! neighbours. So a matrix whose rows overlap holds every patch, and no pixel is copied once for each tap.

use std::ops::Range;

use nwm_graph::Window;

use super::elementwise::Finisher;
use super::matrix::{Matrix, Scratch};
use super::product::{blocks, finish_block, plain_block};
use super::tasks::{for_each, over_rows};
use super::vector;
use crate::plan::Factor;

/// A square filter's pass over an image.
struct Sweep<'a> {
    /// `[outputs, taps²·channels]`
    weight: Matrix<'a>,
    taps: usize,
    /// Input pixels from one stop to the next.
    step: usize,
    /// Zeros above and to the left.
    padding: [usize; 2],
    /// The output pixel of the first stop.
    first: [usize; 2],
}

impl Sweep<'_> {
    /// For each row of the filter, what lies under it at `stops`, which count `pitch` to a line.
    fn patches<'s>(
        &self,
        (image, side): (Matrix, usize),
        stops: Range<usize>,
        pitch: usize,
        scratch: &'s mut Scratch,
    ) -> impl Iterator<Item = Matrix<'s>> {
        let &Self { taps, step, padding: [above, before], .. } = self;
        let (top, channels, precision) = (stops.start / pitch, image.cols, image.precision);
        // Lines that are `step` apart come together, since one row of the filter meets them in turn.
        let (run, width) = (stops.end.div_ceil(pitch) - top + taps / step, step * pitch);
        let line_start = move |line: usize| (line % step * run + line / step) * width;
        let lines = scratch.matrix([1, step * run * width * channels], precision);
        for line in 0..step * run {
            let y = (step * top + line).checked_sub(above).filter(|&y| y < side);
            for at in 0..width {
                let pixel = y.zip(at.checked_sub(before).filter(|&x| x < side)).map(|(y, x)| y * side + x);
                lines.copy_row(0, (line_start(line) + at) * channels, image, pixel);
            }
        }
        (0..taps).map(move |line| {
            let start = (line_start(line) + step * (stops.start % pitch)) * channels * precision.bytes();
            lines.carve(start, precision, [stops.len(), taps * channels], step * channels)
        })
    }
}

/// A doubled image repeats each pixel, so a 3×3 filter over it is one of four 2×2 filters over the original.
fn doubling_sweeps<'s>(weight: Matrix, scratch: &'s mut Scratch) -> Vec<Sweep<'s>> {
    let (outputs, channels) = (weight.rows, weight.cols / 9);
    let (folded, phases) =
        (scratch.matrix([4 * outputs, 4 * channels], weight.precision), [[0, 0], [0, 1], [1, 0], [1, 1]]);
    over_rows(
        phases.len(),
        [outputs, weight.cols],
        #[inline(always)]
        |phase, rows| {
            let mut scratch = Scratch::default();
            let [sums, spare] = scratch.rows(4 * channels);
            let fold = |axis: usize, tap: usize| (tap + 1 - phases[phase][axis]) / 2;
            for row in rows {
                sums.fill(0.0);
                for tap in 0..9 {
                    let sums = &mut sums[(2 * fold(0, tap / 3) + fold(1, tap % 3)) * channels..];
                    vector::zip(sums, weight.read(row, tap * channels, &mut spare[..channels]), |a, b| a + b);
                }
                folded.write(phase * outputs + row, 0, sums);
            }
        },
    );
    let sweep = |(phase, first): (usize, [usize; 2])| {
        let weight = folded.part(phase * outputs..(phase + 1) * outputs, 0..folded.cols);
        Sweep { weight, taps: 2, step: 1, padding: first.map(|at| 1 - at), first }
    };
    phases.into_iter().enumerate().map(sweep).collect()
}

pub fn convolution(x: Matrix, weight: Matrix, bias: Matrix, window: Window, finisher: &Finisher) {
    let (side, out_side, mut folded) = (window.input_side(), window.output_side(), Scratch::default());
    let sweeps = match window {
        Window::Same(_) => vec![Sweep { weight, taps: 3, step: 1, padding: [1, 1], first: [0, 0] }],
        Window::Halve(_) => vec![Sweep { weight, taps: 3, step: 2, padding: [0, 0], first: [0, 0] }],
        Window::Double(_) => doubling_sweeps(weight, &mut folded),
    };
    // A line has one stop too many, over the zeros that part it from the next.
    let across = side.min(out_side);
    let (pitch, spread, depth) = (across + 1, out_side / across, sweeps[0].taps * x.cols);
    // Images are cut alike, so that a result does not depend on its batch.
    let blocks = blocks([across * pitch - 1, weight.rows], plain_block(depth), x.precision);
    let tasks = blocks.len() * sweeps.len();
    for_each(x.rows / (side * side) * tasks, |task| {
        let (image, sweep) = (task / tasks, &sweeps[task % sweeps.len()]);
        let ([stops, cols], mut scratch) = (blocks[task % tasks / sweeps.len()].clone(), Scratch::default());
        let pixels = x.part(image * side * side..(image + 1) * side * side, 0..x.cols);
        let filters = (0..).map(|line| sweep.weight.part(cols.clone(), line * depth..(line + 1) * depth));
        let terms = sweep.patches((pixels, side), stops.clone(), pitch, &mut scratch).zip(filters);
        let terms: Vec<_> = terms.map(|(patches, filter)| [patches, filter].map(Factor::plain)).collect();
        finish_block(&terms, Some(bias), finisher, cols.start, |row| {
            let ([top, left], stop) = (sweep.first, stops.start + row);
            let (y, x) = (top + stop / pitch * spread, left + stop % pitch * spread);
            (x < out_side).then_some((image * out_side + y) * out_side + x)
        });
    });
}
