//! One dataset's part in the time, rollout or plan suite: its cases, and how far ahead each is followed.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use nwm_datasets::index::{self, Index, Wanted};
use nwm_datasets::pose::Pose;
use nwm_datasets::trajectory::Trajectory;
use rayon::prelude::*;
use serde::Serialize;

use super::sample::Label;
use super::{Settings, Suite};
use crate::robot::Robot;

const SECONDS: [f64; 5] = [1.0, 2.0, 4.0, 8.0, 16.0];
/// Frames a second.
const ROLLOUT_RATES: [f64; 2] = [1.0, 4.0];

pub struct TestData {
    pub name: String,
    pub robot: Robot,
    pub data_folder: PathBuf,
    pub split_folder: PathBuf,
}

/// A frame that is predicted.
#[derive(Serialize)]
pub struct Stop {
    pub offset: i64,
    /// Its picture's, without the extension.
    pub name: String,
    /// If it is scored.
    pub seconds: Option<f64>,
}

#[derive(Serialize)]
pub struct Series {
    pub name: String,
    pub stops: Vec<Stop>,
}

pub struct Track {
    pub name: String,
    pub robot: Robot,
    pub index: Index,
    /// The name to save the index under, if it was drawn.
    pub drawn: Option<&'static str>,
    /// How many of its entries are used.
    pub cases: usize,
    pub series: Vec<Series>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

impl Track {
    pub fn open(TestData { name, robot, data_folder, split_folder }: TestData, settings: &Settings) -> Result<Track> {
        let (file, count) = match settings.suite {
            Suite::Rollout => ("rollout.pkl", 150),
            Suite::Plan => ("navigation_eval.pkl", 100),
            _ => ("time.pkl", 500),
        };
        let (path, context, mut notes) = (split_folder.join(file), settings.context, Vec::new());
        let (index, series) = if path.exists() {
            let index = Index::read(&path, &data_folder, context)?;
            let room = index.entries.iter().map(|entry| entry.offsets[1]).min().unwrap_or(0);
            let limit = format!("{} reaches {room} frames ahead", path.display());
            (index, schedule(settings, &robot, (room, &limit), &mut notes)?)
        } else {
            let trajectories = index::trajectories(&data_folder, &split_folder)?;
            let mut rooms = Vec::from_iter(trajectories.iter().map(|it| it.poses.len() as i64 - context as i64));
            rooms.sort();
            // What is asked for may rest on one trajectory. A default has to suit half of them.
            let asked = !settings.seconds.is_empty() || settings.suite == Suite::Plan;
            let room = if asked { rooms.last() } else { rooms.get(rooms.len() / 2) };
            let room = *room.with_context(|| format!("{} names no trajectory", split_folder.display()))?;
            let limit = format!("the trajectories reach {} frames past their context", room.max(0));
            let series = schedule(settings, &robot, (room, &limit), &mut notes)?;
            let reach = series.iter().flat_map(|it| &it.stops).map(|stop| stop.offset).max().unwrap_or(0);
            let (stride, seed, count) = (settings.stride, settings.seed, count.max(settings.samples.unwrap_or(0)));
            let offsets = [if settings.suite == Suite::Plan { reach } else { 0 }, reach];
            (Index::draw(trajectories, Wanted { context, offsets, stride, count, seed }), series)
        };
        let cases = index.entries.len().min(settings.samples.unwrap_or(usize::MAX));
        let track = Track { name, robot, index, drawn: (!path.exists()).then_some(file), cases, series, notes };
        track.find_frames(context).map(|()| track)
    }

    /// So that a missing frame stops the suite before it has spent hours.
    fn find_frames(&self, context: usize) -> Result<()> {
        let stops = self.series.iter().flat_map(|series| &series.stops).map(|stop| stop.offset);
        let offsets = Vec::from_iter((1 - context as i64..=0).chain(stops));
        let paths =
            (0..self.cases).into_par_iter().flat_map_iter(|id| offsets.iter().map(move |&at| self.frame_path(id, at)));
        match paths.find_first(|path| !path.is_file()) {
            Some(path) => bail!("{} has a pose but no image; restore it", path.display()),
            None => Ok(()),
        }
    }

    fn start(&self, id: usize) -> (&Trajectory, usize) {
        let entry = &self.index.entries[id % self.index.entries.len()];
        (&self.index.trajectories[entry.trajectory], entry.frame)
    }

    fn frame_path(&self, id: usize, offset: i64) -> PathBuf {
        let (trajectory, frame) = self.start(id);
        trajectory.frame_path(frame.strict_add_signed(offset as isize))
    }

    pub fn frames(&self, id: usize, offsets: impl Iterator<Item = i64>, settings: &Settings) -> Result<Vec<RgbImage>> {
        let paths = Vec::from_iter(offsets.map(|offset| self.frame_path(id, offset)));
        paths.par_iter().map(|path| settings.conventions.read_frame(path, settings.image_size)).collect()
    }

