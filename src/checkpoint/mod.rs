//! A checkpoint folder: three safetensors files and `state.json`. `docs/formats.md` describes them.

mod changes;
mod export;
mod shelf;
mod snapshot;
mod source;
mod upstream;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_datasets::checksum;
use nwm_kernels::{Buffer, Network, pulse};
use nwm_models::tensor_file::TensorFile;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use changes::{Gravity, Pedigree};
pub use export::export;
pub use shelf::{Shelf, step_name};
pub use snapshot::{Snapshot, await_writes};
pub use source::Source;

const FORMAT_VERSION: u64 = 1;
const SEAL: &str = "checksum";
const STATE_FILE: &str = "state.json";
const MODEL_FILE: &str = "model.safetensors";
const EMA_FILE: &str = "ema.safetensors";
/// Each file's buffers, with the prefixes of their tensors' names.
const FILES: [(&str, &[(&str, Buffer)]); 3] = [
    (MODEL_FILE, &[("", Buffer::Weights)]),
    (EMA_FILE, &[("", Buffer::Ema)]),
    ("optimizer.safetensors", &[("exp_avg.", Buffer::FirstMoment), ("exp_avg_sq.", Buffer::SecondMoment)]),
];

/// Where a run stands. Every random draw follows from this and the seed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub step: u64,
    pub observations_seen: u64,
    /// Steps that AdamW has not counted, in a run that goes on from one of upstream's.
    pub optimizer_lag: i64,
}

/// What a run learns from, by content, so that moving the files changes nothing.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Fingerprints {
    pub tokenizer: String,
    pub datasets: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    format_version: u64,
    #[serde(flatten)]
    pub progress: Progress,
    pub config: Value,
    pub fingerprints: Fingerprints,
    /// By file.
    pub checksums: BTreeMap<String, String>,
}

impl State {
    /// As JSON, with a checksum of itself.
    fn sealed(&self) -> Result<Vec<u8>> {
        let mut tree = serde_json::to_value(self)?;
        tree[SEAL] = checksum::of_bytes(tree.to_string().as_bytes()).into();
        Ok(serde_json::to_vec_pretty(&tree)?)
    }

    fn unseal(json: &[u8]) -> Result<State> {
        let mut tree: Value = serde_json::from_slice(json)?;
        ensure!(tree["format_version"].as_u64() <= Some(FORMAT_VERSION), TooNew);
        let seal = tree.as_object_mut().and_then(|keys| keys.shift_remove(SEAL));
        let intact = seal == Some(checksum::of_bytes(tree.to_string().as_bytes()).into());
        ensure!(intact, "it is damaged or was edited: it does not have its own checksum");
        Ok(serde_json::from_value(tree)?)
    }
}

/// Not damage: a later release wrote the checkpoint.
#[derive(Debug)]
pub struct TooNew;

impl std::fmt::Display for TooNew {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a later release of nwm wrote it; upgrade nwm")
    }
}

pub struct Checkpoint {
    pub folder: PathBuf,
    pub state: State,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(STATE_FILE);
        let read = || State::unseal(&fs::read(&path)?);
        let state = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { folder: folder.into(), state })
    }

    fn verify_file(&self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        let intact = self.state.checksums.get(name) == Some(&checksum::of_files(&[&path])?);
        ensure!(intact, "{} is damaged: it does not have the checksum in {STATE_FILE}", path.display());
        Ok(())
    }

    pub fn verify(&self) -> Result<()> {
        FILES.par_iter().map(|(name, _)| self.verify_file(name)).collect::<Vec<_>>().into_iter().collect()
    }

    pub fn pedigree(&self) -> Pedigree {
        let State { config, fingerprints, .. } = &self.state;
        Pedigree { place: self.folder.clone(), settings: config.clone(), fingerprints: fingerprints.clone() }
    }

    pub fn restore(&self, network: &mut dyn Network) -> Result<()> {
        for (name, buffers) in FILES {
            let file = TensorFile::open(&self.folder.join(name))?;
            for &(prefix, buffer) in buffers {
                network.write(buffer, file.weights(network.layout(), prefix)?)?;
                pulse::beat();
            }
        }
        Ok(())
    }
}
