//! What a run's folder holds for its report.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_datasets::listing;
use serde_json::Value;

use crate::train::run_folder::{CONFIG_FILE, EVALUATIONS, METRICS_FILE};

pub struct Run {
    pub name: String,
    pub config: Value,
    /// The lines of its metrics.
    pub metrics: Vec<Value>,
    /// Those that training made, in order.
    pub evaluations: Vec<Evaluation>,
    /// The newest of each suite that `nwm eval` has left in the run's folder.
    pub suites: Vec<Evaluation>,
}

pub struct Evaluation {
    pub folder: PathBuf,
    pub scores: Value,
}

impl Evaluation {
    fn read(folder: &Path) -> Option<Self> {
        Some(Self {
            folder: folder.into(),
            scores: serde_json::from_slice(&fs::read(folder.join("scores.json")).ok()?).ok()?,
        })
    }

    pub fn suite(&self) -> &str {
        self.scores["protocol"]["suite"].as_str().unwrap_or_default()
    }

    pub fn samples(&self) -> Vec<Value> {
        json_lines(&self.folder.join("samples.jsonl"))
    }
}

impl Run {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        ensure!(path.is_file(), "{} is not a run's folder: it has no {CONFIG_FILE}", folder.display());
        let config = listing::read_text(&path).and_then(|text| Ok(serde_saphyr::from_str(&text)?));
        let config: Value = config.with_context(|| format!("cannot read {}", path.display()))?;
        let within = |folder: &PathBuf| listing::in_order(folder).unwrap_or_default();
        let steps = within(&folder.join(EVALUATIONS));
        let found = Vec::from_iter(
            steps.iter().flat_map(within).flat_map(|it| within(&it)).filter_map(|it| Evaluation::read(&it)),
        );
        let mut suites = Vec::from_iter(found.into_iter().rev());
        suites.sort_by(|a, b| b.suite().cmp(a.suite()));
        suites.dedup_by(|a, b| a.suite() == b.suite());
        Ok(Self {
            name: config["run_name"].as_str().map_or_else(|| folder.display().to_string(), String::from),
            metrics: json_lines(&folder.join(METRICS_FILE)),
            evaluations: steps.iter().filter_map(|step| Evaluation::read(step)).collect(),
            suites,
            config,
        })
    }
}

/// A file that is being written may end in half a line.
fn json_lines(path: &Path) -> Vec<Value> {
    fs::read(path).unwrap_or_default().split(|&byte| byte == b'\n').flat_map(serde_json::from_slice).collect()
}
