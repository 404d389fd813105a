//! The commands that use a trained model. The library takes the same options.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use nwm_eval::dreamer::Conventions;
use nwm_eval::metrics::Metric;
use nwm_eval::planning::{Constraint, Cost, Search};
use nwm_eval::robot::Action;
use nwm_eval::suites::Suite;

use super::{Hardware, Output, Sampling, word};
use crate::config::Override;

/// Which of a checkpoint's two sets of weights.
#[derive(Clone, Copy, Default, ValueEnum)]
pub enum WhichWeights {
    #[default]
    Ema,
    Model,
}

/// How a checkpoint is opened.
#[derive(Args, Default)]
pub struct Options {
    /// For an upstream .pth.tar or bare weights, which carry none
    #[arg(long)]
    pub config: Option<PathBuf>,
    /// Replace a config key, such as datasets.recon.data_folder=data/recon (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
    #[arg(long, default_value = "ema")]
    pub weights: WhichWeights,
    /// Holds the files of lpips, dreamsim and fid [default: ./models, and PyTorch's cache]
    #[arg(long, value_name = "DIR")]
    pub metric_weights: Option<PathBuf>,
    #[command(flatten)]
    pub sampling: Sampling,
    #[command(flatten)]
    pub hardware: Hardware,
}

/// What a metre is to a model that was trained on several datasets.
#[derive(Args, Default)]
pub struct Units {
    /// Take the spacing, frame rate and usual motion of this dataset
    #[arg(long, value_name = "NAME")]
    pub dataset: Option<String>,
    /// How far the robot usually moves between two frames
    #[arg(long, value_name = "METRES")]
    pub spacing: Option<f64>,
}

#[derive(Args)]
pub struct ModelArgs {
    /// A run folder, a checkpoint folder, a weights file or an upstream .pth.tar
    pub checkpoint: PathBuf,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub output: Output,
}

/// What to score a checkpoint on.
#[derive(Args, Default)]
pub struct Evaluation {
    /// quick, time, rollout or plan [default: quick, or time under --protocol paper]
    #[arg(long, value_parser = word::<Suite>)]
    pub suite: Option<Suite>,
    /// default, or paper for upstream's settings and faults
    #[arg(long, default_value = "default", value_parser = word::<Conventions>)]
    pub protocol: Conventions,
    /// Names from datasets or eval_datasets [default: those of datasets with a test split]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub datasets: Vec<String>,
    /// Any of perceptual, psnr, ssim, lpips, dreamsim and fid
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = word::<Metric>)]
    pub metrics: Option<Vec<Metric>>,
    /// Cases to score: in all for quick, and otherwise the first of each dataset's index
    #[arg(long, value_name = "N")]
    pub samples: Option<usize>,
    /// The horizons of time and rollout [default: those of 1,2,4,8,16 that the model and the data reach]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub seconds: Vec<f64>,
    /// Cases of time and rollout that a rank takes at once [default: 8]
    #[arg(long, value_name = "N", value_parser = super::count(1024))]
    pub batch_size: Option<usize>,
    /// Decides the cases and the noise
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Where scores and pictures go [default: a folder in eval/STEP of the run folder]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// For the plan suite.
    #[arg(skip)]
    pub search: Search,
}

#[derive(Args)]
#[command(next_help_heading = "Planning")]
pub struct SearchArgs {
    /// The length of a path [default: 8]
    #[arg(long, value_name = "FRAMES")]
    horizon: Option<usize>,
    /// The most frames in one imagined move [default: as many as the model was trained on]
    #[arg(long, value_name = "FRAMES")]
    stride: Option<usize>,
    /// Candidates in each iteration [default: 64]
    #[arg(long, value_name = "N")]
    population: Option<usize>,
    /// The best candidates, which the next iteration is drawn around [default: one in 8]
    #[arg(long, value_name = "N")]
    elites: Option<usize>,
    /// [default: 3]
    #[arg(long, value_name = "N")]
    iterations: Option<usize>,
    /// Times that each candidate is imagined [default: 1]
    #[arg(long, value_name = "N")]
    repeats: Option<usize>,
    /// latent, or any metric but fid [default: latent]
    #[arg(long, value_parser = word::<Cost>)]
    cost: Option<Cost>,
    /// Any of forward-first, turn-first, no-left, no-right, no-reverse and no-sideways
    #[arg(long = "constraint", value_name = "LIST", value_delimiter = ',', value_parser = word::<Constraint>)]
    constraints: Vec<Constraint>,
}

impl SearchArgs {
    pub fn with(self, &Sampling { sampler, sampler_steps }: &Sampling) -> Search {
        let Self { horizon: frames, stride, population, elites, iterations, repeats, cost, constraints } = self;
        Search { frames, stride, population, elites, iterations, repeats, cost, constraints, sampler, sampler_steps }
    }
}

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    pub evaluation: Evaluation,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}

#[derive(Args)]
pub struct Situation {
    /// Consecutive frames, oldest first: at least as many as the model's context_size
    #[arg(long, value_name = "IMAGE", num_args = 1.., required = true)]
    pub context: Vec<PathBuf>,
    #[command(flatten)]
    pub units: Units,
    /// Decides the noise
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

#[derive(Args)]
pub struct PredictArgs {
    /// FORWARD_M,LEFT_M,TURN_RAD[,SECONDS], from where the action before ends (repeatable)
    #[arg(long = "action", value_name = "MOVE", required = true, allow_hyphen_values = true)]
    pub actions: Vec<Action>,
    /// A folder for the frames and an animation, a .png for the last frame, or a .gif
    #[arg(long, value_name = "PATH", default_value = "prediction")]
    pub out: PathBuf,
    #[command(flatten)]
    pub situation: Situation,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
pub struct PlanArgs {
    #[arg(long, value_name = "IMAGE")]
    pub goal: PathBuf,
    /// Rank these instead of searching: a JSON list of paths, each a list of [forward, left, yaw] for each frame
    #[arg(long, value_name = "FILE", conflicts_with_all = ["horizon", "population", "elites", "iterations", "constraints"])]
    pub candidates: Option<PathBuf>,
    /// A folder for plan.json and plan.png
    #[arg(long, value_name = "DIR", default_value = "plan")]
    pub out: PathBuf,
    #[command(flatten)]
    pub situation: Situation,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub search: SearchArgs,
}

#[derive(Args)]
pub struct ServeArgs {
    /// The address to listen on. There is no password, so prefer an SSH tunnel to any but loopback
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes any that is free
    #[arg(long, default_value_t = 8642)]
    pub port: u16,
    #[command(flatten)]
    pub units: Units,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
#[command(mut_args = |flag| match flag.get_id().as_str() {
    "metric_weights" | "sampler" | "sampler_steps" | "device" | "engine" => flag.hide(true),
    _ => flag,
})]
pub struct ExportArgs {
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
pub struct CompareArgs {
    pub a: PathBuf,
    pub b: PathBuf,
    /// Any of perceptual, psnr, ssim, lpips, dreamsim and fid
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = word::<Metric>)]
    #[arg(default_value = "perceptual,psnr")]
    pub metrics: Vec<Metric>,
    /// Holds the files of lpips, dreamsim and fid [default: ./models, and PyTorch's cache]
    #[arg(long, value_name = "DIR")]
    pub metric_weights: Option<PathBuf>,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub output: Output,
}
