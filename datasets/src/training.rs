//! The endless, seeded sequence of observations that a run trains on.

use anyhow::Result;
use rand::RngExt;

use crate::cache::LatentCache;
use crate::draws::{self, Purpose};
use crate::pose::ActionScale;
use crate::split::Split;

/// One dataset's training split, ready to draw from.
pub struct Source {
    pub split: Split,
    pub latents: LatentCache,
    pub scale: ActionScale,
    pub goals: usize,
}

pub struct Goal {
    pub latent: Vec<f32>,
    /// Forward, left, turn and time, in the model's units.
    pub action: [f32; 4],
}

/// One observation with its goals.
pub struct Drawn {
    /// The context's latents, oldest first.
    pub context: Vec<f32>,
    pub goals: Vec<Goal>,
}

pub struct TrainingSet {
    pub sources: Vec<Source>,
    pub seed: u64,
}

impl TrainingSet {
    /// In one epoch.
    pub fn observations(&self) -> usize {
        self.sources.iter().map(|source| source.split.observations()).sum()
    }

    fn locate(&self, position: u64) -> (&Source, usize) {
        let mut index = draws::shuffled(self.seed, self.observations(), position);
        for source in &self.sources {
            match index.checked_sub(source.split.observations()) {
                Some(beyond) => index = beyond,
                None => return (source, index),
            }
        }
        unreachable!("the index is below the total")
    }

    pub fn goals_at(&self, position: u64) -> usize {
        self.locate(position).0.goals
    }

    /// The observation that a run sees after `position` others.
    pub fn draw(&self, position: u64) -> Result<Drawn> {
        let (Source { split, latents, scale, goals }, index) = self.locate(position);
        let (at, mut rng) = (split.observation(index), draws::stream(self.seed, Purpose::Observation, position));
        let mut drawn = Drawn { context: Vec::new(), goals: Vec::new() };
        for frame in split.context(at) {
            drawn.context.extend(latents.read(at.trajectory, frame)?.draw(&mut rng));
        }
        for _ in 0..*goals {
            let offset = rng.random_range(split.offsets(at));
            let (frame, motion) = split.goal(at, offset);
            let latent = latents.read(at.trajectory, frame)?.draw(&mut rng);
            drawn.goals.push(Goal { latent, action: scale.to_model(motion, offset) });
        }
        Ok(drawn)
    }
}
