//! Scores between pictures.

mod embedding;
mod fid;
mod files;
mod pixels;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use nwm_kernels::Engine;
use nwm_models::alexnet::{self, Lpips};
use nwm_models::dreamsim::DreamSim;
use nwm_models::inception::Inception;
use nwm_models::vit::Vit;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use fid::frechet_distance;
pub use files::WeightFiles;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Perceptual,
    Psnr,
    Ssim,
    Lpips,
    Dreamsim,
    /// Of two sets of pictures, not of a pair.
    Fid,
}

impl Metric {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn higher_is_better(self) -> bool {
        matches!(self, Metric::Psnr | Metric::Ssim)
    }

    /// Whether it can score `count` square pictures of this side.
    pub fn check(self, side: usize, count: usize) -> Result<()> {
        let least = match self {
            Metric::Ssim => pixels::SSIM_WINDOW,
            Metric::Lpips => alexnet::MIN_SIDE,
            _ => 1,
        };
        ensure!(
            side >= least,
            "{} needs an image_size of {least} or more, not {side}; choose other metrics",
            self.name()
        );
        ensure!(self != Metric::Fid || count > 1, "fid compares sets of pictures, so it needs 2 samples or more");
        Ok(())
    }
}

/// By name.
pub type Scores = BTreeMap<String, f64>;

pub fn mean<'a>(all: impl Iterator<Item = &'a Scores>) -> Scores {
    let (mut totals, mut count) = (Scores::new(), 0.0);
    for scores in all {
        scores.iter().for_each(|(name, score)| *totals.entry(name.clone()).or_default() += score);
        count += 1.0;
    }
    totals.into_iter().map(|(name, total)| (name, total / count)).collect()
}

/// A picture with whatever the metrics need of it, so that it can be scored against many.
pub struct Described {
    pub image: RgbImage,
    features: BTreeMap<Metric, Vec<f32>>,
}

impl Described {
    /// What [`frechet_distance`] takes, if FID is among the metrics.
    pub fn fid_features(&self) -> Option<&[f32]> {
        self.features.get(&Metric::Fid).map(Vec::as_slice)
    }
}

enum Network {
    Perceptual(Vit),
    Lpips(Lpips),
    DreamSim(DreamSim),
    Inception(Inception),
}

impl Network {
    fn features(&mut self, images: &[RgbImage]) -> Result<Vec<Vec<f32>>> {
        let size = |image: &RgbImage| [image.height() as usize, image.width() as usize];
        match self {
            Network::Perceptual(vit) => embedding::embed(images, |images| vit.class_tokens(images)),
            Network::DreamSim(ensemble) => embedding::embed(images, |images| ensemble.features(images)),
            Network::Lpips(lpips) => images.par_iter().map(|image| lpips.features(image, size(image))).collect(),
            Network::Inception(net) => images.par_iter().map(|image| net.features(image, size(image))).collect(),
        }
    }
}

pub struct Scorer(BTreeMap<Metric, Option<Network>>);

impl Scorer {
    pub fn load(metrics: &[Metric], files: &WeightFiles, engine: Engine) -> Result<Self> {
        let load = |metric| {
            anyhow::Ok(Some(match metric {
                Metric::Psnr | Metric::Ssim => return Ok(None),
                Metric::Perceptual => Network::Perceptual(files::perceptual(engine)?),
                Metric::Lpips => Network::Lpips(files.lpips()?),
                Metric::Dreamsim => Network::DreamSim(files.dreamsim(engine.exact())?),
                Metric::Fid => Network::Inception(files.inception()?),
            }))
        };
        let named =
            |&metric: &Metric| Ok((metric, load(metric).with_context(|| format!("cannot use {}", metric.name()))?));
        metrics.iter().map(named).collect::<Result<_>>().map(Self)
    }

    pub fn describe(&mut self, images: Vec<RgbImage>) -> Result<Vec<Described>> {
        let mut features = vec![BTreeMap::new(); images.len()];
        for (&metric, network) in &mut self.0 {
            let found = network.as_mut().map(|network| network.features(&images)).transpose()?;
            features.iter_mut().zip(found.unwrap_or_default()).for_each(|(all, one)| drop(all.insert(metric, one)));
        }
        Ok(images.into_iter().zip(features).map(|(image, features)| Described { image, features }).collect())
    }

    /// By each metric but FID.
    pub fn score(&self, a: &Described, b: &Described) -> Result<Scores> {
        let (size, other) = (a.image.dimensions(), b.image.dimensions());
        let score = |&metric: &Metric| {
            ensure!(
                size == other || matches!(metric, Metric::Perceptual | Metric::Dreamsim),
                "{} needs equal sizes, not {size:?} and {other:?}; resize them, or pass --metrics perceptual",
                metric.name()
            );
            let score = match metric {
                Metric::Psnr => pixels::psnr(&a.image, &b.image),
                Metric::Ssim => pixels::ssim(&a.image, &b.image)?,
                _ => squared_distance(&a.features[&metric], &b.features[&metric]),
            };
            Ok((metric.name(), score))
        };
        self.0.keys().filter(|&&metric| metric != Metric::Fid).map(score).collect()
    }
}

pub(crate) fn squared_distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum()
}
