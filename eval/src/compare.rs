//! Scoring pictures that are already on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::ImageFormat;
use nwm_datasets::{frame, progress};
use rayon::prelude::*;
use walkdir::WalkDir;

use crate::metrics::{Scorer, Scores};

const PAIRS_AT_ONCE: usize = 16;

/// Two files, or the pictures that have the same place in two folders, whatever their extensions.
pub fn pairs(a: &Path, b: &Path) -> Result<Vec<[PathBuf; 2]>> {
    if let Some(missing) = [a, b].iter().find(|path| !path.exists()) {
        bail!("{} does not exist", missing.display());
    }
    ensure!(a.is_dir() == b.is_dir(), "compare two images or two folders, not {} and {}", a.display(), b.display());
    if !a.is_dir() {
        return Ok(vec![[a.into(), b.into()]]);
    }
    let (in_a, in_b) = (pictures(a)?, pictures(b)?);
    for (these, those, other) in [(&in_a, &in_b, b), (&in_b, &in_a, a)] {
        if let Some((_, alone)) = these.iter().find(|(place, _)| !those.contains_key(*place)) {
            bail!(
                "{} has no counterpart in {}; the folders must hold the same names",
                alone.display(),
                other.display()
            );
        }
    }
    ensure!(!in_a.is_empty(), "{} holds no JPEG or PNG file", a.display());
    Ok(in_a.into_values().zip(in_b.into_values()).map(Into::into).collect())
}

fn pictures(folder: &Path) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let mut found = BTreeMap::new();
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).into_iter();
    for entry in walk.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let path = entry?.into_path();
        if matches!(ImageFormat::from_path(&path), Ok(ImageFormat::Jpeg | ImageFormat::Png))
            && let Some(twin) = found.insert(path.strip_prefix(folder)?.with_extension(""), path.clone())
        {
            bail!("{} and {} have the same name; keep one", twin.display(), path.display());
        }
    }
    Ok(found)
}

pub fn score(pairs: &[[PathBuf; 2]], scorer: &mut Scorer) -> Result<Vec<Scores>> {
    let (bar, mut scores) = (progress::bar("Comparing", pairs.len()), Vec::new());
    for pairs in pairs.chunks(PAIRS_AT_ONCE) {
        let images: Result<_> = pairs.as_flattened().par_iter().map(|path| frame::read(path)).collect();
        for ([a, b], described) in pairs.iter().zip(scorer.describe(images?)?.chunks_exact(2)) {
            let found = scorer.score(&described[0], &described[1]);
            scores.push(found.with_context(|| format!("cannot compare {} with {}", a.display(), b.display()))?);
        }
        bar.inc(pairs.len() as u64);
    }
    Ok(scores)
}
