//! `nwm data`.

use anyhow::{Result, ensure};
use nwm_datasets::cache::Scrutiny;
use nwm_datasets::check::{Census, Subject};
use nwm_datasets::pose::ActionStats;
use nwm_datasets::split::{self, Horizon};
use nwm_datasets::synth::World;
use nwm_datasets::{atomic, frame};
use serde_json::json;

use crate::cli::{CheckArgs, EncodeArgs, SynthArgs};
use crate::config::Config;
use crate::data::TrainingData;
use crate::launch::{self, Team};
use crate::log::{grouped, to_stderr};
use crate::{data, hub};

pub fn check(CheckArgs { config: args, out }: CheckArgs) -> Result<()> {
    let (mut census, mut stats) = (Census::default(), ActionStats::default());
    if args.config.is_dir() {
        ensure!(args.overrides.set.is_empty(), "--set changes a config, and {} is a folder", args.config.display());
        let horizon = Horizon { context: 4, ahead: 64, offsets: -64..=64 };
        census.add(&Subject {
            data_folder: &args.config,
            splits: [None; 2],
            horizon,
            has_poses: true,
            spacing: None,
        })?;
    } else {
        let config = Config::read(&args.config, &args.overrides.set)?;
        add_datasets(&config, &mut census)?;
        stats = config.action_stats;
    }
    let ((picture, [metres, spacings]), mut json) = (census.picture(stats), json!(census));
    let temporary = || anyhow::Ok(tempfile::Builder::new().prefix("nwm-data-").suffix(".png").tempfile()?.keep()?.1);
    let out = out.map_or_else(temporary, Ok)?;
    frame::write_png(&out, &picture)?;
    json["picture"] = json!(out);

    let [trajectories, too_short, frames, observations] =
        [census.trajectories, census.too_short, census.frames, census.observations].map(grouped);
    let mut text = format!(
        "{trajectories} trajectories ({too_short} too short to use), {frames} frames, {observations} observations"
    );
    for (label, found) in [("Warning: ", &census.warnings), ("", &census.problems)] {
        found.iter().for_each(|problem| text += &format!("\n{label}{}: {}", problem.path.display(), problem.message));
    }
    text += &format!(
        "\nThe paths on a grid of {metres} m, and the actions on one of {spacings} spacings: {}",
        out.display()
    );
    args.output.print(&json, text)?;
    match &census.problems[..] {
        [] => Ok(()),
        all @ [first, ..] => anyhow::bail!(
            "problems found: {}, the first in {}; repair those files, or take their trajectories out of the splits",
            all.len(),
            first.path.display()
        ),
    }
}

fn add_datasets(config: &Config, census: &mut Census) -> Result<()> {
    ensure!(!config.datasets.is_empty(), "datasets is empty; add one");
    for (name, dataset) in &config.datasets {
        data::generate(dataset)?;
        let data_folder = &dataset.data_folder;
        ensure!(data_folder.is_dir(), "datasets.{name}.data_folder, {}, is not a folder", data_folder.display());
        let (splits, horizon) = ([dataset.train.as_deref(), dataset.test.as_deref()], config.horizon(dataset));
        census.add(&Subject {
            data_folder,
            splits,
            horizon,
            has_poses: dataset.poses,
            spacing: dataset.metric_waypoint_spacing,
        })?;
    }
    Ok(())
}

pub fn encode(EncodeArgs { config: args, hardware }: EncodeArgs) -> Result<()> {
    let config = Config::read(&args.config, &args.overrides.set)?;
    let counts = launch::with_team(config.timeouts, None, |Team { ranks, .. }| {
        let (engine, splits) = (hardware.engine(config.precision, Some(ranks))?, data::training_splits(&config)?);
        let frames: usize = splits.values().flat_map(|split| &split.trajectories).map(|it| it.poses.len()).sum();
        let mut tokenizer = hub::tokenizer(&config, engine)?;
        config.cdit(tokenizer.side, tokenizer.channels)?;
        let training = TrainingData::open(&config, splits, &tokenizer.format()?)?;
        let encoded = training.encode(
            |images| tokenizer.encode(images),
            Scrutiny::Checksums,
            ranks,
            |line| _ = ranks.leads().then(|| to_stderr(line)),
        )?;
        Ok(ranks.leads().then_some((frames, encoded)))
    });
    let (Some((frames, encoded)), folder) = (counts?, config.cache_dir()) else { return Ok(()) };
    let text =
        format!("{} holds all {} training frames; {} are new", folder.display(), grouped(frames), grouped(encoded));
    args.output.print(&json!({ "frames": frames, "encoded": encoded, "cache_dir": folder }), text)
}

pub fn synth(SynthArgs { folder, trajectories, frames, width, seed, output }: SynthArgs) -> Result<()> {
    atomic::ensure_vacant(&folder)?;
    World { trajectories, frames, width, seed }.write(&folder)?;
    let [data_folder, train, test] = [split::FRAMES, split::TRAIN, split::TEST].map(|part| folder.join(part));
    let entry = json!({ "data_folder": data_folder, "train": train, "test": test });
    let yaml = serde_saphyr::to_string(&json!({ "datasets": { "room": entry } }))?;
    output.print(
        &entry,
        format!("Wrote {trajectories} trajectories. A config names them like this:\n{}", yaml.trim_end()),
    )
}
