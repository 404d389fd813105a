//! The optimizer's settings, and what they come to at each step.

use std::f64::consts::PI;

use nwm_kernels::Update;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Config;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    Constant,
    Linear,
    Cosine,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    pub shape: Shape,
    pub warmup_steps: u64,
    /// The step at which the decay ends. It is not `max_steps`, so that stopping early changes nothing.
    pub steps: Option<u64>,
    pub final_ratio: f64,
}

impl Schedule {
    fn factor(&self, step: u64) -> f64 {
        if step <= self.warmup_steps {
            return step as f64 / self.warmup_steps as f64;
        }
        let length = self.steps.unwrap_or(u64::MAX).saturating_sub(self.warmup_steps);
        let progress = ((step - self.warmup_steps) as f64 / length as f64).min(1.0);
        let remaining = match self.shape {
            Shape::Constant => return 1.0,
            Shape::Linear => 1.0 - progress,
            Shape::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
        };
        self.final_ratio + (1.0 - self.final_ratio) * remaining
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdamW {
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ema {
    pub decay: f64,
    pub warmup: bool,
}

impl Ema {
    /// While warming up, the average spans about the last tenth of the run.
    fn decay_at(&self, step: u64) -> f64 {
        if self.warmup { self.decay.min(step as f64 / (step + 9) as f64) } else { self.decay }
    }
}

impl Config {
    /// Steps count from 1.
    pub fn update(&self, step: u64) -> Update {
        let AdamW { betas, eps: epsilon, weight_decay } = self.adamw;
        let (rate, clip) =
            (self.lr * self.lr_schedule.factor(step), Some(self.grad_clip_val).filter(|&clip| clip > 0.0));
        Update { step, rate, betas, epsilon, weight_decay, clip, ema_decay: self.ema.decay_at(step) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_warm_up_decay_and_hold() {
        for (shape, expected) in [
            (Shape::Constant, [0.1, 1.0, 1.0, 1.0, 1.0]),
            (Shape::Linear, [0.1, 1.0, 0.8, 0.2, 0.2]),
            (Shape::Cosine, [0.1, 1.0, 0.882843, 0.2, 0.2]),
        ] {
            let schedule = Schedule { shape, warmup_steps: 10, steps: Some(110), final_ratio: 0.2 };
            for (step, expected) in [1, 10, 35, 110, 999].into_iter().zip(expected) {
                assert!((schedule.factor(step) - expected).abs() < 1e-6, "{shape:?} at {step}");
            }
        }
    }

    #[test]
    fn the_ema_warms_up_to_its_decay() {
        let ema = Ema { decay: 0.999, warmup: true };
        assert_eq!([1, 91, 1_000_000].map(|step| ema.decay_at(step)), [0.1, 0.91, 0.999]);
        assert_eq!(Ema { warmup: false, ..ema }.decay_at(1), 0.999);
    }
}
