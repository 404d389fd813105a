//! From observations to the noised micro-batches of one step.

use anyhow::Result;
use nwm_datasets::draws::{self, Purpose};
use nwm_datasets::training::{Drawn, TrainingSet};
use nwm_kernels::ranks::Ranks;
use nwm_models::cdit::{BatchShape, Cdit};
use nwm_models::denoiser::{Batch, Conditions};
use nwm_models::objective::{Example, Objective};

use crate::config::Config;

/// How observations become a micro-batch.
pub struct Recipe {
    pub model: Cdit,
    /// Every micro-batch is padded to this, so that one plan serves the whole run.
    pub shape: BatchShape,
    objective: Objective,
    seed: u64,
}

impl Recipe {
    pub fn new(config: &Config, model: Cdit, shape: BatchShape) -> Self {
        Self { model, shape, objective: config.objective, seed: config.seed }
    }

    /// `position` is that of the first observation in the run; `weight` is each sample's share of the loss.
    pub fn batch(&self, observations: Vec<Drawn>, position: u64, weight: f32) -> Batch {
        let (mut conditions, mut examples) = (Conditions::default(), Vec::new());
        let context_len = self.shape.observations * self.model.context * self.model.latent_len();
        conditions.contexts.reserve(context_len);
        for (observation, Drawn { context, goals, has_actions }) in observations.into_iter().enumerate() {
            let mut rng = draws::stream(self.seed, Purpose::Noise, position + observation as u64);
            context.iter().for_each(|latent| conditions.contexts.extend(latent));
            conditions.without_actions.extend((!has_actions).then_some(observation));
            for goal in goals {
                let (noisiness, noise) = (self.objective.draw(&mut rng), draws::normal(&mut rng, goal.latent.len()));
                conditions.samples.push((observation, goal.action));
                examples.push(Example::new(goal.latent, noise, noisiness, weight));
            }
        }
        conditions.contexts.resize(context_len, 0.0);
        conditions.samples.resize(self.shape.samples, Default::default());
        examples.resize_with(self.shape.samples, || Example::padding(self.model.latent_len()));
        Batch::for_training(&self.model, &conditions, &examples)
    }
}

pub struct Batches {
    pub set: TrainingSet,
    pub recipe: Recipe,
    /// Observations in a step, over all ranks.
    pub size: usize,
}

pub struct StepBatch {
    pub parts: Vec<Batch>,
    /// Of all ranks, without padding.
    pub samples: usize,
}

impl Batches {
    /// This rank's part of the step that starts after `position` observations.
    pub fn at(&self, position: u64, ranks: &Ranks) -> Result<StepBatch> {
        let samples = (position..).take(self.size).map(|position| self.set.goals_at(position)).sum();
        let [first, end] = [0, 1].map(|next| position + ((ranks.rank() + next) * self.size / ranks.count()) as u64);
        let part = |start: u64| {
            let observations =
                (start..end).take(self.recipe.shape.observations).map(|position| self.set.draw(position));
            Ok(self.recipe.batch(observations.collect::<Result<_>>()?, start, 1.0 / samples as f32))
        };
        // A rank with no observation makes a pass of padding, since the others count on its gradients.
        let starts = (first..end.max(first + 1)).step_by(self.recipe.shape.observations);
        Ok(StepBatch { parts: starts.map(part).collect::<Result<_>>()?, samples })
    }
}
