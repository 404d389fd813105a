//! Runs a parity case: weights, inputs and the values that PyTorch computed from them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nwm_kernels::checks::{relative_error, worst_error};
use nwm_kernels::{Buffer, Engine, Precision, Update, Weights};
use nwm_models::cdit::{Architecture, Cdit};
use nwm_models::denoiser::{Batch, Conditions, Denoiser};
use nwm_models::objective::{Example, LEVELS, Noisiness, Objective};
use nwm_models::sampler::{Method, Sampler};
use nwm_models::tensor_file::TensorFile;
use serde::Deserialize;

/// Relative errors, by what was compared.
pub type Errors = BTreeMap<&'static str, f64>;

/// Says which comparisons are out of tolerance, if any is.
pub fn fault(errors: &Errors, precision: Precision) -> Option<String> {
    let tolerance = |name: &str| match (name, precision) {
        ("grad" | "losses" | "ema_forward" | "network", Precision::F32) => 2e-3,
        (_, Precision::F32) => 1e-4,
        ("grad", Precision::Bf16) => 4e-2,
        ("losses" | "ema_forward" | "network", Precision::Bf16) => 5e-2,
        (_, Precision::Bf16) => 2e-2,
    };
    let failed = errors.iter().filter(|&(name, &error)| error.is_nan() || error > tolerance(name));
    failed.map(|(name, error)| format!("{name} is off by {error:.1e}")).reduce(|all, next| format!("{all}, {next}"))
}

/// The worst tensor's error in float32, and that of all together in bf16.
pub fn gradient_error(found: &Weights, expected: &Weights, precision: Precision) -> f64 {
    match precision {
        Precision::F32 => worst_error(found, expected),
        Precision::Bf16 => relative_error(found.flat(), expected.flat()),
    }
}

#[derive(Deserialize)]
struct Settings {
    depth: usize,
    width: usize,
    heads: usize,
    patch: usize,
    context: usize,
    side: usize,
    channels: usize,
    lr: f64,
    grad_clip: f64,
    ema_decay: f64,
    steps: usize,
    sampler_steps: usize,
}

pub struct Case {
    file: TensorFile,
    settings: Settings,
    model: Cdit,
    conditions: Conditions,
    samples: usize,
}

impl Case {
    pub fn open(path: &Path) -> Result<Case> {
        let file = TensorFile::open(path)?;
        Case::from_file(file).with_context(|| format!("{} is not a parity case", path.display()))
    }

    fn from_file(file: TensorFile) -> Result<Case> {
        let settings: Settings = serde_json::from_str(file.metadata("case").context("its metadata has no `case`")?)?;
        let Settings { depth, width, heads, patch, context, side, channels, .. } = settings;
        let sized = [depth, width / 3, patch, context, side, channels, settings.steps]
            .iter()
            .all(|size| (1..=8192).contains(size));
        ensure!(sized && width.is_multiple_of(heads) && side.is_multiple_of(patch), "its sizes are impossible");
        let model = Cdit { architecture: Architecture { depth, width, heads, patch }, context, side, channels };
        let count = |tensor| file.shape(tensor)?.first().copied().filter(|&count| count > 0).context("it is empty");
        let (samples, observations) = (count("input.clean")?, count("input.context")?);
        let mut case = Case { file, settings, model, conditions: Conditions::default(), samples };

        case.conditions.contexts = case.latents("input.context", &[observations, context], 1)?;
        let (actions, times) = (case.file.read("input.action", &[samples, 3])?, case.scalars("input.rel_t")?);
        for ((action, time), observation) in actions.chunks_exact(3).zip(times).zip(case.scalars("input.observation")?)
        {
            ensure!((observation as usize) < observations, "a sample has no context");
            case.conditions.samples.push((observation as usize, [action[0], action[1], action[2], time]));
        }
        Ok(case)
    }

    fn scalars(&self, tensor: &str) -> Result<Vec<f32>> {
        self.file.read(tensor, &[self.samples])
    }

    /// `[leading.., halves·channels, side, side]`, with the channels of each half moved last.
    fn latents(&self, tensor: &str, leading: &[usize], halves: usize) -> Result<Vec<f32>> {
        let Cdit { side, channels, .. } = self.model;
        let planar = self.file.read(tensor, &[leading, &[halves * channels, side, side]].concat())?;
        let latents = planar.chunks_exact(self.model.latent_len());
        Ok(latents
            .flat_map(|it| (0..it.len()).map(move |at| it[at % channels * side * side + at / channels]))
            .collect())
    }

    fn per_sample(&self, tensor: &str) -> Result<Vec<f32>> {
        self.latents(tensor, &[self.samples], 1)
    }

