//! From a config's datasets to training and test sets.

mod training;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nwm_datasets::pose::ActionScale;
use nwm_datasets::prior::MotionPrior;
use nwm_datasets::split::Split;
use nwm_eval::suites::{QuickSettings, QuickSuite, TestData, TestSet};
use nwm_eval::tokenizer::Tokenizer;
use nwm_kernels::Engine;

use crate::config::{Config, Dataset};
use crate::robot;
pub use training::TrainingData;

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

pub fn open<'a>(
    config: &Config,
    datasets: impl IntoIterator<Item = (&'a String, &'a Dataset)>,
    which: fn(&Dataset) -> Option<&Path>,
) -> Result<Splits> {
    let mut splits = Splits::new();
    for (name, dataset) in datasets {
        if let Some(folder) = which(dataset) {
            let split = generate(dataset)
                .and_then(|()| Split::open(&dataset.data_folder, folder, config.horizon(dataset), dataset.poses));
            splits.insert(name.clone(), split.with_context(|| format!("cannot use dataset {name}, whose folders are set by datasets.{name}.data_folder, .train and .test"))?);
        }
    }
    Ok(splits)
}

pub fn training_splits(config: &Config) -> Result<Splits> {
    let splits = open(config, &config.datasets, |dataset| dataset.train.as_deref())?;
    ensure!(!splits.is_empty(), "no entry of datasets has a `train` split; add one");
    Ok(splits)
}

/// The named datasets, or without names all of `datasets` that have a test split. There is at least one.
pub fn tested<'a>(config: &'a Config, names: &[String]) -> Result<Vec<(&'a String, &'a Dataset)>> {
    let has_test = |(_, dataset): &(_, &Dataset)| dataset.test.is_some();
    let mut chosen = Vec::from_iter(config.datasets.iter().filter(has_test).filter(|_| names.is_empty()));
    let testable = || config.datasets.iter().chain(&config.eval_datasets).filter(has_test);
    for name in BTreeSet::from_iter(names) {
        chosen.push(testable().find(|(known, _)| *known == name).with_context(|| {
            let known = Vec::from_iter(testable().map(|(name, _)| name.as_str())).join(", ");
            format!("the config has no dataset {name} with a `test` split; it has: {known}")
        })?);
    }
    ensure!(
        !chosen.is_empty(),
        "no entry of datasets has a `test` split; pass --config, or --set datasets.NAME.data_folder=… and .test=…"
    );
    Ok(chosen)
}

pub fn test_splits<'a>(
    config: &Config,
    datasets: impl IntoIterator<Item = (&'a String, &'a Dataset)>,
) -> Result<Splits> {
    open(config, datasets, |dataset| dataset.test.as_deref())
}

pub fn test_data(config: &Config, names: &[String]) -> Result<Vec<TestData>> {
    let data = |(name, dataset): (&String, &Dataset)| {
        let (data_folder, split_folder) = (dataset.data_folder.clone(), dataset.test.clone().unwrap_or_default());
        generate(dataset)?;
        Ok(TestData { name: name.clone(), robot: robot::of_dataset(config, name)?, data_folder, split_folder })
    };
    tested(config, names)?.into_iter().map(data).collect()
}

/// Checkpoints keep these, so that a model plans where its training data is not.
pub fn measure_priors(config: &mut Config, training: &Splits) {
    for (name, dataset) in config.datasets.iter_mut().filter(|(_, dataset)| dataset.poses) {
        dataset.motion_prior = dataset.motion_prior.or_else(|| MotionPrior::measure(&training.get(name)?.trajectories));
    }
}

/// Gives each of `splits` that has no spacing the one that its poses show: those of its training split, if it has one.
pub fn measure_spacings(config: &mut Config, splits: &Splits) -> Result<()> {
    for (name, split) in splits {
        let dataset = entry(config, name);
        if dataset.poses && dataset.metric_waypoint_spacing.is_none() {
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

pub fn entry<'a>(config: &'a Config, name: &str) -> &'a Dataset {
    config.dataset(name).expect("the name is the config's")
}

fn scale(config: &Config, name: &str) -> ActionScale {
    let Dataset { poses, metric_waypoint_spacing, .. } = *entry(config, name);
    config.scale(metric_waypoint_spacing.or((!poses).then_some(1.0)).expect("spacings have been measured"))
}

pub fn quick_suite(config: &Config, splits: Splits, tokenizer: Tokenizer, engine: Engine) -> Result<QuickSuite> {
    let set = |(name, split): (String, Split)| TestSet { scale: scale(config, &name), name, split };
    let (samples, seed, metrics) = (config.eval.samples, config.eval.seed, config.eval.metrics.clone());
    let weight_files = config.weight_files();
    let settings = QuickSettings { samples, seed, sampler: config.sampler()?, metrics, weight_files };
    QuickSuite::new(&Vec::from_iter(splits.into_iter().map(set)), settings, tokenizer, engine)
}
