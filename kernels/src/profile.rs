//! Where the fused engine's time goes.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Timing {
    pub calls: usize,
    pub seconds: f64,
}

static TIMINGS: Mutex<Option<BTreeMap<String, Timing>>> = Mutex::new(None);

/// Times each operation that runs during `work`, by name. A GPU is waited for after each.
pub fn record<T>(work: impl FnOnce() -> T) -> (T, BTreeMap<String, Timing>) {
    *timings() = Some(BTreeMap::new());
    (work(), timings().take().unwrap_or_default())
}

fn timings() -> std::sync::MutexGuard<'static, Option<BTreeMap<String, Timing>>> {
    TIMINGS.lock().expect("nothing panics under this lock")
}

pub(crate) fn recording() -> bool {
    timings().is_some()
}

pub fn timed<T>(name: impl FnOnce() -> String, work: impl FnOnce() -> T) -> T {
    let (started, result) = (Instant::now(), work());
    if let Some(timings) = timings().as_mut() {
        let seconds = started.elapsed().as_secs_f64();
        let timing = timings.entry(name()).or_default();
        (timing.calls, timing.seconds) = (timing.calls + 1, timing.seconds + seconds);
    }
    result
}
