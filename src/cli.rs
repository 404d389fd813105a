//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use nwm_datasets::synth::World;
use nwm_eval::metrics::Metric;
use nwm_kernels::{Device, EngineKind};
use nwm_models::sampler::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{Auto, Override};

/// Train and evaluate navigation world models.
#[derive(Parser)]
#[command(name = "nwm", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train, or resume the run that the config names
    Train(TrainArgs),
    /// Score a checkpoint on held-out trajectories
    Eval(EvalArgs),
    /// Score two images, or two folders of them, against each other
    Compare(CompareArgs),
    /// Check, encode or generate datasets
    #[command(subcommand)]
    Data(DataCommand),
    /// Download the weights that a config needs, for a node without a network
    Fetch(ConfigArgs),
    /// Show the devices, and check each engine
    Doctor(DoctorArgs),
    /// Time a job through the code that the real commands run
    Bench(BenchArgs),
}

#[derive(Subcommand)]
pub enum DataCommand {
    /// Count and validate the trajectories of a config, or of a folder
    Check(ConfigArgs),
    /// Fill the latent cache ahead of training
    Encode(EncodeArgs),
    /// Generate a dataset of walks through a ray-cast room
    Synth(SynthArgs),
}

/// Reads a flag's value as a config would.
fn word<T: DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(Value::from(text))
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

#[derive(Args)]
pub struct Hardware {
    /// auto, cpu or cuda
    #[arg(long, default_value = "auto", value_parser = word::<Auto<Device>>)]
    pub device: Auto<Device>,
    /// auto, fused or burn
    #[arg(long, default_value = "auto", value_parser = word::<Auto<EngineKind>>)]
    pub engine: Auto<EngineKind>,
}

#[derive(Args)]
pub struct Overrides {
    /// Replace a config key, such as lr=1e-4 or datasets.recon.goals_per_obs=2 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
}

#[derive(Args)]
pub struct Output {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Sampling {
    /// ddpm or ddim for objective epsilon, euler for flow
    #[arg(long, value_parser = word::<Method>)]
    pub sampler: Option<Method>,
    /// Model calls for each prediction
    #[arg(long, value_name = "N")]
    pub sampler_steps: Option<usize>,
}

impl Sampling {
    fn overrides(&self) -> [Option<Override>; 2] {
        [Override::of("eval.sampler", self.sampler), Override::of("eval.sampler_steps", self.sampler_steps)]
    }
}

#[derive(Args)]
pub struct ConfigArgs {
    pub config: PathBuf,
    #[command(flatten)]
    pub overrides: Overrides,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct EncodeArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    #[command(flatten)]
    pub hardware: Hardware,
}

#[derive(Args)]
pub struct TrainArgs {
    #[arg(required_unless_present = "config_flag", conflicts_with = "config_flag")]
    config: Option<PathBuf>,
    /// The same as CONFIG
    #[arg(long = "config", value_name = "CONFIG")]
    config_flag: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// Stop at this step, save and evaluate
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    /// Resume even though a setting that changes what is learned differs
    #[arg(long)]
    pub allow_changes: bool,
    /// Start this many ranks on this machine, without torchrun
    #[arg(long, value_name = "N", value_parser = count(1024), overrides_with = "nproc")]
    pub nproc: Option<usize>,
    /// Passes over the data
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,
    /// Decides the initial weights, the order of the data and the noise
    #[arg(long, visible_alias = "global-seed", value_name = "N")]
    seed: Option<u64>,
    /// Steps between log lines
    #[arg(long, value_name = "N")]
    log_every: Option<u64>,
    /// Steps between checkpoints
    #[arg(long, value_name = "N")]
    ckpt_every: Option<u64>,
    /// Steps between evaluations; 0 turns them off
    #[arg(long, value_name = "N")]
    eval_every: Option<u64>,
    /// 1 uses bf16 where the hardware has it; 0 uses float32
    #[arg(long, value_name = "0|1")]
    bfloat16: Option<u8>,
    /// Accepted for upstream's launch scripts, and ignored
    #[arg(long, value_name = "0|1")]
    torch_compile: Option<u8>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub output: Output,
}

impl TrainArgs {
    pub fn config(&self) -> &PathBuf {
        self.config.as_ref().or(self.config_flag.as_ref()).expect("clap requires one")
    }

