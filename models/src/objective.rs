//! What the model is trained to predict, and at which amounts of noise.

use std::sync::LazyLock;

use nwm_kernels::LossTerms;
use rand::{Rng, RngExt};
use rand_distr::StandardNormal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const LEVELS: usize = 1000;
/// The mean of the logit of a flow's time. Leaning toward noise spends the steps where a frame's layout is decided.
const FLOW_TIME_SHIFT: f32 = 0.8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// Predict the noise, and learn the reverse step's variance.
    #[default]
    Epsilon,
    /// Rectified flow: predict noise − clean.
    Flow,
}

/// How noisy one example is.
#[derive(Clone, Copy, Debug)]
pub enum Noisiness {
    Level(usize),
    /// From 0, clean, to 1, noise.
    Time(f32),
}

impl Objective {
    pub fn draw(self, rng: &mut impl Rng) -> Noisiness {
        match self {
            Objective::Epsilon => Noisiness::Level(rng.random_range(0..LEVELS)),
            Objective::Flow => {
                let logit = FLOW_TIME_SHIFT + rng.sample::<f32, _>(StandardNormal);
                Noisiness::Time(1.0 / (1.0 + (-logit).exp()))
            }
        }
    }
}

/// One latent to denoise, with the answer.
pub struct Example {
    pub clean: Vec<f32>,
    pub noisy: Vec<f32>,
    pub target: Vec<f32>,
    pub level: f32,
    pub terms: LossTerms,
}

impl Example {
    /// Fills a batch, and adds nothing to its loss.
    pub fn padding(len: usize) -> Example {
        Example::new(vec![0.0; len], vec![0.0; len], Noisiness::Time(0.0), 0.0)
    }

    /// `weight` is the example's share of the step's loss.
    pub fn new(clean: Vec<f32>, noise: Vec<f32>, noisiness: Noisiness, weight: f32) -> Example {
        static CHAIN: LazyLock<Vec<Link>> = LazyLock::new(|| chain(LEVELS));
        let mix = |keep: f32, blur: f32| clean.iter().zip(&noise).map(|(c, n)| keep * c + blur * n).collect();
        match noisiness {
            Noisiness::Level(level) => {
                let link = CHAIN[level];
                let terms = LossTerms {
                    weight,
                    gap: link.from_clean * link.blur / link.keep,
                    log_var_low: link.log_var_low,
                    log_var_high: link.log_var_high,
                    divergence: f32::from(level > 0),
                    likelihood: f32::from(level == 0),
                };
                Example { noisy: mix(link.keep, link.blur), target: noise, clean, level: level as f32, terms }
            }
            Noisiness::Time(time) => {
                let (noisy, target) = (mix(1.0 - time, time), mix(-1.0, 1.0));
                Example {
                    clean,
                    noisy,
                    target,
                    level: time * LEVELS as f32,
                    terms: LossTerms { weight, ..Default::default() },
                }
            }
        }
    }
}

/// One level of the noise chain, and the step back from it.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub level: usize,
    /// `noisy = keep · clean + blur · noise`.
    pub keep: f32,
    pub blur: f32,
    /// The same one link earlier.
    pub keep_before: f32,
    pub blur_before: f32,
    /// The step back has the mean `from_clean · clean + from_noisy · noisy`.
    pub from_clean: f32,
    pub from_noisy: f32,
    pub log_var_low: f32,
    pub log_var_high: f32,
}

/// At each level of the linear-beta chain, the clean latent's share of the variance.
pub fn signals() -> Vec<f64> {
    let mut remaining = 1.0;
    let signal_at = |level| {
        remaining *= 1.0 - (1e-4 + (0.02 - 1e-4) * level as f64 / (LEVELS - 1) as f64);
        remaining
    };
    (0..LEVELS).map(signal_at).collect()
}

/// The chain, thinned to `steps` (at least 2) evenly spread levels, cleanest first.
pub fn chain(steps: usize) -> Vec<Link> {
    let signal_at = signals();
    // Published models expect the levels of a running sum that is rounded half to even.
    let (mut position, mut before) = (0.0f64, 1.0);
    let mut links = Vec::new();
    for _ in 0..steps {
        let level = position.round_ties_even() as usize;
        let signal = signal_at[level];
        let beta = 1.0 - signal / before;
        links.push(Link {
            level,
            keep: signal.sqrt() as f32,
            blur: (1.0 - signal).sqrt() as f32,
            keep_before: f64::sqrt(before) as f32,
            blur_before: f64::sqrt(1.0 - before) as f32,
            from_clean: (beta * before.sqrt() / (1.0 - signal)) as f32,
            from_noisy: ((1.0 - before) * (1.0 - beta).sqrt() / (1.0 - signal)) as f32,
            log_var_low: (beta * (1.0 - before) / (1.0 - signal)).ln() as f32,
            log_var_high: beta.ln() as f32,
        });
        (position, before) = (position + (LEVELS - 1) as f64 / (steps - 1) as f64, signal);
    }
    // The last step back has no variance of its own.
    links[0].log_var_low = links[1].log_var_low;
    links
}
