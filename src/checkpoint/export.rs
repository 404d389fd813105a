//! One file to share: weights, and in its metadata what is needed to use them. `docs/formats.md` describes it.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nwm_datasets::atomic;
use nwm_eval::suites::hash;
use nwm_kernels::Weights;
use nwm_models::tensor_file::{self, TensorFile};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fingerprints, Pedigree, TooNew};
use crate::config::{Config, TokenizerChoice};

const FORMAT_VERSION: u64 = 1;
const KEY: &str = "nwm";
/// Only what is named here leaves the machine.
const SHARED: [&str; 8] =
    ["model", "objective", "image_size", "context_size", "distance", "len_traj_pred", "normalize", "action_stats"];
const SHARED_OF_A_DATASET: [&str; 7] =
    ["synth", "distance", "len_traj_pred", "metric_waypoint_spacing", "fps", "motion_prior", "planning_prior"];

#[derive(Serialize, Deserialize)]
struct Card {
    format_version: u64,
    step: Option<u64>,
    config: Value,
    tokenizer: String,
    weights_hash: String,
}

fn card(file: &TensorFile) -> Result<Option<Card>> {
    let parse = |json| {
        let tree: Value = serde_json::from_str(json)?;
        ensure!(tree["format_version"].as_u64() <= Some(FORMAT_VERSION), TooNew);
        Ok(serde_json::from_value(tree)?)
    };
    file.metadata(KEY).map(parse).transpose().with_context(|| format!("cannot read the settings in {}", file.name()))
}

/// The step and the settings, if the file is an export.
pub fn read_card(file: &TensorFile, path: &Path) -> Result<Option<(Option<u64>, Pedigree)>> {
    Ok(card(file)?.map(|Card { step, config, tokenizer, .. }| {
        let fingerprints = Fingerprints { tokenizer, datasets: BTreeMap::new() };
        (step, Pedigree { place: path.into(), settings: config, fingerprints })
    }))
}

pub fn verify(file: &TensorFile, weights: &Weights) -> Result<()> {
    let intact = card(file)?.is_none_or(|card| card.weights_hash == hash(weights));
    ensure!(intact, "{} is damaged: its weights do not have their checksum; copy it again", file.name());
    Ok(())
}

/// `tokenizer` is its fingerprint. Only an earlier export is ever replaced.
pub fn export(weights: Weights, config: &Config, tokenizer: String, step: Option<u64>, out: &Path) -> Result<()> {
    let replaceable = !out.exists() || TensorFile::open(out).is_ok_and(|file| file.metadata(KEY).is_some());
    ensure!(replaceable, "{} is already there, and is not an export; name another file", out.display());
    let card = Card {
        format_version: FORMAT_VERSION,
        step,
        config: shareable(config)?,
        tokenizer,
        weights_hash: hash(&weights),
    };
    let metadata = HashMap::from([(KEY.into(), serde_json::to_string(&card)?)]);
    atomic::write_with(out, |file| tensor_file::write(&[("", weights)], Some(metadata), file))
}

fn shareable(config: &Config) -> Result<Value> {
    let pick = |tree: &Value, keys: &[&str]| {
        Value::from_iter(keys.iter().filter_map(|&key| Some((key, tree.get(key)?.clone()))))
    };
    let tree = config.to_tree()?;
    let mut shared = pick(&tree, &SHARED);
    (shared["run_name"], shared["batch_size"]) = ("exported".into(), 1.into());
    shared["tokenizer"] = json!(if config.tokenizer == TokenizerChoice::Pixels { "pixels" } else { "sd-vae" });
    shared["eval"] = pick(&tree["eval"], &["sampler", "sampler_steps"]);
    shared["datasets"] =
        config.trained_on().map(|(name, _)| (name, pick(&tree["datasets"][name], &SHARED_OF_A_DATASET))).collect();
    Ok(shared)
}
