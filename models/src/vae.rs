//! Stable Diffusion's variational autoencoder, from a folder as diffusers saves it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nwm_kernels::{Activation, Attention, Engine, Grouping, Network, Parameter, Recorder, Value, Window};
use serde::Deserialize;

use crate::init::fill_random;
use crate::layers::{Graphs, affine, dense, pretrained, projection, weight_and_bias};
use crate::tensor_file::TensorFile;

pub const CONFIG_FILE: &str = "config.json";
pub const WEIGHTS_FILE: &str = "diffusion_pytorch_model.safetensors";
/// Pixels that one pass takes, unless one image is larger.
const PASS_PIXELS: usize = 224 * 224;

#[derive(Clone, Debug, Deserialize)]
pub struct VaeConfig {
    block_out_channels: Vec<usize>,
    layers_per_block: usize,
    pub latent_channels: usize,
    #[serde(default = "default_groups")]
    norm_num_groups: usize,
    /// Brings latents to a standard deviation near 1.
    #[serde(default = "default_scale")]
    scaling_factor: f32,
}

fn default_groups() -> usize {
    32
}

fn default_scale() -> f32 {
    0.18215
}

impl VaeConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        let parse = || {
            let config: Self = serde_json::from_slice(&fs::read(&path)?)?;
            let Self { block_out_channels: widths, norm_num_groups: groups, .. } = &config;
            let fit = widths.iter().all(|width| (1..=4096).contains(width) && width.is_multiple_of(*groups));
            let sane = (1..=6).contains(&widths.len()) && config.layers_per_block <= 16;
            ensure!(fit && sane && (1..=256).contains(&config.latent_channels), "its sizes are impossible");
            Ok(config)
        };
        parse().with_context(|| format!("{} does not describe a Stable Diffusion VAE", path.display()))
    }

    /// Stable Diffusion's, with its widths divided by `narrowing`.
    pub fn stable_diffusion(narrowing: usize) -> Self {
        let block_out_channels = [128, 256, 512, 512].map(|width| width / narrowing).into();
        let (norm_num_groups, scaling_factor) = (default_groups() / narrowing, default_scale());
        Self { block_out_channels, layers_per_block: 2, latent_channels: 4, norm_num_groups, scaling_factor }
    }

    /// Image pixels along one latent pixel.
    pub fn stride(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    /// `[images·side², 3]` to each latent pixel's means and then log-variances.
    fn encoder(&self, g: &mut Recorder, images: usize, side: usize) -> Value {
        let x = g.input(images * side * side, 3);
        let mut stage = Stage { g, grouping: Grouping { images, groups: self.norm_num_groups }, side };
        let mut x = stage.convolve("encoder.conv_in", x, self.block_out_channels[0], Window::Same);
        for (level, &width) in self.block_out_channels.iter().enumerate() {
            let block = format!("encoder.down_blocks.{level}");
            x = stage.residuals(&block, x, width, self.layers_per_block);
            if level + 1 < self.block_out_channels.len() {
                x = stage.convolve(&format!("{block}.downsamplers.0.conv"), x, width, Window::Halve);
            }
        }
        let x = stage.middle("encoder.mid_block", x);
        let x = stage.head("encoder", x, 2 * self.latent_channels);
        projection(g, "quant_conv", x, &[x.cols, x.cols, 1, 1])
    }

    /// `[images·side², latent channels]` to RGB.
    fn decoder(&self, g: &mut Recorder, images: usize, side: usize) -> Value {
        let x = g.input(images * side * side, self.latent_channels);
        let x = projection(g, "post_quant_conv", x, &[x.cols, x.cols, 1, 1]);
        let mut stage = Stage { g, grouping: Grouping { images, groups: self.norm_num_groups }, side };
        let widths: Vec<usize> = self.block_out_channels.iter().rev().copied().collect();
        let x = stage.convolve("decoder.conv_in", x, widths[0], Window::Same);
        let mut x = stage.middle("decoder.mid_block", x);
        for (level, &width) in widths.iter().enumerate() {
            let block = format!("decoder.up_blocks.{level}");
            x = stage.residuals(&block, x, width, self.layers_per_block + 1);
            if level + 1 < widths.len() {
                x = stage.convolve(&format!("{block}.upsamplers.0.conv"), x, width, Window::Double);
            }
        }
        stage.head("decoder", x, 3)
    }
}

/// Records layers, and follows the images' size through them.
struct Stage<'a> {
    g: &'a mut Recorder,
    grouping: Grouping,
    side: usize,
}

