//! Counting a dataset, and finding what would stop a run, without stopping at the first thing.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::Serialize;

use crate::split::{Horizon, NAMES_FILE, read_names};
use crate::trajectory::{POSES_FILE, frame_path, read_poses};
use crate::{frame, progress};

#[derive(Serialize)]
pub struct Problem {
    pub path: PathBuf,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct Census {
    pub trajectories: usize,
    /// Those that offer no observation. They are skipped, and are no problem.
    pub too_short: usize,
    pub frames: usize,
    pub observations: usize,
    pub problems: Vec<Problem>,
}

impl Census {
    pub fn merge(mut self, other: Census) -> Census {
        self.trajectories += other.trajectories;
        self.too_short += other.too_short;
        self.frames += other.frames;
        self.observations += other.observations;
        self.problems.extend(other.problems);
        self
    }

    pub fn of_split(data_folder: &Path, split_folder: &Path, horizon: &Horizon) -> Census {
        let list = split_folder.join(NAMES_FILE);
        match read_names(split_folder) {
            Ok(names) => Census::of_all(names.iter().map(|name| data_folder.join(name)).collect(), &list, horizon),
            Err(error) => Census { problems: vec![problem(list, &error)], ..Default::default() },
        }
    }

    /// Every visible folder in `data_folder` is taken for a trajectory.
    pub fn of_folder(data_folder: &Path, horizon: &Horizon) -> Result<Census> {
        let mut folders = Vec::new();
        for entry in fs::read_dir(data_folder).with_context(|| format!("cannot list {}", data_folder.display()))? {
            let entry = entry?;
            if entry.path().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
                folders.push(entry.path());
            }
        }
        folders.sort();
        ensure!(
            folders.is_empty() || folders.iter().any(|folder| folder.join(POSES_FILE).exists()),
            "no folder in {} holds a {POSES_FILE}; name the folder that holds the trajectories, or a config",
            data_folder.display()
        );
        Ok(Census::of_all(folders, data_folder, horizon))
    }

    fn of_all(folders: Vec<PathBuf>, listed_in: &Path, horizon: &Horizon) -> Census {
        let bar = progress::bar("Checking trajectories", folders.len());
        let each = folders.par_iter().map(|folder| Census::of_trajectory(folder, horizon, &bar));
        let mut census = each.reduce(Census::default, Census::merge);
        if census.observations == 0 && census.problems.is_empty() {
            let message = "no trajectory here is long enough; lower len_traj_pred or context_size";
            let message = if folders.is_empty() { "there is no trajectory here" } else { message };
            census.problems.push(Problem { path: listed_in.into(), message: message.into() });
        }
        census
    }

    fn of_trajectory(folder: &Path, horizon: &Horizon, bar: &ProgressBar) -> Census {
        let census = match read_poses(&folder.join(POSES_FILE)) {
            Err(error) => Census { problems: vec![problem(folder.join(POSES_FILE), &error)], ..Default::default() },
            Ok(poses) => {
                let (frames, observations) = (poses.len(), horizon.observations(poses.len()).len());
                let paths = (0..frames).into_par_iter().map(|frame| frame_path(folder, frame));
                let problems = paths.filter_map(|path| frame::read(&path).err().map(|error| problem(path, &error)));
                let too_short = usize::from(observations == 0);
                Census { trajectories: 0, too_short, frames, observations, problems: problems.collect() }
            }
        };
        bar.inc(1);
        Census { trajectories: 1, ..census }
    }
}

fn problem(path: PathBuf, error: &anyhow::Error) -> Problem {
    Problem { path, message: error.root_cause().to_string() }
}
