//! `nwm bench`.

use std::collections::BTreeMap;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use indicatif::HumanBytes;
use nwm_datasets::cache::{LatentFormat, Posterior, Scrutiny};
use nwm_datasets::draws::{self, Purpose};
use nwm_datasets::frame;
use nwm_datasets::prefetch::prefetch;
use nwm_datasets::split::{FRAMES, NAMES_FILE, TRAIN};
use nwm_datasets::synth::World;
use nwm_datasets::training::{Drawn, Goal};
use nwm_eval::metrics::{Metric, Scorer, WeightFiles};
use nwm_kernels::Engine;
use nwm_kernels::profile::{self, Timing};
use nwm_kernels::ranks::Ranks;
use nwm_models::cdit::{BatchShape, Cdit};
use nwm_models::denoiser::{Conditions, Denoiser};
use nwm_models::init::random_weights;
use serde_json::json;

use crate::checkpoint::{Progress, Shelf, Snapshot};
use crate::cli::{BenchArgs, Job};
use crate::config::Config;
use crate::data::{self, TrainingData};
use crate::memory::{MemoryPlan, Tenants};
use crate::train::batches::{Batches, Recipe};
use crate::{host, hub, memory};

const WARM_UP_STEPS: usize = 2;
/// Stable Diffusion's latents, which `train` and `sample` make up so that they need no download.
const LATENT_STRIDE: usize = 8;
const LATENT_CHANNELS: usize = 4;

/// Samples in one step, and the step.
type Work<'a> = (usize, Box<dyn FnMut() -> Result<()> + 'a>);

pub fn bench(args: BenchArgs) -> Result<()> {
    let settings = json!({
        "run_name": "bench", "model": args.model, "batch_size": args.batch_size, "image_size": args.image_size,
        "lr": 8e-5, "grad_clip_val": 10.0, "datasets": { "bench": { "data_folder": ".", "train": "." } },
    });
    let config = Config::from_tree(settings, &args.set)?;
    let engine = args.hardware.engine(config.precision, None)?;
    let started = Instant::now();
    let (samples, mut step) = match args.job {
        Job::Train => train(&config, engine)?,
        Job::Sample => sample(&config, engine)?,
        Job::Checkpoint => checkpoint(&config, engine)?,
        Job::Loader => loader(config.clone())?,
        Job::Encode | Job::Decode | Job::Perceptual => (config.batch_size, on_images(args.job, &config, engine)?),
    };
    step()?;
    let first_step = started.elapsed().as_secs_f64();
    let mut timed = |_| {
        let started = Instant::now();
        step().map(|()| started.elapsed().as_secs_f64())
    };
    let mut seconds =
        (1..WARM_UP_STEPS + args.steps).map(&mut timed).collect::<Result<Vec<_>>>()?.split_off(WARM_UP_STEPS - 1);
    seconds.sort_by(f64::total_cmp);
    let median = (seconds[(args.steps - 1) / 2] + seconds[args.steps / 2]) / 2.0;

    let (rate, peak) = (samples as f64 / median, host::peak_bytes());
    let mut json = json!({
        "samples_per_sec": rate, "engine": engine.kind(), "device": engine.device(), "precision": engine.precision(),
        "peak_memory_bytes": peak, "first_step_s": first_step, "samples_per_step": samples,
    });
    let peak = peak.map(|bytes| format!(", peak memory {}", HumanBytes(bytes))).unwrap_or_default();
    let mut text = format!("{rate:.2} samples a second with the {engine}{peak}");
    if args.profile {
        let (outcome, timings) = profile::record(step);
        outcome?;
        text += &profile_table(&timings);
        json["profile"] = json!(timings);
    }
    args.output.print(&json, text)
}

/// The slowest first.
fn profile_table(timings: &BTreeMap<String, Timing>) -> String {
    let (mut rows, total) = (Vec::from_iter(timings), timings.values().map(|timing| timing.seconds).sum::<f64>());
    rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let line = |(name, Timing { calls, seconds }): (&String, &Timing)| {
        format!("\n{:>10.3} {:>5.1}% {calls:>6}  {name}", 1e3 * seconds, 100.0 * seconds / total)
    };
    format!("\n        ms  share  calls  operation{}", String::from_iter(rows.into_iter().map(line)))
}

fn normal(len: usize) -> Vec<f32> {
    draws::normal(&mut draws::stream(0, Purpose::Observation, 0), len)
}

fn model(config: &Config) -> Result<Cdit> {
    ensure!(config.image_size.is_multiple_of(LATENT_STRIDE), "--image-size must be a multiple of {LATENT_STRIDE}");
    config.cdit(config.image_size / LATENT_STRIDE, LATENT_CHANNELS)
}

