//! Checks an engine against the plain one on the CPU, with seeded inputs and no files.

use anyhow::{Result, bail};
use nwm_datasets::draws::{self, Purpose};
use nwm_datasets::frame;
use nwm_eval::metrics::{Metric, Scorer, WeightFiles};
use nwm_kernels::checks::{self, Check, relative_error};
use nwm_kernels::{Buffer, Device, Engine, EngineKind, Update, Weights};
use nwm_models::cdit::{Architecture, Cdit};
use nwm_models::denoiser::{Batch, Conditions, Denoiser};
use nwm_models::init::random_weights;
use nwm_models::objective::{Example, Noisiness};
use nwm_models::vae::{Vae, VaeConfig};

use crate::Failure;
use crate::parity::{self, Errors, gradient_error};

/// It has more tokens than fused attention takes in one tile.
const MODEL: Cdit =
    Cdit { architecture: Architecture { depth: 1, width: 48, heads: 2, patch: 2 }, context: 2, side: 18, channels: 4 };

struct Outcome {
    mse: Vec<f32>,
    gradients: Weights,
    losses: Vec<f32>,
}

fn train(engine: Engine) -> Result<Outcome> {
    let (mut rng, len) = (draws::stream(0, Purpose::Noise, 0), MODEL.latent_len());
    let mut normal = |len| draws::normal(&mut rng, len);
    let samples = vec![(0, [0.5, -1.0, 0.3, 0.1]), (1, [2.0, 0.1, -2.0, -0.2]), (0, [-0.3, 0.0, 1.0, 0.4])];
    let conditions = Conditions { contexts: normal(2 * MODEL.context * len), samples, ..Default::default() };
    let examples = [Noisiness::Level(3), Noisiness::Level(700), Noisiness::Time(0.4)];
    let examples = examples.map(|noisiness| Example::new(normal(len), normal(len), noisiness, 1.0 / 3.0));
    let batch = Batch::for_training(&MODEL, &conditions, &examples);

    let mut denoiser = Denoiser::new(MODEL, engine, random_weights(&MODEL, 0)?)?;
    let (mse, _) = denoiser.losses(&batch)?;
    for step in 1..=3 {
        denoiser.accumulate(&batch, true)?;
        let (betas, clip) = ([0.9, 0.999], Some(1.0));
        let update = Update { step, rate: 1e-3, betas, epsilon: 1e-8, weight_decay: 0.1, clip, ema_decay: 0.9 };
        denoiser.network.update(&update)?;
    }
    let losses = denoiser.network.reports()?.iter().map(|report| report.loss).collect();
    Ok(Outcome { mse, gradients: denoiser.network.read(Buffer::Gradients)?, losses })
}

/// A few steps of a small model, under the names, and so the tolerances, of a parity case.
pub fn training(engine: Engine) -> Result<Errors> {
    let (found, expected) = (train(engine)?, train(Engine::PLAIN)?);
    Ok(Errors::from([
        ("mse", relative_error(&found.mse, &expected.mse)),
        ("grad", gradient_error(&found.gradients, &expected.gradients, engine.precision())),
        ("losses", relative_error(&found.losses, &expected.losses)),
    ]))
}

/// GPUs, drivers and libraries vary more than any test can cover, so there the fused engine proves itself each time.
pub fn is_due(engine: Engine) -> bool {
    engine.kind() == EngineKind::Fused && engine.device() != Device::Cpu
}

/// What is wrong, if anything.
pub fn fault(outcome: Result<Errors>, engine: Engine) -> Option<String> {
    outcome.map_or_else(|error| Some(format!("{error:#}")), |errors| parity::fault(&errors, engine.precision()))
}

/// Attention is compiled anew for each size, so that of a small model says little about `model`'s.
pub fn attention(model: &Cdit, engine: Engine) -> Result<()> {
    let (Architecture { width, heads, .. }, tokens) = (model.architecture, model.tokens());
    // Fewer tokens leave gradients near zero, whose relative error means nothing.
    if !is_due(engine) || tokens < 16 {
        return Ok(());
    }
    for (keys, extra) in [(tokens, false), (model.context * tokens, true)] {
        let check = Check::attention([2, 2, width / heads, tokens, keys], extra, 1.0);
        let errors = check.errors(engine).map(|[result, grad]| Errors::from([("result", result), ("grad", grad)]));
        if let Some(fault) = fault(errors, engine) {
            bail!(Failure(format!(
                "the {engine} failed its check of this model's attention: {fault}; pass --engine burn"
            )));
        }
    }
    Ok(())
}

fn operation(check: &Check, engine: Engine) -> Result<Errors> {
    let [result, gradients] = check.errors(engine)?;
    Ok(Errors::from([("result", result), ("gradients", gradients)]))
}

fn network(engine: Engine, run: impl Fn(Engine) -> Result<Vec<f32>>) -> Result<Errors> {
    Ok(Errors::from([("network", relative_error(&run(engine)?, &run(Engine::PLAIN)?))]))
}

fn normal(len: usize) -> Vec<f32> {
    draws::normal(&mut draws::stream(0, Purpose::Noise, 1), len)
}

/// The encoder or the decoder.
fn vae(engine: Engine, decode: bool) -> Result<Errors> {
    // Software Vulkan is slow, and cannot bind weights of the full size.
    let narrowing = if matches!(engine.device(), Device::Cpu | Device::Cuda) { 1 } else { 4 };
    network(engine, |engine| {
        let mut vae = Vae::seeded(VaeConfig::stable_diffusion(narrowing), 48, engine);
        if decode { vae.decode(&normal(2 * 6 * 6 * 4)) } else { Ok(vae.encode(&normal(2 * 48 * 48 * 3))?.0) }
    })
}

fn evaluator(engine: Engine) -> Result<Errors> {
    network(engine, |engine| {
        let mut scorer = Scorer::load(&[Metric::Perceptual], &WeightFiles::NONE, engine)?;
        let pair = scorer.describe(frame::from_floats(&[normal(8 * 8 * 3), vec![0.3; 8 * 8 * 3]].concat(), 8))?;
        Ok(vec![scorer.score(&pair[0], &pair[1])?[&Metric::Perceptual.name()] as f32])
    })
}

type Trial = Box<dyn Fn(Engine) -> Result<Errors>>;

/// Each operation, and then the networks that are made of them, by name.
pub fn operations() -> Vec<(String, Trial)> {
    let single =
        checks::all().into_iter().map(|it| (it.name.clone(), Box::new(move |engine| operation(&it, engine)) as Trial));
    let networks: [(&str, Trial); 3] = [
        ("VAE encoder", Box::new(|engine| vae(engine, false))),
        ("VAE decoder", Box::new(|engine| vae(engine, true))),
        ("evaluator", Box::new(evaluator)),
    ];
    single.chain(networks.map(|(name, trial)| (name.into(), trial))).collect()
}
