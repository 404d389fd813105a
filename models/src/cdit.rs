//! The conditional diffusion transformer of *Navigation World Models* (Bar et al., CVPR 2025).

use std::sync::Arc;

use nwm_kernels::{Activation, Attention, Graph, Layout, Norm, Recorder, Value};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::layers::{dense, weight_and_bias};

/// A scalar enters the model as this many cosines and sines.
pub const SCALAR_FEATURES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Architecture {
    pub depth: usize,
    pub width: usize,
    pub heads: usize,
    pub patch: usize,
}

pub const PRESETS: [(&str, Architecture); 4] = [
    ("CDiT-S/2", Architecture { depth: 12, width: 384, heads: 6, patch: 2 }),
    ("CDiT-B/2", Architecture { depth: 12, width: 768, heads: 12, patch: 2 }),
    ("CDiT-L/2", Architecture { depth: 24, width: 1024, heads: 16, patch: 2 }),
    ("CDiT-XL/2", Architecture { depth: 28, width: 1152, heads: 16, patch: 2 }),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cdit {
    pub architecture: Architecture,
    /// Frames of context.
    pub context: usize,
    /// Of a latent.
    pub side: usize,
    pub channels: usize,
}

/// Several samples may share one observation's context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchShape {
    pub observations: usize,
    pub samples: usize,
}

/// What every block sees besides its tokens.
struct Conditioning {
    /// `[observations·context·tokens, width]`
    past: Value,
    /// `[samples, 1]`: each sample's observation.
    observation: Value,
    /// `[samples, width]`
    style: Value,
}

impl Cdit {
    pub fn tokens(&self) -> usize {
        (self.side / self.architecture.patch).pow(2)
    }

    pub fn latent_len(&self) -> usize {
        self.side * self.side * self.channels
    }

    pub fn layout(&self) -> Arc<Layout> {
        Layout::of(&Graph::record(|g| self.forward(g, BatchShape { observations: 1, samples: 1 })))
    }

    /// The parameters' names as PyTorch orders them, which is how its optimizer numbers them.
    pub fn torch_order(&self) -> Vec<String> {
        const MODULES: [&str; 7] =
            ["pos_embed", "x_embedder", "t_embedder", "y_embedder", "blocks", "final_layer", "time_embedder"];
        const PARTS: [&str; 5] = [".attn.", ".cttn.", ".linear.", ".adaLN_modulation.", ".mlp."];
        let mut names = Vec::from_iter(self.layout().parameters().iter().map(|parameter| parameter.name.clone()));
        names.sort_by_cached_key(|name| {
            let block = name.split('.').nth(1).and_then(|number| number.parse::<usize>().ok());
            let module = MODULES.iter().position(|module| name.starts_with(module));
            (module, block, PARTS.iter().position(|part| name.contains(part)))
        });
        names
    }

    /// Returns `[samples·tokens, patch²·2·channels]`: for each pixel, the estimate and then its variance logits.
    ///
    /// Its inputs are the noisy and the context patches, each sample's observation, the features of its noise level,
    /// time offset and three action components, and a row of ones if it has an action or of zeros if not.
    pub fn forward(&self, g: &mut Recorder, BatchShape { observations, samples }: BatchShape) -> Value {
        let Architecture { depth, width, patch, .. } = self.architecture;
        let (tokens, patch_len) = (self.tokens(), patch * patch * self.channels);
        let noisy = g.input(samples * tokens, patch_len);
        let context = g.input(observations * self.context * tokens, patch_len);
        let observation = g.input(samples, 1);
        let [level, time, forward, left, turn] = g.input(samples, 5 * SCALAR_FEATURES).chunks();
        let has_action = g.input(samples, width);

        let positions = g.table("pos_embed", &[self.context + 1, tokens, width]).split_rows(self.context * tokens);
        let [weight, bias] = weight_and_bias(g, "x_embedder.proj", &[width, self.channels, patch, patch]);
        let [past, mut x] = [(context, positions[0]), (noisy, positions[1])].map(|(patches, positions)| {
            let embedded = g.linear(patches, weight, bias);
            g.add(embedded, positions)
        });

        let action = [
            embed_scalar(g, "y_embedder.x_emb", forward, width / 3),
            embed_scalar(g, "y_embedder.y_emb", left, width / 3),
            embed_scalar(g, "y_embedder.angle_emb", turn, width - 2 * (width / 3)),
        ];
        let action = g.join(&action);
        let [level, time] =
            [("t_embedder", level), ("time_embedder", time)].map(|(name, scalar)| embed_scalar(g, name, scalar, width));
        let condition = g.add(level, time);
        let condition = g.gate(condition, has_action, action);
        let conditioning = Conditioning { past, observation, style: g.activate(condition, Activation::Silu) };

        for index in 0..depth {
            x = g.recomputable(|g| self.block(g, &format!("blocks.{index}"), x, &conditioning));
        }
        let [shift, scale] = dense(g, "final_layer.adaLN_modulation.1", conditioning.style, 2 * width).chunks();
        let x = g.styled_norm(x, shift, scale);
        dense(g, "final_layer.linear", x, 2 * patch_len)
    }

