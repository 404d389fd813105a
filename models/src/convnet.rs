//! The few layers that AlexNet and Inception need, in float32 on the host, one picture to a thread.

use anyhow::{Result, ensure};
use nalgebra::DMatrix;

use crate::tensor_file::TensorFile;

/// A picture, or a layer's response to one.
#[derive(Clone)]
pub struct Map {
    /// Height and width.
    pub size: [usize; 2],
    /// A column of channels for each pixel.
    pub values: DMatrix<f32>,
}

/// How a filter moves, down and across.
#[derive(Clone, Copy)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: usize,
    pub padding: [usize; 2],
}

impl Window {
    pub const HALVING: Window = Window { size: [3; 2], stride: 2, padding: [0; 2] };

    /// Leaves a map's size as it is.
    pub fn padded(size: [usize; 2]) -> Self {
        Self { size, stride: 1, padding: size.map(|len| len / 2) }
    }
}

impl Map {
    /// Calls `visit` for each pixel of the result, with each place in its window that is not padding and the
    /// channels there.
    fn slide(&self, window: Window, channels: usize, start: f32, visit: impl Fn(&mut [f32], usize, &[f32])) -> Map {
        let Window { size: [height, width], stride, padding } = window;
        let size = [0, 1].map(|axis| (self.size[axis] + 2 * padding[axis] - window.size[axis]) / stride + 1);
        let (mut values, depth) = (DMatrix::from_element(channels, size[0] * size[1], start), self.values.nrows());
        for (pixel, column) in values.as_mut_slice().chunks_exact_mut(channels).enumerate() {
            for place in 0..height * width {
                let y = (pixel / size[1] * stride + place / width).wrapping_sub(padding[0]);
                let x = (pixel % size[1] * stride + place % width).wrapping_sub(padding[1]);
                if y < self.size[0] && x < self.size[1] {
                    visit(column, place, &self.values.as_slice()[(y * self.size[1] + x) * depth..][..depth]);
                }
            }
        }
        Map { size, values }
    }

    pub fn max_pool(&self) -> Map {
        self.slide(Window::HALVING, self.values.nrows(), f32::MIN, |most, _, channels| {
            most.iter_mut().zip(channels).for_each(|(most, &value)| *most = most.max(value));
        })
    }

    /// Over 3 × 3, with the padding counted.
    pub fn average_pool(&self) -> Map {
        self.slide(Window::padded([3; 2]), self.values.nrows(), 0.0, |mean, _, channels| {
            mean.iter_mut().zip(channels).for_each(|(mean, value)| *mean += value / 9.0);
        })
    }

    pub fn join(parts: &[Map]) -> Map {
        let (size, channels) = (parts[0].size, parts.iter().map(|part| part.values.nrows()).sum());
        let mut values = Vec::with_capacity(channels * size[0] * size[1]);
        for pixel in 0..size[0] * size[1] {
            parts.iter().for_each(|part| values.extend(part.values.column(pixel).as_slice()));
        }
        Map { size, values: DMatrix::from_vec(channels, size[0] * size[1], values) }
    }
}

/// A convolution and a ReLU.
pub struct Filters {
    pub size: [usize; 2],
    /// `[outputs, height·width·inputs]`
    pub weight: DMatrix<f32>,
    pub bias: Vec<f32>,
}

impl Filters {
    /// With no bias.
    pub fn read(file: &TensorFile, name: &str, shape: [usize; 4]) -> Result<Self> {
        let ([outputs, inputs, height, width], stored) = (shape, file.read(&format!("{name}.weight"), &shape)?);
        let at = |output, column| stored[(output * inputs + column % inputs) * height * width + column / inputs];
        let weight = DMatrix::from_fn(outputs, height * width * inputs, at);
        Ok(Self { size: [height, width], weight, bias: vec![0.0; outputs] })
    }

    pub fn apply(&self, map: &Map, window: Window) -> Result<Map> {
        let fits = window.size.iter().product::<usize>() * map.values.nrows() == self.weight.ncols();
        ensure!(fits, "the weights are those of another network");
        let patches = (window.size != [1; 2]).then(|| {
            map.slide(window, self.weight.ncols(), 0.0, |patch, place, channels| {
                patch[place * channels.len()..][..channels.len()].copy_from_slice(channels);
            })
        });
        let Map { size, values } = patches.as_ref().unwrap_or(map);
        let mut values = &self.weight * values;
        for pixel in values.as_mut_slice().chunks_exact_mut(self.bias.len()) {
            pixel.iter_mut().zip(&self.bias).for_each(|(value, bias)| *value = (*value + bias).max(0.0));
        }
        nwm_kernels::pulse::beat();
        Ok(Map { size: *size, values })
    }
}
