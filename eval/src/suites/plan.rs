//! The cases of the plan suite.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::pose::Pose;
use nwm_datasets::{atomic, frame};
use serde_json::json;

use super::Settings;
use super::sample::Sample;
use super::track::Track;
use crate::dreamer::Dreamer;
use crate::planning::{Planner, Question, path_errors};

fn folder(out: &Path, track: &Track, id: usize) -> PathBuf {
    out.join(&track.name).join(format!("plan/id_{id}"))
}

pub fn score(
    track: &Track,
    id: usize,
    settings: &Settings,
    (dreamer, planner): (&mut Dreamer, &mut Planner),
    out: &Path,
) -> Result<Sample> {
    let (robot, offset) = (&track.robot, planner.search.frames as i64);
    let (frames, goal) = (track.context(id, settings)?, &track.frames(id, offset..=offset, settings)?[0]);
    let (context, present) = (&dreamer.tokenizer.encode(&frames)?, &frames[frames.len() - 1]);
    let plan =
        planner.plan(dreamer, &Question { robot, context, present, goal, seed: settings.seed, number: id as u64 })?;
    let truth = Vec::from_iter((1..=offset).map(|offset| track.pose(id, offset)));

    let folder = folder(out, track, id);
    frame::write_png(&folder.join("plan.png"), &plan.picture().0)?;
    frame::write_png(&folder.join("imagined.png"), &plan.frames[plan.frames.len() - 2])?;
    let paths = json!({ "waypoints": plan.best.waypoints, "true_waypoints": truth, "cost": plan.best.cost });
    atomic::write_file(&folder.join("plan.json"), paths.to_string().as_bytes())?;

    let errors = |path: &[Pose]| path_errors(path, &truth, robot.spacing);
    let baselines = BTreeMap::from([("prior_mean".into(), errors(&planner.prior_mean(robot, settings.conventions)))]);
    Ok(Sample {
        label: track.label(id, offset),
        metrics: errors(&plan.best.waypoints),
        baselines,
        features: BTreeMap::new(),
    })
}

/// The last frame of a case's context, its goal, and what the model imagines at the end of its plan.
pub fn row(track: &Track, id: usize, settings: &Settings, out: &Path) -> Result<Vec<RgbImage>> {
    let mut row = track.frames(id, [0, track.series[0].stops[0].offset].into_iter(), settings)?;
    row.push(frame::read(&folder(out, track, id).join("imagined.png"))?);
    Ok(row)
}
