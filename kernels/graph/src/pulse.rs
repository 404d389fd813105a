//! Signs of life, by which a process that hangs is told from one that is only slow.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

static BEATS: AtomicU64 = AtomicU64::new(0);
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Says that a piece of work has been done.
pub fn beat() {
    BEATS.fetch_add(1, Relaxed);
}

/// For work that may take any time without a sign, such as waiting for another rank or for a disk.
pub fn patiently<T>(work: impl FnOnce() -> T) -> T {
    WAITING.fetch_add(1, Relaxed);
    let result = work();
    beat();
    WAITING.fetch_sub(1, Relaxed);
    result
}

/// A number that stays the same for as long as the process is stuck.
pub fn count() -> u64 {
    BEATS.fetch_add(u64::from(WAITING.load(Relaxed) > 0), Relaxed)
}