    /// Flags win over `--set`.
    pub fn overrides(&self) -> Vec<Override> {
        let flags = [
            Override::of("max_steps", self.max_steps),
            Override::of("epochs", self.epochs),
            Override::of("seed", self.seed),
            Override::of("log_every", self.log_every),
            Override::of("ckpt_every", self.ckpt_every),
            Override::of("eval_every", self.eval_every),
            Override::of("precision", self.bfloat16.map(|on| if on == 0 { "f32" } else { "auto" })),
        ];
        self.overrides.set.iter().cloned().chain(flags.into_iter().chain(self.sampling.overrides()).flatten()).collect()
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// One prediction for each of a seeded set of held-out goals
    Quick,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum WhichWeights {
    Ema,
    Model,
}

#[derive(Args)]
pub struct EvalArgs {
    /// A run folder, a checkpoint folder or a weights file
    pub checkpoint: PathBuf,
    /// For a weights file outside a checkpoint folder
    #[arg(long)]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    #[arg(long, default_value = "quick")]
    pub suite: Suite,
    /// Names from datasets or eval_datasets [default: those of datasets with a test split]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub datasets: Vec<String>,
    /// Any of perceptual and psnr
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = word::<Metric>)]
    metrics: Option<Vec<Metric>>,
    /// Predictions to score
    #[arg(long, value_name = "N")]
    samples: Option<usize>,
    /// Decides the goals and the noise
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[arg(long, default_value = "ema")]
    pub weights: WhichWeights,
    /// Where scores and pictures go [default: a folder in eval/STEP of the run folder]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub output: Output,
}

impl EvalArgs {
    pub fn overrides(&self) -> Vec<Override> {
        let flags = [
            Override::of("eval.metrics", self.metrics.as_ref()),
            Override::of("eval.samples", self.samples),
            Override::of("eval.seed", self.seed),
        ];
        self.overrides.set.iter().cloned().chain(flags.into_iter().chain(self.sampling.overrides()).flatten()).collect()
    }
}

#[derive(Args)]
pub struct CompareArgs {
    pub a: PathBuf,
    pub b: PathBuf,
    /// Any of perceptual and psnr
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = word::<Metric>)]
    #[arg(default_value = "perceptual,psnr")]
    pub metrics: Vec<Metric>,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct SynthArgs {
    /// A folder that does not exist yet
    pub folder: PathBuf,
    /// One in ten is held out
    #[arg(long, value_name = "N", default_value_t = World::default().trajectories)]
    pub trajectories: usize,
    /// In each trajectory
    #[arg(long, value_name = "N", default_value_t = World::default().frames)]
    pub frames: usize,
    /// Of a frame, in pixels
    #[arg(long, value_name = "N", default_value_t = World::default().width)]
    pub width: u32,
    /// Decides the walks
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Run the parity cases in this folder, on every engine and in every precision
    #[arg(long, value_name = "DIR")]
    pub parity: Option<PathBuf>,
    /// Check each operation of the fused engine, the VAE and the evaluator against the burn engine on the CPU
    #[arg(long)]
    pub operations: bool,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Job {
    /// One optimizer step, with latents given
    Train,
    /// One denoising call
    Sample,
    /// Images through the VAE's encoder
    Encode,
    /// Latents through the VAE's decoder
    Decode,
    /// Images through the perceptual evaluator
    Perceptual,
}

#[derive(Args)]
pub struct BenchArgs {
    pub job: Job,
    #[arg(long, default_value = "CDiT-S/2")]
    pub model: String,
    /// Observations of 4 goals each for train and sample; images for the other jobs
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count(4096))]
    pub batch_size: usize,
    #[arg(long, value_name = "N", default_value_t = 224, value_parser = count(2048))]
    pub image_size: usize,
    /// Timed steps, after two that warm up
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count(1_000_000))]
    pub steps: usize,
    /// Change another setting, such as precision=f32, context_size=2 or model.heads=8 (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
    /// Also time each operation of one more step of the fused engine
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub output: Output,
}
