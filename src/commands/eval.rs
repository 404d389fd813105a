//! `nwm eval` and `nwm compare`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nwm_datasets::{atomic, checksum};
use nwm_eval::compare;
use nwm_eval::metrics::{self, Scorer};
use nwm_eval::quick::{PICTURES_FILE, Report};
use nwm_kernels::ranks::Ranks;
use serde_json::json;

use crate::checkpoint::{Checkpoint, EMA_FILE, Gravity, MODEL_FILE, Source, step_name};
use crate::cli::{CompareArgs, EvalArgs, Suite, WhichWeights};
use crate::config::{Auto, Config, Override};
use crate::{data, hub, launch};

pub fn eval(args: EvalArgs) -> Result<()> {
    let file = match args.weights {
        WhichWeights::Ema => EMA_FILE,
        WhichWeights::Model => MODEL_FILE,
    };
    let source = Source::find(&args.checkpoint, file)?;
    let mut config = match (&args.config, &source.checkpoint) {
        (Some(path), _) => Config::read(path, &args.overrides())?,
        (None, Some(checkpoint)) => {
            // The precision that trained it may not exist on this machine.
            let overrides = Vec::from_iter(Override::of("precision", Some("auto")).into_iter().chain(args.overrides()));
            Config::from_tree(checkpoint.state.config.clone(), &overrides)?
        }
        (None, None) => bail!("{} carries no config; pass --config", args.checkpoint.display()),
    };
    if let Some(checkpoint) = &source.checkpoint {
        config.inherit_spacings(&checkpoint.config()?);
        let advice = "A model is scored with the settings that it was trained with.";
        checkpoint.changes(&config, &checkpoint.state.fingerprints, Gravity::Learning, advice)?;
    }
    let scored = launch::with_team(config.timeouts, None, |team| score(&args, config, source, &team.ranks))?;
    scored.map_or(Ok(()), |(report, out)| args.output.print(&report, summary(&report, &out.join(PICTURES_FILE))))
}

/// Rank 0 gets the report, and the folder that it has saved it in.
fn score(args: &EvalArgs, mut config: Config, source: Source, ranks: &Ranks) -> Result<Option<(Report, PathBuf)>> {
    let engine = args.hardware.engine(config.precision, Some(ranks))?;
    let splits = data::test_splits(&config, &args.datasets)?;
    ensure!(
        !splits.is_empty(),
        "no entry of datasets has a `test` split; add one with --set datasets.NAME.test=FOLDER"
    );
    data::measure_spacings(&mut config, &splits)?;
    let tokenizer = hub::tokenizer(&config, engine)?;
    let model = config.cdit(tokenizer.side, tokenizer.channels)?;
    let weights = source.weights(&model)?;

    let Suite::Quick = args.suite;
    let mut suite = data::quick_suite(&config, splits, tokenizer, engine)?;
    // Other settings get another folder, so that one evaluation never replaces a different one.
    let settings = checksum::of_bytes(json!([config.to_tree()?, args.datasets, source.file]).to_string().as_bytes());
    let out = args
        .out
        .clone()
        .unwrap_or_else(|| default_folder(source.checkpoint.as_ref()).join(format!("quick-{}", &settings[..8])));
    atomic::try_folder(&out).context("choose another folder with --out")?;
    let step = source.checkpoint.map(|checkpoint| checkpoint.state.progress.step);
    suite.run(model, Ok(weights), step, ranks)?.map(|report| report.save(&out).map(|()| (report, out))).transpose()
}

/// In the checkpoint's run, or else in the working directory.
fn default_folder(checkpoint: Option<&Checkpoint>) -> PathBuf {
    let Some(Checkpoint { folder, state }) = checkpoint else { return "eval".into() };
    let run = folder.parent().filter(|shelf| shelf.ends_with("checkpoints")).and_then(Path::parent);
    run.unwrap_or(Path::new("")).join("eval").join(step_name(state.progress.step))
}

pub fn summary(report: &Report, pictures: &Path) -> String {
    format!("{report}\nPictures (context | truth | prediction): {}", pictures.display())
}

pub fn compare(args: CompareArgs) -> Result<()> {
    let pairs = compare::pairs(&args.a, &args.b)?;
    let mut scorer = Scorer::load(&args.metrics, args.hardware.engine(Auto(None), None)?)?;
    let (mut json, mut text) = (json!({ "pairs": pairs.len() }), format!("pairs: {}", pairs.len()));
    for (metric, score) in metrics::mean(compare::score(&pairs, &mut scorer)?.iter()) {
        json[metric.name()] = score.into();
        text += &format!("\n{}: {score:.5}", metric.name());
    }
    args.output.print(&json, text)
}
