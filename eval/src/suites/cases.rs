//! Drawing the predictions that the quick suite asks for.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use image::RgbImage;
use nwm_datasets::draws::{self, Purpose, Stream};
use nwm_datasets::frame;
use nwm_datasets::pose::ActionScale;
use nwm_datasets::split::{Observation, Split};
use nwm_models::denoiser::Move;
use rand::RngExt;
use rayon::prelude::*;

use super::sample::Label;

const CASES_ROLLED_OUT: usize = 3;
const ROLLOUT_STEPS: usize = 8;

/// One dataset's held-out split.
pub struct TestSet {
    pub name: String,
    pub split: Split,
    pub scale: ActionScale,
}

/// Frames are indices into [`Cases::frames`].
pub struct Case {
    pub label: Label,
    pub context: Vec<usize>,
    pub truth: usize,
    /// The true move, and that of another observation.
    pub moves: [Move; 2],
    /// For the first cases, the frames that follow the context and the move to each from the one before.
    pub sequel: Vec<(usize, Move)>,
}

pub struct Cases {
    pub cases: Vec<Case>,
    /// Each frame that any case uses, once.
    pub frames: Vec<RgbImage>,
}

impl Cases {
    /// The datasets take turns. Asking for more cases leaves the first ones as they are.
    pub fn draw(sets: &[TestSet], count: usize, seed: u64, image_size: usize) -> Result<Self> {
        let (mut paths, mut known) = (Vec::new(), HashMap::new());
        let mut case = |index: usize| {
            let (set, mut rng) =
                (&sets[index % sets.len()], draws::stream(seed, Purpose::EvaluationCase, index as u64));
            let split = &set.split;
            let at = split.observation(draws::shuffled(seed, split.observations(), (index / sets.len()) as u64));
            let elsewhere = split.observation(rng.random_range(0..split.observations()));
            let [(offset, goal, right), (_, _, wrong)] = [at, elsewhere].map(|at| set.draw_goal(at, &mut rng));
            let trajectory = &split.trajectories[at.trajectory];
            let mut intern = |frame| {
                *known.entry(trajectory.frame_path(frame)).or_insert_with_key(|path: &PathBuf| {
                    paths.push(path.clone());
                    paths.len() - 1
                })
            };
            let (dataset, name) = (set.name.clone(), trajectory.name.clone());
            let label =
                Label { dataset, id: index, trajectory: name, frame: at.frame, offset, series: None, seconds: None };
            let stride = (*split.horizon.offsets.start()).max(1);
            let starts = (at.frame..trajectory.poses.len().saturating_sub(stride as usize)).step_by(stride as usize);
            let wanted = index < CASES_ROLLED_OUT && split.horizon.offsets.contains(&stride);
            let steps = starts
                .take(if wanted { ROLLOUT_STEPS } else { 0 })
                .map(|frame| split.goal(Observation { frame, ..at }, stride));
            let sequel = steps.map(|(frame, motion)| (intern(frame), set.scale.to_model(motion, stride))).collect();
            Case {
                sequel,
                label,
                truth: intern(goal),
                context: split.context(at).map(intern).collect(),
                moves: [right, wrong],
            }
        };
        let cases = (0..count).map(&mut case).collect();
        let frames: Result<_> = paths.par_iter().map(|path| frame::prepare(path, image_size)).collect();
        Ok(Self {
            cases,
            frames: frames.context("a test frame is unusable (restore it, or take its trajectory out of the split)")?,
        })
    }
}

impl TestSet {
    /// An offset, its frame and its move. Zero is avoided: there the last frame is the answer, with no error at all.
    fn draw_goal(&self, at: Observation, rng: &mut Stream) -> (i64, usize, Move) {
        let offsets = self.split.offsets(at);
        let mut draws = std::iter::repeat_with(|| rng.random_range(offsets.clone()));
        let offset = draws.find(|&offset| offset != 0 || offsets == (0..=0)).expect("the draws are endless");
        let (frame, motion) = self.split.goal(at, offset);
        (offset, frame, self.scale.to_model(motion, offset))
    }
}
