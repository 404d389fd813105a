//! One self-contained HTML page about a run, or about several side by side.

mod chart;
mod run;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use nwm_datasets::atomic;
use nwm_eval::suites::{PICTURES_FILE, ROLLOUTS_FILE, Suite};
use serde_json::Value;

use crate::config::dotted;
use chart::{Line, chart};
use run::{Evaluation, Run};

pub const REPORT_FILE: &str = "report.html";
pub const STYLE: &str = include_str!("style.css");
const CURVES: [(&str, &str); 4] = [
    ("loss", "Loss"),
    ("samples_per_sec", "Samples a second"),
    ("grad_norm", "Gradient norm"),
    ("lr", "Learning rate"),
];
/// The quick suite's goals are grouped into at most so many distances.
const DISTANCES: u64 = 8;

pub fn write(folders: &[PathBuf], out: &Path) -> Result<()> {
    let mut runs = folders.iter().map(|folder| Run::read(folder)).collect::<Result<Vec<_>>>()?;
    if BTreeSet::from_iter(runs.iter().map(|run| &run.name)).len() < runs.len() {
        runs.iter_mut().zip(folders).for_each(|(run, folder)| run.name = folder.display().to_string());
    }
    atomic::write_file(out, page(&runs).into_string().as_bytes())
}

fn page(runs: &[Run]) -> Markup {
    let title = Vec::from_iter(runs.iter().map(|run| run.name.as_str())).join(", ");
    let curve = |key: &str| {
        let points = |run: &Run| {
            run.metrics.iter().filter_map(|line| Some([line["step"].as_f64()?, line[key].as_f64()?])).collect()
        };
        runs.iter()
            .zip(0..)
            .map(|(run, colour)| Line { name: run.name.clone(), colour, dash: 0, points: points(run) })
            .collect()
    };
    let by_step = |run: &Run| {
        run.evaluations.iter().filter_map(|it| Some((it.scores["step"].as_f64()?, it.scores.clone()))).collect()
    };
    let by_distance = |run: &Run| run.evaluations.last().map(by_distance).unwrap_or_default();
    let all_series = BTreeSet::from_iter(runs.iter().flat_map(horizons).map(|(series, _)| series));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (title) }
                h2 { "Training" }
                .row { @for (key, title) in CURVES { (chart(title, "step", curve(key))) } }
                @if runs.iter().any(|run| !run.evaluations.is_empty() || !run.suites.is_empty()) {
                    h2 { "Scores against the baselines" }
                    .row {
                        (score_charts(runs, "during training", "step", by_step))
                        (score_charts(runs, "by horizon", "frames to the goal", by_distance))
                        @for series in &all_series {
                            (score_charts(runs, series, "seconds ahead", |run| horizons(run).remove(series).unwrap_or_default()))
                        }
                    }
                    .row { @for run in runs { @for found in run.evaluations.last().into_iter().chain(&run.suites) { (results(run, found)) } } }
                } @else {
                    p { "There has been no evaluation yet." }
                }
                (settings(runs))
            }
        }
    }
}

/// Places along a chart, each with `metrics` and `baselines`.
type Scored = Vec<(f64, Value)>;

/// The model's scores and each baseline's.
fn rows(scores: &Value) -> impl Iterator<Item = (String, &Value)> {
    let baselines =
        scores["baselines"].as_object().into_iter().flatten().map(|(name, scores)| (name.replace('_', " "), scores));
    [("model".to_owned(), &scores["metrics"])].into_iter().chain(baselines)
}

fn metric_names(scores: &Value) -> impl Iterator<Item = &String> {
    scores["metrics"].as_object().into_iter().flat_map(|metrics| metrics.keys())
}

