//! A vision transformer at 224 × 224 that describes a picture by its class token.

use anyhow::Result;
use nwm_kernels::{Activation, Attention, Engine, Network, Norm, Parameter, Recorder, Value};
use rayon::prelude::*;

use crate::layers::{Graphs, Patches, affine, dense, pretrained};

pub const IMAGE_SIZE: usize = 224;
const DEPTH: usize = 12;
const HEAD_WIDTH: usize = 64;
const IMAGES_PER_PASS: usize = 8;

/// The mean and deviation of each channel, in [0, 1], that a network expects to be taken off its pixels.
pub type Statistics = [[f32; 3]; 2];
pub const IMAGENET: Statistics = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

#[derive(Clone, Copy)]
pub struct Design {
    pub width: usize,
    pub patch: usize,
    pub activation: Activation,
    /// Whether there is a norm before the layers, and after them.
    pub first_norm: bool,
    pub last_norm: bool,
    pub statistics: Statistics,
}

impl Design {
    /// The class token comes first.
    pub fn tokens(self) -> usize {
        1 + (IMAGE_SIZE / self.patch).pow(2)
    }

    /// The class token enters as a patch of zeros: its row of `positions` has the patch bias taken off.
    fn forward(self, g: &mut Recorder, images: usize) -> Value {
        let Design { width, patch, activation, .. } = self;
        let patches = g.input(images * self.tokens(), 3 * patch * patch);
        let positions = g.table("positions", &[self.tokens(), width]);
        let embedded = dense(g, "patches", patches, width);
        let mut x = g.add(embedded, positions);
        if self.first_norm {
            x = layer_norm(g, "first_norm", x);
        }
        for layer in 0..DEPTH {
            let name = |part: &str| format!("layers.{layer}.{part}");
            let gates = ["attention_gate", "mlp_gate"].map(|part| g.table(&name(part), &[width]));
            let normed = layer_norm(g, &name("attention_norm"), x);
            let [queries, keys, values] = dense(g, &name("qkv"), normed, 3 * width).chunks();
            let heads = width / HEAD_WIDTH;
            let mixed = g.attention(Attention { queries, keys, values, extra: None, samples: images, heads });
            let branch = dense(g, &name("projection"), mixed, width);
            x = g.gate(x, gates[0], branch);

            let normed = layer_norm(g, &name("mlp_norm"), x);
            let hidden = dense(g, &name("fc1"), normed, 4 * width);
            let hidden = g.activate(hidden, activation);
            let branch = dense(g, &name("fc2"), hidden, width);
            x = g.gate(x, gates[1], branch);
        }
        if self.last_norm { layer_norm(g, "norm", x) } else { x }
    }

    fn rows(self, image: &[u8]) -> Vec<f32> {
        let (Design { patch, statistics: [mean, deviation], .. }, pixels) = (self, image.as_chunks::<3>().0.iter());
        let normalized =
            pixels.flat_map(|pixel| [0, 1, 2].map(|at| (f32::from(pixel[at]) / 255.0 - mean[at]) / deviation[at]));
        [
            vec![0.0; 3 * patch * patch],
            Patches { side: IMAGE_SIZE, patch, channels: 3 }.planar(&[&Vec::from_iter(normalized)]),
        ]
        .concat()
    }
}

fn layer_norm(g: &mut Recorder, name: &str, x: Value) -> Value {
    let [scale, shift] = affine(g, name, x.cols);
    g.norm(Norm { x, pick: None, shift, scale, base: 0.0, tokens: x.rows })
}

pub struct Vit {
    design: Design,
    network: Box<dyn Network>,
    graphs: Graphs<usize>,
}

impl Vit {
    pub(crate) fn load(
        design: Design,
        engine: Engine,
        read: impl Fn(&Parameter, &mut [f32]) -> Result<()> + Sync,
    ) -> Result<Self> {
        Ok(Self { design, network: pretrained(engine, |g| design.forward(g, 1), read)?, graphs: Graphs::new() })
    }

    /// Each image is `[224, 224, 3]`.
    pub fn class_tokens(&mut self, images: &[Vec<u8>]) -> Result<Vec<Vec<f32>>> {
        let (design, mut found) = (self.design, Vec::new());
        for pass in images.chunks(IMAGES_PER_PASS) {
            let rows: Vec<_> = pass.par_iter().map(|image| design.rows(image)).collect();
            let graph = self.graphs.get(pass.len(), |g| design.forward(g, pass.len()));
            let tokens = self.network.forward(graph, &[&rows.concat()])?;
            found.extend(
                tokens.chunks_exact(design.tokens() * design.width).map(|image| image[..design.width].to_vec()),
            );
        }
        Ok(found)
    }
}
