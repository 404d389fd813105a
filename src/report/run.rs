//! What a run's folder holds for its report.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_datasets::listing;
use nwm_eval::suites::{SAMPLES_FILE, SCORES_FILE};
use serde_json::Value;

use crate::train::run_folder::{CONFIG_FILE, EVALUATIONS, METRICS_FILE, json_lines};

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
            scores: serde_json::from_slice(&fs::read(folder.join(SCORES_FILE)).ok()?).ok()?,
        })
    }

    pub fn suite(&self) -> &str {
        self.scores["protocol"]["suite"].as_str().unwrap_or_default()
    }

    pub fn samples(&self) -> Vec<Value> {
        json_lines(&self.folder.join(SAMPLES_FILE)).unwrap_or_default()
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
        // The quick suite saves in the folder that is named after its settings, and the others one deeper.
        let folders = steps.iter().flat_map(within).flat_map(|it| within(&it).into_iter().chain([it]));
        let mut suites = Vec::from_iter(folders.filter_map(|it| Evaluation::read(&it)));
        suites.sort_by_cached_key(|it| {
            let saved = fs::metadata(it.folder.join(SCORES_FILE)).and_then(|file| file.modified()).ok();
            Reverse((it.suite().to_owned(), it.scores["step"].as_u64(), saved))
        });
        suites.dedup_by(|a, b| a.suite() == b.suite());
        Ok(Self {
            name: config["run_name"].as_str().map_or_else(|| folder.display().to_string(), String::from),
            metrics: json_lines(&folder.join(METRICS_FILE))?,
            evaluations: steps.iter().filter_map(|step| Evaluation::read(step)).collect(),
            suites,
            config,
        })
    }
}
