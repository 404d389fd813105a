//! `nwm init`, `nwm fetch`, `nwm schema` and `nwm completions`.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use clap::CommandFactory;
use nwm_eval::metrics::Scorer;
use nwm_kernels::{Device, Engine};
use nwm_models::tensor_file::TensorFile;
use nwm_models::vae::{VaeConfig, WEIGHTS_FILE};
use serde_json::json;

use crate::cli::{Cli, ConfigArgs, InitArgs, READY_FILES};
use crate::config::{self, Config};
use crate::{hub, log};

pub fn init(InitArgs { name, out, output }: InitArgs) -> Result<()> {
    let (_, file, text) = READY_FILES.into_iter().find(|ready| ready.0 == name).expect("clap knows the names");
    let path = out.unwrap_or(file.into());
    let written = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {} (name a new file with --out)", path.display()))?;
    output.print(&json!({ "file": path }), format!("Wrote {}", path.display()))
}

pub fn fetch(ConfigArgs { config, overrides, output }: ConfigArgs) -> Result<()> {
    let config = Config::read(&config, &overrides.set)?;
    let folder = hub::vae_folder(&config.tokenizer)?;
    if let Some(folder) = &folder {
        VaeConfig::read(folder)?;
        TensorFile::open(&folder.join(WEIGHTS_FILE))?;
    }
    Scorer::load(&config.eval.metrics, &config.weight_files(), Engine::choose(None, Some(Device::Cpu), None)?)?;
    let vae = folder.as_ref().map_or("No VAE is needed".into(), |folder| format!("The VAE is in {}", folder.display()));
    output.print(&json!({ "tokenizer": folder }), format!("{vae}, and the metrics have their weights"))
}

pub fn schema() -> Result<()> {
    log::to_stdout(&serde_json::to_string_pretty(&config::schema())?)
}

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "nwm", &mut script);
    log::to_stdout(String::from_utf8(script)?.trim_end())
}
