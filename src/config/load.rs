//! From files and flags to a [`Config`]. Later layers win: defaults, side files, the config, then overrides.

use std::fs;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nwm_datasets::pose::ActionStats;
use nwm_datasets::{checksum, split};
use nwm_models::cdit::PRESETS;
use serde_json::{Value, json};

use super::{Config, Override, TokenizerChoice, dotted};

/// Upstream's configs have these, and nothing reads them.
pub(super) const IDLE_KEYS: [&str; 7] = [
    "train",
    "use_wandb",
    "cross_attend",
    "eval_distance",
    "eval_context_size",
    "trajectory_eval_distance",
    "trajectory_eval_context_size",
];
/// Metres between frames in upstream's datasets.
const KNOWN_SPACINGS: [(&str, f64); 5] =
    [("recon", 0.25), ("scand", 0.38), ("tartan_drive", 0.72), ("sacson", 0.255), ("go_stanford", 0.12)];
/// The mean and deviation of a step forward in the paper's planning, in the model's units.
const KNOWN_PRIORS: [(&str, f64, f64); 4] =
    [("recon", -0.1, 0.02), ("scand", -0.25, 0.04), ("tartan_drive", 0.5, 0.07), ("sacson", -0.33, 0.03)];

impl Config {
    /// Reads the side files in `config/` too.
    pub fn read(path: &Path, overrides: &[Override]) -> Result<Config> {
        let own = read_yaml(path)?;
        let [tree, data, plan] = ["eval_config", "data_config", "data_hyperparams_plan"].map(side_file);
        let (mut tree, data, plan) = (tree?, data?, plan?);
        if let Some(stats) = data.get("action_stats") {
            tree["action_stats"] = stats.clone();
        }
        // As upstream does, a config's key replaces the side file's whole.
        own.as_object().into_iter().flatten().for_each(|(key, value)| tree[key] = value.clone());
        for (name, entry) in data.as_object().into_iter().flatten().filter(|(name, _)| *name != "action_stats") {
            let usable = entry["metric_waypoint_spacing"].is_number() || tree["datasets"].get(name).is_none();
            ensure!(usable, "config/data_config.yaml needs a number under {name}.metric_waypoint_spacing");
        }
        let side = |name: &str| json!({ "metric_waypoint_spacing": data[name]["metric_waypoint_spacing"], "planning_prior": plan[name] });
        let others = if Path::new("config").is_dir() { " with the side files in config/" } else { "" };
        let config = Config::build(tree, overrides, side).and_then(|config| config.validate_splits().map(|()| config));
        config.with_context(|| format!("cannot use {}{others}", path.display()))
    }

    /// From settings alone, such as a checkpoint's.
    pub fn from_tree(tree: Value, overrides: &[Override]) -> Result<Config> {
        Config::build(tree, overrides, |_| json!({}))
    }

    /// Without the keys that are unset.
    pub fn to_tree(&self) -> Result<Value> {
        let mut tree = json!({});
        lay_over(&mut tree, serde_json::to_value(self)?);
        Ok(tree)
    }

    fn build(mut given: Value, overrides: &[Override], dataset_defaults: impl Fn(&str) -> Value) -> Result<Config> {
        expand_preset(&mut given)?;
        for Override { key, value } in overrides {
            let mut slot = &mut given;
            for part in key.split('.') {
                ensure!(slot.is_object() || slot.is_null(), "cannot set {key}: what comes before `{part}` has no keys");
                slot = &mut slot[part];
            }
            *slot = value.clone();
            expand_preset(&mut given)?;
        }
        let mut tree = defaults();
        for group in ["datasets", "eval_datasets"] {
            for name in
                given[group].as_object().into_iter().flatten().filter(|(_, it)| !it.is_null()).map(|(name, _)| name)
            {
                let known = KNOWN_SPACINGS.iter().find(|(known, _)| known == name).map(|(_, spacing)| spacing);
                let prior = KNOWN_PRIORS.iter().find(|(known, ..)| known == name);
                let prior =
                    prior.map(|(_, mean, deviation)| json!({ "mu": [mean, 0, 0], "var_scale": [deviation, 0.1, 0.1] }));
                lay_over(&mut tree[group][name], json!({ "metric_waypoint_spacing": known, "planning_prior": prior }));
                lay_over(&mut tree[group][name], dataset_defaults(name));
            }
        }
        lay_over(&mut tree, given);
        accept_upstream_spellings(&mut tree);
        let mut config: Config = serde_path_to_error::deserialize(&tree).map_err(explain)?;
        config.validate()?;
        config.resolve_paths()?;
        Ok(config)
    }

