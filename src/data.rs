//! From a config's datasets to training and test sets.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nwm_datasets::cache::{Gap, LatentCache, LatentFormat};
use nwm_datasets::pose::ActionScale;
use nwm_datasets::split::Split;
use nwm_datasets::training::{Source, TrainingSet};
use nwm_eval::quick::{QuickSuite, Settings, TestSet};
use nwm_eval::tokenizer::Tokenizer;
use nwm_kernels::Engine;

use crate::config::{Config, Dataset};
use crate::log::grouped;

/// By dataset.
pub type Splits = BTreeMap<String, Split>;

/// Writes a `synth` dataset's world unless it is there.
pub fn generate(dataset: &Dataset) -> Result<()> {
    let (Some(world), Some(folder)) = (dataset.synth, dataset.data_folder.parent()) else { return Ok(()) };
    // A run that starts at the same moment may win the race, with the same world.
    match dataset.data_folder.exists() {
        true => Ok(()),
        false => world.write(folder).or_else(|error| if dataset.data_folder.exists() { Ok(()) } else { Err(error) }),
    }
}

fn open<'a>(
    config: &Config,
    datasets: impl IntoIterator<Item = (&'a String, &'a Dataset)>,
    which: fn(&Dataset) -> Option<&Path>,
) -> Result<Splits> {
    let mut splits = Splits::new();
    for (name, dataset) in datasets {
        if let Some(folder) = which(dataset) {
            let split =
                generate(dataset).and_then(|()| Split::open(&dataset.data_folder, folder, config.horizon(dataset)));
            splits.insert(name.clone(), split.with_context(|| format!("dataset {name}"))?);
        }
    }
    Ok(splits)
}

pub fn training_splits(config: &Config) -> Result<Splits> {
    let splits = open(config, &config.datasets, |dataset| dataset.train.as_deref())?;
    ensure!(!splits.is_empty(), "no entry of datasets has a `train` split; add one");
    Ok(splits)
}

/// Of the named datasets, or without names of all that the run trains on.
pub fn test_splits(config: &Config, names: &[String]) -> Result<Splits> {
    let mut chosen = Vec::from_iter(config.datasets.iter().filter(|_| names.is_empty()));
    let testable = || config.datasets.iter().chain(&config.eval_datasets).filter(|(_, dataset)| dataset.test.is_some());
    for name in names {
        chosen.push(testable().find(|(known, _)| *known == name).with_context(|| {
            let known = Vec::from_iter(testable().map(|(name, _)| name.as_str())).join(", ");
            format!("the config has no dataset {name} with a `test` split; it has: {known}")
        })?);
    }
    open(config, chosen, |dataset| dataset.test.as_deref())
}

/// Gives each of `splits` that has no spacing the one that its poses show: those of its training split, if it has one.
pub fn measure_spacings(config: &mut Config, splits: &Splits) -> Result<()> {
    for (name, split) in splits {
        let dataset = entry(config, name);
        if dataset.metric_waypoint_spacing.is_none() {
            let training = open(config, [(name, dataset)], |dataset| dataset.train.as_deref())?;
            let spacing = training.get(name).unwrap_or(split).mean_spacing();
            ensure!(spacing > 1e-9, "the robot never moves in dataset {name}; set its metric_waypoint_spacing");
            let group =
                if config.datasets.contains_key(name) { &mut config.datasets } else { &mut config.eval_datasets };
            group.entry(name.clone()).and_modify(|dataset| dataset.metric_waypoint_spacing = Some(spacing));
        }
    }
    Ok(())
}

fn entry<'a>(config: &'a Config, name: &str) -> &'a Dataset {
    config.datasets.get(name).unwrap_or_else(|| &config.eval_datasets[name])
}

fn scale(config: &Config, name: &str) -> ActionScale {
    let spacing = entry(config, name).metric_waypoint_spacing.expect("spacings have been measured");
    ActionScale { spacing: if config.normalize { spacing } else { 1.0 }, stats: config.action_stats }
}

/// A log line.
pub fn describe(config: &Config, name: &str, role: &str, split: &Split) -> String {
    let [observations, usable, skipped] =
        [split.observations(), split.trajectories.len(), split.too_short].map(grouped);
    let spacing = entry(config, name).metric_waypoint_spacing.unwrap_or_default();
    format!(
        "{name} ({role}): {observations} observations in {usable} trajectories, {skipped} skipped as too short; spacing {spacing:.3} m"
    )
}

/// Encodes whatever the latent cache lacks, and returns how many frames that was.
pub fn training_set(
    config: &Config,
    splits: Splits,
    (tokenizer, format): (&mut Tokenizer, &LatentFormat),
    say: impl Fn(&str),
) -> Result<(TrainingSet, usize)> {
    // Every dataset's frames are looked for before any is encoded.
    let source = |(name, split): (String, Split)| {
        let latents = LatentCache::open(&config.cache_dir(), format, &split)?;
        Ok(Source { split, latents, scale: scale(config, &name), goals: config.datasets[&name].goals_per_obs })
    };
    let sources = splits.into_iter().map(source).collect::<Result<Vec<_>>>()?;
    let gaps: Vec<_> = sources.iter().map(|source| source.latents.gaps(&source.split)).collect();
    let missing = gaps.iter().flatten().map(Gap::frames).sum();
    if missing > 0 {
        say(&format!("Encoding {} frames into {}", grouped(missing), config.cache_dir().display()));
    }
    for (source, gaps) in sources.iter().zip(gaps) {
        source.latents.fill(&source.split, &gaps, |images| tokenizer.encode(images))?;
    }
    Ok((TrainingSet { sources, seed: config.seed }, missing))
}

pub fn quick_suite(config: &Config, splits: Splits, tokenizer: Tokenizer, engine: Engine) -> Result<QuickSuite> {
    let set = |(name, split): (String, Split)| TestSet { scale: scale(config, &name), name, split };
    let (samples, seed, metrics) = (config.eval.samples, config.eval.seed, config.eval.metrics.clone());
    let settings = Settings { samples, seed, sampler: config.sampler()?, metrics };
    QuickSuite::new(&Vec::from_iter(splits.into_iter().map(set)), settings, tokenizer, engine)
}
