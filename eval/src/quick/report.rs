//! What the quick suite found, as JSON, as a table and as files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use nwm_datasets::atomic;
use nwm_models::sampler::Sampler;
use serde::{Deserialize, Serialize};

use super::cases::Label;
use crate::metrics::{Scores, mean};

pub const PICTURES_FILE: &str = "pictures.png";

#[derive(Serialize, Deserialize)]
pub struct Baselines {
    pub copy_last: Scores,
    pub shuffled_actions: Scores,
}

/// Of one case, or the mean of several.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub metrics: Scores,
    pub baselines: Baselines,
}

impl Outcome {
    fn mean<'a>(all: impl Iterator<Item = &'a Outcome> + Clone) -> Outcome {
        let copy_last = mean(all.clone().map(|one| &one.baselines.copy_last));
        let shuffled_actions = mean(all.clone().map(|one| &one.baselines.shuffled_actions));
        Outcome { metrics: mean(all.map(|one| &one.metrics)), baselines: Baselines { copy_last, shuffled_actions } }
    }
}

#[derive(Serialize)]
pub struct Scored {
    #[serde(flatten)]
    pub label: Label,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// Scores are comparable where all of this but the weights agrees.
#[derive(Serialize)]
pub struct Protocol {
    pub name: &'static str,
    #[serde(flatten)]
    pub sampler: Sampler,
    pub seed: u64,
    pub weights_hash: String,
    pub index_hash: String,
}

#[derive(Serialize)]
pub struct Report {
    /// Unknown for a bare weights file.
    pub step: Option<u64>,
    pub samples: usize,
    pub protocol: Protocol,
    #[serde(flatten)]
    pub overall: Outcome,
    pub datasets: BTreeMap<String, Outcome>,
    #[serde(skip)]
    cases: Vec<Scored>,
    #[serde(skip)]
    sheet: Vec<u8>,
}

impl Report {
    pub(super) fn new(step: Option<u64>, protocol: Protocol, cases: Vec<Scored>, sheet: Vec<u8>) -> Self {
        let mut by_dataset = BTreeMap::<_, Vec<_>>::new();
        cases.iter().for_each(|case| by_dataset.entry(case.label.dataset.clone()).or_default().push(&case.outcome));
        let datasets = by_dataset.into_iter().map(|(name, all)| (name, Outcome::mean(all.into_iter()))).collect();
        let overall = Outcome::mean(cases.iter().map(|case| &case.outcome));
        Self { step, samples: cases.len(), protocol, overall, datasets, cases, sheet }
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let lines: Vec<_> = self.cases.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        atomic::write_file(&folder.join(PICTURES_FILE), &self.sheet)?;
        atomic::write_file(&folder.join("samples.jsonl"), (lines.join("\n") + "\n").as_bytes())?;
        atomic::write_file(&folder.join("scores.json"), &serde_json::to_vec_pretty(self)?)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { metrics, baselines: Baselines { copy_last, shuffled_actions } } = &self.overall;
        write!(f, "{:<18}", format!("{} samples", self.samples))?;
        metrics.keys().try_for_each(|metric| write!(f, "{:>12}", metric.name()))?;
        for (name, scores) in
            [("model", metrics), ("copy last frame", copy_last), ("shuffled actions", shuffled_actions)]
        {
            write!(f, "\n{name:<18}")?;
            scores.values().try_for_each(|score| write!(f, "{score:>12.4}"))?;
        }
        Ok(())
    }
}
