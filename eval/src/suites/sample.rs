//! One scored prediction or plan, and the means of many.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::metrics::{Described, Metric, Scorer, Scores, frechet_distance, mean};

const MODEL: &str = "model";
const TRUTH: &str = "truth";

/// Which sample it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Label {
    pub dataset: String,
    /// Its case's place in the index.
    pub id: usize,
    pub trajectory: String,
    pub frame: usize,
    pub offset: i64,
    /// Such as `time` or `rollout_4fps`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub series: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub label: Label,
    pub metrics: Scores,
    pub baselines: BTreeMap<String, Scores>,
    /// For FID: those of the truth, the model and each baseline.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub features: BTreeMap<String, Vec<f32>>,
}

impl Sample {
    /// `guesses` are the model's, the last frame of the context, and the model's for another case's moves.
    pub fn of_pictures(label: Label, scorer: &Scorer, truth: &Described, guesses: [&Described; 3]) -> Result<Self> {
        let guesses = [MODEL, "copy_last", "shuffled_actions"].into_iter().zip(guesses);
        let score = |(name, guess): (&str, _)| Ok((name.to_owned(), scorer.score(guess, truth)?));
        let mut baselines = guesses.clone().map(score).collect::<Result<BTreeMap<_, _>>>()?;
        let features =
            guesses.chain([(TRUTH, truth)]).filter_map(|(name, it)| Some((name.into(), it.fid_features()?.into())));
        Ok(Self {
            label,
            metrics: baselines.remove(MODEL).unwrap_or_default(),
            baselines,
            features: features.collect(),
        })
    }
}

#[derive(Serialize)]
pub struct Summary {
    pub metrics: Scores,
    /// Of the metrics that are means, where there are two trajectories or more.
    pub standard_errors: Scores,
    pub baselines: BTreeMap<String, Scores>,
}

impl Summary {
    fn of_means(samples: &[&Sample]) -> Self {
        let metrics = mean(samples.iter().map(|sample| &sample.metrics));
        let errors =
            metrics.iter().filter_map(|(name, &mean)| Some((name.clone(), standard_error(samples, name, mean)?)));
        let baseline = |name: &String| (name.clone(), mean(samples.iter().map(|sample| &sample.baselines[name])));
        Self {
            standard_errors: errors.collect(),
            metrics,
            baselines: samples[0].baselines.keys().map(baseline).collect(),
        }
    }

    /// The model's scores and each baseline's.
    fn rows(&mut self) -> impl Iterator<Item = (&str, &mut Scores)> {
        [(MODEL, &mut self.metrics)].into_iter().chain(self.baselines.iter_mut().map(|(name, it)| (name.as_str(), it)))
    }

    /// Of one dataset at one horizon.
    pub(super) fn of(samples: &[&Sample]) -> Self {
        let set = |name: &str| Vec::from_iter(samples.iter().filter_map(|it| Some(it.features.get(name)?.as_slice())));
        let mut summary = Self::of_means(samples);
        for (name, scores) in summary.rows() {
            scores.extend(frechet_distance(&set(TRUTH), &set(name)).map(|distance| (Metric::Fid.name(), distance)));
        }
        summary
    }

    /// Every sample counts once in a mean. FID is the mean of the groups' own.
    pub(super) fn join<'a>(groups: impl Iterator<Item = &'a (Summary, Vec<&'a Sample>)> + Clone) -> Self {
        let mut joined = Self::of_means(&Vec::from_iter(groups.clone().flat_map(|(_, samples)| samples).copied()));
        for (name, scores) in joined.rows() {
            let of_groups = mean(groups.clone().map(|(it, _)| it.baselines.get(name).unwrap_or(&it.metrics)));
            scores.extend(of_groups.into_iter().filter(|(metric, _)| *metric == Metric::Fid.name()));
        }
        joined
    }
}

/// Samples of one trajectory are alike, so their errors are summed before they are squared.
fn standard_error(samples: &[&Sample], metric: &str, mean: f64) -> Option<f64> {
    let mut sums = BTreeMap::<_, f64>::new();
    for Sample { label, metrics, .. } in samples {
        *sums.entry((&label.dataset, &label.trajectory)).or_default() += metrics[metric] - mean;
    }
    let (count, squares) = (sums.len() as f64, sums.values().map(|sum| sum * sum).sum::<f64>());
    (count > 1.0).then(|| (squares * count / (count - 1.0)).sqrt() / samples.len() as f64)
}
