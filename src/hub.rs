//! Finding pretrained weights. This is the only code that uses the network.

use std::env;
use std::io::{IsTerminal, stderr};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::Cache;
use hf_hub::api::sync::ApiBuilder;
use nwm_eval::tokenizer::Tokenizer;
use nwm_kernels::Engine;
use nwm_models::vae::{CONFIG_FILE, WEIGHTS_FILE};

use crate::config::{Config, TokenizerChoice};
use crate::{Failure, log};

const SD_VAE: &str = "stabilityai/sd-vae-ft-ema";

pub fn tokenizer(config: &Config, engine: Engine) -> Result<Tokenizer> {
    match vae_folder(&config.tokenizer)? {
        Some(folder) => Tokenizer::vae(&folder, config.image_size, engine),
        None => Ok(Tokenizer::pixels(config.image_size)),
    }
}

/// Downloads the VAE if the hub's cache lacks it. Pixels have no folder.
pub fn vae_folder(choice: &TokenizerChoice) -> Result<Option<PathBuf>> {
    match choice {
        TokenizerChoice::Pixels => Ok(None),
        TokenizerChoice::Folder(folder) => {
            ensure!(folder.is_dir(), "tokenizer must be sd-vae, pixels or a folder, and {} is none", folder.display());
            Ok(Some(folder.clone()))
        }
        TokenizerChoice::SdVae => snapshot(SD_VAE, &[CONFIG_FILE, WEIGHTS_FILE]).map(Some).context(Failure(format!(
            "cannot download {SD_VAE}; run `nwm fetch CONFIG` where there is a network, \
             or set tokenizer to a folder that holds its {CONFIG_FILE} and {WEIGHTS_FILE}"
        ))),
    }
}

/// The cache's folder that holds these files of a model.
fn snapshot(model: &str, files: &[&str]) -> Result<PathBuf> {
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
    let mut folder = PathBuf::new();
    for file in files {
        folder = match cache.model(model.into()).get(file) {
            Some(path) => path,
            None if env::var("HF_HUB_OFFLINE").is_ok_and(|flag| flag == "1") => bail!("HF_HUB_OFFLINE is set"),
            None => {
                log::to_stderr(&format!("Downloading {file} of {model}"));
                let api = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_retries(3);
                api.with_progress(stderr().is_terminal()).build()?.model(model.into()).download(file)?
            }
        };
        folder.pop();
    }
    Ok(folder)
}
