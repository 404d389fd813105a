//! DINOv2-S (Oquab et al., 2023) at 224 × 224, from the int8 file that `eval/weights/make.py` writes.

use anyhow::Result;
use nwm_kernels::{Activation, Attention, Engine, Network, Norm, Parameter, Recorder, Value};

use crate::layers::{Graphs, Patches, affine, dense, pretrained};
use crate::tensor_file::TensorFile;

pub const IMAGE_SIZE: usize = 224;
pub const WIDTH: usize = 384;
const DEPTH: usize = 12;
const HEADS: usize = 6;
const PATCHES: Patches = Patches { side: IMAGE_SIZE, patch: 14, channels: 3 };
const PATCH_LEN: usize = PATCHES.patch * PATCHES.patch * PATCHES.channels;
/// The class token comes first.
const TOKENS: usize = 1 + (IMAGE_SIZE / PATCHES.patch).pow(2);

/// The class token enters as a patch of zeros: its row of `positions` has the patch bias taken off.
fn forward(g: &mut Recorder, images: usize) -> Value {
    let patches = g.input(images * TOKENS, PATCH_LEN);
    let positions = g.table("positions", &[TOKENS, WIDTH]);
    let embedded = dense(g, "patches", patches, WIDTH);
    let mut x = g.add(embedded, positions);
    for layer in 0..DEPTH {
        let name = |part: &str| format!("layers.{layer}.{part}");
        let gates = ["attention_gate", "mlp_gate"].map(|part| g.table(&name(part), &[WIDTH]));
        let normed = layer_norm(g, &name("attention_norm"), x);
        let [queries, keys, values] = dense(g, &name("qkv"), normed, 3 * WIDTH).chunks();
        let mixed = g.attention(Attention { queries, keys, values, extra: None, samples: images, heads: HEADS });
        let branch = dense(g, &name("projection"), mixed, WIDTH);
        x = g.gate(x, gates[0], branch);

        let normed = layer_norm(g, &name("mlp_norm"), x);
        let hidden = dense(g, &name("fc1"), normed, 4 * WIDTH);
        let hidden = g.activate(hidden, Activation::Gelu);
        let branch = dense(g, &name("fc2"), hidden, WIDTH);
        x = g.gate(x, gates[1], branch);
    }
    layer_norm(g, "norm", x)
}

fn layer_norm(g: &mut Recorder, name: &str, x: Value) -> Value {
    let [scale, shift] = affine(g, name, x.cols);
    g.norm(Norm { x, pick: None, shift, scale, base: 0.0, tokens: x.rows })
}

fn read_parameter(file: &TensorFile, Parameter { name, shape, .. }: &Parameter, values: &mut [f32]) -> Result<()> {
    file.read_into(name, shape, values)?;
    let scales = format!("{name}.scale");
    if file.contains(&scales) {
        for (row, scale) in values.chunks_exact_mut(shape[1]).zip(file.read(&scales, &shape[..1])?) {
            row.iter_mut().for_each(|value| *value *= scale);
        }
    }
    Ok(())
}

pub struct Dino {
    network: Box<dyn Network>,
    graphs: Graphs<usize>,
}

impl Dino {
    pub fn load(file: &TensorFile, engine: Engine) -> Result<Self> {
        let network =
            pretrained(engine, |g| forward(g, 1), |parameter, values| read_parameter(file, parameter, values))?;
        Ok(Self { network, graphs: Graphs::new() })
    }

    /// The class token, after the last norm, of each image. Pixels are normalised by ImageNet's statistics.
    pub fn class_tokens(&mut self, images: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
        let rows: Vec<_> = images.iter().flat_map(|image| [vec![0.0; PATCH_LEN], PATCHES.planar(image)]).collect();
        let graph = self.graphs.get(images.len(), |g| forward(g, images.len()));
        let tokens = self.network.forward(graph, &[&rows.concat()])?;
        Ok(tokens.chunks_exact(TOKENS * WIDTH).map(|image| image[..WIDTH].to_vec()).collect())
    }
}
