//! From noise to a latent.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::objective::{LEVELS, Objective, chain, signals};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Ddpm,
    Ddim,
    /// DPM-Solver++ (Lu et al., 2022), second order and multistep.
    #[serde(rename = "dpm++", alias = "dpm", alias = "dpmpp", alias = "dpm-solver++", alias = "dpmsolver++")]
    Dpm,
    Euler,
}

/// The model's output, with the two halves of each pixel taken apart.
pub struct Estimate {
    pub value: Vec<f32>,
    pub variance_logit: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Sampler {
    #[serde(rename = "sampler")]
    method: Method,
    steps: usize,
}

impl Sampler {
    /// Fills in what is left open with the objective's default.
    pub fn new(objective: Objective, method: Option<Method>, steps: Option<usize>) -> Result<Sampler> {
        let (methods, advice, fewest): (&[Method], _, _) = match objective {
            Objective::Epsilon => {
                (&[Method::Dpm, Method::Ddim, Method::Ddpm], "objective epsilon is sampled by ddpm, ddim or dpm++", 2)
            }
            Objective::Flow => (&[Method::Euler], "objective flow is sampled by euler", 1),
        };
        let method = method.unwrap_or(methods[0]);
        // `docs/evaluation.md` has the scores behind these.
        let steps = steps.unwrap_or(match method {
            Method::Ddpm => 25,
            Method::Ddim | Method::Dpm => 10,
            Method::Euler => 8,
        });
        ensure!(methods.contains(&method), "the sampler does not suit the model: {advice}");
        ensure!((fewest..=LEVELS).contains(&steps), "sampler steps must be from {fewest} to {LEVELS}, not {steps}");
        Ok(Sampler { method, steps })
    }

    /// As [`Sampler::new`], with defaults that find the layout of a frame and leave out its detail.
    pub fn rough(objective: Objective, method: Option<Method>, steps: Option<usize>) -> Result<Sampler> {
        Sampler::new(objective, method, steps.or(Some(if objective == Objective::Flow { 4 } else { 5 })))
    }

    pub fn steps(self) -> usize {
        self.steps
    }

    pub fn method(self) -> Method {
        self.method
    }

    /// Denoises `x`. `model` takes latents and their level; `noise` gives a fresh draw shaped like `x`.
    pub fn sample(
        self,
        x: Vec<f32>,
        model: impl FnMut(&[f32], f32) -> Result<Estimate>,
        noise: impl FnMut() -> Vec<f32>,
    ) -> Result<Vec<f32>> {
        match self.method {
            Method::Euler => self.follow_flow(x, model),
            Method::Dpm => self.solve(x, model),
            Method::Ddpm | Method::Ddim => self.walk_chain(x, model, noise),
        }
    }

    fn follow_flow(self, mut x: Vec<f32>, mut model: impl FnMut(&[f32], f32) -> Result<Estimate>) -> Result<Vec<f32>> {
        for step in 0..self.steps {
            let velocity = model(&x, ((1.0 - step as f64 / self.steps as f64) * LEVELS as f64) as f32)?.value;
            x.iter_mut().zip(velocity).for_each(|(x, velocity)| *x -= velocity / self.steps as f32);
        }
        Ok(x)
    }

    /// On the levels of diffusers' `DPMSolverMultistepScheduler`. The last step lands on the clean estimate.
    fn solve(self, mut x: Vec<f32>, mut model: impl FnMut(&[f32], f32) -> Result<Estimate>) -> Result<Vec<f32>> {
        let level = |step: usize| (step as f64 * ((LEVELS - 1) as f64 / self.steps as f64)).round_ties_even() as usize;
        let (mut levels, signals) = (Vec::from_iter((1..=self.steps).rev().map(level)), signals());
        levels.dedup();
        let amplitudes = |level: usize| (signals[level].sqrt(), (1.0 - signals[level]).sqrt());
        // The last clean estimate, and how far the step from it went in the log of signal over noise.
        let mut before: Option<(Vec<f32>, f64)> = None;
        for (at, &level) in levels.iter().enumerate() {
            let ((keep, blur), mut clean) = (amplitudes(level), model(&x, level as f32)?.value);
            clean.iter_mut().zip(&x).for_each(|(value, x)| *value = (x - blur as f32 * *value) / keep as f32);
            let Some((next_keep, next_blur)) = levels.get(at + 1).map(|&next| amplitudes(next)) else {
                return Ok(clean);
            };
            let stride = (next_keep / next_blur).ln() - (keep / blur).ln();
            let (earlier, trend) =
                before.as_ref().map_or((&clean, 0.0), |(earlier, last)| (earlier, stride / last / 2.0));
            let [from_noisy, from_clean, trend] =
                [next_blur / blur, -next_keep * (-stride).exp_m1(), trend].map(|factor| factor as f32);
            for ((x, clean), earlier) in x.iter_mut().zip(&clean).zip(earlier) {
                *x = from_noisy * *x + from_clean * (clean + trend * (clean - earlier));
            }
            before = Some((clean, stride));
        }
        unreachable!("the last level returns")
    }

    fn walk_chain(
        self,
        mut x: Vec<f32>,
        mut model: impl FnMut(&[f32], f32) -> Result<Estimate>,
        mut noise: impl FnMut() -> Vec<f32>,
    ) -> Result<Vec<f32>> {
        for link in chain(self.steps).into_iter().rev() {
            let Estimate { value, variance_logit } = model(&x, link.level as f32)?;
            for (x, epsilon) in x.iter_mut().zip(value) {
                let clean = (*x - link.blur * epsilon) / link.keep;
                *x = match self.method {
                    Method::Ddim => link.keep_before * clean + link.blur_before * epsilon,
                    _ => link.from_clean * clean + link.from_noisy * *x,
                };
            }
            if self.method == Method::Ddpm && link.level > 0 {
                for ((x, logit), noise) in x.iter_mut().zip(variance_logit).zip(noise()) {
                    let log_var = link.log_var_low + (link.log_var_high - link.log_var_low) * (logit + 1.0) / 2.0;
                    *x += (log_var / 2.0).exp() * noise;
                }
            }
        }
        Ok(x)
    }
}
