//! The settings of a search.

use anyhow::{Result, ensure};
use nwm_models::objective::Objective;
use nwm_models::sampler::{Method, Sampler};
use serde::{Deserialize, Serialize};

use super::Constraint;
use crate::dreamer::Conventions;
use crate::metrics::Metric;

pub const MAX_FRAMES: usize = 1024;
pub const MAX_POPULATION: usize = 10_000;
/// Candidates, iterations, repeats and frames, multiplied.
const MAX_WORK: usize = 10_000_000;

/// How far an imagined frame is from the goal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "expected latent, perceptual, psnr, ssim, lpips or dreamsim")]
pub enum Cost {
    /// The mean squared difference of their latents, which needs no decoding.
    Latent,
    #[serde(untagged)]
    Metric(Metric),
}

impl Cost {
    pub fn metric(self) -> Option<Metric> {
        match self {
            Cost::Latent => None,
            Cost::Metric(metric) => Some(metric),
        }
    }
}

/// Whatever is left open takes its default, which `docs/planning.md` gives.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    /// The length of a path.
    pub frames: Option<usize>,
    /// The most frames in one imagined move.
    pub stride: Option<usize>,
    /// Candidates in each iteration.
    pub population: Option<usize>,
    /// The best of them, which the next iteration is drawn around.
    pub elites: Option<usize>,
    pub iterations: Option<usize>,
    /// Times that each candidate is imagined.
    pub repeats: Option<usize>,
    pub cost: Option<Cost>,
    pub constraints: Vec<Constraint>,
    /// For the candidates.
    pub sampler: Option<Method>,
    pub sampler_steps: Option<usize>,
}

/// A [`Search`] with nothing left open but the stride, which depends on the robot.
#[derive(Clone, Serialize)]
pub struct Settled {
    pub frames: usize,
    pub stride: Option<usize>,
    pub population: usize,
    pub elites: usize,
    pub iterations: usize,
    pub repeats: usize,
    pub cost: Cost,
    pub constraints: Vec<Constraint>,
    #[serde(skip)]
    pub sampler: Sampler,
    #[serde(skip)]
    pub picture_sampler: Sampler,
}

impl Search {
    /// Whether nothing but the sampler is set.
    pub fn is_open(&self) -> bool {
        *self == Search { sampler: self.sampler, sampler_steps: self.sampler_steps, ..Default::default() }
    }

    /// `picture_sampler` draws the best path's frames, and under the paper's conventions the candidates' too.
    pub fn settle(&self, conventions: Conventions, objective: Objective, picture_sampler: Sampler) -> Result<Settled> {
        let paper = conventions == Conventions::Paper;
        let count = |name: &str, given: Option<usize>, defaults: [usize; 2], most: usize| {
            let count = given.unwrap_or(defaults[usize::from(paper)].min(most));
            ensure!((1..=most).contains(&count), "{name} must be from 1 to {most}, not {count}");
            Ok(count)
        };
        ensure!(
            !paper || (self.constraints.is_empty() && self.stride.unwrap_or(1) == 1),
            "the paper's planning has no constraints and a stride of 1; leave those out, or --protocol paper"
        );
        let population = count("population", self.population, [64, 120], MAX_POPULATION)?;
        let settled = Settled {
            frames: count("horizon", self.frames, [8, 8], MAX_FRAMES)?,
            stride: (paper || self.stride.is_some())
                .then(|| count("stride", self.stride, [1, 1], MAX_FRAMES))
                .transpose()?,
            population,
            elites: count("elites", self.elites, [population.div_ceil(8), 5], population)?,
            iterations: count("iterations", self.iterations, [3, 1], 100)?,
            repeats: count("repeats", self.repeats, [1, 3], 100)?,
            cost: self.cost.unwrap_or(if paper { Cost::Metric(Metric::Lpips) } else { Cost::Latent }),
            constraints: self.constraints.clone(),
            sampler: if paper { picture_sampler } else { Sampler::rough(objective, self.sampler, self.sampler_steps)? },
            picture_sampler,
        };
        let work = population * settled.iterations * settled.repeats * settled.frames;
        ensure!(work <= MAX_WORK, "population × iterations × repeats × horizon is {work}, and the limit is {MAX_WORK}");
        Ok(settled)
    }
}
