//! Scoring a checkpoint with one of the suites.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_datasets::{atomic, checksum};
use nwm_eval::dreamer::{Conventions, Dreamer};
use nwm_eval::metrics::{Metric, Scorer};
use nwm_eval::planning::{Planner, Search};
use nwm_eval::suites::{self, IndexedSuite, Judge, Report, Settings, Suite};
use nwm_kernels::Engine;
use nwm_kernels::ranks::Ranks;
use nwm_models::denoiser::Denoiser;
use nwm_models::objective::Objective;
use nwm_models::sampler::{Method, Sampler};
use serde_json::{Value, json};

use crate::checkpoint::{Source, step_name};
use crate::cli::{Evaluation, Options};
use crate::config::{Config, Override};
use crate::launch::agreement::{same_everywhere, same_folder};
use crate::trained::Trained;
use crate::{data, launch, log};

const PAPER_METRICS: [Metric; 3] = [Metric::Lpips, Metric::Dreamsim, Metric::Fid];
const PAPER_STEPS: usize = 250;

/// A report, and the folder that it was saved in.
pub struct Evaluated {
    pub report: Report,
    pub folder: PathBuf,
}

/// Scores a checkpoint on held-out trajectories. Under torchrun or srun the ranks share the work, and only rank 0 gets
/// the result.
pub fn evaluate(checkpoint: &Path, options: &Options, evaluation: &Evaluation) -> Result<Option<Evaluated>> {
    let paper = evaluation.protocol == Conventions::Paper;
    let suite = evaluation.suite.unwrap_or(if paper { Suite::Time } else { Suite::Quick });
    ensure!(!paper || suite != Suite::Quick, "the paper has no quick suite; choose time, rollout or plan");
    let timed = matches!(suite, Suite::Time | Suite::Rollout);
    ensure!(timed || evaluation.seconds.is_empty(), "--seconds is for the time and rollout suites");
    ensure!(suite == Suite::Plan || evaluation.search.is_open(), "the planning flags are for --suite plan");
    let flags = [
        Override::of("eval.metrics", evaluation.metrics.clone().or(paper.then(|| PAPER_METRICS.into()))),
        Override::of("eval.samples", evaluation.samples),
        Override::of("eval.seed", evaluation.seed),
    ];
    let trained = Trained::open(checkpoint, options, flags)?;
    launch::with_team(trained.config.timeouts, None, |team| {
        let engine = options.hardware.engine(trained.config.precision, Some(&team.ranks))?;
        match suite {
            Suite::Quick => quick(trained, evaluation, engine, &team.ranks),
            _ => {
                let settings = settings(&trained.config, suite, options, evaluation)?;
                indexed(&trained, settings, evaluation, engine, &team.ranks)
            }
        }
    })
}

fn quick(mut trained: Trained, evaluation: &Evaluation, engine: Engine, ranks: &Ranks) -> Result<Option<Evaluated>> {
    let splits = data::test_splits(&trained.config, data::tested(&trained.config, &evaluation.datasets)?)?;
    data::measure_spacings(&mut trained.config, &splits)?;
    let ((tokenizer, model), Trained { config, source }) = (trained.shapes(engine)?, &trained);
    let mut suite = data::quick_suite(config, splits, tokenizer, engine)?;
    let weights = source.weights(&model)?;
    let identity = json!([config.to_tree()?, evaluation.datasets, suites::hash(&weights)]);
    let folder = evaluation.out.clone().unwrap_or_else(|| default_folder(source, Suite::Quick, &identity));
    atomic::try_folder(&folder).context("choose another folder with --out")?;
    let report = suite.run(model, Ok(weights), source.step, ranks)?;
    report.map(|report| report.save(&folder).map(|()| Evaluated { report, folder })).transpose()
}

