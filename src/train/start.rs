//! Everything before step 1. Whatever a later step needs is opened and tried here, cheapest first.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use nwm_datasets::cache::Scrutiny;
use nwm_datasets::health::{self, Named};
use nwm_datasets::split::Split;
use nwm_kernels::{Buffer, Engine, limit};
use nwm_models::denoiser::training_graph;
use serde_json::json;

use super::batches::{Batches, Recipe};
use super::origin::Origin;
use super::{Learner, Run, RunFolder};
use crate::checkpoint::{Checkpoint, Fingerprints};
use crate::config::Config;
use crate::data::{self, Splits, TrainingData};
use crate::hub;
use crate::launch::Team;
use crate::launch::agreement::{same_everywhere, same_folder};
use crate::log::grouped;
use crate::memory::{self, Tenants};
use crate::self_check;

pub fn start(mut config: Config, engine: Engine, team: &Team, allow_changes: bool) -> Result<(Run<'_>, Learner)> {
    let ranks = &team.ranks;
    same_everywhere(ranks, &json!({ "nwm's version": env!("CARGO_PKG_VERSION"), "hardware": engine }))?;
    same_everywhere(ranks, &config.to_tree()?)?;
    let splits = data::training_splits(&config)?;
    let testing = if config.eval_every > 0 { data::test_splits(&config, &config.datasets)? } else { Splits::new() };
    ranks.by_leader(|| hub::vae_folder(&config.tokenizer))?;
    let mut tokenizer = hub::tokenizer(&config, engine)?;
    let model = config.cdit(tokenizer.side, tokenizer.channels)?;
    let tenants = Tenants { ranks: ranks.count(), neighbours: team.neighbours, is_run: true };
    memory::plan(&config, &model, engine, tenants)?;
    self_check::attention(&model, engine)?;
    let format = tokenizer.format()?;
    let training = TrainingData::open(&config, splits, &format)?;
    let fingerprints = Fingerprints { tokenizer: format.identity, datasets: training.fingerprints() };
    let held_out = Vec::from_iter(testing.values().map(|split| split.fingerprint()));
    let data = json!({ "the VAE": fingerprints.tokenizer, "the training data": fingerprints.datasets.values().collect::<Vec<_>>(), "the test data": held_out });
    same_everywhere(ranks, &data)?;

    let mut folder =
        if ranks.leads() { RunFolder::lock(config.run_folder())? } else { RunFolder::watch(config.run_folder()) };
    same_folder(ranks, &config.run_folder(), "results_dir")?;
    same_folder(ranks, &config.cache_dir(), "cache_dir")?;
    let found = if ranks.leads() { folder.shelf.newest_whole()? } else { Default::default() };
    let newest = ranks.by_leader(|| Ok(found.checkpoint.map(|checkpoint| checkpoint.state.progress.step)))?;
    let own = newest.map(|step| Checkpoint::open(&folder.shelf.path_of(step))).transpose()?;
    let origin = Origin::choose(own, &config, &folder.shelf)?;
    data::measure_priors(&mut config, &training.splits);
    origin.bequeath(&mut config)?;
    let size = config.global_batch_size(ranks.count());
    config.global_batch_size = Some(size);
    data::measure_spacings(&mut config, &training.splits)?;
    data::measure_spacings(&mut config, &testing)?;
    ranks.by_leader(|| origin.compare(&config, &fingerprints, allow_changes))?.iter().for_each(|line| folder.say(line));

    // Again, now that the global batch is settled.
    let plan = memory::plan(&config, &model, engine, tenants)?;
    folder.say(&format!("Using the {engine} ({}); ranks: {}", engine.device().describe()?, ranks.count()));
    folder.say(&format!("CDiT Parameters: {}", grouped(model.layout().count())));
    folder.say(&format!("Memory for {}", plan.summary));
    describe_data(&config, &training.splits, &testing).iter().for_each(|line| folder.say(line));
    ranks.by_leader(|| folder.check_room(&model.layout(), config.checkpoints.keep_last))?;
    let flops = 3.0 * limit::flops(&training_graph(&model, plan.shape, false)) / plan.shape.samples as f64;
    let limit = (ranks.leads() && stderr().is_terminal()).then(|| limit::measure(engine).ok()).flatten();
    let limit = limit.map(|limit| limit * ranks.count() as f64 / flops);
    team.watch_for_stalls(config.timeouts.stall);
    let mut denoiser = origin.load(model, config.seed, engine, ranks)?;
    denoiser.reserve(plan.shape, plan.recompute)?;
    let suite = (!testing.is_empty()).then(|| {
        ranks.by_leader(|| folder.try_evaluations())?;
        let mut suite = data::quick_suite(&config, testing, hub::tokenizer(&config, engine)?, engine)?;
        suite.rehearse(model, denoiser.network.read(Buffer::Ema)?).context("evaluation would fail").map(|()| suite)
    });
    let suite = suite.transpose()?;

    training.encode(|images| tokenizer.encode(images), Scrutiny::Size, ranks, |line| folder.say(line))?;
    let set = training.into_set(&config);
    folder.say(&format!("Dataset contains {} images", grouped(set.observations())));
    let progress = origin.progress(size, set.observations());
    for (damaged, error) in found.damaged {
        let kept = folder.shelf.set_aside(&damaged)?;
        folder.say(&format!("Warning: {error:#}. It is kept as {}; the checkpoint before it is used.", kept.display()));
    }
    ranks.by_leader(|| folder.begin(&config, progress.step))?;
    let batches = Batches { set, recipe: Recipe::new(&config, model, plan.shape), size };
    Ok((
        Run { team, config, folder, batches, fingerprints, device: engine.device(), limit },
        Learner { denoiser, progress, suite },
    ))
}

fn describe_data(config: &Config, training: &Splits, testing: &Splits) -> Vec<String> {
    let mut lines = Vec::new();
    for (role, splits) in [("train", training), ("test", testing)] {
        for (name, split) in splits {
            let [observations, usable, skipped] =
                [split.observations(), split.trajectories.len(), split.too_short].map(grouped);
            let dataset = &config.datasets[name];
            let spacing = dataset.metric_waypoint_spacing.filter(|_| dataset.poses);
            let spacing = spacing.map_or("no poses".into(), |spacing| format!("spacing {spacing:.3} m"));
            let weight = if role == "train" && dataset.weight != 1.0 {
                format!("; weight {}", dataset.weight)
            } else {
                String::new()
            };
            lines.push(format!(
                "{name} ({role}): {observations} observations in {usable} trajectories, {skipped} skipped as too short; {spacing}{weight}"
            ));
        }
    }
    fn named(split: &Split) -> Vec<Named<'_>> {
        split.trajectories.iter().map(|it| (it.name.as_str(), it.poses.as_slice())).collect()
    }
    for (name, test) in testing {
        let siblings = training
            .iter()
            .filter(|(other, _)| config.datasets[*other].data_folder == config.datasets[name].data_folder);
        let kin = health::kin(
            &config.datasets[name].data_folder,
            &Vec::from_iter(siblings.flat_map(|(_, split)| named(split))),
            &named(test),
        );
        if let [(_, [tested, trained]), ..] = kin[..] {
            lines.push(format!(
                "Warning: {} test trajectories of {name} seem to share a recording with training ones, such as {tested} with {trained}, which flatters the scores",
                kin.len()
            ));
        }
    }
    if testing.is_empty() && config.eval_every > 0 {
        lines.push("Warning: no dataset has a `test` split, so there will be no evaluation".into());
    }
    lines
}
