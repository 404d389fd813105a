//! Counting a dataset and finding all that is wrong with it, without stopping at the first thing.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use image::RgbImage;
use rayon::prelude::*;
use serde::Serialize;

use crate::health::{self, Kinship, Named};
use crate::plot::{BLUE, GREY, ORANGE, Plot, Point};
use crate::pose::{ActionStats, Pose};
use crate::split::{Horizon, NAMES_FILE, read_names};
use crate::trajectory::{Frames, POSES_FILE, mean_spacing, read_any_poses};
use crate::{frame, listing, progress};

/// How many times the measured spacing may be the configured one, or the other way round.
const SPACING_TOLERANCE: f64 = 2.0;
const PATHS_DRAWN: usize = 500;
const ACTIONS_DRAWN: usize = 20_000;
const PLOT_SIDE: u32 = 600;

#[derive(Serialize)]
pub struct Problem {
    pub path: PathBuf,
    pub message: String,
}

/// One dataset, as a config has it or as a bare folder is taken.
pub struct Subject<'a> {
    pub data_folder: &'a Path,
    /// For training and for testing. With neither, every folder in `data_folder` is a trajectory.
    pub splits: [Option<&'a Path>; 2],
    pub horizon: Horizon,
    pub has_poses: bool,
    pub spacing: Option<f64>,
}

#[derive(Default, Serialize)]
pub struct Census {
    pub trajectories: usize,
    /// Those that offer no observation. They are skipped, and are no problem.
    pub too_short: usize,
    pub frames: usize,
    pub observations: usize,
    pub problems: Vec<Problem>,
    /// What may be a problem.
    pub warnings: Vec<Problem>,
    /// For the picture, with whether each is held out: paths from their starts, and actions in spacings.
    #[serde(skip)]
    paths: Vec<(bool, Vec<Point>)>,
    #[serde(skip)]
    actions: Vec<(bool, Point)>,
}

impl Census {
    pub fn add(&mut self, subject: &Subject) -> Result<()> {
        let (folder, mut splits) = (subject.data_folder, [Vec::new(), Vec::new()]);
        if subject.splits == [None; 2] {
            let names = Vec::from_iter(listing::in_order(folder)?.into_iter().filter(|path| path.is_dir()));
            ensure!(
                names.is_empty() || names.iter().any(|folder| folder.join(POSES_FILE).exists()),
                "no folder in {} holds a {POSES_FILE}; name the folder that holds the trajectories, or a config",
                folder.display()
            );
            splits[0] = self.add_all(names.iter().map(|path| listing::stem(path).into()).collect(), folder, subject);
        }
        for (split, found) in subject.splits.iter().zip(&mut splits) {
            let Some(split) = split else { continue };
            match read_names(split) {
                Ok(names) => *found = self.add_all(names, &split.join(NAMES_FILE), subject),
                Err(error) => self.problems.push(problem(split.join(NAMES_FILE), error.root_cause())),
            }
        }
        if subject.has_poses {
            self.compare(
                splits
                    .each_ref()
                    .map(|all| all.iter().map(|(name, poses)| (name.as_str(), poses.as_slice())).collect()),
                subject,
            );
        }
        Ok(())
    }

    /// Returns those whose poses can be used.
    fn add_all(&mut self, names: Vec<String>, listed_in: &Path, subject: &Subject) -> Vec<(String, Vec<Pose>)> {
        let (bar, before) =
            (progress::bar("Checking trajectories", names.len()), (self.observations, self.problems.len()));
        let examined = names.par_iter().map(|name| examine(&subject.data_folder.join(name), subject.has_poses));
        let (examined, mut readable): (Vec<_>, _) = (examined.inspect(|_| bar.inc(1)).collect(), Vec::new());
        for (name, (poses, problems)) in names.iter().zip(examined) {
            self.trajectories += 1;
            self.problems.extend(problems);
            let Some(poses) = poses else { continue };
            let observations = subject.horizon.observations(poses.len()).len();
            self.too_short += usize::from(observations == 0);
            (self.frames, self.observations) = (self.frames + poses.len(), self.observations + observations);
            readable.extend(poses.iter().all(|pose| pose.is_finite()).then(|| (name.clone(), poses)));
        }
        if before == (self.observations, self.problems.len()) {
            let message = "no trajectory here is long enough; lower len_traj_pred or context_size";
            self.problems.push(problem(
                listed_in.into(),
                if names.is_empty() { "there is no trajectory here" } else { message },
            ));
        }
        readable
    }