fn settings(config: &Config, suite: Suite, options: &Options, evaluation: &Evaluation) -> Result<Settings> {
    let (conventions, objective) = (evaluation.protocol, config.objective);
    let sampler = match conventions {
        Conventions::Default => config.sampler()?,
        Conventions::Paper => {
            let method = options.sampling.sampler.or((objective == Objective::Epsilon).then_some(Method::Ddpm));
            Sampler::new(objective, method, options.sampling.sampler_steps.or(Some(PAPER_STEPS)))?
        }
    };
    let search = Search {
        frames: evaluation.search.frames.or(config.trajectory_eval_len_traj_pred),
        ..evaluation.search.clone()
    };
    Ok(Settings {
        suite,
        conventions,
        sampler,
        seed: config.eval.seed,
        metrics: if suite == Suite::Plan { Vec::new() } else { config.eval.metrics.clone() },
        search: (suite == Suite::Plan).then(|| search.settle(conventions, objective, sampler)).transpose()?,
        seconds: evaluation.seconds.clone(),
        reach: config.eval_len_traj_pred,
        stride: config.traj_stride.unwrap_or(1),
        context: config.context_size,
        image_size: config.image_size,
        samples: evaluation.samples,
        batch_size: evaluation.batch_size.unwrap_or(8).max(1),
    })
}

fn indexed(
    trained: &Trained,
    settings: Settings,
    evaluation: &Evaluation,
    engine: Engine,
    ranks: &Ranks,
) -> Result<Option<Evaluated>> {
    let (Trained { config, source }, Settings { suite: kind, conventions, sampler, .. }) = (trained, &settings);
    let (kind, conventions, say) =
        (*kind, *conventions, |line: String| _ = ranks.leads().then(|| log::to_stderr(&line)));
    if conventions == Conventions::Paper && (sampler.method(), sampler.steps()) != (Method::Ddpm, PAPER_STEPS) {
        say(format!(
            "Warning: the paper samples with {PAPER_STEPS} ddpm steps, so these scores cannot be set beside its own"
        ));
    }
    let files = config.weight_files();
    let datasets = data::test_data(config, &evaluation.datasets)?;
    let mut judge = match settings.search.clone() {
        None => Judge::Pictures(Scorer::load(&settings.metrics, &files, engine)?),
        Some(search) => {
            let planner = Planner::new(search, config.image_size, &files, engine)?;
            datasets.iter().try_for_each(|data| planner.check(&data.robot))?;
            Judge::Plans(planner)
        }
    };
    let suite = IndexedSuite::open(datasets, settings)?;
    suite.notes().for_each(say);
    let (mut tokenizer, model) = trained.shapes(engine)?;
    let weights = source.weights(&model)?;
    let protocol = suite.protocol(suites::hash(&weights));
    let mut identity = suite.identity(&protocol);
    identity["model"] = json!({ "shape": config.model, "tokenizer": tokenizer.format()?.identity, "hardware": engine });
    same_everywhere(ranks, &identity)?;

    let out = evaluation.out.clone().unwrap_or_else(|| default_folder(source, kind, &identity));
    let _lock = ranks.leads().then(|| suite.claim(&out, &identity)).transpose()?;
    same_folder(ranks, &out, "--out")?;
    let cases = ranks.by_leader(|| Ok(suite.unfinished(&out)))?;
    say(format!("Evaluating {} cases into {}. The same command resumes.", cases.concat().len(), out.display()));
    let denoiser = &mut Denoiser::new(model, engine, weights)?;
    let mut dreamer = Dreamer { denoiser, tokenizer: &mut tokenizer, conventions, cancelled: &|| false };
    suite.run(&cases, &mut dreamer, &mut judge, &out, ranks).and_then(|()| ranks.meet())?;
    let report = ranks.leads().then(|| suite.report(source.step, protocol, &out)).transpose()?;
    Ok(report.map(|report| Evaluated { report, folder: suite.folder(&out) }))
}

/// In the checkpoint's run, or else in the working directory. Other settings get another folder, so that one
/// evaluation never replaces a different one.
fn default_folder(source: &Source, suite: Suite, identity: &Value) -> PathBuf {
    let shelf = source.file.ancestors().take(3).find(|folder| folder.ends_with("checkpoints"));
    let folder = shelf.and_then(Path::parent).unwrap_or(Path::new("")).join("eval");
    let name = format!("{}-{}", suite.name(), &checksum::of_bytes(identity.to_string().as_bytes())[..8]);
    folder.join(source.step.map(step_name).unwrap_or_default()).join(name)
}
