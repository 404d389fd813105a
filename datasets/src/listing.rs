//! Folders and text files as people have them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const MAX_TEXT_BYTES: u64 = 256 << 20;

/// UTF-8, without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    ensure!(fs::metadata(path)?.len() <= MAX_TEXT_BYTES, "it is larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20);
    let text = String::from_utf8(fs::read(path)?).ok().context("it is not UTF-8 text; save it as that")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// What a folder holds that is not hidden.
pub fn visible(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.retain(|path| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    Ok(paths)
}

/// As [`visible`], with `frame2` before `frame10`.
pub fn in_order(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = visible(folder)?;
    paths.sort_by_cached_key(|path| {
        let runs = path.as_os_str().as_encoded_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let padded = |run: &[u8]| {
            [&vec![b'0'; if run[0].is_ascii_digit() { 32usize.saturating_sub(run.len()) } else { 0 }], run].concat()
        };
        (Vec::from_iter(runs.flat_map(padded)), path.clone())
    });
    Ok(paths)
}

pub fn is_image(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| ["jpg", "jpeg", "png"].iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// An image's name without its extension, and any other file's whole.
pub fn stem(path: &Path) -> &str {
    (if is_image(path) { path.file_stem() } else { path.file_name() })
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}
