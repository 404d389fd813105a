//! Sharing work among threads so that the result does not depend on how many there are.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use super::vector::{self, vectorized};

/// Elements that a task of a row kernel handles: enough to be worth handing to a thread.
const TASK_ELEMENTS: usize = 24 << 10;

/// Runs `work` in the pool while its other threads keep looking for tasks. A step may be over in less time than it
/// takes to wake a thread.
pub fn with_threads_awake(work: impl FnOnce() + Send) {
    // Two of these at once could each have its own thread kept waiting by the other's.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    struct Finished<'a>(&'a AtomicBool);
    impl Drop for Finished<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (finished, turn) = (&AtomicBool::new(false), ONE_AT_A_TIME.try_lock());
    let has_turn = turn.is_ok();
    rayon::scope(|scope| {
        let (_finished, own) = (Finished(finished), rayon::current_thread_index());
        if has_turn {
            scope.spawn_broadcast(move |_, thread| {
                while Some(thread.index()) != own && !finished.load(Ordering::Relaxed) {
                    if rayon::yield_now() != Some(rayon::Yield::Executed) {
                        std::thread::yield_now();
                    }
                }
            });
        }
        work()
    })
}

/// Each thread takes the next task until none is left. The caller's then waits without sleeping.
pub fn for_each(count: usize, task: impl Fn(usize) + Sync) {
    struct Leaving<'a>(&'a AtomicUsize);
    impl Drop for Leaving<'_> {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Ordering::SeqCst);
        }
    }
    let (next, helping) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let drain =
        || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&at| at < count).for_each(&task);
    rayon::in_place_scope(|scope| {
        for _ in 1..count.min(rayon::current_num_threads()) {
            scope.spawn(|_| {
                helping.fetch_add(1, Ordering::SeqCst);
                let _leaving = Leaving(&helping);
                drain();
            });
        }
        drain();
        while helping.load(Ordering::SeqCst) > 0 {
            std::thread::yield_now();
        }
    });
}

/// At most `count` runs that cover `0..len`, each starting on a multiple of `unit`.
pub fn even_runs(len: usize, count: usize, unit: usize) -> Vec<Range<usize>> {
    let units = len.div_ceil(unit);
    let count = count.min(units);
    let edge = |run: usize| (run * units).div_ceil(count).saturating_mul(unit).min(len);
    (0..count).map(|run| edge(run)..edge(run + 1)).collect()
}

/// Runs `task`, an `#[inline(always)]` closure, on runs of the rows of each group, and returns its results by group.
pub fn over_rows<R: Send + Sync>(
    groups: usize,
    [rows, cols]: [usize; 2],
    task: impl Fn(usize, Range<usize>) -> R + Sync,
) -> Vec<Vec<R>> {
    let runs = even_runs(rows, (rows * cols).div_ceil(TASK_ELEMENTS), 1);
    let results = Vec::from_iter((0..groups * runs.len()).map(|_| OnceLock::new()));
    let at_once = (TASK_ELEMENTS / (rows * cols)).max(1);
    for_each(results.len().div_ceil(at_once), |first| {
        for (at, result) in results.iter().enumerate().skip(first * at_once).take(at_once) {
            result.get_or_init(|| {
                vectorized(
                    #[inline(always)]
                    || task(at / runs.len(), runs[at % runs.len()].clone()),
                )
            });
        }
    });
    let mut results = results.into_iter().flat_map(OnceLock::into_inner);
    (0..groups).map(|_| results.by_ref().take(runs.len()).collect()).collect()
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