    fn batch(&self, noisiness: impl Iterator<Item = Noisiness>) -> Result<Batch> {
        let (clean, noise, len) =
            (self.per_sample("input.clean")?, self.per_sample("input.noise")?, self.model.latent_len());
        let examples = clean.chunks_exact(len).zip(noise.chunks_exact(len)).zip(noisiness);
        let weight = 1.0 / self.samples as f32;
        let examples =
            examples.map(|((clean, noise), noisiness)| Example::new(clean.into(), noise.into(), noisiness, weight));
        Ok(Batch::for_training(&self.model, &self.conditions, &Vec::from_iter(examples)))
    }

    fn forward_error(&self, denoiser: &mut Denoiser, expected: &str) -> Result<f64> {
        let found =
            denoiser.estimate(&self.conditions, &self.per_sample("input.noise")?, &self.scalars("input.level")?)?;
        let [values, logits] =
            [&found.value, &found.variance_logit].map(|half| half.chunks_exact(self.model.latent_len()));
        let found: Vec<f32> = values.zip(logits).flat_map(|(value, logit)| [value, logit].concat()).collect();
        Ok(relative_error(&found, &self.latents(expected, &[self.samples], 2)?))
    }

    fn sampler_error(
        &self,
        denoiser: &mut Denoiser,
        objective: Objective,
        method: Method,
        expected: &str,
    ) -> Result<f64> {
        let steps = self.settings.sampler_steps;
        let noises =
            [self.per_sample("input.noise")?, self.latents("input.step_noise", &[steps, self.samples], 1)?].concat();
        let mut noises = noises.chunks_exact(self.samples * self.model.latent_len());
        let sampler = Sampler::new(objective, Some(method), Some(steps))?;
        let found =
            denoiser.sample(sampler, &self.conditions, || noises.next().unwrap_or_default().into(), || false)?;
        Ok(relative_error(&found, &self.per_sample(expected)?))
    }

    pub fn run(&self, engine: Engine) -> Result<Errors> {
        let denoiser = &mut Denoiser::new(self.model, engine, self.file.weights(&self.model.layout(), "weight.")?)?;
        let levels = self.scalars("input.level")?.into_iter().map(|level| (level as usize).min(LEVELS - 1));
        let batch = self.batch(levels.map(Noisiness::Level))?;
        let (mse, vb) = denoiser.losses(&batch)?;
        let (flow_mse, _) =
            denoiser.losses(&self.batch(self.scalars("input.time")?.into_iter().map(Noisiness::Time))?)?;
        let mut errors = Errors::from([
            ("forward", self.forward_error(denoiser, "expect.forward")?),
            ("mse", relative_error(&mse, &self.scalars("expect.mse")?)),
            ("vb", relative_error(&vb, &self.scalars("expect.vb")?)),
            ("flow_mse", relative_error(&flow_mse, &self.scalars("expect.flow_mse")?)),
            ("ddpm", self.sampler_error(denoiser, Objective::Epsilon, Method::Ddpm, "expect.ddpm")?),
            ("ddim", self.sampler_error(denoiser, Objective::Epsilon, Method::Ddim, "expect.ddim")?),
            ("euler", self.sampler_error(denoiser, Objective::Flow, Method::Euler, "expect.euler")?),
        ]);
        if self.file.contains("expect.dpm") {
            errors.insert("dpm", self.sampler_error(denoiser, Objective::Epsilon, Method::Dpm, "expect.dpm")?);
        }

        let Settings { lr: rate, grad_clip, ema_decay, steps, .. } = self.settings;
        for step in 1..=steps as u64 {
            denoiser.accumulate(&batch, true)?;
            if step == 1 {
                let (found, expected) =
                    (denoiser.network.read(Buffer::Gradients)?, self.file.weights(&self.model.layout(), "grad.")?);
                errors.insert("grad", gradient_error(&found, &expected, engine.precision()));
            }
            let (betas, clip) = ([0.9, 0.999], Some(grad_clip));
            denoiser.network.update(&Update {
                step,
                rate,
                betas,
                epsilon: 1e-8,
                weight_decay: 0.0,
                clip,
                ema_decay,
            })?;
        }
        let losses: Vec<f32> = denoiser.network.reports()?.iter().map(|report| report.loss).collect();
        errors.insert("losses", relative_error(&losses, &self.file.read("expect.losses", &[steps])?));
        let averaged = &mut Denoiser::new(self.model, engine, denoiser.network.read(Buffer::Ema)?)?;
        errors.insert("ema_forward", self.forward_error(averaged, "expect.ema_forward")?);
        Ok(errors)
    }
}