    pub fn context(&self, id: usize, settings: &Settings) -> Result<Vec<RgbImage>> {
        self.frames(id, 1 - settings.context as i64..=0, settings)
    }

    /// As seen from the case's start. The index wraps round.
    pub fn pose(&self, id: usize, offset: i64) -> Pose {
        let (Trajectory { poses, .. }, frame) = self.start(id);
        Pose::default().after(poses[frame].motion_to(poses[frame + offset as usize]))
    }

    pub fn label(&self, id: usize, offset: i64) -> Label {
        let (trajectory, frame) = self.start(id);
        Label {
            dataset: self.name.clone(),
            id,
            trajectory: trajectory.name.clone(),
            frame,
            offset,
            series: None,
            seconds: None,
        }
    }
}

/// The data has `room` for so many frames, as its `limit` says. A default horizon that does not fit is left out with a
/// note, and one that was asked for is an error.
fn schedule(
    settings: &Settings,
    robot: &Robot,
    (room, limit): (i64, &str),
    notes: &mut Vec<String>,
) -> Result<Vec<Series>> {
    if let Some(search) = &settings.search {
        let offset = search.frames as i64;
        ensure!(offset > 1, "the plan suite needs a --horizon of 2 frames or more");
        ensure!(offset <= room, "a plan of {offset} frames is too long: {limit}; lower --horizon");
        return Ok(vec![Series {
            name: "plan".into(),
            stops: vec![Stop { offset, name: "plan".into(), seconds: None }],
        }]);
    }
    let fits = |seconds: f64| {
        let frames = robot.frames(seconds);
        let whole = settings.seconds.is_empty() || (seconds * robot.fps - frames as f64).abs() < 0.05;
        ensure!(
            frames > 0 && whole,
            "a horizon of {seconds} s is no whole number of frames, at {} a second",
            robot.fps
        );
        (settings.suite == Suite::Time).then(|| robot.check_horizon(frames)).transpose()?;
        ensure!(frames <= room, "a horizon of {seconds} s ({frames} frames) is too far: {limit}");
        Ok(seconds)
    };
    let mut keep = |outcome: Result<f64>| outcome.map_err(|error| notes.push(error.to_string())).ok();
    let within_reach = |&seconds: &f64| settings.reach.is_none_or(|reach| robot.frames(seconds) <= reach as i64);
    let mut seconds = match &settings.seconds[..] {
        [] => SECONDS.into_iter().filter(within_reach).filter_map(|seconds| keep(fits(seconds))).collect(),
        asked => asked.iter().map(|&seconds| fits(seconds)).collect::<Result<Vec<_>>>()?,
    };
    seconds.sort_by(f64::total_cmp);
    seconds.dedup();
    let mut series = Vec::from_iter(match settings.suite {
        Suite::Time => vec![single_moves(&seconds, robot)],
        _ => {
            let trained = |rate: f64| {
                ensure!(rate <= robot.fps, "a rollout at {rate} frames a second is faster than the data");
                let strides = [f64::floor, f64::ceil].map(|round| round(robot.fps / rate) as i64);
                strides.into_iter().try_for_each(|stride| robot.check_horizon(stride)).map(|()| rate)
            };
            ROLLOUT_RATES
                .into_iter()
                .filter_map(|rate| keep(trained(rate)))
                .map(|rate| rollout(&seconds, rate, robot))
                .collect()
        }
    });
    let is_scored = |seconds: &&f64| series.iter().flat_map(|it| &it.stops).any(|stop| stop.seconds == Some(**seconds));
    if let Some(seconds) = settings.seconds.iter().find(|seconds| !is_scored(seconds)) {
        bail!("no rollout has a step at {seconds} s; choose other --seconds");
    }
    series.retain(|series| !series.stops.is_empty());
    ensure!(
        !series.is_empty(),
        "no horizon can be scored; choose others with --seconds. {}",
        notes.first().map_or("", |it| it)
    );
    Ok(series)
}

fn single_moves(seconds: &[f64], robot: &Robot) -> Series {
    let stop =
        |&seconds: &f64| Stop { offset: robot.frames(seconds), name: seconds.to_string(), seconds: Some(seconds) };
    Series { name: "time".into(), stops: seconds.iter().map(stop).collect() }
}

/// As far as the last of `seconds` that one of its steps falls on.
fn rollout(seconds: &[f64], rate: f64, robot: &Robot) -> Series {
    let steps = seconds.iter().map(|seconds| seconds * rate).filter(|steps| steps.fract() == 0.0).fold(0.0, f64::max);
    let stop = |step: usize| {
        let time = (step + 1) as f64 / rate;
        Stop { offset: robot.frames(time), name: step.to_string(), seconds: seconds.contains(&time).then_some(time) }
    };
    Series { name: format!("rollout_{rate}fps"), stops: (0..steps as usize).map(stop).collect() }
}