    /// What shows only across trajectories.
    fn compare(&mut self, [train, test]: [Vec<Named>; 2], subject: &Subject) {
        for (kinship, [tested, trained]) in health::kin(subject.data_folder, &train, &test) {
            let (list, relation) = match kinship {
                Kinship::Same => (&mut self.problems, "is the same as"),
                Kinship::SameRecording => (&mut self.warnings, "seems to be from the same recording as"),
            };
            let message = format!(
                "it is in the test split and {relation} {trained} of the train split, which flatters the scores"
            );
            list.push(problem(subject.data_folder.join(tested), message));
        }
        let measured = mean_spacing(train.iter().chain(&test).map(|it| it.1));
        if let Some(spacing) = subject.spacing.filter(|it| (it / measured).max(measured / it) > SPACING_TOLERANCE) {
            let message = format!(
                "frames are {measured:.3} m apart, and metric_waypoint_spacing is {spacing}; correct it, or the poses' units"
            );
            self.problems.push(problem(subject.data_folder.into(), message));
        }
        for (held_out, split) in [(false, train), (true, test)] {
            let (spacing, offsets) = (
                subject.spacing.unwrap_or(measured).max(1e-9),
                Vec::from_iter(subject.horizon.offsets.clone().take(1 << 16)),
            );
            let seen = |from: Pose, to: Pose| [from.motion_to(to).forward, from.motion_to(to).left];
            let paths = split.iter().step_by(split.len().div_ceil(PATHS_DRAWN).max(1));
            self.paths
                .extend(paths.map(|(_, poses)| (held_out, poses.iter().map(|&pose| seen(poses[0], pose)).collect())));
            let starts = split.iter().flat_map(|(_, poses)| (0..poses.len()).map(move |frame| (*poses, frame)));
            let stride = starts.clone().count().div_ceil(ACTIONS_DRAWN).max(1);
            let goals = starts.step_by(stride).zip(0..).filter_map(|((poses, frame), draw)| {
                let offset = offsets[crate::draws::shuffled(0, offsets.len(), draw)];
                Some(seen(poses[frame], *poses.get(frame.checked_add_signed(offset as isize)?)?))
            });
            self.actions.extend(goals.map(|metres| (held_out, metres.map(|metres| metres / spacing))));
        }
    }

    /// The paths from their starts, beside the actions and the box that `stats` maps to [−1, 1]. Training is blue and
    /// testing orange. Also each half's grid: in metres, and in spacings.
    pub fn picture(&self, ActionStats { min, max }: ActionStats) -> (RgbImage, [f64; 2]) {
        let (colour, corners) =
            (|held_out| if held_out { ORANGE } else { BLUE }, [min, [min[0], max[1]], max, [max[0], min[1]], min]);
        let mut paths = Plot::around(self.paths.iter().flat_map(|path| path.1.clone()), PLOT_SIDE);
        self.paths.iter().for_each(|(held_out, path)| paths.path(path.clone(), colour(*held_out), 1));
        let mut actions = Plot::around(self.actions.iter().map(|action| action.1).chain(corners), PLOT_SIDE);
        actions.path(corners, GREY, 3);
        self.actions.iter().for_each(|&(held_out, action)| actions.dot(action, colour(held_out), 3));
        let mut picture = RgbImage::new(2 * PLOT_SIDE + 2, PLOT_SIDE);
        [(&paths, 0), (&actions, PLOT_SIDE + 2)]
            .into_iter()
            .for_each(|(plot, x)| image::imageops::replace(&mut picture, &plot.image, x.into(), 0));
        (picture, [paths.grid, actions.grid])
    }
}

/// A trajectory's poses if they can be read, and its problems.
fn examine(folder: &Path, has_poses: bool) -> (Option<Vec<Pose>>, Vec<Problem>) {
    let pickle = folder.join(POSES_FILE);
    let frames = match Frames::list(folder) {
        Ok(frames) => frames,
        Err(error) => return (None, vec![problem(folder.into(), error.root_cause())]),
    };
    let poses = if has_poses { read_any_poses(&pickle) } else { Ok(vec![Pose::default(); frames.count]) };
    let count = poses.as_ref().map_or(frames.count, Vec::len);
    let unreadable = (0..count).into_par_iter().map(|frame| frames.path(folder, frame)).filter_map(|path| {
        let error = frame::read(&path).err()?;
        Some(if path.symlink_metadata().is_ok() {
            problem(path, error.root_cause())
        } else {
            problem(path, "the frame is missing")
        })
    });
    let mut problems: Vec<_> = unreadable.collect();
    problems.extend(
        frames
            .unnumbered
            .iter()
            .map(|name| problem(folder.join(name), "its name is not a frame's number, so it is never used")),
    );
    let faults = match &poses {
        Err(error) => vec![error.root_cause().to_string()],
        Ok(poses) => {
            let surplus = (frames.count > count)
                .then(|| format!("it has {count} poses, and the frames go up to {}", frames.count - 1));
            surplus.into_iter().chain(pose_faults(poses)).collect()
        }
    };
    problems.extend(faults.into_iter().map(|fault| problem(pickle.clone(), fault)));
    (poses.ok(), problems)
}

fn pose_faults(poses: &[Pose]) -> Vec<String> {
    let (finite, lost): (Vec<_>, Vec<_>) = (0..poses.len()).partition(|&frame| poses[frame].is_finite());
    let known = Vec::from_iter(finite.iter().map(|&frame| poses[frame]));
    let lost = lost.first().map(|frame| format!("the pose of frame {frame} is not finite ({} in all)", lost.len()));
    let jump =
        |at: usize| format!("the position jumps {:.2} m to frame {}", known[at - 1].distance(known[at]), finite[at]);
    let heading = health::heading_fault(&known).map(|fault| fault.to_string());
    lost.into_iter().chain(health::jumps(&known).into_iter().map(jump)).chain(heading).collect()
}

fn problem(path: PathBuf, message: impl ToString) -> Problem {
    Problem { path, message: message.to_string() }
}
