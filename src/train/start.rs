//! Everything before step 1. Whatever a later step needs is opened and tried here, cheapest first.

use anyhow::{Context, Result, ensure};
use nwm_kernels::{Buffer, Engine, Weights};
use nwm_models::cdit::Cdit;
use nwm_models::denoiser::Denoiser;
use nwm_models::init::initial_weights;

use super::batches::{Batches, Recipe};
use super::{Learner, Run, RunFolder, resume};
use crate::checkpoint::{Checkpoint, EMA_FILE, Fingerprints, MODEL_FILE, Progress, Source};
use crate::config::Config;
use crate::data::{self, Splits};
use crate::log::grouped;
use crate::{hub, memory};

/// A snapshot holds the weights, the EMA and two moments.
const SNAPSHOT_COPIES: usize = 4;

pub fn start(mut config: Config, engine: Engine, allow_changes: bool) -> Result<(Run, Learner)> {
    let training = data::training_splits(&config)?;
    let testing = if config.eval_every > 0 { data::test_splits(&config, &[])? } else { Splits::new() };
    let mut tokenizer = hub::tokenizer(&config, engine)?;
    let (model, format) = (config.cdit(tokenizer.side, tokenizer.channels)?, tokenizer.format()?);
    memory::check(&model, Recipe::new(&config, model).shape, engine, SNAPSHOT_COPIES)?;
    let datasets = training.iter().map(|(name, split)| (name.clone(), split.fingerprint())).collect();
    let fingerprints = Fingerprints { tokenizer: format.identity.clone(), datasets };

    let folder = RunFolder::lock(config.run_folder())?;
    let found = folder.shelf.newest_whole()?;
    if let Some(checkpoint) = &found.checkpoint {
        resume::inherit(&mut config, &checkpoint.config()?);
    }
    config.global_batch_size = Some(config.global_batch_size());
    data::measure_spacings(&mut config, &training)?;
    data::measure_spacings(&mut config, &testing)?;
    let (mut denoiser, progress) = match &found.checkpoint {
        Some(checkpoint) => {
            let changes = resume::compare(checkpoint, &config, &fingerprints, allow_changes)?;
            changes.iter().for_each(|change| folder.say(&format!("Changed {change}")));
            restore(checkpoint, model, engine, &folder)?
        }
        None => begin(&config, model, engine, &folder)?,
    };

    folder.say(&format!("Using the {engine} ({})", engine.device().describe()?));
    folder.say(&format!("CDiT Parameters: {}", grouped(model.layout().count())));
    for (role, splits) in [("train", &training), ("test", &testing)] {
        splits.iter().for_each(|(name, split)| folder.say(&data::describe(&config, name, role, split)));
    }
    if testing.is_empty() && config.eval_every > 0 {
        folder.say("Warning: no dataset has a `test` split, so there will be no evaluation");
    }
    // Both come before the encoding, which may take hours.
    let recipe = Recipe::new(&config, model);
    denoiser.reserve(recipe.shape)?;
    let suite = (!testing.is_empty()).then(|| {
        let mut suite = data::quick_suite(&config, testing, hub::tokenizer(&config, engine)?, engine)?;
        suite.rehearse(model, denoiser.network.read(Buffer::Ema)?).context("evaluation would fail").map(|()| suite)
    });
    let suite = suite.transpose()?;
    let (set, _) = data::training_set(&config, training, (&mut tokenizer, &format), |line| folder.say(line))?;
    folder.say(&format!("Dataset contains {} images", grouped(set.observations())));

    for (damaged, error) in found.damaged {
        let kept = folder.shelf.set_aside(&damaged)?;
        folder.say(&format!("Warning: {error:#}. It is kept as {}; the checkpoint before it is used.", kept.display()));
    }
    folder.begin(&config, progress.step)?;
    let batches = Batches { set, recipe, size: config.global_batch_size() };
    Ok((Run { config, folder, batches, fingerprints }, Learner { denoiser, progress, suite }))
}

fn restore(checkpoint: &Checkpoint, model: Cdit, engine: Engine, folder: &RunFolder) -> Result<(Denoiser, Progress)> {
    let layout = model.layout();
    let mut denoiser = Denoiser::new(model, engine, Weights::zeroed(&layout)?)?;
    checkpoint.restore(&layout, &mut *denoiser.network)?;
    folder.say(&format!("Resuming from {}", checkpoint.folder.display()));
    Ok((denoiser, checkpoint.state.progress))
}

/// For a run that has no checkpoint of its own.
fn begin(config: &Config, model: Cdit, engine: Engine, folder: &RunFolder) -> Result<(Denoiser, Progress)> {
    let upstream = folder.shelf.folder.join("latest.pth.tar");
    ensure!(!upstream.exists(), "this release cannot resume {}; choose another run_name", upstream.display());
    let weights = match (&config.init_from, &config.from_checkpoint) {
        (None, None) => initial_weights(&model, config.seed)?,
        (Some(path), None) => {
            folder.say(&format!("Fine-tuning {}", path.display()));
            Source::find(path, EMA_FILE).and_then(|source| source.weights(&model)).context("init_from")?
        }
        (None, Some(path)) => {
            let source = Source::find(path, MODEL_FILE).context("from_checkpoint")?;
            source.check_fits(&model)?;
            let checkpoint =
                source.checkpoint.context("from_checkpoint needs a checkpoint folder; init_from takes bare weights")?;
            return checkpoint.verify().and_then(|()| restore(&checkpoint, model, engine, folder));
        }
        (Some(_), Some(_)) => anyhow::bail!("init_from and from_checkpoint are both set; keep one"),
    };
    Ok((Denoiser::new(model, engine, weights)?, Progress::default()))
}
