//! DINOv2-S (Oquab et al., 2023), from the int8 file that `eval/weights/make.py` writes.

use anyhow::Result;
use nwm_kernels::{Activation, Engine, Parameter};

use crate::tensor_file::TensorFile;
use crate::vit::{Design, IMAGENET, Vit};

const DESIGN: Design = Design {
    width: 384,
    patch: 14,
    activation: Activation::Gelu,
    first_norm: false,
    last_norm: true,
    statistics: IMAGENET,
};

pub fn load(file: &TensorFile, engine: Engine) -> Result<Vit> {
    Vit::load(DESIGN, engine, |Parameter { name, shape, .. }, values| {
        file.read_into(name, shape, values)?;
        let scales = format!("{name}.scale");
        if file.contains(&scales) {
            for (row, scale) in values.chunks_exact_mut(shape[1]).zip(file.read(&scales, &shape[..1])?) {
                row.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(())
    })
}
