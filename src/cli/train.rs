//! The flags of `nwm train`, which include upstream's.

use std::path::PathBuf;

use clap::Args;
use nwm_kernels::MAX_RANKS;

use super::{Hardware, Output, Overrides, Sampling, count};
use crate::config::Override;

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
    #[arg(long, value_name = "N", value_parser = count(MAX_RANKS as u64), overrides_with = "nproc")]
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
