//! The list of moments that an evaluation suite starts from, in the form of upstream's `time.pkl` and its like.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nwm_pickle::Pickle;
use rayon::prelude::*;

use crate::draws;
use crate::split::read_names;
use crate::trajectory::Trajectory;

pub struct Entry {
    /// In [`Index::trajectories`].
    pub trajectory: usize,
    pub frame: usize,
    /// The nearest and farthest goals, in frames.
    pub offsets: [i64; 2],
}

pub struct Index {
    pub trajectories: Vec<Trajectory>,
    pub entries: Vec<Entry>,
}

/// What to draw an index of.
pub struct Wanted {
    pub context: usize,
    pub offsets: [i64; 2],
    /// Frames between the moments of a trajectory that may be drawn.
    pub stride: usize,
    pub count: usize,
    pub seed: u64,
}

/// The trajectories that a split names.
pub fn trajectories(data_folder: &Path, split_folder: &Path) -> Result<Vec<Trajectory>> {
    Trajectory::open_all(data_folder, &read_names(split_folder)?, true)
}

impl Index {
    /// Each entry must have `context` frames up to its own, and its goals within its trajectory.
    pub fn read(path: &Path, data_folder: &Path, context: usize) -> Result<Index> {
        let read = || {
            let records = Pickle::parse(&nwm_pickle::read_file(path)?)?.records(3).filter(|all| !all.is_empty());
            let records = records.context("it is not a list of (trajectory, frame, min offset, max offset)")?;
            let names = Vec::from_iter(BTreeSet::from_iter(records.iter().map(|record| record.0.clone())));
            let places: HashMap<_, _> = names.iter().zip(0..).collect();
            let trajectories = Trajectory::open_all(data_folder, &names, true)?;
            let entry = |(id, (name, numbers)): (usize, &(String, Vec<i64>))| {
                let (trajectory, frame, offsets) = (places[name], numbers[0], [numbers[1], numbers[2]]);
                let (last, frames) = (frame.saturating_add(offsets[1].max(0)), trajectories[trajectory].poses.len());
                ensure!(
                    last < frames as i64,
                    "entry {id} reaches frame {last}, past the end of {name}, which has {frames}"
                );
                ensure!(
                    frame >= context as i64 - 1,
                    "entry {id} is frame {frame} of {name}, and the model needs {context} frames of context"
                );
                Ok(Entry { trajectory, frame: frame as usize, offsets })
            };
            let entries = records.iter().enumerate().map(entry).collect::<Result<_>>()?;
            anyhow::Ok(Index { trajectories, entries })
        };
        read().with_context(|| format!("cannot use the index {} (without it, one is drawn)", path.display()))
    }

    /// No moment is drawn twice, so it may hold fewer than wanted.
    pub fn draw(trajectories: Vec<Trajectory>, Wanted { context, offsets, stride, count, seed }: Wanted) -> Index {
        let moments = trajectories.par_iter().enumerate().flat_map_iter(|(trajectory, it)| {
            let frames = context - 1..it.poses.len().saturating_sub(offsets[1] as usize);
            frames.step_by(stride).map(move |frame| (trajectory, frame))
        });
        let moments: Vec<_> = moments.collect();
        let drawn = (0..count.min(moments.len())).map(|at| moments[draws::shuffled(seed, moments.len(), at as u64)]);
        Index { entries: drawn.map(|(trajectory, frame)| Entry { trajectory, frame, offsets }).collect(), trajectories }
    }

    pub fn to_pickle(&self) -> Vec<u8> {
        nwm_pickle::write::records(self.entries.iter().map(|&Entry { trajectory, frame, offsets: [min, max] }| {
            (self.trajectories[trajectory].name.clone(), vec![frame as i64, min, max])
        }))
    }
}
