//! Progress bars. They draw on standard error, and only if that is a terminal.

use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn bar(job: &'static str, total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos}/{human_len}{msg}, {eta} left");
    let bar = BARS.add(ProgressBar::new(total as u64)).with_style(style.expect("the template is valid"));
    bar.with_prefix(job).with_finish(ProgressFinish::AndClear)
}

/// For work that several ranks share, of which one draws.
pub fn bar_if(shown: bool, job: &'static str, total: usize) -> ProgressBar {
    if shown { bar(job, total) } else { ProgressBar::hidden() }
}

/// Lets `write` add lines above the bars.
pub fn above<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(write)
}
