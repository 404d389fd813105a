//! From noise to a latent.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::objective::{LEVELS, Objective, chain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Ddpm,
    Ddim,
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
        let (methods, advice, default_steps, fewest): (&[Method], _, _, _) = match objective {
            Objective::Epsilon => {
                (&[Method::Ddpm, Method::Ddim], "objective epsilon is sampled by ddpm or ddim", 50, 2)
            }
            Objective::Flow => (&[Method::Euler], "objective flow is sampled by euler", 16, 1),
        };
        let (method, steps) = (method.unwrap_or(methods[0]), steps.unwrap_or(default_steps));
        ensure!(methods.contains(&method), "the sampler does not suit the model: {advice}");
        ensure!((fewest..=LEVELS).contains(&steps), "sampler steps must be from {fewest} to {LEVELS}, not {steps}");
        Ok(Sampler { method, steps })
    }

    pub fn steps(self) -> usize {
        self.steps
    }

    /// Denoises `x`. `model` takes latents and their level; `noise` gives a fresh draw shaped like `x`.
    pub fn sample(
        self,
        mut x: Vec<f32>,
        mut model: impl FnMut(&[f32], f32) -> Result<Estimate>,
        mut noise: impl FnMut() -> Vec<f32>,
    ) -> Result<Vec<f32>> {
        if self.method == Method::Euler {
            for step in 0..self.steps {
                let velocity = model(&x, ((1.0 - step as f64 / self.steps as f64) * LEVELS as f64) as f32)?.value;
                x.iter_mut().zip(velocity).for_each(|(x, velocity)| *x -= velocity / self.steps as f32);
            }
            return Ok(x);
        }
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
