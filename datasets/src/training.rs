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
    /// How often an epoch visits each observation.
    pub weight: f64,
    /// Without poses, a goal has only its time.
    pub has_poses: bool,
}

impl Source {
    /// In one epoch.
    pub fn visits(&self) -> usize {
        ((self.weight * self.split.observations() as f64).round() as usize).max(1)
    }
}

pub struct Goal {
    pub latent: Vec<f32>,
    /// Forward, left, turn and time, in the model's units.
    pub action: [f32; 4],
}

/// One observation with its goals.
pub struct Drawn {
    /// The context's latents, oldest first.
    pub context: Vec<Vec<f32>>,
    pub goals: Vec<Goal>,
    pub has_actions: bool,
}

pub struct TrainingSet {
    pub sources: Vec<Source>,
    pub seed: u64,
}

impl TrainingSet {
    /// In one epoch.
    pub fn observations(&self) -> usize {
        self.sources.iter().map(Source::visits).sum()
    }

    fn locate(&self, position: u64) -> (&Source, usize) {
        let total = self.observations();
        let (mut index, epoch) = (draws::shuffled(self.seed, total, position), position / total as u64);
        for source in &self.sources {
            let (visits, observations) = (source.visits(), source.split.observations());
            match index.checked_sub(visits) {
                Some(beyond) => index = beyond,
                None if visits == observations => return (source, index),
                // Its visits pass through its observations at their own pace, so that all are seen equally often.
                None => {
                    return (source, draws::shuffled(!self.seed, observations, epoch * visits as u64 + index as u64));
                }
            }
        }
        unreachable!("the index is below the total")
    }

    pub fn goals_at(&self, position: u64) -> usize {
        self.locate(position).0.goals
    }

    /// The observation that a run sees after `position` others.
    pub fn draw(&self, position: u64) -> Result<Drawn> {
        let (Source { split, latents, scale, goals, has_poses, .. }, index) = self.locate(position);
        let (at, mut rng) = (split.observation(index), draws::stream(self.seed, Purpose::Observation, position));
        let past = latents.read(at.trajectory, *split.context(at).start()..at.frame + 1)?;
        let context = past.into_iter().map(|frame| frame.draw(&mut rng)).collect();
        let mut drawn = Drawn { context, goals: Vec::new(), has_actions: *has_poses };
        for _ in 0..*goals {
            let offset = rng.random_range(split.offsets(at));
            let (frame, motion) = split.goal(at, offset);
            let latent = latents.read(at.trajectory, frame..frame + 1)?.remove(0).draw(&mut rng);
            drawn.goals.push(Goal { latent, action: scale.to_model(motion, offset) });
        }
        Ok(drawn)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::cache::LatentFormat;
    use crate::split::{FRAMES, Horizon, TRAIN};
    use crate::synth::World;

    #[test]
    fn a_weight_is_how_often_an_epoch_visits_each_observation() {
        let folder = tempfile::tempdir().unwrap();
        let world = folder.path().join("world");
        World { trajectories: 3, frames: 10, width: 4, seed: 0 }.write(&world).unwrap();
        let source = |(weight, goals)| {
            let horizon = Horizon { context: 1, ahead: 0, offsets: 0..=0 };
            let split = Split::open(&world.join(FRAMES), &world.join(TRAIN), horizon, true).unwrap();
            let format = LatentFormat { identity: String::new(), image_size: 1, latent_len: 1, has_variance: false };
            let (latents, scale) = (
                LatentCache::open(&world, &format, &split).unwrap(),
                ActionScale { spacing: 1.0, stats: Default::default() },
            );
            Source { split, latents, scale, goals, weight, has_poses: true }
        };
        let set = TrainingSet { sources: [(0.25, 1), (1.0, 4), (2.5, 10)].map(source).into(), seed: 3 };
        let mut visits = HashMap::<_, usize>::new();
        for (source, index) in (0..4 * set.observations() as u64).map(|position| set.locate(position)) {
            *visits.entry((source.goals, index)).or_default() += 1;
        }
        assert!(visits.len() == 60 && visits.iter().all(|((expected, _), count)| count == expected), "{visits:?}");
    }
}
