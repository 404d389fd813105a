//! Pieces that several networks share, under PyTorch's parameter names.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::Result;
use nwm_kernels::{Engine, Graph, Layout, Network, Parameter, Recorder, Value, Weights};

pub fn dense(g: &mut Recorder, name: &str, x: Value, outputs: usize) -> Value {
    projection(g, name, x, &[outputs, x.cols])
}

/// A dense layer whose weight is stored with more axes, as a convolution's is.
pub fn projection(g: &mut Recorder, name: &str, x: Value, shape: &[usize]) -> Value {
    let [weight, bias] = weight_and_bias(g, name, shape);
    g.linear(x, weight, bias)
}

pub fn weight_and_bias(g: &mut Recorder, name: &str, shape: &[usize]) -> [Value; 2] {
    [g.weight(&format!("{name}.weight"), shape), g.table(&format!("{name}.bias"), &shape[..1])]
}

/// A norm's scale and shift.
pub fn affine(g: &mut Recorder, name: &str, width: usize) -> [Value; 2] {
    ["weight", "bias"].map(|part| g.table(&format!("{name}.{part}"), &[width]))
}

/// Square images cut into square patches.
#[derive(Clone, Copy)]
pub struct Patches {
    pub side: usize,
    pub patch: usize,
    pub channels: usize,
}

impl Patches {
    /// For each pixel of an image, its token and its place in that token's patch.
    fn places(self) -> impl Iterator<Item = (usize, usize)> {
        let Patches { side, patch, .. } = self;
        let place = move |y: usize, x: usize| (y / patch * (side / patch) + x / patch, y % patch * patch + x % patch);
        (0..side).flat_map(move |y| (0..side).map(move |x| place(y, x)))
    }

    /// Calls `visit` with the index of each of `len` elements as images, and as `[tokens, patch²·channels]`.
    fn pair_up(self, len: usize, [per_place, per_channel]: [usize; 2], mut visit: impl FnMut(usize, usize)) {
        let token_len = self.patch.pow(2) * self.channels;
        let starts: Vec<usize> = self.places().map(|(token, place)| token * token_len + place * per_place).collect();
        for image in (0..len).step_by(starts.len() * self.channels) {
            for (pixel, start) in starts.iter().enumerate() {
                for channel in 0..self.channels {
                    visit(image + pixel * self.channels + channel, image + start + channel * per_channel);
                }
            }
        }
    }

    /// A row for each patch, channel by channel, as a patch convolution's weight is stored.
    pub fn planar(self, images: &[f32]) -> Vec<f32> {
        let mut tokens = vec![0.0; images.len()];
        self.pair_up(images.len(), [1, self.patch.pow(2)], |image, token| tokens[token] = images[image]);
        tokens
    }

    /// A row for each patch, pixel by pixel, as a transformer predicts them.
    pub fn interleaved(self, images: &[f32]) -> Vec<f32> {
        let mut tokens = vec![0.0; images.len()];
        self.pair_up(images.len(), [self.channels, 1], |image, token| tokens[token] = images[image]);
        tokens
    }

    /// The inverse of [`Patches::interleaved`].
    pub fn images(self, tokens: &[f32]) -> Vec<f32> {
        let mut images = vec![0.0; tokens.len()];
        self.pair_up(tokens.len(), [self.channels, 1], |image, token| images[image] = tokens[token]);
        images
    }
}

/// A network's graphs, each recorded when its shape is first met.
pub struct Graphs<Shape>(HashMap<Shape, Graph>);

impl<Shape: Hash + Eq> Graphs<Shape> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    pub fn get(&mut self, shape: Shape, network: impl FnOnce(&mut Recorder) -> Value) -> &Graph {
        self.0.entry(shape).or_insert_with(|| Graph::record(network))
    }
}

/// Loads the parameters that `network` declares.
pub fn pretrained(
    engine: Engine,
    network: impl FnOnce(&mut Recorder) -> Value,
    read: impl Fn(&Parameter, &mut [f32]) -> Result<()> + Sync,
) -> Result<Box<dyn Network>> {
    engine.load(Weights::build(&Layout::of(&Graph::record(network)), read)?)
}