    fn block(&self, g: &mut Recorder, block: &str, x: Value, conditioning: &Conditioning) -> Value {
        let Architecture { width, heads, .. } = self.architecture;
        let Conditioning { past, observation, style } = *conditioning;
        let (name, samples) = (|part: &str| format!("{block}.{part}"), style.rows);
        let modulation: [Value; 11] = dense(g, &name("adaLN_modulation.1"), style, 11 * width).chunks();
        let [shift, scale, gate, past_shift, past_scale, modulation @ ..] = modulation;

        // Attention within the frame.
        let normed = g.styled_norm(x, shift, scale);
        let [queries, keys, values] = dense(g, &name("attn.qkv"), normed, 3 * width).chunks();
        let mixed = g.attention(Attention { queries, keys, values, extra: None, samples, heads });
        let branch = dense(g, &name("attn.proj"), mixed, width);
        let x = g.gate(x, gate, branch);

        // Attention to the past frames, and to one learned key and value.
        let [shift, scale, gate, modulation @ ..] = modulation;
        let [query_weight, past_weight] = g.weight(&name("cttn.in_proj_weight"), &[3 * width, width]).split_rows(width);
        let [query_bias, past_bias] = g.table(&name("cttn.in_proj_bias"), &[3 * width]).split_columns(width);
        let extra = Some(["cttn.bias_k", "cttn.bias_v"].map(|part| g.table(&name(part), &[1, 1, width])));
        let normed = g.styled_norm(x, shift, scale);
        let queries = g.linear(normed, query_weight, query_bias);
        let (pick, tokens) = (Some(observation), self.context * self.tokens());
        let past = g.norm(Norm { x: past, pick, shift: past_shift, scale: past_scale, base: 1.0, tokens });
        let [keys, values] = g.linear(past, past_weight, past_bias).chunks();
        let mixed = g.attention(Attention { queries, keys, values, extra, samples, heads });
        let branch = dense(g, &name("cttn.out_proj"), mixed, width);
        let x = g.gate(x, gate, branch);

        let [shift, scale, gate] = modulation;
        let normed = g.styled_norm(x, shift, scale);
        let hidden = dense(g, &name("mlp.fc1"), normed, 4 * width);
        let hidden = g.activate(hidden, Activation::GeluTanh);
        let branch = dense(g, &name("mlp.fc2"), hidden, width);
        g.gate(x, gate, branch)
    }
}

fn embed_scalar(g: &mut Recorder, name: &str, features: Value, width: usize) -> Value {
    let hidden = dense(g, &format!("{name}.mlp.0"), features, width);
    let hidden = g.activate(hidden, Activation::Silu);
    dense(g, &format!("{name}.mlp.2"), hidden, width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presets_have_the_published_parameter_counts() {
        let counts =
            PRESETS.map(|(_, architecture)| Cdit { architecture, context: 4, side: 28, channels: 4 }.layout().count());
        assert_eq!(counts, [49_227_680, 195_284_768, 686_508_406, 1_011_959_456]);
    }
}
