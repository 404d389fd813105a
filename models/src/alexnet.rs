//! The features that LPIPS (Zhang et al., 2018) compares, from torchvision's AlexNet and LPIPS's own weights.

use anyhow::{Result, ensure};
use nalgebra::DMatrix;

use crate::convnet::{Filters, Map, Window};
use crate::tensor_file::TensorFile;

/// Each convolution's place in torchvision's `features`, and its shape.
const LAYERS: [(usize, [usize; 4]); 5] =
    [(0, [64, 3, 11, 11]), (3, [192, 64, 5, 5]), (6, [384, 192, 3, 3]), (8, [256, 384, 3, 3]), (10, [256, 256, 3, 3])];
const FIRST_WINDOW: Window = Window { size: [11; 2], stride: 4, padding: [2; 2] };
const SHIFT: [f32; 3] = [-0.030, -0.088, -0.188];
const SCALE: [f32; 3] = [0.458, 0.448, 0.450];
/// A smaller picture leaves nothing after the second pooling.
pub const MIN_SIDE: usize = 31;

/// Each convolution, and the weight of each of its channels.
pub struct Lpips(Vec<(Filters, Vec<f32>)>);

impl Lpips {
    pub fn load(alexnet: &TensorFile, heads: &TensorFile) -> Result<Self> {
        let layer = |(index, (place, shape)): (usize, (usize, [usize; 4]))| {
            let name = format!("features.{place}");
            let mut filters = Filters::read(alexnet, &name, shape)?;
            filters.bias = alexnet.read(&format!("{name}.bias"), &shape[..1])?;
            let weights = heads.read(&format!("lin{index}.model.1.weight"), &[1, shape[0], 1, 1])?;
            ensure!(weights.iter().all(|&weight| weight >= 0.0), "{} has negative weights", heads.name());
            Ok((filters, weights))
        };
        LAYERS.into_iter().enumerate().map(layer).collect::<Result<_>>().map(Self)
    }

    /// LPIPS is the squared distance between two of these. `pixels` is `[height, width, 3]`.
    pub fn features(&self, pixels: &[u8], size: [usize; 2]) -> Result<Vec<f32>> {
        ensure!(size.iter().all(|&side| side >= MIN_SIDE), "LPIPS needs pictures of {MIN_SIDE} pixels a side or more");
        let scaled = |at: usize, pixel| (f32::from(pixels[3 * pixel + at]) / 127.5 - 1.0 - SHIFT[at]) / SCALE[at];
        let (mut map, mut features) =
            (Map { size, values: DMatrix::from_fn(3, size[0] * size[1], scaled) }, Vec::new());
        for (index, (filters, weights)) in self.0.iter().enumerate() {
            map = match index {
                0 => filters.apply(&map, FIRST_WINDOW)?,
                1 | 2 => filters.apply(&map.max_pool(), Window::padded(filters.size))?,
                _ => filters.apply(&map, Window::padded(filters.size))?,
            };
            let roots = Vec::from_iter(weights.iter().map(|weight| (weight / map.values.ncols() as f32).sqrt()));
            for pixel in map.values.column_iter() {
                let length = pixel.norm() + 1e-10;
                features.extend(pixel.iter().zip(&roots).map(|(value, root)| value / length * root));
            }
        }
        Ok(features)
    }
}