/// One for each metric. Scores at the same place are averaged.
fn score_charts(runs: &[Run], title: &str, across: &str, scored: impl Fn(&Run) -> Scored) -> Markup {
    let all = Vec::from_iter(runs.iter().map(scored));
    let lines = |metric: &str| {
        let mut lines = BTreeMap::<_, Vec<[f64; 2]>>::new();
        for (colour, (place, scores)) in
            all.iter().enumerate().flat_map(|(colour, all)| all.iter().map(move |it| (colour, it)))
        {
            for (dash, (name, row)) in rows(scores).enumerate() {
                lines
                    .entry((colour, dash, name))
                    .or_default()
                    .extend(row[metric].as_f64().map(|score| [*place, score]));
            }
        }
        let line = |((colour, dash, name), mut points): ((usize, _, String), Vec<[f64; 2]>)| {
            points.sort_by(|a, b| a[0].total_cmp(&b[0]));
            let mean =
                |same: &[[f64; 2]]| [same[0][0], same.iter().map(|point| point[1]).sum::<f64>() / same.len() as f64];
            let name = if runs.len() > 1 { format!("{}: {name}", runs[colour].name) } else { name };
            Line { name, colour, dash, points: points.chunk_by(|a, b| a[0] == b[0]).map(mean).collect() }
        };
        lines.into_iter().map(line).collect()
    };
    let metrics = BTreeSet::from_iter(all.iter().flatten().flat_map(|(_, scores)| metric_names(scores)));
    html! { @for metric in metrics { (chart(&format!("{metric}, {title}"), across, lines(metric))) } }
}

fn by_distance(evaluation: &Evaluation) -> Scored {
    let distance = |sample: &Value| sample["offset"].as_i64().unwrap_or(0).unsigned_abs();
    let samples = evaluation.samples();
    let width = samples.iter().map(distance).max().unwrap_or(0).div_ceil(DISTANCES).max(1);
    samples.into_iter().map(|sample| (distance(&sample).next_multiple_of(width) as f64, sample)).collect()
}

/// Of the time and rollout suites, by dataset and series.
fn horizons(run: &Run) -> BTreeMap<String, Scored> {
    let mut all = BTreeMap::<_, Scored>::new();
    for horizon in run.suites.iter().filter_map(|suite| suite.scores["horizons"].as_array()).flatten() {
        let name = ["dataset", "series"].map(|key| horizon[key].as_str().unwrap_or_default()).join(" ");
        all.entry(name).or_default().extend(horizon["seconds"].as_f64().map(|seconds| (seconds, horizon.clone())));
    }
    all
}

fn results(run: &Run, evaluation @ Evaluation { folder, scores }: &Evaluation) -> Markup {
    let picture = |file: &str, caption: &str| {
        let kind = Path::new(file).extension().unwrap_or_default().display();
        let source = fs::read(folder.join(file))
            .map(|bytes| format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(bytes)));
        html! { @if let Ok(source) = source { figure { figcaption { (caption) } img src=(source) alt=(caption); } } }
    };
    let layout = serde_json::from_value(evaluation.suite().into()).map_or("", Suite::picture_layout);
    html! {
        section {
            h3 { (run.name) ": " (evaluation.suite()) " suite, step " (scores["step"]) }
            p { (scores["protocol"]["steps"]) " steps of " (scores["protocol"]["sampler"].as_str().unwrap_or_default()) }
            table {
                tr { th { (scores["samples"]) " samples" } @for metric in metric_names(scores) { th { (metric) } } }
                @for (place, (name, row)) in rows(scores).enumerate() {
                    tr {
                        th { (name) }
                        @for metric in metric_names(scores) {
                            @let error = scores["standard_errors"][metric].as_f64().filter(|_| place == 0);
                            td { (format!("{:.3}", row[metric].as_f64().unwrap_or(f64::NAN))) @if let Some(error) = error { (format!(" ± {error:.3}")) } }
                        }
                    }
                }
            }
            (picture(ROLLOUTS_FILE, "Rollouts: truth above prediction"))
            (picture(PICTURES_FILE, layout))
        }
    }
}

/// All of one run's, and of several those that differ.
fn settings(runs: &[Run]) -> Markup {
    let configs = Vec::from_iter(runs.iter().map(|run| dotted(&run.config)));
    let differs =
        |key: &&String| runs.len() == 1 || configs.iter().any(|config| config.get(*key) != configs[0].get(*key));
    html! {
        details open[runs.len() > 1] {
            summary { @if runs.len() > 1 { "Settings that differ" } @else { "Settings" } }
            table {
                tr { th {} @for run in runs { th { (run.name) } } }
                @for key in BTreeSet::from_iter(configs.iter().flat_map(BTreeMap::keys).filter(differs)) {
                    tr { th { (key) } @for config in &configs { td { @if let Some(value) = config.get(key) { (value) } } } }
                }
            }
        }
    }
}
