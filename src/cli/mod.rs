//! The command line.

mod data;
mod model;
mod train;

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use nwm_kernels::{Device, EngineKind};
use nwm_models::sampler::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{Auto, Override};
pub use data::*;
pub use model::*;
pub use train::TrainArgs;

/// Train and evaluate navigation world models.
#[derive(Parser)]
#[command(name = "nwm", version, after_help = "Example: nwm init quickstart && nwm train quickstart.yaml")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train, or resume the run that the config names
    #[command(after_help = "Example: nwm train config.yaml --set lr=2e-4 --max-steps 1000")]
    Train(TrainArgs),
    /// Score a checkpoint on held-out trajectories
    #[command(after_help = "Example: nwm eval logs/run --suite time --metrics perceptual,psnr,fid")]
    Eval(EvalArgs),
    /// Imagine where moves lead
    #[command(after_help = "Example: nwm predict logs/run --context now.jpg --action 0.4,0,0 --action 0.2,0,0.3")]
    Predict(PredictArgs),
    /// Find the path to a goal picture, or rank paths that another policy proposes
    #[command(after_help = "Example: nwm plan logs/run --context now.jpg --goal door.jpg --constraint no-reverse")]
    Plan(PlanArgs),
    /// Drive through a model in a browser, and answer a robot's questions over HTTP
    #[command(after_help = "Example: nwm serve logs/run --port 8080")]
    Serve(ServeArgs),
    /// Write one HTML page about a run, or about several side by side
    #[command(after_help = "Example: nwm report logs/baseline logs/wider --out both.html")]
    Report(ReportArgs),
    /// Write a model as one file to share
    #[command(after_help = "Example: nwm export logs/run --out model.safetensors")]
    Export(ExportArgs),
    /// Score two images, or two folders of them, against each other
    #[command(after_help = "Example: nwm compare truth/ predictions/ --metrics psnr,ssim")]
    Compare(CompareArgs),
    /// Import, check, encode or generate datasets
    #[command(subcommand)]
    #[command(after_help = "Example: nwm data import drives/ --out data/robot")]
    Data(DataCommand),
    /// Download the weights that a config needs, for a node without a network
    #[command(after_help = "Example: nwm fetch config.yaml")]
    Fetch(ConfigArgs),
    /// Show the devices, and check each engine
    #[command(after_help = "Example: nwm doctor --operations")]
    Doctor(DoctorArgs),
    /// Time a job through the code that the real commands run
    #[command(after_help = "Example: nwm bench train --model CDiT-B/2 --batch-size 4 --profile")]
    Bench(BenchArgs),
    /// Write a ready config
    #[command(after_help = "Example: nwm init quickstart")]
    Init(InitArgs),
    /// Print a JSON Schema of configs, for editors
    #[command(after_help = "Example: nwm schema > nwm.schema.json")]
    Schema,
    /// Print a shell's completions
    #[command(after_help = "Example: nwm completions bash > nwm.bash && source nwm.bash")]
    Completions { shell: Shell },
}

/// Reads a flag's value as a config would.
fn word<T: DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(Value::from(text))
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// Where a model runs.
#[derive(Args, Default)]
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

/// How a frame is drawn from noise.
#[derive(Args, Default)]
pub struct Sampling {
    /// ddpm, ddim or dpm++ for objective epsilon, euler for flow
    #[arg(long, value_parser = word::<Method>)]
    pub sampler: Option<Method>,
    /// Model calls for each prediction
    #[arg(long, value_name = "N")]
    pub sampler_steps: Option<usize>,
}

impl Sampling {
    pub(crate) fn overrides(&self) -> [Option<Override>; 2] {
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

/// Each one's name, its file's name and its text.
pub const READY_FILES: [(&str, &str, &str); 6] = [
    ("quickstart", "quickstart.yaml", include_str!("../../configs/quickstart.yaml")),
    ("cdit_s", "cdit_s.yaml", include_str!("../../configs/cdit_s.yaml")),
    ("cdit_b", "cdit_b.yaml", include_str!("../../configs/cdit_b.yaml")),
    ("cdit_l", "cdit_l.yaml", include_str!("../../configs/cdit_l.yaml")),
    ("cdit_xl", "cdit_xl.yaml", include_str!("../../configs/cdit_xl.yaml")),
    ("slurm", "slurm.sbatch", include_str!("../../configs/slurm.sbatch")),
];

#[derive(Args)]
pub struct InitArgs {
    #[arg(value_parser = READY_FILES.map(|ready| ready.0))]
    pub name: String,
    /// A file that does not exist yet [default: NAME.yaml, or slurm.sbatch]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct ReportArgs {
    #[arg(required = true, value_name = "RUN")]
    pub runs: Vec<PathBuf>,
    /// [default: report.html, in the run's folder if there is one run]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Run the parity cases in this folder, on every engine and in every precision
    #[arg(long, value_name = "DIR")]
    pub parity: Option<PathBuf>,
    /// Check each operation of the fused engine, the VAE and the evaluator against the burn engine on the CPU,
    /// or only those with WORD in their name
    #[arg(long, value_name = "WORD", num_args = 0..=1, default_missing_value = "")]
    pub operations: Option<String>,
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
    /// Copying a run's state, which holds up training, and writing it to the working directory, which does not
    Checkpoint,
    /// Making training batches from a cache of made-up latents in the working directory
    Loader,
}

#[derive(Args)]
pub struct BenchArgs {
    pub job: Job,
    #[arg(long, default_value = "CDiT-S/2")]
    pub model: String,
    /// Observations of 4 goals each for train, sample and loader; images for encode, decode and perceptual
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
