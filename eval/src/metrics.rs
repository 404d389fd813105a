//! Scores between pairs of pictures.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use image::RgbImage;
use nwm_kernels::Engine;
use serde::{Deserialize, Serialize};

use crate::perceptual::{Embedding, Perceptual};

/// What equal pictures score, since a mean or a JSON file cannot hold infinity.
const MAX_PSNR: f64 = 100.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    /// Lower is better.
    Perceptual,
    /// In decibels; higher is better.
    Psnr,
}

impl Metric {
    pub const DEFAULT: [Metric; 2] = [Metric::Perceptual, Metric::Psnr];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub type Scores = BTreeMap<Metric, f64>;

pub fn mean<'a>(all: impl Iterator<Item = &'a Scores>) -> Scores {
    let (mut totals, mut count) = (Scores::new(), 0.0);
    for scores in all {
        scores.iter().for_each(|(&metric, score)| *totals.entry(metric).or_default() += score);
        count += 1.0;
    }
    totals.into_iter().map(|(metric, total)| (metric, total / count)).collect()
}

/// A picture with whatever the metrics need of it, so that it can be scored against many.
pub struct Described {
    pub image: RgbImage,
    embedding: Option<Embedding>,
}

pub struct Scorer {
    metrics: Vec<Metric>,
    perceptual: Option<Perceptual>,
}

impl Scorer {
    pub fn load(metrics: &[Metric], engine: Engine) -> Result<Self> {
        let perceptual = metrics.contains(&Metric::Perceptual).then(|| Perceptual::load(engine)).transpose()?;
        Ok(Self { metrics: metrics.into(), perceptual })
    }

    pub fn describe(&mut self, images: Vec<RgbImage>) -> Result<Vec<Described>> {
        let embeddings = self.perceptual.as_mut().map(|perceptual| perceptual.embed(&images)).transpose()?;
        let mut embeddings = embeddings.into_iter().flatten();
        Ok(images.into_iter().map(|image| Described { image, embedding: embeddings.next() }).collect())
    }

    pub fn score(&self, a: &Described, b: &Described) -> Result<Scores> {
        let score = |metric| match (metric, &a.embedding, &b.embedding) {
            (Metric::Perceptual, Some(a), Some(b)) => Ok(a.distance(b)),
            (Metric::Perceptual, ..) => unreachable!("this scorer described both"),
            (Metric::Psnr, ..) => psnr(&a.image, &b.image),
        };
        self.metrics.iter().map(|&metric| Ok((metric, score(metric)?))).collect()
    }
}

fn psnr(a: &RgbImage, b: &RgbImage) -> Result<f64> {
    let (size, other) = (a.dimensions(), b.dimensions());
    ensure!(
        size == other,
        "PSNR needs equal sizes, not {size:?} and {other:?}; resize them, or pass --metrics perceptual"
    );
    let squares: u64 = a.iter().zip(b.iter()).map(|(&a, &b)| u64::from(a.abs_diff(b)).pow(2)).sum();
    Ok((10.0 * (255.0 * 255.0 * a.len() as f64 / squares as f64).log10()).min(MAX_PSNR))
}
