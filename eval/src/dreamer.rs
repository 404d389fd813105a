//! Imagining where moves lead, one after another.

use std::path::Path;

use anyhow::{Result, ensure};
use image::RgbImage;
use nwm_datasets::cache::Posterior;
use nwm_datasets::draws::{self, Stream};
use nwm_datasets::frame;
use nwm_models::denoiser::{Conditions, Denoiser, Move};
use nwm_models::sampler::Sampler;
use serde::{Deserialize, Serialize};

use crate::tokenizer::Tokenizer;

/// Enough to keep a device busy, and few enough that the largest model's activations stay small.
const TOKENS_AT_ONCE: usize = 8192;

/// Whether to do as the paper's code does, faults and all. `docs/evaluation.md` lists the differences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Conventions {
    #[default]
    Default,
    Paper,
}

impl Conventions {
    /// A frame as the model sees it.
    pub fn read_frame(self, path: &Path, size: usize) -> Result<RgbImage> {
        match self {
            Conventions::Default => frame::prepare(path, size),
            Conventions::Paper => Ok(frame::square(&frame::pillarbox(frame::read(path)?), size)),
        }
    }

    /// From pixels in [−1, 1].
    pub fn pictures(self, pixels: &[f32], size: usize) -> Vec<RgbImage> {
        frame::quantized(pixels, size, if self == Conventions::Paper { f32::trunc } else { f32::round })
    }

    /// A true frame as it is scored. The paper's go through float32 and are truncated too, which darkens some bytes.
    pub fn truth(self, mut image: RgbImage) -> RgbImage {
        if self == Conventions::Paper {
            image.iter_mut().for_each(|byte| *byte = (((f32::from(*byte) / 255.0 - 0.5) * 2.0 + 1.0) * 127.5) as u8);
        }
        image
    }
}

pub type Latent = Vec<f32>;

pub struct Dream<'a> {
    /// Oldest first.
    pub context: &'a [Posterior],
    pub moves: Vec<Move>,
    /// Its own, so that it does not matter what it is dreamt with.
    pub noise: Stream,
}

pub struct Dreamer<'a> {
    pub denoiser: &'a mut Denoiser,
    pub tokenizer: &'a mut Tokenizer,
    pub conventions: Conventions,
    /// Once this holds, the next model call fails.
    pub cancelled: &'a dyn Fn() -> bool,
}

/// A dream under way.
struct Sleeper<'a> {
    dream: Dream<'a>,
    context: Vec<Posterior>,
    seen: Vec<Latent>,
}

impl Dreamer<'_> {
    /// What each dream sees after each of its moves.
    pub fn roll(&mut self, sampler: Sampler, dreams: Vec<Dream>) -> Result<Vec<Vec<Latent>>> {
        let asleep = |dream| {
            let Dream { context, .. } = dream;
            Sleeper { context: context.into(), dream, seen: Vec::new() }
        };
        let mut sleepers = Vec::from_iter(dreams.into_iter().map(asleep));
        for group in sleepers.chunks_mut(self.samples_at_once()) {
            while let unfinished @ [_, ..] =
                &mut Vec::from_iter(group.iter_mut().filter(|it| it.next_move().is_some()))[..]
            {
                self.advance(sampler, unfinished)?;
            }
        }
        Ok(sleepers.into_iter().map(|sleeper| sleeper.seen).collect())
    }

    pub fn samples_at_once(&self) -> usize {
        (TOKENS_AT_ONCE / self.denoiser.model.tokens()).clamp(1, 256)
    }

    fn advance(&mut self, sampler: Sampler, sleepers: &mut [&mut Sleeper]) -> Result<()> {
        let (mut conditions, len) = (Conditions::default(), self.denoiser.model.latent_len());
        for (observation, sleeper) in sleepers.iter_mut().enumerate() {
            conditions.samples.extend(sleeper.next_move().map(|next| (observation, next)));
            for frame in &sleeper.context {
                match self.conventions {
                    Conventions::Default => conditions.contexts.extend(&frame.mean),
                    Conventions::Paper => conditions.contexts.extend(frame.clone().draw(&mut sleeper.dream.noise)),
                }
            }
        }
        let noise = || sleepers.iter_mut().flat_map(|sleeper| draws::normal(&mut sleeper.dream.noise, len)).collect();
        let latents = self.denoiser.sample(sampler, &conditions, noise, self.cancelled)?;
        ensure!(
            latents.iter().all(|value| value.is_finite()),
            "the model's predictions are not finite; it has diverged, so use an earlier checkpoint"
        );
        for (sleeper, latent) in sleepers.iter_mut().zip(latents.chunks_exact(len)) {
            sleeper.seen.push(latent.into());
            if sleeper.next_move().is_some() {
                sleeper.context.remove(0);
                sleeper.context.push(self.remember(latent)?);
            }
        }
        Ok(())
    }

    fn remember(&mut self, latent: &[f32]) -> Result<Posterior> {
        if self.conventions == Conventions::Default {
            return Ok(Posterior { mean: latent.into(), log_variance: Vec::new() });
        }
        let pixels = self.tokenizer.decode_pixels(latent)?.into_iter().map(|value| value.clamp(-1.0, 1.0));
        Ok(self.tokenizer.encode_pixels(pixels.collect())?.remove(0))
    }

    pub fn pictures(&mut self, latents: &[Latent]) -> Result<Vec<RgbImage>> {
        Ok(self.conventions.pictures(&self.tokenizer.decode_pixels(&latents.concat())?, self.tokenizer.image_size))
    }
}

impl Sleeper<'_> {
    fn next_move(&self) -> Option<Move> {
        self.dream.moves.get(self.seen.len()).copied()
    }
}