impl Stage<'_> {
    fn convolve(&mut self, name: &str, x: Value, outputs: usize, window: fn(usize) -> Window) -> Value {
        let ([weight, bias], window) = (weight_and_bias(self.g, name, &[outputs, x.cols, 3, 3]), window(self.side));
        self.side = window.output_side();
        self.g.convolution(x, weight, bias, window)
    }

    fn norm(&mut self, name: &str, x: Value) -> Value {
        let [scale, shift] = affine(self.g, name, x.cols);
        self.g.group_norm(x, scale, shift, self.grouping)
    }

    fn norm_and_convolve(&mut self, [norm, convolution]: [String; 2], x: Value, outputs: usize) -> Value {
        let x = self.norm(&norm, x);
        let x = self.g.activate(x, Activation::Silu);
        self.convolve(&convolution, x, outputs, Window::Same)
    }

    fn head(&mut self, half: &str, x: Value, outputs: usize) -> Value {
        self.norm_and_convolve([format!("{half}.conv_norm_out"), format!("{half}.conv_out")], x, outputs)
    }

    fn residual(&mut self, name: &str, x: Value, width: usize) -> Value {
        let shortcut = match x.cols {
            same if same == width => x,
            other => projection(self.g, &format!("{name}.conv_shortcut"), x, &[width, other, 1, 1]),
        };
        let branch = (1..=2)
            .fold(x, |x, n| self.norm_and_convolve([format!("{name}.norm{n}"), format!("{name}.conv{n}")], x, width));
        self.g.add(branch, shortcut)
    }

    fn residuals(&mut self, block: &str, x: Value, width: usize, count: usize) -> Value {
        (0..count).fold(x, |x, n| self.residual(&format!("{block}.resnets.{n}"), x, width))
    }

    fn middle(&mut self, block: &str, x: Value) -> Value {
        let name = |part: &str| format!("{block}.attentions.0.{part}");
        let x = self.residual(&format!("{block}.resnets.0"), x, x.cols);
        let normed = self.norm(&name("group_norm"), x);
        let [queries, keys, values] = ["to_q", "to_k", "to_v"].map(|part| dense(self.g, &name(part), normed, x.cols));
        let samples = self.grouping.images;
        let mixed = self.g.attention(Attention { queries, keys, values, extra: None, samples, heads: 1 });
        let branch = dense(self.g, &name("to_out.0"), mixed, x.cols);
        let x = self.g.add(branch, x);
        self.residual(&format!("{block}.resnets.1"), x, x.cols)
    }
}

fn read_parameter(file: &TensorFile, Parameter { name, shape, .. }: &Parameter, values: &mut [f32]) -> Result<()> {
    // The published files predate diffusers' present names for attention.
    let renames = [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")];
    let older = renames.iter().fold(name.clone(), |name, (new, old)| name.replace(new, old));
    let stored = file.read(if file.contains(&older) { &older } else { name }, shape)?;
    // Filters are stored `[out, in, taps]`, and applied `[out, taps, in]`.
    let (inputs, taps) =
        if let [_, inputs, height, width] = shape[..] { (inputs, height * width) } else { (values.len(), 1) };
    for (filter, stored) in values.chunks_exact_mut(inputs * taps).zip(stored.chunks_exact(inputs * taps)) {
        for (tap, filter) in filter.chunks_exact_mut(inputs).enumerate() {
            filter.iter_mut().zip(stored[tap..].iter().step_by(taps)).for_each(|(value, &stored)| *value = stored);
        }
    }
    Ok(())
}

type HalfGraph = fn(&VaeConfig, &mut Recorder, usize, usize) -> Value;

/// The encoder or the decoder. Its weights are read when it first runs.
struct Half {
    graph: HalfGraph,
    graphs: Graphs<usize>,
    /// Of its input.
    side: usize,
    channels: usize,
    network: Option<Box<dyn Network>>,
}

/// For images of one size. Latents are scaled.
pub struct Vae {
    config: VaeConfig,
    /// Without one, the weights are made up.
    file: Option<TensorFile>,
    engine: Engine,
    images_per_pass: usize,
    halves: [Half; 2],
}

impl Vae {
    pub fn open(folder: &Path, image_size: usize, engine: Engine) -> Result<Self> {
        let (config, file) = (VaeConfig::read(folder)?, TensorFile::open(&folder.join(WEIGHTS_FILE))?);
        Ok(Self::new(config, Some(file), image_size, engine))
    }

    /// With seeded random weights, to check an engine where there is no download.
    pub fn seeded(config: VaeConfig, image_size: usize, engine: Engine) -> Self {
        Self::new(config, None, image_size, engine)
    }

    fn new(config: VaeConfig, file: Option<TensorFile>, image_size: usize, engine: Engine) -> Self {
        let half = |graph, side, channels| Half { graph, graphs: Graphs::new(), side, channels, network: None };
        let encoder = half(VaeConfig::encoder as HalfGraph, image_size, 3);
        let decoder = half(VaeConfig::decoder, image_size / config.stride(), config.latent_channels);
        let images_per_pass = (PASS_PIXELS / image_size.pow(2)).max(1);
        Self { config, file, engine, images_per_pass, halves: [encoder, decoder] }
    }

    fn run(&mut self, half: usize, inputs: &[f32]) -> Result<Vec<f32>> {
        let Half { graph, graphs, side, channels, network } = &mut self.halves[half];
        let record = |g: &mut Recorder, images| graph(&self.config, g, images, *side);
        let read = |parameter: &Parameter, values: &mut [f32]| match &self.file {
            Some(file) => read_parameter(file, parameter, values),
            None => fill_random(parameter, values, 0),
        };
        let network = match network {
            Some(network) => network,
            None => network.insert(pretrained(self.engine, |g| record(g, 1), read)?),
        };
        let (image_len, mut outputs) = (*side * *side * *channels, Vec::new());
        for pass in inputs.chunks(self.images_per_pass * image_len) {
            let images = pass.len() / image_len;
            outputs.extend(network.forward(graphs.get(images, |g| record(g, images)), &[pass])?);
        }
        Ok(outputs)
    }

    /// Images in [−1, 1] to the means and the log-variances of their latents.
    pub fn encode(&mut self, images: &[f32]) -> Result<(Vec<f32>, Vec<f32>)> {
        let VaeConfig { latent_channels: channels, scaling_factor: scale, .. } = self.config;
        let moments = self.run(0, images)?;
        let pairs = moments.chunks_exact(2 * channels).flat_map(|pixel| pixel.iter().zip(&pixel[channels..]));
        Ok(pairs.map(|(mean, log_var)| (mean * scale, log_var.clamp(-30.0, 20.0) + 2.0 * scale.ln())).unzip())
    }

    pub fn decode(&mut self, latents: &[f32]) -> Result<Vec<f32>> {
        let unscaled: Vec<f32> = latents.iter().map(|latent| latent / self.config.scaling_factor).collect();
        self.run(1, &unscaled)
    }
}
