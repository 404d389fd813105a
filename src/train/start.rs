//! Everything before step 1. Whatever a later step needs is opened and tried here, cheapest first.

use std::collections::HashSet;

use anyhow::{Context, Result};
use nwm_datasets::cache::Scrutiny;
use nwm_kernels::{Buffer, Engine};

use super::batches::{Batches, Recipe};
use super::origin::Origin;
use super::{Learner, Run, RunFolder};
use crate::checkpoint::Fingerprints;
use crate::config::Config;
use crate::data::{self, Splits, TrainingData};
use crate::log::grouped;
use crate::{hub, memory};

/// A snapshot holds the weights, the EMA and two moments.
const SNAPSHOT_COPIES: usize = 4;

pub fn start(mut config: Config, engine: Engine, allow_changes: bool) -> Result<(Run, Learner)> {
    let splits = data::training_splits(&config)?;
    let testing = if config.eval_every > 0 { data::test_splits(&config, &[])? } else { Splits::new() };
    let mut tokenizer = hub::tokenizer(&config, engine)?;
    let (model, format) = (config.cdit(tokenizer.side, tokenizer.channels)?, tokenizer.format()?);
    memory::check(&model, Recipe::new(&config, model).shape, engine, SNAPSHOT_COPIES)?;
    let training = TrainingData::open(&config, splits, &format)?;
    let fingerprints = Fingerprints { tokenizer: format.identity, datasets: training.fingerprints() };

    let folder = RunFolder::lock(config.run_folder())?;
    let found = folder.shelf.newest_whole()?;
    let origin = Origin::choose(found.checkpoint, &config, &folder.shelf)?;
    origin.bequeath(&mut config)?;
    config.global_batch_size = Some(config.global_batch_size());
    data::measure_spacings(&mut config, &training.splits)?;
    data::measure_spacings(&mut config, &testing)?;
    origin.compare(&config, &fingerprints, allow_changes)?.iter().for_each(|line| folder.say(line));

    folder.say(&format!("Using the {engine} ({})", engine.device().describe()?));
    folder.say(&format!("CDiT Parameters: {}", grouped(model.layout().count())));
    describe_data(&config, &training.splits, &testing).iter().for_each(|line| folder.say(line));
    let (mut denoiser, progress) = origin.load(model, config.seed, engine)?;
    let recipe = Recipe::new(&config, model);
    denoiser.reserve(recipe.shape)?;
    let suite = (!testing.is_empty()).then(|| {
        folder.try_evaluations()?;
        let mut suite = data::quick_suite(&config, testing, hub::tokenizer(&config, engine)?, engine)?;
        suite.rehearse(model, denoiser.network.read(Buffer::Ema)?).context("evaluation would fail").map(|()| suite)
    });
    let suite = suite.transpose()?;

    training.encode(&mut tokenizer, Scrutiny::Size, |line| folder.say(line))?;
    let set = training.into_set(&config);
    folder.say(&format!("Dataset contains {} images", grouped(set.observations())));
    for (damaged, error) in found.damaged {
        let kept = folder.shelf.set_aside(&damaged)?;
        folder.say(&format!("Warning: {error:#}. It is kept as {}; the checkpoint before it is used.", kept.display()));
    }
    folder.begin(&config, progress.step)?;
    let batches = Batches { set, recipe, size: config.global_batch_size() };
    Ok((Run { config, folder, batches, fingerprints }, Learner { denoiser, progress, suite }))
}

fn describe_data(config: &Config, training: &Splits, testing: &Splits) -> Vec<String> {
    let mut lines = Vec::new();
    for (role, splits) in [("train", training), ("test", testing)] {
        for (name, split) in splits {
            let [observations, usable, skipped] =
                [split.observations(), split.trajectories.len(), split.too_short].map(grouped);
            let spacing = config.datasets[name].metric_waypoint_spacing.unwrap_or_default();
            lines.push(format!(
                "{name} ({role}): {observations} observations in {usable} trajectories, {skipped} skipped as too short; spacing {spacing:.3} m"
            ));
        }
    }
    let folders = |splits: &Splits| {
        HashSet::<_>::from_iter(splits.values().flat_map(|it| &it.trajectories).map(|it| it.folder.clone()))
    };
    let shared = folders(training).intersection(&folders(testing)).count();
    if shared > 0 {
        lines.push(format!(
            "Warning: {shared} test trajectories are also trained on, so the scores will flatter the model"
        ));
    }
    if testing.is_empty() && config.eval_every > 0 {
        lines.push("Warning: no dataset has a `test` split, so there will be no evaluation".into());
    }
    lines
}
