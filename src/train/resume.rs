//! Whether a config may go on from a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Fingerprints};
use crate::config::Config;

/// The keys that change what is learned, besides each dataset's own. The first three fix the shape of the weights.
const LEARNING_KEYS: [&str; 13] = [
    "model",
    "image_size",
    "context_size",
    "objective",
    "normalize",
    "action_stats",
    "global_batch_size",
    "lr",
    "lr_schedule",
    "adamw",
    "grad_clip_val",
    "ema",
    "seed",
];

/// Takes over what the run worked out at its first start.
pub fn inherit(config: &mut Config, earlier: &Config) {
    if config.batch_size == earlier.batch_size {
        config.global_batch_size = config.global_batch_size.or(earlier.global_batch_size);
    }
    config.inherit_spacings(earlier);
}

/// The differences that are allowed, one to a line. Any other is an error.
pub fn compare(
    checkpoint: &Checkpoint,
    config: &Config,
    fingerprints: &Fingerprints,
    allow_changes: bool,
) -> Result<Vec<String>> {
    let before = settings(&checkpoint.config()?, &checkpoint.state.fingerprints)?;
    let now = settings(config, fingerprints)?;
    let changed: BTreeSet<_> = before.keys().chain(now.keys()).filter(|&key| before.get(key) != now.get(key)).collect();
    let show = |value: Option<&Value>| value.map_or("unset".into(), Value::to_string);
    let line = |key: &&String| format!("{key}: was {}, is now {}", show(before.get(*key)), show(now.get(*key)));
    let lines: Vec<String> = changed.iter().map(line).collect();

    let reshaped = changed.iter().any(|key| LEARNING_KEYS[..3].iter().any(|shaping| key.starts_with(shaping)));
    if reshaped || !(lines.is_empty() || allow_changes) {
        let way_out =
            if reshaped { "or restore the model's shape" } else { "or pass --allow-changes to resume with these" };
        bail!(
            "the config does not match {}:\n  {}\nChoose another run_name to start a new run, {way_out}.",
            checkpoint.folder.display(),
            lines.join("\n  "),
        );
    }
    Ok(lines)
}

/// By dotted key.
fn settings(config: &Config, fingerprints: &Fingerprints) -> Result<BTreeMap<String, Value>> {
    let (tree, mut flat) = (config.to_tree()?, BTreeMap::new());
    LEARNING_KEYS.iter().for_each(|&key| flatten(key.into(), &tree[key], &mut flat));
    flat.insert("tokenizer".into(), json!(fingerprints.tokenizer));
    for (name, fingerprint) in &fingerprints.datasets {
        let Some(dataset) = config.datasets.get(name) else { continue };
        let horizon = config.horizon(dataset);
        let own = json!({
            "train (a hash of its trajectories' names and poses)": fingerprint,
            "distance": [horizon.offsets.start(), horizon.offsets.end()],
            "len_traj_pred": horizon.ahead,
            "goals_per_obs": dataset.goals_per_obs,
            "metric_waypoint_spacing": dataset.metric_waypoint_spacing,
        });
        flatten(format!("datasets.{name}"), &own, &mut flat);
    }
    Ok(flat)
}

fn flatten(key: String, value: &Value, flat: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(entries) => {
            entries.iter().for_each(|(inner, value)| flatten(format!("{key}.{inner}"), value, flat))
        }
        value => drop(flat.insert(key, value.clone())),
    }
}
