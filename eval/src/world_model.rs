//! A trained model, ready to be asked about a robot's own pictures.

use anyhow::{Context as _, Result, ensure};
use image::RgbImage;
use nwm_datasets::cache::Posterior;
use nwm_datasets::draws::{self, Purpose};
use nwm_datasets::frame;
use nwm_datasets::pose::Pose;
use nwm_kernels::Engine;
use nwm_models::denoiser::Denoiser;
use nwm_models::objective::Objective;
use nwm_models::sampler::Sampler;

use crate::dreamer::{Conventions, Dream, Dreamer};
use crate::metrics::WeightFiles;
use crate::planning::{Plan, Planner, Question, Search};
use crate::robot::{Action, Robot};
use crate::tokenizer::Tokenizer;

/// What a robot has just seen, or imagined.
#[derive(Clone)]
pub struct Context {
    frames: Vec<Posterior>,
    /// The newest frame, at the model's size.
    pub present: RgbImage,
}

impl Context {
    pub fn to_bytes(&self) -> Vec<u8> {
        let latents = self.frames.iter().flat_map(|frame| &frame.mean).flat_map(|value| value.to_le_bytes());
        latents.chain(self.present.iter().copied()).collect()
    }
}

/// Where some actions lead.
pub struct Prediction {
    /// One after each action.
    pub frames: Vec<RgbImage>,
    /// What each action took.
    pub seconds: Vec<f64>,
    /// To go on from the last frame.
    pub context: Context,
}

/// Predicts, plans and ranks. The same `seed` gives the same answer.
pub struct WorldModel {
    pub denoiser: Denoiser,
    pub tokenizer: Tokenizer,
    pub objective: Objective,
    pub sampler: Sampler,
    pub robot: Robot,
    pub engine: Engine,
    pub weight_files: WeightFiles,
}

impl WorldModel {
    /// `images` are consecutive frames of any size, oldest first. Only as many of the newest as the model sees count.
    pub fn observe(&mut self, images: &[RgbImage]) -> Result<Context> {
        let (needed, given) = (self.denoiser.model.context, images.len());
        ensure!(given >= needed, "the model needs {needed} context images, oldest first, and was given {given}");
        self.observe_prepared(
            &images[given - needed..].iter().map(|image| self.square(image)).collect::<Result<Vec<_>>>()?,
        )
    }

    /// As [`WorldModel::observe`], for just the frames that the model sees, already at its size.
    pub fn observe_prepared(&mut self, frames: &[RgbImage]) -> Result<Context> {
        let size = self.tokenizer.image_size as u32;
        let fits =
            frames.len() == self.denoiser.model.context && frames.iter().all(|it| it.dimensions() == (size, size));
        ensure!(fits, "the model needs {} frames of {size} × {size}", self.denoiser.model.context);
        Ok(Context { frames: self.tokenizer.encode(frames)?, present: frames[frames.len() - 1].clone() })
    }

    /// The inverse of [`Context::to_bytes`].
    pub fn context_from_bytes(&self, bytes: &[u8]) -> Result<Context> {
        let (model, size) = (self.denoiser.model, self.tokenizer.image_size);
        let (frame_bytes, foreign) = (4 * model.latent_len(), "the state is not one of this model's");
        ensure!(bytes.len() == model.context * frame_bytes + 3 * size * size, foreign);
        let (latents, pixels) = bytes.split_at(model.context * frame_bytes);
        let floats = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        let frames = Vec::from_iter(
            latents.chunks(frame_bytes).map(|it| Posterior { mean: floats(it), log_variance: Vec::new() }),
        );
        ensure!(frames.iter().flat_map(|frame| &frame.mean).all(|value| value.is_finite()), foreign);
        Ok(Context { frames, present: RgbImage::from_raw(size as u32, size as u32, pixels.into()).context(foreign)? })
    }

    fn square(&self, image: &RgbImage) -> Result<RgbImage> {
        ensure!(!image.is_empty(), "an image has no pixels");
        Ok(frame::square(image, self.tokenizer.image_size))
    }

    /// Each action starts where the one before ends. The rollout stays in latent space.
    pub fn predict(&mut self, context: &Context, actions: &[Action], seed: u64) -> Result<Prediction> {
        let translate = |(&action, number)| self.robot.translate(action).with_context(|| format!("action {number}"));
        let (moves, seconds) = actions.iter().zip(1..).map(translate).collect::<Result<_>>()?;
        let dream = Dream { context: &context.frames, moves, noise: draws::stream(seed, Purpose::EvaluationNoise, 0) };
        let mut dreamer = dreamer(&mut self.denoiser, &mut self.tokenizer);
        let latents = dreamer.roll(self.sampler, vec![dream])?.remove(0);
        let frames = dreamer.pictures(&latents)?;
        let imagined = latents.into_iter().map(|mean| Posterior { mean, log_variance: Vec::new() });
        let newest = context.frames.iter().cloned().chain(imagined).skip(frames.len()).collect();
        let context = Context { frames: newest, present: frames.last().unwrap_or(&context.present).clone() };
        Ok(Prediction { frames, seconds, context })
    }

    /// Searches for the path that ends where the view is most like `goal`.
    pub fn plan(&mut self, context: &Context, goal: &RgbImage, search: &Search, seed: u64) -> Result<Plan> {
        self.ask(context, goal, search, seed, |planner, dreamer, question| planner.plan(dreamer, question))
    }

    /// Scores paths that something else proposes. Each has a pose for every frame, as seen from the start.
    pub fn rank(
        &mut self,
        context: &Context,
        goal: &RgbImage,
        paths: &[Vec<Pose>],
        search: &Search,
        seed: u64,
    ) -> Result<Plan> {
        self.ask(context, goal, search, seed, |planner, dreamer, question| planner.rank(dreamer, question, paths))
    }

    fn ask(
        &mut self,
        context: &Context,
        goal: &RgbImage,
        search: &Search,
        seed: u64,
        answer: impl FnOnce(&mut Planner, &mut Dreamer, &Question) -> Result<Plan>,
    ) -> Result<Plan> {
        let settled = search.settle(Conventions::Default, self.objective, self.sampler)?;
        let mut planner = Planner::new(settled, self.tokenizer.image_size, &self.weight_files, self.engine)?;
        let (goal, robot) = (&self.square(goal)?, &self.robot);
        let question = Question { robot, context: &context.frames, present: &context.present, goal, seed, number: 0 };
        answer(&mut planner, &mut dreamer(&mut self.denoiser, &mut self.tokenizer), &question)
    }
}

fn dreamer<'a>(denoiser: &'a mut Denoiser, tokenizer: &'a mut Tokenizer) -> Dreamer<'a> {
    Dreamer { denoiser, tokenizer, conventions: Conventions::Default, cancelled: &|| false }
}