fn train(config: &Config, engine: Engine) -> Result<Work<'_>> {
    let model = model(config)?;
    let MemoryPlan { shape, recompute, summary } =
        memory::plan(config, &model, engine, Tenants { ranks: 1, neighbours: 1, is_run: false })?;
    ensure!(
        shape.observations == config.batch_size,
        "this --batch-size does not fit in one pass; a run would take {summary}"
    );
    let recipe = Recipe::new(config, model, shape);
    let mut denoiser = Denoiser::new(model, engine, random_weights(&model, 0)?)?;
    denoiser.reserve(shape, recompute)?;
    let goal = |_| Goal { latent: normal(model.latent_len()), action: [0.5, -0.2, 0.1, 0.3] };
    let observation = |_| Drawn {
        context: vec![normal(model.latent_len()); model.context],
        goals: (0..shape.samples / shape.observations).map(goal).collect(),
        has_actions: true,
    };
    // In a run, the loader's threads make this ahead of the step.
    let batch = recipe.batch((0..shape.observations).map(observation).collect(), 0, 1.0 / shape.samples as f32);
    let mut step = 0;
    let work = move || {
        step += 1;
        denoiser.accumulate(&batch, true)?;
        denoiser.network.update(&config.update(step))?;
        ensure!(
            denoiser.network.reports()?[0].gradient_norm.is_finite(),
            "the step was skipped, so its time means nothing"
        );
        Ok(())
    };
    Ok((shape.samples, Box::new(work)))
}

/// On a generated dataset, unless `datasets.bench` is given one.
fn loader(mut config: Config) -> Result<Work<'static>> {
    const STEPS: u64 = 200;
    let (model, folder, ranks) = (model(&config)?, tempfile::tempdir_in(".")?, Ranks::alone());
    let dataset = config.datasets.get_mut("bench").context("datasets.bench is missing")?;
    if !dataset.train.as_ref().is_some_and(|split| split.join(NAMES_FILE).exists()) {
        let world = folder.path().join("world");
        World { trajectories: 20, frames: 100, width: 16, seed: 0 }.write(&world)?;
        (dataset.data_folder, dataset.train) = (world.join(FRAMES), Some(world.join(TRAIN)));
        config.cache_dir = Some(folder.path().into());
    }
    let shape = BatchShape { observations: config.batch_size, samples: config.batch_size * dataset.goals_per_obs };
    let (splits, latent_len) = (data::training_splits(&config)?, model.latent_len());
    data::measure_spacings(&mut config, &splits)?;
    let format =
        LatentFormat { identity: "made-up".into(), image_size: config.image_size, latent_len, has_variance: true };
    let (training, made_up) = (
        TrainingData::open(&config, splits, &format)?,
        Posterior { mean: normal(latent_len), log_variance: normal(latent_len) },
    );
    training.encode(|images| Ok(vec![made_up.clone(); images.len()]), Scrutiny::Size, &ranks, |_| {})?;
    let batches = Batches {
        recipe: Recipe::new(&config, model, shape),
        set: training.into_set(&config),
        size: shape.observations,
    };
    let mut first = 0;
    let work = move || {
        let (load, _kept) = (|step| batches.at(step * batches.size as u64, &ranks), &folder);
        first += STEPS;
        thread::scope(|scope| {
            prefetch(scope, config.loader_threads(), first..first + STEPS, &load).try_for_each(|batch| batch.map(drop))
        })
    };
    Ok((STEPS as usize * shape.samples, Box::new(work)))
}

fn checkpoint(config: &Config, engine: Engine) -> Result<Work<'_>> {
    let (model, folder) = (model(config)?, tempfile::tempdir_in(".")?);
    let mut network = engine.load(random_weights(&model, 0)?)?;
    let (mut snapshot, mut progress) =
        (Snapshot::new(&model.layout(), config, &Default::default())?, Progress::default());
    let work = move || {
        progress.step += 1;
        profile::timed(|| "copying, while training waits".into(), || snapshot.take(&mut *network, progress))?;
        profile::timed(|| "writing, behind training".into(), || Shelf::of_run(folder.path()).add(&mut snapshot, 1, 0))
            .map(drop)
    };
    Ok((1, Box::new(work)))
}

fn sample(config: &Config, engine: Engine) -> Result<Work<'_>> {
    let (model, observations) = (model(config)?, config.batch_size);
    let shape = BatchShape { observations, samples: observations * config.datasets["bench"].goals_per_obs };
    let mut denoiser = Denoiser::new(model, engine, random_weights(&model, 0)?)?;
    let conditions = Conditions {
        contexts: normal(shape.observations * model.context * model.latent_len()),
        samples: (0..shape.samples).map(|sample| (sample % shape.observations, [0.5, -0.2, 0.1, 0.3])).collect(),
        ..Default::default()
    };
    let (noisy, levels) = (normal(shape.samples * model.latent_len()), vec![500.0; shape.samples]);
    Ok((shape.samples, Box::new(move || denoiser.estimate(&conditions, &noisy, &levels).map(drop))))
}

fn on_images(job: Job, config: &Config, engine: Engine) -> Result<Box<dyn FnMut() -> Result<()>>> {
    let (count, size) = (config.batch_size, config.image_size);
    let images: Vec<RgbImage> = frame::from_floats(&normal(count * size * size * 3), size);
    if let Job::Perceptual = job {
        let mut scorer = Scorer::load(&[Metric::Perceptual], &WeightFiles::NONE, engine)?;
        return Ok(Box::new(move || scorer.describe(images.clone()).map(drop)));
    }
    let mut tokenizer = hub::tokenizer(config, engine)?;
    let latents = normal(count * tokenizer.side.pow(2) * tokenizer.channels);
    Ok(match job {
        Job::Encode => Box::new(move || tokenizer.encode(&images).map(drop)),
        _ => Box::new(move || tokenizer.decode(&latents).map(drop)),
    })
}
