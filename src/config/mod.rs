//! Every setting of a run. `docs/configuration.md` says what each means.

mod load;
mod optimizer;
mod schema;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nwm_datasets::pose::{ActionScale, ActionStats};
use nwm_datasets::prior::MotionPrior;
use nwm_datasets::split::Horizon;
use nwm_datasets::synth::World;
use nwm_eval::metrics::{Metric, WeightFiles};
use nwm_eval::planning::PaperPrior;
use nwm_kernels::Precision;
use nwm_models::cdit::{Architecture, Cdit};
use nwm_models::objective::Objective;
use nwm_models::sampler::{Method, Sampler};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use optimizer::{AdamW, Ema, Schedule};
pub use schema::schema;
pub use values::{Auto, Override, TokenizerChoice, dotted, is_path_key};

pub type PrecisionChoice = Auto<Precision>;

/// Attention grows with the square of this.
const MAX_TOKENS: usize = 16_384;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub run_name: String,
    pub results_dir: PathBuf,
    pub cache_dir: Option<PathBuf>,

    pub model: Architecture,
    pub objective: Objective,
    /// `sd-vae`, `pixels`, or a folder that holds a VAE.
    #[schemars(with = "String")]
    pub tokenizer: TokenizerChoice,
    /// Of the square that a frame is squeezed to, in pixels.
    pub image_size: usize,
    /// Frames that a prediction sees.
    pub context_size: usize,
    #[schemars(with = "String", extend("enum" = ["auto", "bf16", "f32", null]))]
    pub precision: PrecisionChoice,
    /// Weights to fine-tune, with a new step, optimizer and EMA.
    pub init_from: Option<PathBuf>,
    /// A checkpoint to go on from, with its step and optimizer.
    pub from_checkpoint: Option<PathBuf>,

    pub datasets: BTreeMap<String, Dataset>,
    pub distance: Distance,
    pub len_traj_pred: usize,
    /// Whether distances are divided by the spacing.
    pub normalize: bool,
    pub action_stats: ActionStats,
    pub num_workers: usize,

    /// The most observations in one pass of one rank.
    pub batch_size: usize,
    /// Observations in a step, over all ranks.
    pub global_batch_size: Option<usize>,
    pub lr: f64,
    pub lr_schedule: Schedule,
    pub adamw: AdamW,
    /// The largest gradient norm. 0 turns clipping off.
    pub grad_clip_val: f64,
    pub ema: Ema,
    pub seed: u64,

    pub epochs: u64,
    pub max_steps: Option<u64>,
    pub log_every: u64,
    pub ckpt_every: u64,
    pub checkpoints: Retention,
    /// 0 turns evaluation off.
    pub eval_every: u64,
    pub eval: Evaluation,
    pub timeouts: Timeouts,
    pub memory_limit_gib: Option<f64>,
    pub eval_datasets: BTreeMap<String, Dataset>,

    // Upstream's protocol settings.
    pub eval_len_traj_pred: Option<usize>,
    pub traj_stride: Option<usize>,
    pub trajectory_eval_len_traj_pred: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dataset {
    /// Empty in an exported model's config, and until a `synth` dataset is given its folder.
    #[serde(default)]
    pub data_folder: PathBuf,
    pub train: Option<PathBuf>,
    pub test: Option<PathBuf>,
    pub synth: Option<World>,
    #[serde(default = "four::<usize>")]
    pub goals_per_obs: usize,
    /// How often an epoch visits each observation.
    #[serde(default = "one")]
    pub weight: f64,
    /// False for footage, which trains without actions.
    #[serde(default = "yes")]
    pub poses: bool,
    pub distance: Option<Distance>,
    pub len_traj_pred: Option<usize>,
    /// Metres in one unit of an action.
    pub metric_waypoint_spacing: Option<f64>,
    #[serde(default = "four::<f64>")]
    pub fps: f64,
    pub motion_prior: Option<MotionPrior>,
    pub planning_prior: Option<PaperPrior>,
}

fn one() -> f64 {
    1.0
}

fn yes() -> bool {
    true
}

