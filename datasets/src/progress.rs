//! Progress bars. They draw on standard error, and only if that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bar(job: &'static str, total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len}, {eta} left");
    let bar = ProgressBar::new(total as u64).with_style(style.expect("the template is valid"));
    bar.with_message(job).with_finish(ProgressFinish::AndClear)
}

/// For work that several ranks share, of which one draws.
pub fn bar_if(shown: bool, job: &'static str, total: usize) -> ProgressBar {
    if shown { bar(job, total) } else { ProgressBar::hidden() }
}
