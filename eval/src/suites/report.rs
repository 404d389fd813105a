//! What a suite found, as JSON, as a table and as files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::{atomic, frame};
use nwm_models::sampler::Sampler;
use serde::Serialize;

use super::Suite;
use super::sample::{Sample, Summary};
use crate::metrics::Scores;
use crate::planning::Settled;

pub const SCORES_FILE: &str = "scores.json";
pub const SAMPLES_FILE: &str = "samples.jsonl";
pub const PICTURES_FILE: &str = "pictures.png";
pub const ROLLOUTS_FILE: &str = "rollouts.gif";
/// The paper's names for the errors of a plan.
const PLAN_KEYS: [(&str, &str); 3] =
    [("rpe", "rpe_trans"), ("position_error", "pos_diff_norm"), ("yaw_error", "yaw_diff_norm")];

/// Scores are comparable where all of this but the weights agrees.
#[derive(Clone, Serialize)]
pub struct Protocol {
    /// `paper`, or else the suite's.
    pub name: String,
    pub suite: Suite,
    #[serde(flatten)]
    pub sampler: Sampler,
    pub seed: u64,
    pub weights_hash: String,
    pub index_hash: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub search: Option<Settled>,
}

/// The scores of one dataset's predictions at one time ahead.
#[derive(Serialize)]
pub struct Horizon {
    pub dataset: String,
    pub series: String,
    pub seconds: f64,
    #[serde(flatten)]
    pub summary: Summary,
}

#[derive(Serialize)]
pub struct Report {
    /// Unknown for a bare weights file.
    pub step: Option<u64>,
    /// The moments that were started from.
    pub samples: usize,
    pub protocol: Protocol,
    #[serde(flatten)]
    pub overall: Summary,
    /// Of a plan's distances.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<&'static str>,
    pub datasets: BTreeMap<String, Summary>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub horizons: Vec<Horizon>,
    /// The same scores under upstream's keys.
    #[serde(skip_serializing_if = "Scores::is_empty")]
    pub results: Scores,
    #[serde(skip)]
    lines: Vec<u8>,
    #[serde(skip)]
    pub sheet: RgbImage,
    /// A GIF, from the quick suite.
    #[serde(skip)]
    rollouts: Option<Vec<u8>>,
}

impl Report {
    pub(super) fn new(
        step: Option<u64>,
        protocol: Protocol,
        mut samples: Vec<Sample>,
        sheet: RgbImage,
    ) -> Result<Self> {
        let mut groups = BTreeMap::<_, Vec<&Sample>>::new();
        for sample in &samples {
            let (label, series) = (&sample.label, sample.label.series.clone());
            groups.entry((label.dataset.clone(), series, label.seconds.map(f64::to_bits))).or_default().push(sample);
        }
        let groups = Vec::from_iter(groups.into_values().map(|group| (Summary::of(&group), group)));
        let joined = |dataset: Option<&String>| {
            Summary::join(groups.iter().filter(|(_, group)| dataset.is_none_or(|name| *name == group[0].label.dataset)))
        };
        let names = groups.iter().map(|(_, group)| &group[0].label.dataset);
        let (datasets, overall) = (names.map(|name| (name.clone(), joined(Some(name)))).collect(), joined(None));
        let horizon = |(summary, group): (Summary, Vec<&Sample>)| {
            let label = group[0].label.clone();
            Some(Horizon { dataset: label.dataset, series: label.series?, seconds: label.seconds?, summary })
        };
        let horizons = groups.into_iter().filter_map(horizon).collect();
        let cases = samples.chunk_by(|a, b| (&a.label.dataset, a.label.id) == (&b.label.dataset, b.label.id)).count();

        let mut lines = Vec::new();
        for sample in &mut samples {
            sample.features.clear();
            serde_json::to_writer(&mut lines, sample)?;
            lines.push(b'\n');
        }
        let units = (protocol.suite == Suite::Plan).then_some("spacings");
        let mut report = Self {
            step,
            samples: cases,
            protocol,
            overall,
            units,
            datasets,
            horizons,
            results: Scores::new(),
            lines,
            sheet,
            rollouts: None,
        };
        report.results = report.upstream_files().into_values().flatten().collect();
        Ok(report)
    }

    pub(super) fn with_rollouts(self, rollouts: Option<Vec<u8>>) -> Self {
        Self { rollouts, ..self }
    }

    /// The keys and scores in each of the result files that upstream writes, by its name.
    pub(super) fn upstream_files(&self) -> BTreeMap<String, Scores> {
        let mut files = BTreeMap::<_, Scores>::new();
        for Horizon { dataset, series, seconds, summary } in &self.horizons {
            let keyed =
                summary.metrics.iter().map(|(name, &score)| (format!("{dataset}_{series}_{name}_{seconds}s"), score));
            files.entry(format!("{dataset}_{series}.json")).or_default().extend(keyed);
        }
        for (dataset, summary) in self.datasets.iter().filter(|_| self.protocol.suite == Suite::Plan) {
            let key = |name| format!("{dataset}_{}", PLAN_KEYS.iter().find(|it| it.0 == name).map_or(name, |it| it.1));
            let keyed = summary.metrics.iter().map(|(name, &score)| (key(name.as_str()), score));
            files.insert(format!("{dataset}_plan.json"), keyed.collect());
        }
        files
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        frame::write_png(&folder.join(PICTURES_FILE), &self.sheet)?;
        self.rollouts.iter().try_for_each(|gif| atomic::write_file(&folder.join(ROLLOUTS_FILE), gif))?;
        atomic::write_file(&folder.join(SAMPLES_FILE), &self.lines)?;
        atomic::write_file(&folder.join(SCORES_FILE), &serde_json::to_vec_pretty(self)?)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = self.units.map(|units| format!(", in {units}")).unwrap_or_default();
        write!(f, "{:<28}", format!("{} samples{units}", self.samples))?;
        self.overall.metrics.keys().try_for_each(|name| write!(f, "{name:>19}"))?;
        for Horizon { dataset, series, seconds, summary } in &self.horizons {
            rows(f, &format!("{dataset} {series} {seconds} s"), summary)?;
        }
        for (name, summary) in self.datasets.iter().filter(|_| self.horizons.is_empty() && self.datasets.len() > 1) {
            rows(f, name, summary)?;
        }
        rows(f, "model", &self.overall)
    }
}

fn rows(f: &mut fmt::Formatter<'_>, title: &str, summary: &Summary) -> fmt::Result {
    write!(f, "\n{title:<28}")?;
    for (name, score) in &summary.metrics {
        let error = summary.standard_errors.get(name).map(|error| format!(" ± {error:.4}"));
        write!(f, "{:>19}", format!("{score:.4}{}", error.unwrap_or_default()))?;
    }
    for (baseline, scores) in &summary.baselines {
        write!(f, "\n  {:<26}", baseline.replace('_', " "))?;
        scores.values().try_for_each(|score| write!(f, "{score:>19.4}"))?;
    }
    Ok(())
}
