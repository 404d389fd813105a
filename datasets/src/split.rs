//! The trajectories that a split names, and the observations that they offer.

use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::pose::Motion;
use crate::trajectory::{self, Trajectory};
use crate::{atomic, listing};

pub const NAMES_FILE: &str = "traj_names.txt";

/// Within a dataset that this program writes.
pub const FRAMES: &str = "frames";
pub const TRAIN: &str = "splits/train";
pub const TEST: &str = "splits/test";

/// How many of so many recordings go to the test split.
pub fn held_out(recordings: usize) -> usize {
    recordings.div_ceil(10)
}

/// A split with no name is not written.
pub fn write_lists(dataset: &Path, train: &[String], test: &[String]) -> Result<()> {
    let mut splits = [(TRAIN, train), (TEST, test)].into_iter().filter(|(_, names)| !names.is_empty());
    splits.try_for_each(|(split, names)| {
        atomic::write_file(&dataset.join(split).join(NAMES_FILE), (names.join("\n") + "\n").as_bytes())
    })
}

pub fn read_names(split_folder: &Path) -> Result<Vec<String>> {
    let path = split_folder.join(NAMES_FILE);
    let text = listing::read_text(&path)
        .with_context(|| format!("cannot read {}, the list of a split's trajectories", path.display()))?;
    let lines = text.split(['\n', '\r']).map(str::trim);
    Ok(lines.filter(|name| !name.is_empty()).map(String::from).collect())
}

/// What an observation needs around it, in frames.
#[derive(Clone, Debug)]
pub struct Horizon {
    pub context: usize,
    /// Frames that must follow it.
    pub ahead: usize,
    /// Where its goals may lie.
    pub offsets: RangeInclusive<i64>,
}

impl Horizon {
    /// The frames that must come before an observation, and after it.
    fn margins(&self) -> [usize; 2] {
        let (nearest_behind, nearest_ahead) = (-self.offsets.end().min(&0), *self.offsets.start().max(&0));
        [(self.context - 1).max(nearest_behind as usize), self.ahead.max(nearest_ahead as usize)]
    }

    /// The frames of a trajectory that are observations.
    pub fn observations(&self, frames: usize) -> Range<usize> {
        let [before, after] = self.margins();
        before..frames.saturating_sub(after)
    }
}

pub struct Split {
    pub horizon: Horizon,
    /// Those with at least one observation.
    pub trajectories: Vec<Trajectory>,
    pub too_short: usize,
    /// For each trajectory, the observations up to and including its own.
    running_total: Vec<usize>,
}

/// The present moment of a prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Observation {
    pub trajectory: usize,
    pub frame: usize,
}

impl Split {
    pub fn open(data_folder: &Path, split_folder: &Path, horizon: Horizon, has_poses: bool) -> Result<Self> {
        let names = read_names(split_folder)?;
        let mut trajectories = Trajectory::open_all(data_folder, &names, has_poses)?;
        let longest = trajectories.iter().map(|trajectory| trajectory.poses.len()).max();
        let longest =
            longest.with_context(|| format!("{} names no trajectory", split_folder.join(NAMES_FILE).display()))?;
        let count = |trajectory: &Trajectory| horizon.observations(trajectory.poses.len()).len();
        trajectories.retain(|trajectory| count(trajectory) > 0);
        ensure!(
            !trajectories.is_empty(),
            "every trajectory of {} is too short: the longest has {longest} frames, and an observation needs {}; \
             lower len_traj_pred or context_size",
            split_folder.display(),
            horizon.margins().iter().sum::<usize>() + 1,
        );
        let mut total = 0;
        let running_total = trajectories
            .iter()
            .map(|trajectory| {
                total += count(trajectory);
                total
            })
            .collect();
        Ok(Self { too_short: names.len() - trajectories.len(), horizon, trajectories, running_total })
    }

    pub fn observations(&self) -> usize {
        self.running_total[self.running_total.len() - 1]
    }

    pub fn observation(&self, index: usize) -> Observation {
        let trajectory = self.running_total.partition_point(|&total| total <= index);
        let frames = self.horizon.observations(self.trajectories[trajectory].poses.len());
        Observation { trajectory, frame: frames.end - (self.running_total[trajectory] - index) }
    }

    pub fn context(&self, at: Observation) -> RangeInclusive<usize> {
        at.frame + 1 - self.horizon.context..=at.frame
    }

    /// The horizon's offsets, cut to the trajectory.
    pub fn offsets(&self, at: Observation) -> RangeInclusive<i64> {
        let (frame, last) = (at.frame as i64, self.trajectories[at.trajectory].poses.len() as i64 - 1);
        (-frame).max(*self.horizon.offsets.start())..=(last - frame).min(*self.horizon.offsets.end())
    }

    /// The frame `offset` away, and the way there.
    pub fn goal(&self, at: Observation, offset: i64) -> (usize, Motion) {
        let (goal, poses) = ((at.frame as i64 + offset) as usize, &self.trajectories[at.trajectory].poses);
        (goal, poses[at.frame].motion_to(poses[goal]))
    }

    pub fn mean_spacing(&self) -> f64 {
        trajectory::mean_spacing(self.trajectories.iter().map(|trajectory| trajectory.poses.as_slice()))
    }

    pub fn fingerprint(&self) -> String {
        trajectory::fingerprint(&self.trajectories)
    }
}
