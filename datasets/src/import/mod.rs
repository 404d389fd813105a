//! From a robot's recordings to a dataset. `docs/import.md` says what is read and what is cut.

mod axes;
mod clips;
mod folder;
mod holdout;
mod pose_file;
mod recording;
mod ros;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::health;
use crate::pose::Pose;
use crate::split;
use crate::trajectory::mean_spacing;
pub use axes::Body;
use clips::{Clips, Loss};
use recording::{Recording, Timeline};
use writer::Staging;

/// Frames of context in the config that is written.
pub const CONTEXT: usize = 4;
/// A smaller number counts frames, or the seconds since some start.
const LEAST_UNIX_TIME: f64 = 1e8;

pub struct Settings {
    /// Of the dataset.
    pub fps: f64,
    /// Of images that have no times.
    pub source_fps: Option<f64>,
    /// One for each folder of images, or one for all.
    pub poses: Vec<PathBuf>,
    pub times: Vec<PathBuf>,
    pub no_poses: bool,
    pub axes: Option<Body>,
    pub image_topic: Option<String>,
    pub pose_topic: Option<String>,
    /// Whether to go by when messages were received, and not by their stamps.
    pub receive_times: bool,
    /// Seconds between two poses beyond which nothing is interpolated.
    pub max_gap: f64,
    /// Metres a second below which a robot that does not turn stands still, and the seconds of that which are kept.
    pub min_speed: f64,
    pub max_pause: f64,
    /// Of a frame's shorter side, in pixels.
    pub max_side: u32,
}

/// What became of one recording.
#[derive(Serialize)]
pub struct Outcome {
    pub source: PathBuf,
    pub frames_read: usize,
    pub frames_kept: usize,
    /// By reason.
    pub dropped: BTreeMap<Loss, usize>,
    pub trajectories: Vec<String>,
    pub held_out: bool,
    /// How it was read, and what looks wrong with it.
    pub notes: Vec<String>,
    /// The times of its first and last frames.
    #[serde(skip)]
    span: [f64; 2],
    #[serde(skip)]
    clips: Vec<Vec<Pose>>,
}

#[derive(Serialize)]
pub struct Imported {
    pub recordings: Vec<Outcome>,
    /// The mean metres between two training frames, unless there are no poses.
    pub spacing: Option<f64>,
    /// The farthest goal that most frames can have, in frames.
    pub horizon: usize,
}

/// Writes the new folder `out`, whole or not at all. `finish` may add to it. Fails soon after `carry_on` does.
pub fn import(
    inputs: &[PathBuf],
    out: &Path,
    settings: &Settings,
    carry_on: &(dyn Fn() -> Result<()> + Sync),
    finish: impl FnOnce(&Path, &Imported) -> Result<()>,
) -> Result<Imported> {
    let recordings = recording::find_all(inputs, settings)?;
    let (staging, mut outcomes) = (Staging::new(out, settings, carry_on)?, Vec::new());
    let named = |recording: &Recording| format!("cannot import {}", recording.path.display());
    // All are read and cut before any frame is converted, so that a bad one is found early.
    let cut = |recording: &Recording| {
        carry_on()?;
        let timeline = recording.timeline(settings, staging.folder())?;
        Clips::cut(&timeline, settings).map(|clips| (timeline, clips))
    };
    let plans = recordings.iter().map(|it| cut(it).with_context(|| named(it))).collect::<Result<Vec<_>>>()?;
    for (recording, (timeline, clips)) in recordings.iter().zip(plans) {
        outcomes.push(write(recording, timeline, clips, &staging).with_context(|| named(recording))?);
    }
    let reasons = Vec::from_iter(outcomes.iter().map(|outcome| format!("\n  {outcome}"))).concat();
    let useful = outcomes.iter().any(|outcome| !outcome.clips.is_empty());
    ensure!(useful, "no stretch of {} frames is left at {} a second:{reasons}", clips::SHORTEST, settings.fps);
    let horizon = holdout::horizon(&outcomes);
    if !settings.no_poses {
        holdout::hold_out(&mut outcomes, horizon);
    }

    let [train, test] =
        [false, true].map(|held_out| Vec::from_iter(outcomes.iter().filter(|it| it.held_out == held_out)));
    let names = |split: &[&Outcome]| Vec::from_iter(split.iter().flat_map(|it| it.trajectories.clone()));
    split::write_lists(staging.folder(), &names(&train), &names(&test))?;
    let spacing = (!settings.no_poses).then(|| mean_spacing(train.iter().flat_map(|it| &it.clips).map(Vec::as_slice)));
    let imported = Imported { recordings: outcomes, spacing, horizon };
    finish(staging.folder(), &imported)?;
    staging.publish().map(|()| imported)
}

fn write(recording: &Recording, timeline: Timeline, mut clips: Clips, staging: &Staging) -> Result<Outcome> {
    let mut notes = [&timeline.notes[..], &clips.notes].concat();
    let unreadable = staging.convert(recording, &timeline, &clips.frames())?;
    notes.extend(unreadable.first_key_value().map(|(_, cause)| format!("the first unreadable image: {cause}")));
    clips.remove(|shot| unreadable.contains_key(&shot.frame), Loss::Unreadable);
    let trajectories = staging.file(&recording.name, &clips.clips)?;

    let poses = Vec::from_iter(clips.clips.iter().map(|clip| Vec::from_iter(clip.iter().map(|shot| shot.pose))));
    notes.extend(poses.iter().find_map(|poses| health::heading_fault(poses)).map(|fault| format!("Warning: {fault}")));
    let (frames_read, frames_kept) = (timeline.frames.len(), poses.iter().map(Vec::len).sum());
    let span = [f64::min, f64::max].map(|extreme| timeline.frames.iter().copied().fold(f64::NAN, extreme));
    let (source, dropped) = (recording.path.clone(), clips.dropped);
    Ok(Outcome { source, frames_read, frames_kept, dropped, trajectories, held_out: false, notes, span, clips: poses })
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Outcome { source, frames_read, frames_kept, trajectories, .. } = self;
        let (count, role) = (trajectories.len(), if self.held_out { ", held out" } else { "" });
        write!(f, "{}: kept {frames_kept} of {frames_read} frames in {count} trajectories{role}", source.display())?;
        self.dropped.iter().try_for_each(|(loss, count)| write!(f, "\n    dropped {count}: {}", loss.reason()))?;
        self.notes.iter().try_for_each(|note| write!(f, "\n    {note}"))
    }
}
