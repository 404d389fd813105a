//! Scoring pictures that are already on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::ImageFormat;
use nwm_datasets::{frame, progress};
use rayon::prelude::*;
use walkdir::WalkDir;

use crate::metrics::{Metric, Scorer, Scores, frechet_distance, mean};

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

/// A pair's scores, and both pictures' features for FID.
struct Scored(Scores, Option<[Vec<f32>; 2]>);

pub struct Comparison {
    pub overall: Scores,
    /// In a suite's folders of `id_<i>/<name>.png`, for each name, which stands for a horizon.
    pub by_name: BTreeMap<String, Scores>,
}

pub fn score(pairs: &[[PathBuf; 2]], scorer: &mut Scorer) -> Result<Comparison> {
    let (bar, mut scored) = (progress::bar("Comparing", pairs.len()), Vec::new());
    for pairs in pairs.chunks(PAIRS_AT_ONCE) {
        let images: Result<_> = pairs.as_flattened().par_iter().map(|path| frame::read(path)).collect();
        let described = scorer
            .describe(images?)
            .with_context(|| format!("cannot score the pictures from {} on", pairs[0][0].display()))?;
        for ([a, b], [first, second]) in pairs.iter().zip(described.as_chunks().0) {
            let scores = scorer.score(first, second);
            let scores = scores.with_context(|| format!("cannot compare {} with {}", a.display(), b.display()))?;
            scored.push(Scored(
                scores,
                first.fid_features().zip(second.fid_features()).map(|(a, b)| [a.into(), b.into()]),
            ));
        }
        bar.inc(pairs.len() as u64);
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for ([path, _], scored) in pairs.iter().zip(&scored) {
        let in_a_case =
            path.parent().and_then(Path::file_name).is_some_and(|it| it.as_encoded_bytes().starts_with(b"id_"));
        if let Some(name) = path.file_stem().filter(|_| in_a_case) {
            groups.entry(name.to_string_lossy().into_owned()).or_default().push(scored);
        }
    }
    let by_name = groups.into_iter().map(|(name, group)| (name, sum_up(&group))).collect();
    Ok(Comparison { overall: sum_up(&Vec::from_iter(&scored)), by_name })
}

fn sum_up(pairs: &[&Scored]) -> Scores {
    let [a, b] =
        [0, 1].map(|side| Vec::from_iter(pairs.iter().filter_map(|pair| Some(pair.1.as_ref()?[side].as_slice()))));
    let mut scores = mean(pairs.iter().map(|pair| &pair.0));
    scores.extend(frechet_distance(&a, &b).map(|distance| (Metric::Fid.name(), distance)));
    scores
}