    fn resolve_paths(&mut self) -> Result<()> {
        self.cache_dir = Some(self.cache_dir());
        let mut paths: Vec<&mut PathBuf> = Vec::new();
        for dataset in self.datasets.values_mut().chain(self.eval_datasets.values_mut()) {
            if let Some(world) = dataset.synth.filter(|_| dataset.data_folder.as_os_str().is_empty()) {
                let folder = self.results_dir.join("worlds").join(checksum::of_bytes(&serde_json::to_vec(&world)?));
                dataset.data_folder = folder.join(split::FRAMES);
                (dataset.train, dataset.test) = (Some(folder.join(split::TRAIN)), Some(folder.join(split::TEST)));
            }
            let data_folder = Some(&mut dataset.data_folder).filter(|folder| !folder.as_os_str().is_empty());
            paths.extend(data_folder.into_iter().chain(&mut dataset.train).chain(&mut dataset.test));
        }
        paths.push(&mut self.results_dir);
        paths.extend(
            [&mut self.cache_dir, &mut self.init_from, &mut self.from_checkpoint, &mut self.eval.weights_dir]
                .into_iter()
                .flatten(),
        );
        if let TokenizerChoice::Folder(folder) = &mut self.tokenizer {
            paths.push(folder);
        }
        for path in paths {
            if let (Ok(below), Some(home)) = (path.strip_prefix("~"), std::env::home_dir()) {
                *path = home.join(below);
            }
            *path = absolute(&path).context("a path is empty")?;
        }
        Ok(())
    }
}

pub(super) fn defaults() -> Value {
    let mut defaults: Value = serde_saphyr::from_str(include_str!("defaults.yaml")).expect("the defaults are valid");
    defaults["action_stats"] = json!(ActionStats::default());
    defaults
}

fn read_yaml(path: &Path) -> Result<Value> {
    let read = || match serde_saphyr::from_reader(fs::File::open(path)?).map_err(for_users)? {
        tree @ Value::Object(_) => Ok(tree),
        Value::Null => Ok(json!({})),
        _ => bail!("it must hold `key: value` lines"),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn for_users(error: serde_saphyr::Error) -> anyhow::Error {
    anyhow!(error.render_with_formatter(&serde_saphyr::UserMessageFormatter))
}

fn side_file(name: &str) -> Result<Value> {
    let path = Path::new("config").join(name).with_extension("yaml");
    if path.exists() { read_yaml(&path) } else { Ok(json!({})) }
}

/// Mappings are merged. A null counts as not given.
fn lay_over(base: &mut Value, layer: Value) {
    let Value::Object(entries) = layer else { return *base = layer };
    if !base.is_object() {
        *base = json!({});
    }
    entries.into_iter().filter(|(_, value)| !value.is_null()).for_each(|(key, value)| lay_over(&mut base[key], value));
}

fn expand_preset(tree: &mut Value) -> Result<()> {
    if let Some(name) = tree["model"].as_str() {
        let preset = PRESETS.iter().find(|(preset, _)| *preset == name).with_context(|| {
            let names = PRESETS.map(|(name, _)| name).join(", ");
            format!("model: there is no preset {name}; use one of {names}, or {{depth, width, heads, patch}}")
        })?;
        tree["model"] = json!(preset.1);
    }
    Ok(())
}

/// What Python converts, or never looks at.
fn accept_upstream_spellings(tree: &mut Value) {
    let Value::Object(keys) = tree else { return };
    keys.retain(|key, _| !IDLE_KEYS.contains(&key.as_str()));
    if let Some(name @ Value::Number(_)) = keys.get_mut("run_name") {
        *name = name.to_string().into();
    }
    if let Some(rate) = keys["lr"].as_str().and_then(|text| text.parse::<f64>().ok()) {
        keys["lr"] = rate.into();
    }
}

/// Names the key, and for an unknown one the nearest that is known.
fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> anyhow::Error {
    let (path, message) = (error.path().to_string(), error.inner().to_string());
    // Serde quotes the field in question, and then those that it expected.
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(key) if message.starts_with("unknown field") => {
            let likeness = |known: &str| strsim::jaro_winkler(key, known.rsplit('.').next().unwrap_or(known));
            let known = grouped_keys().into_iter().chain(quoted.map(String::from));
            let nearest = known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            anyhow!("unknown key `{path}`; did you mean `{}`?", nearest.unwrap_or_default())
        }
        Some(key) if message.starts_with("missing field") => {
            anyhow!("the key `{}` is missing; add it", format!("{path}.{key}").trim_start_matches('.'))
        }
        _ if message.contains("expected struct") => {
            let own = Vec::from_iter(grouped_keys().into_iter().filter(|key| key.starts_with(&format!("{path}."))));
            let such_as = if own.is_empty() { String::new() } else { format!(": {}", own.join(", ")) };
            anyhow!("{path} is not a single value, but has keys of its own{such_as}")
        }
        _ => {
            let words = [
                ("usize", "a whole number"),
                ("u64", "a whole number"),
                ("i32", "a whole number"),
                ("f64", "a number"),
            ];
            anyhow!("{path}: {}", words.iter().fold(message, |message, (rust, plain)| message.replace(rust, plain)))
        }
    }
}

/// The dotted keys of the defaults' groups, such as `adamw.eps`.
fn grouped_keys() -> Vec<String> {
    dotted(&defaults()).into_keys().filter(|key| key.contains('.')).collect()
}
