//! CDiT's initial weights.

use anyhow::Result;
use nwm_kernels::{Parameter, Weights};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use xxhash_rust::xxh3::xxh3_64;

use crate::cdit::Cdit;

enum Spread {
    Zero,
    Normal { deviation: f32 },
    Uniform { limit: f32 },
}

/// Blocks start as the identity, and the model as a constant zero.
fn spread(Parameter { name, shape, range }: &Parameter) -> Spread {
    let (outputs, inputs) = (shape[0], range.len() / shape[0]);
    if name.ends_with("bias") || name.contains("adaLN_modulation") || name.starts_with("final_layer") {
        Spread::Zero
    } else if name.ends_with("bias_k") || name.ends_with("bias_v") {
        Spread::Normal { deviation: (inputs as f32).sqrt().recip() }
    } else if name.starts_with("blocks") || name.starts_with("x_embedder") {
        Spread::Uniform { limit: (6.0 / (inputs + outputs) as f32).sqrt() }
    } else {
        Spread::Normal { deviation: 0.02 }
    }
}

pub fn initial_weights(model: &Cdit, seed: u64) -> Result<Weights> {
    Weights::build(&model.layout(), |parameter, values| fill(parameter, values, seed, spread(parameter)))
}

/// Weights with no closed gate, so that every path carries signal: for checks and benchmarks.
pub fn random_weights(model: &Cdit, seed: u64) -> Result<Weights> {
    Weights::build(&model.layout(), |parameter, values| fill_random(parameter, values, seed))
}

pub(crate) fn fill_random(parameter: &Parameter, values: &mut [f32], seed: u64) -> Result<()> {
    let inputs = (values.len() / parameter.shape[0]) as f32;
    let limit = if parameter.name.ends_with("weight") { (3.0 / inputs).sqrt() } else { 0.35 };
    fill(parameter, values, seed, Spread::Uniform { limit })
}

fn fill(parameter: &Parameter, values: &mut [f32], seed: u64, spread: Spread) -> Result<()> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    rng.set_stream(xxh3_64(parameter.name.as_bytes()));
    match spread {
        Spread::Zero => {}
        Spread::Normal { deviation } => values.fill_with(|| deviation * rng.sample::<f32, _>(StandardNormal)),
        Spread::Uniform { limit } => values.fill_with(|| limit * (2.0 * rng.random::<f32>() - 1.0)),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cdit::Architecture;

    #[test]
    fn each_kind_of_parameter_has_its_spread() {
        let architecture = Architecture { depth: 1, width: 1024, heads: 4, patch: 2 };
        let weights = initial_weights(&Cdit { architecture, context: 1, side: 4, channels: 4 }, 0).unwrap();
        for (name, expected) in [
            ("pos_embed", 0.02),
            ("t_embedder.mlp.0.weight", 0.02),
            ("y_embedder.angle_emb.mlp.2.weight", 0.02),
            ("x_embedder.proj.weight", (2.0f32 / 1040.0).sqrt()),
            ("blocks.0.cttn.in_proj_weight", (2.0f32 / 4096.0).sqrt()),
            ("blocks.0.cttn.bias_k", 1.0 / 32.0),
            ("blocks.0.cttn.in_proj_bias", 0.0),
            ("blocks.0.adaLN_modulation.1.weight", 0.0),
            ("final_layer.linear.weight", 0.0),
        ] {
            let values = weights.get(weights.layout().parameters().iter().find(|p| p.name == name).unwrap());
            let deviation = (values.iter().map(|v| v * v).sum::<f32>() / values.len() as f32).sqrt();
            assert!((deviation - expected).abs() <= 0.07 * expected, "{name}: {deviation}");
        }
    }
}