fn four<T: From<u8>>() -> T {
    4.into()
}

/// The nearest and farthest goals, in frames.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Distance {
    pub min_dist_cat: i32,
    pub max_dist_cat: i32,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    pub keep_last: usize,
    pub keep_every: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Evaluation {
    pub samples: usize,
    pub seed: u64,
    pub sampler: Option<Method>,
    pub sampler_steps: Option<usize>,
    pub metrics: Vec<Metric>,
    pub weights_dir: Option<PathBuf>,
}

/// In seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Timeouts {
    pub join: u64,
    pub silence: u64,
    pub stall: u64,
}

impl Config {
    pub fn run_folder(&self) -> PathBuf {
        self.results_dir.join(&self.run_name)
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.cache_dir.clone().unwrap_or_else(|| self.results_dir.join("latents"))
    }

    pub fn global_batch_size(&self, ranks: usize) -> usize {
        self.global_batch_size.unwrap_or(self.batch_size * ranks)
    }

    /// More than there are cores can wait for a disk at once.
    pub fn loader_threads(&self) -> usize {
        self.num_workers.clamp(1, 8 * rayon::current_num_threads())
    }

    /// Checkpoints at multiples of this stay for good; 0 means none.
    pub fn keep_every(&self) -> u64 {
        self.checkpoints.keep_every.unwrap_or(self.ckpt_every.saturating_mul(10))
    }

    pub fn dataset(&self, name: &str) -> Option<&Dataset> {
        self.datasets.get(name).or(self.eval_datasets.get(name))
    }

    /// Those that taught the model its actions. An exported model's have no splits.
    pub fn trained_on(&self) -> impl Iterator<Item = (&String, &Dataset)> {
        let trains = |it: &Dataset| it.train.is_some() || it.motion_prior.is_some() || it.test.is_none();
        self.datasets.iter().filter(move |(_, dataset)| dataset.poses && trains(dataset))
    }

    pub fn horizon(&self, dataset: &Dataset) -> Horizon {
        let Distance { min_dist_cat, max_dist_cat } = dataset.distance.unwrap_or(self.distance);
        let ahead = dataset.len_traj_pred.unwrap_or(self.len_traj_pred);
        Horizon { context: self.context_size, ahead, offsets: min_dist_cat.into()..=max_dist_cat.into() }
    }

    /// A model knows metres by the spacings that it was trained with, so those are not measured again.
    pub fn inherit_measurements(&mut self, earlier: &Config) {
        for (name, dataset) in &mut self.datasets {
            let Some(earlier) = earlier.datasets.get(name) else { continue };
            dataset.metric_waypoint_spacing = dataset.metric_waypoint_spacing.or(earlier.metric_waypoint_spacing);
            dataset.motion_prior = dataset.motion_prior.or(earlier.motion_prior);
        }
    }

    pub fn scale(&self, spacing: f64) -> ActionScale {
        ActionScale { spacing: if self.normalize { spacing } else { 1.0 }, stats: self.action_stats }
    }

    pub fn sampler(&self) -> Result<Sampler> {
        Sampler::new(self.objective, self.eval.sampler, self.eval.sampler_steps)
            .context("check eval.sampler and eval.sampler_steps")
    }

    pub fn weight_files(&self) -> WeightFiles {
        crate::hub::weight_files(self.eval.weights_dir.as_deref())
    }

    /// The model over latents of this side and depth.
    pub fn cdit(&self, side: usize, channels: usize) -> Result<Cdit> {
        let (size, unit) = (self.image_size, self.image_size / side.max(1) * self.model.patch);
        ensure!(
            size.is_multiple_of(unit) && side > 0,
            "image_size {size} must be a multiple of {unit}, the tokenizer's stride times model.patch; try {}",
            size.next_multiple_of(unit)
        );
        let model = Cdit { architecture: self.model, context: self.context_size, side, channels };
        ensure!(
            model.tokens() <= MAX_TOKENS,
            "image_size {size} gives {} tokens a frame, and the limit is {MAX_TOKENS}; lower it, or raise model.patch",
            model.tokens()
        );
        Ok(model)
    }
}
