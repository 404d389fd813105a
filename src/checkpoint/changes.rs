//! How a config differs from the one that made a checkpoint, and whether that may pass.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Fingerprints;
use crate::config::{Config, dotted};

/// What a setting decides, from least to most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Gravity {
    Nothing,
    /// What is learned from here on.
    Learning,
    /// What the model's inputs and outputs stand for.
    Meaning,
    /// The shape of the weights.
    Shape,
}

const KEYS: [(Gravity, &[&str]); 3] = [
    (Gravity::Shape, &["model", "image_size", "context_size"]),
    (Gravity::Meaning, &["objective", "normalize", "action_stats"]),
    (Gravity::Learning, &["global_batch_size", "lr", "lr_schedule", "adamw", "grad_clip_val", "ema", "seed"]),
];

/// By dotted key.
type Settings = BTreeMap<String, (Gravity, Value)>;

/// What a model was trained with.
#[derive(Clone)]
pub struct Pedigree {
    /// The checkpoint or the exported file that says so.
    pub place: PathBuf,
    pub settings: Value,
    pub fingerprints: Fingerprints,
}

impl Pedigree {
    pub fn config(&self) -> Result<Config> {
        let config = Config::from_tree(self.settings.clone(), &[]);
        config.with_context(|| format!("cannot use the config in {}", self.place.display()))
    }

    /// The differences, one to a line, if none is graver than `allowed`. Otherwise an error that ends in `advice`.
    pub fn changes(
        &self,
        config: &Config,
        fingerprints: &Fingerprints,
        allowed: Gravity,
        advice: &str,
    ) -> Result<Vec<String>> {
        let (before, now) = (settings(&self.config()?, &self.fingerprints)?, settings(config, fingerprints)?);
        let keys: BTreeSet<_> = before.keys().chain(now.keys()).collect();
        let (mut passed, mut refused) = (Vec::new(), Vec::new());
        for key in keys.into_iter().filter(|&key| before.get(key) != now.get(key)) {
            let [was, is] =
                [&before, &now].map(|all| all.get(key).map_or("unset".into(), |(_, value)| value.to_string()));
            let grave = before.get(key).or(now.get(key)).is_some_and(|(gravity, _)| *gravity > allowed);
            (if grave { &mut refused } else { &mut passed }).push(format!("{key}: was {was}, is now {is}"));
        }
        ensure!(
            refused.is_empty(),
            "the config does not match {}:\n  {}\n{advice}",
            self.place.display(),
            refused.join("\n  ")
        );
        Ok(passed)
    }
}

fn settings(config: &Config, fingerprints: &Fingerprints) -> Result<Settings> {
    let (tree, mut flat) = (config.to_tree()?, Settings::new());
    for (gravity, keys) in KEYS {
        keys.iter().for_each(|&key| add(json!({ key: tree[key] }), gravity, &mut flat));
    }
    flat.insert("tokenizer".into(), (Gravity::Meaning, json!(fingerprints.tokenizer)));
    for (name, fingerprint) in &fingerprints.datasets {
        let Some(dataset) = config.datasets.get(name) else { continue };
        let horizon = config.horizon(dataset);
        let own = json!({
            "train (a hash of its names, poses and frames' sizes)": fingerprint,
            "distance": [horizon.offsets.start(), horizon.offsets.end()],
            "len_traj_pred": horizon.ahead,
            "goals_per_obs": dataset.goals_per_obs,
            "weight": dataset.weight,
            "poses": dataset.poses,
            "metric_waypoint_spacing": dataset.metric_waypoint_spacing,
        });
        add(json!({ "datasets": { name: own } }), Gravity::Learning, &mut flat);
    }
    Ok(flat)
}

fn add(tree: Value, gravity: Gravity, flat: &mut Settings) {
    flat.extend(dotted(&tree).into_iter().map(|(key, value)| (key, (gravity, value.clone()))));
}
