//! Sharing work among threads so that the result does not depend on how many there are.

use std::ops::Range;

use rayon::prelude::*;

use super::vector::{self, vectorized};

/// Elements that a task of a row kernel handles: enough to be worth handing to a thread.
const TASK_ELEMENTS: usize = 24 << 10;

/// At most `count` runs that cover `0..len`, each starting on a multiple of `unit`.
pub fn even_runs(len: usize, count: usize, unit: usize) -> Vec<Range<usize>> {
    let units = len.div_ceil(unit);
    let count = count.min(units);
    let edge = |run: usize| (run * units).div_ceil(count).saturating_mul(unit).min(len);
    (0..count).map(|run| edge(run)..edge(run + 1)).collect()
}

/// Runs `task`, an `#[inline(always)]` closure, on runs of the rows of each group, and returns its results by group.
pub fn over_rows<R: Send>(
    groups: usize,
    [rows, cols]: [usize; 2],
    task: impl Fn(usize, Range<usize>) -> R + Sync,
) -> Vec<Vec<R>> {
    let runs = even_runs(rows, (rows * cols).div_ceil(TASK_ELEMENTS), 1);
    let group = |group| {
        runs.par_iter()
            .map(|run| {
                vectorized(
                    #[inline(always)]
                    || task(group, run.clone()),
                )
            })
            .collect()
    };
    (0..groups).into_par_iter().with_min_len((TASK_ELEMENTS / (rows * cols)).max(1)).map(group).collect()
}

/// As [`over_rows`], for tasks that return partial sums: each group's are added up in order.
pub fn sum_over_rows(
    groups: usize,
    shape: [usize; 2],
    task: impl Fn(usize, Range<usize>) -> Vec<f32> + Sync,
) -> impl Iterator<Item = Vec<f32>> {
    let add = |mut total: Vec<f32>, part: Vec<f32>| {
        vectorized(
            #[inline(always)]
            || vector::zip(&mut total, &part, |a, b| a + b),
        );
        total
    };
    over_rows(groups, shape, task).into_iter().map(move |parts| parts.into_iter().reduce(add).unwrap_or_default())
}
