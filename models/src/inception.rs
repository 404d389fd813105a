//! The pooled features of torchvision's Inception v3 (Szegedy et al., 2016), as torcheval's FID takes them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use nalgebra::DMatrix;

use crate::convnet::{Filters, Map, Window};
use crate::tensor_file::TensorFile;
use crate::vit::IMAGENET;

const SIDE: usize = 299;
const BATCH_NORM_EPSILON: f32 = 1e-3;

/// The convolutions by name, with their batch norms folded in.
pub struct Inception(HashMap<String, Filters>);

impl Inception {
    pub fn load(file: &TensorFile) -> Result<Self> {
        let layer = |name: &str| {
            let convolution = format!("{name}.conv");
            let shape: [usize; 4] = file.shape(&format!("{convolution}.weight"))?.try_into()?;
            ensure!(
                shape.iter().all(|len| (1..=2048).contains(len)) && shape[2] * shape[3] <= 25,
                "{name} is too large"
            );
            let mut filters = Filters::read(file, &convolution, shape)?;
            let read = |part: &str| file.read(&format!("{name}.bn.{part}"), &shape[..1]);
            let (scale, shift, mean, variance) =
                (read("weight")?, read("bias")?, read("running_mean")?, read("running_var")?);
            for (at, mut row) in filters.weight.row_iter_mut().enumerate() {
                let factor = scale[at] / (variance[at] + BATCH_NORM_EPSILON).sqrt();
                row *= factor;
                filters.bias[at] = shift[at] - mean[at] * factor;
            }
            Ok((name.into(), filters))
        };
        let network =
            Self(file.names().filter_map(|name| name.strip_suffix(".conv.weight")).map(layer).collect::<Result<_>>()?);
        // Only running it shows that every layer is there and fits.
        network.features(&[0; 3], [1; 2]).with_context(|| format!("{} is not Inception v3", file.name()))?;
        Ok(network)
    }

    /// 2,048 numbers. `pixels` is `[height, width, 3]`.
    pub fn features(&self, pixels: &[u8], size: [usize; 2]) -> Result<Vec<f32>> {
        let mut x = self.chain("Conv2d_", &input(pixels, size), "1a_3x3/2 2a_3x3/1 2b_3x3 max 3b_1x1 4a_3x3/1 max")?;
        let fan = |module: &str, x: &Map, branches: &[&str]| -> Result<Map> {
            let prefix = format!("Mixed_{module}.branch");
            Ok(Map::join(&branches.iter().map(|layers| self.chain(&prefix, x, layers)).collect::<Result<Vec<_>>>()?))
        };
        for module in ["5b", "5c", "5d"] {
            x = fan(module, &x, &["1x1", "5x5_1 5x5_2", "3x3dbl_1 3x3dbl_2 3x3dbl_3", "mean _pool"])?;
        }
        x = fan("6a", &x, &["3x3/2", "3x3dbl_1 3x3dbl_2 3x3dbl_3/2", "max"])?;
        for module in ["6b", "6c", "6d", "6e"] {
            x = fan(
                module,
                &x,
                &["1x1", "7x7_1 7x7_2 7x7_3", "7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5", "mean _pool"],
            )?;
        }
        x = fan("7a", &x, &["3x3_1 3x3_2/2", "7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4/2", "max"])?;
        for module in ["7b", "7c"] {
            x = Map::join(&[
                fan(module, &x, &["1x1"])?,
                fan(module, &fan(module, &x, &["3x3_1"])?, &["3x3_2a", "3x3_2b"])?,
                fan(module, &fan(module, &x, &["3x3dbl_1 3x3dbl_2"])?, &["3x3dbl_3a", "3x3dbl_3b"])?,
                fan(module, &x, &["mean _pool"])?,
            ]);
        }
        Ok(x.values.column_mean().as_slice().into())
    }

    /// `layers` are `max` and `mean` for pooling, and the ends of convolutions' names. Those with a stride after a
    /// slash have no padding.
    fn chain(&self, prefix: &str, x: &Map, layers: &str) -> Result<Map> {
        let apply = |x: Map, layer: &str| {
            let (name, stride) = layer.split_once('/').unzip();
            let name = format!("{prefix}{}", name.unwrap_or(layer));
            match (layer, self.0.get(&name), stride.map(str::parse).transpose()?) {
                ("max", ..) => Ok(x.max_pool()),
                ("mean", ..) => Ok(x.average_pool()),
                (_, Some(filters), Some(stride)) => filters.apply(&x, Window { stride, ..Window::HALVING }),
                (_, Some(filters), None) => filters.apply(&x, Window::padded(filters.size)),
                (_, None, _) => anyhow::bail!("it has no {name}"),
            }
        };
        layers.split(' ').try_fold(x.clone(), apply)
    }
}

/// Resized bilinearly with no antialiasing. torchvision then undoes a normalisation that torcheval never applied.
fn input(pixels: &[u8], size: [usize; 2]) -> Map {
    let neighbours = |at: usize, len: usize| {
        let place = ((at as f32 + 0.5) * (len as f32 / SIDE as f32) - 0.5).max(0.0);
        [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(len - 1), place.fract())]
    };
    let value = |channel: usize, pixel: usize| {
        let (rows, columns) = (neighbours(pixel / SIDE, size[0]), neighbours(pixel % SIDE, size[1]));
        let at = |y: usize, x: usize| f32::from(pixels[3 * (y * size[1] + x) + channel]) / 255.0;
        let terms = rows.into_iter().flat_map(|(y, down)| columns.map(|(x, across)| at(y, x) * down * across));
        2.0 * (terms.sum::<f32>() * IMAGENET[1][channel] + IMAGENET[0][channel]) - 1.0
    };
    Map { size: [SIDE; 2], values: DMatrix::from_fn(3, SIDE * SIDE, value) }
}
