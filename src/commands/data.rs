//! `nwm data`.

use anyhow::{Result, ensure};
use nwm_datasets::cache::Scrutiny;
use nwm_datasets::check::Census;
use nwm_datasets::split::Horizon;
use nwm_datasets::synth::{self, World};
use serde_json::json;

use crate::cli::{ConfigArgs, EncodeArgs, SynthArgs};
use crate::config::Config;
use crate::data::TrainingData;
use crate::launch::{self, Team};
use crate::log::{grouped, to_stderr};
use crate::{data, hub};

pub fn check(args: ConfigArgs) -> Result<()> {
    let census = if args.config.is_dir() {
        ensure!(args.overrides.set.is_empty(), "--set changes a config, and {} is a folder", args.config.display());
        Census::of_folder(&args.config, &Horizon { context: 4, ahead: 64, offsets: -64..=64 })?
    } else {
        census_of(&Config::read(&args.config, &args.overrides.set)?)?
    };
    let [trajectories, too_short, frames, observations] =
        [census.trajectories, census.too_short, census.frames, census.observations].map(grouped);
    let mut text = format!(
        "{trajectories} trajectories ({too_short} too short to use), {frames} frames, {observations} observations"
    );
    census.problems.iter().for_each(|problem| text += &format!("\n{}: {}", problem.path.display(), problem.message));
    args.output.print(&census, text)?;
    match &census.problems[..] {
        [] => Ok(()),
        all @ [first, ..] => anyhow::bail!(
            "problems found: {}, the first in {}; restore those files, or take their trajectories out of the splits",
            all.len(),
            first.path.display()
        ),
    }
}

fn census_of(config: &Config) -> Result<Census> {
    let mut census = Census::default();
    ensure!(!config.datasets.is_empty(), "datasets is empty; add one");
    for (name, dataset) in &config.datasets {
        data::generate(dataset)?;
        let folder = &dataset.data_folder;
        ensure!(folder.is_dir(), "datasets.{name}.data_folder, {}, is not a folder", folder.display());
        for split in dataset.train.iter().chain(&dataset.test) {
            census = census.merge(Census::of_split(&dataset.data_folder, split, &config.horizon(dataset)));
        }
    }
    Ok(census)
}

pub fn encode(EncodeArgs { config: args, hardware }: EncodeArgs) -> Result<()> {
    let config = Config::read(&args.config, &args.overrides.set)?;
    let counts = launch::with_team(config.timeouts, None, |Team { ranks, .. }| {
        let (engine, splits) = (hardware.engine(config.precision, Some(ranks))?, data::training_splits(&config)?);
        let frames: usize = splits.values().flat_map(|split| &split.trajectories).map(|it| it.poses.len()).sum();
        let mut tokenizer = hub::tokenizer(&config, engine)?;
        config.cdit(tokenizer.side, tokenizer.channels)?;
        let training = TrainingData::open(&config, splits, &tokenizer.format()?)?;
        let encoded = training
            .encode(&mut tokenizer, Scrutiny::Checksums, ranks, |line| _ = ranks.leads().then(|| to_stderr(line)))?;
        Ok(ranks.leads().then_some((frames, encoded)))
    });
    let (Some((frames, encoded)), folder) = (counts?, config.cache_dir()) else { return Ok(()) };
    let text =
        format!("{} holds all {} training frames; {} are new", folder.display(), grouped(frames), grouped(encoded));
    args.output.print(&json!({ "frames": frames, "encoded": encoded, "cache_dir": folder }), text)
}

pub fn synth(SynthArgs { folder, trajectories, frames, width, seed, output }: SynthArgs) -> Result<()> {
    // An empty folder may be replaced, unless it is the working directory.
    let empty = folder.file_name().is_some() && folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(empty || !folder.exists(), "{} is already there; name a new folder", folder.display());
    World { trajectories, frames, width, seed }.write(&folder)?;
    let [data_folder, train, test] = [synth::FRAMES, synth::TRAIN, synth::TEST].map(|part| folder.join(part));
    let entry = json!({ "data_folder": data_folder, "train": train, "test": test });
    let yaml = serde_saphyr::to_string(&json!({ "datasets": { "room": entry } }))?;
    output.print(
        &entry,
        format!("Wrote {trajectories} trajectories. A config names them like this:\n{}", yaml.trim_end()),
    )
}
