//! The training splits, with their places in the latent cache.

use std::collections::BTreeMap;

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::cache::{Gap, LatentCache, LatentFormat, Posterior, Scrutiny};
use nwm_datasets::training::{Source, TrainingSet};
use nwm_kernels::pulse;
use nwm_kernels::ranks::Ranks;

use super::{Splits, scale};
use crate::config::Config;
use crate::log::grouped;

pub struct TrainingData {
    pub splits: Splits,
    /// In the splits' order.
    caches: Vec<LatentCache>,
}

impl TrainingData {
    /// Looks for every frame.
    pub fn open(config: &Config, splits: Splits, format: &LatentFormat) -> Result<Self> {
        let caches = splits.values().map(|split| LatentCache::open(&config.cache_dir(), format, split));
        Ok(Self { caches: caches.collect::<Result<_>>()?, splits })
    }

    pub fn fingerprints(&self) -> BTreeMap<String, String> {
        let all = self.splits.iter().zip(&self.caches);
        all.map(|((name, split), cache)| (name.clone(), split.fingerprint() + &cache.fingerprint)).collect()
    }

    /// Encodes whatever the cache lacks, and returns how many frames that was. The ranks take turns by file.
    pub fn encode(
        &self,
        mut encoder: impl FnMut(&[RgbImage]) -> Result<Vec<Posterior>>,
        scrutiny: Scrutiny,
        ranks: &Ranks,
        say: impl Fn(&str),
    ) -> Result<usize> {
        let mut encoded = 0;
        for ((name, split), cache) in self.splits.iter().zip(&self.caches) {
            let mut fill = |gaps: &[Gap]| {
                cache.fill(split, gaps, ranks.leads(), |images| encoder(images).inspect(|_| pulse::beat()))
            };
            let gaps = pulse::patiently(|| cache.gaps(split, scrutiny));
            let (own, others): (Vec<_>, Vec<_>) =
                gaps.into_iter().partition(|gap| gap.number % ranks.count() == ranks.rank());
            if let missing @ 1.. = ranks.exchange(own.iter().map(Gap::frames).sum::<usize>())?.iter().sum() {
                say(&format!("Encoding {} frames of {name} into {}", grouped(missing), cache.folder.display()));
                encoded += missing;
            }
            fill(&own).and_then(|()| ranks.meet())?;
            // These are there by now, unless this node has its own copy of the frames, and so its own keys.
            fill(&others)?;
        }
        Ok(encoded)
    }

    pub fn into_set(self, config: &Config) -> TrainingSet {
        let source = |((name, split), latents): ((String, _), _)| Source {
            split,
            latents,
            scale: scale(config, &name),
            goals: config.datasets[&name].goals_per_obs,
            weight: config.datasets[&name].weight,
            has_poses: config.datasets[&name].poses,
        };
        TrainingSet { sources: self.splits.into_iter().zip(self.caches).map(source).collect(), seed: config.seed }
    }
}
