//! Finding pretrained weights. This is the only code that downloads.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{Cache, Repo};
use nwm_datasets::{atomic, progress};
use nwm_eval::metrics::WeightFiles;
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

/// The metrics' weights are in `folder`, or else where their Python packages keep them.
pub fn weight_files(folder: Option<&Path>) -> WeightFiles {
    const FILE: &str = "model.safetensors";
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let torch = variable("TORCH_HOME").or_else(|| Some(cache?.join("torch"))).map(|home| home.join("hub"));
    let folders =
        folder.map_or_else(|| ["models".into()].into_iter().chain(torch).collect(), |folder| vec![folder.into()]);
    WeightFiles { folders, hub: |model| Ok(snapshot(model, &[FILE])?.join(FILE)) }
}

/// The cache's folder that holds these files of a model.
fn snapshot(model: &str, files: &[&str]) -> Result<PathBuf> {
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |folder| Cache::new(folder.into()));
    let mut folder = PathBuf::new();
    for file in files {
        folder = match cache.model(model.into()).get(file) {
            Some(path) => path,
            None if env::var("HF_HUB_OFFLINE").is_ok_and(|flag| flag == "1") => bail!("HF_HUB_OFFLINE is set"),
            None => download(&cache, model, file).with_context(|| format!("cannot fetch {file}"))?,
        };
        folder.pop();
    }
    Ok(folder)
}

/// The revision is asked for with a HEAD request, as Python's client does. `hf_hub`'s own client asks with a ranged
/// GET, whose answer some mirrors strip of it.
fn download(cache: &Cache, model: &str, file: &str) -> Result<PathBuf> {
    log::to_stderr(&format!("Downloading {file} of {model}"));
    let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{}/{model}/resolve/main/{file}", hub.trim_end_matches('/'));
    let client = |redirects| ureq::builder().redirects(redirects).timeout_read(Duration::from_secs(300)).build();
    let head = client(0).head(&url).call()?;
    let revision = head
        .header("x-repo-commit")
        .filter(|hash| !hash.is_empty() && hash.chars().all(|digit| digit.is_ascii_hexdigit()));
    let revision = revision.context("the hub names no revision")?;

    let (body, mut bytes) = (client(5).get(&url).call()?, Vec::new());
    let size = body.header("content-length").and_then(|size| size.parse().ok());
    progress::bar("Downloading", size.unwrap_or(0)).wrap_read(body.into_reader()).read_to_end(&mut bytes)?;
    let path = cache.path().join(Repo::model(model.into()).folder_name()).join("snapshots").join(revision).join(file);
    atomic::write_file(&path, &bytes)?;
    cache.model(model.into()).create_ref(revision)?;
    Ok(path)
}
