//! Layer norm with a style for each sample, and group norm.

use nwm_graph::{Grouping, NORM_EPSILON, Norm};

use super::elementwise::Finisher;
use super::matrix::{Matrix, Scratch};
use super::tasks::{over_rows, sum_over_rows};
use super::vector;
use crate::plan::Target;

/// The samples that read each run of rows. A row is standardised once for all of them.
fn readers(op: &Norm<Matrix>) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); op.x.rows / op.tokens];
    for sample in 0..op.scale.rows {
        readers[op.pick.map_or(sample, |pick| pick.row(sample)[0] as usize)].push(sample);
    }
    readers
}

/// Leaves the centred row in `centred`, and returns one over its standard deviation.
#[inline(always)]
fn centre(x: Matrix, row: usize, spare: &mut [f32], centred: &mut [f32]) -> f32 {
    let values = x.read(row, 0, spare);
    let mean = vector::sum(values) / x.cols as f32;
    vector::zip(centred, values, |_, value| value - mean);
    (vector::dot(centred, centred) / x.cols as f32 + NORM_EPSILON).sqrt().recip()
}

pub fn forward(op: Norm<Matrix>, out: Matrix) {
    let (Norm { x, shift, scale, base, tokens, .. }, readers) = (op, readers(&op));
    over_rows(
        readers.len(),
        [tokens, x.cols],
        #[inline(always)]
        |source, run| {
            let mut scratch = Scratch::default();
            let [centred, styled] = scratch.rows(x.cols);
            for token in run {
                let inverse = centre(x, source * tokens + token, styled, centred);
                for &sample in &readers[source] {
                    let style = scale.row(sample).iter().zip(shift.row(sample));
                    for ((styled, centred), (scale, &shift)) in styled.iter_mut().zip(&*centred).zip(style) {
                        *styled = (centred * inverse).mul_add(base + scale, shift);
                    }
                    out.write(sample * tokens + token, 0, styled);
                }
            }
        },
    );
}

pub fn backward(op: Norm<Matrix>, d_out: Matrix, [d_x, d_shift, d_scale]: [Target<Matrix>; 3]) {
    let (Norm { x, scale, base, tokens, .. }, readers) = (op, readers(&op));
    let width = x.cols;
    let totals = sum_over_rows(
        readers.len(),
        [tokens, width],
        #[inline(always)]
        |source, run| {
            let (mut totals, mut scratch) = (vec![0.0; readers[source].len() * 2 * width], Scratch::default());
            let [normal, d_normal, spare] = scratch.rows(width);
            for token in run {
                let inverse = centre(x, source * tokens + token, spare, normal);
                vector::map(normal, |centred| centred * inverse);
                d_normal.fill(0.0);
                for (&sample, totals) in readers[source].iter().zip(totals.chunks_exact_mut(2 * width)) {
                    let d_out = d_out.read(sample * tokens + token, 0, spare);
                    let (shift_total, scale_total) = totals.split_at_mut(width);
                    vector::zip(shift_total, d_out, |total, d| total + d);
                    vector::zip2(scale_total, d_out, normal, |total, d, normal| d.mul_add(normal, total));
                    vector::zip2(d_normal, d_out, scale.row(sample), |total, d, scale| d.mul_add(base + scale, total));
                }
                let (mean, along) =
                    (vector::sum(d_normal) / width as f32, vector::dot(d_normal, normal) / width as f32);
                vector::zip(d_normal, normal, |d, normal| (d - normal.mul_add(along, mean)) * inverse);
                d_x.store(source * tokens + token, 0, d_normal);
            }
            totals
        },
    );
    for (readers, mut totals) in readers.iter().zip(totals) {
        for (&sample, totals) in readers.iter().zip(totals.chunks_exact_mut(2 * width)) {
            d_shift.store(sample, 0, &mut totals[..width]);
            d_scale.store(sample, 0, &mut totals[width..]);
        }
    }
}

pub fn group_norm(x: Matrix, scale: Matrix, shift: Matrix, Grouping { images, groups }: Grouping, finisher: &Finisher) {
    let (pixels, channels) = (x.rows / images, x.cols);
    let sums = over_rows(
        images,
        [pixels, channels],
        #[inline(always)]
        |image, run| {
            let (mut sums, mut squares, mut scratch) = (vec![0.0; channels], vec![0.0; channels], Scratch::default());
            let spare = scratch.floats(channels);
            for pixel in run {
                let values = x.read(image * pixels + pixel, 0, spare);
                vector::zip(&mut sums, values, |sum, value| sum + value);
                vector::zip(&mut squares, values, |sum, value| value.mul_add(value, sum));
            }
            [sums, squares]
        },
    );
    // For each image, the factor and offset of each channel.
    let size = channels / groups;
    let affine = |sums: &Vec<[Vec<f32>; 2]>| -> (Vec<f32>, Vec<f32>) {
        let group = |first: usize| {
            let [mean, square] = [0, 1].map(|moment| {
                let parts = sums.iter().flat_map(|run| &run[moment][first..first + size]);
                parts.map(|&part| f64::from(part)).sum::<f64>() / (pixels * size) as f64
            });
            let inverse = ((square - mean * mean).max(0.0) as f32 + NORM_EPSILON).sqrt().recip();
            (first..first + size).map(move |channel| {
                let factor = scale.row(0)[channel] * inverse;
                (factor, shift.row(0)[channel] - mean as f32 * factor)
            })
        };
        (0..channels).step_by(size).flat_map(group).unzip()
    };
    let affines: Vec<_> = sums.iter().map(affine).collect();
    over_rows(
        images,
        [pixels, channels],
        #[inline(always)]
        |image, run| {
            let mut scratch = Scratch::default();
            let [values, spare] = scratch.rows(channels);
            for row in run.map(|pixel| image * pixels + pixel) {
                x.read_into(row, 0, values);
                vector::zip2(values, &affines[image].0, &affines[image].1, f32::mul_add);
                finisher.apply(row, 0, values, spare);
            }
        },
    );
}
