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
    /// For each element of `[tokens, patch²·channels]`, its index in the image.
    fn order(self, [per_place, per_channel]: [usize; 2]) -> Vec<u32> {
        let Patches { side, patch, channels } = self;
        let mut order = vec![0; side * side * channels];
        for (y, x) in (0..side).flat_map(|y| (0..side).map(move |x| (y, x))) {
            let (token, place) = (y / patch * (side / patch) + x / patch, y % patch * patch + x % patch);
            for channel in 0..channels {
                let at = token * patch * patch * channels + place * per_place + channel * per_channel;
                order[at] = ((y * side + x) * channels + channel) as u32;
            }
        }
        order
    }

    /// A row for each patch, channel by channel, as a patch convolution's weight is stored.
    pub fn planar(self, images: &[&[f32]]) -> Vec<f32> {
        rearranged(images, &self.order([1, self.patch.pow(2)]))
    }

    /// A row for each patch, pixel by pixel, as a transformer predicts them.
    pub fn interleaved(self, images: &[&[f32]]) -> Vec<f32> {
        rearranged(images, &self.order([self.channels, 1]))
    }

    /// The inverse of [`Patches::interleaved`].
    pub fn images(self, tokens: &[f32]) -> Vec<f32> {
        let order = self.order([self.channels, 1]);
        let mut inverse = vec![0; order.len()];
        (0..).zip(order).for_each(|(at, source)| inverse[source as usize] = at);
        rearranged(&[tokens], &inverse)
    }
}

/// Each of `parts` holds whole images.
fn rearranged(parts: &[&[f32]], order: &[u32]) -> Vec<f32> {
    let mut values = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    for image in parts.iter().flat_map(|part| part.chunks_exact(order.len())) {
        values.extend(order.iter().map(|&source| image[source as usize]));
    }
    values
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
