//! DreamSim's recipe, which `perceptual` shares: one minus the cosine between two pictures' centred features.

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::frame::{self, FilterType};
use nwm_models::vit::IMAGE_SIZE;
use rayon::prelude::*;

/// Centred, and of length √½, so that the squared distance between two is the score, and exactly zero for equal ones.
pub fn embed(images: &[RgbImage], network: impl FnOnce(&[Vec<u8>]) -> Result<Vec<Vec<f32>>>) -> Result<Vec<Vec<f32>>> {
    let resize = |image| frame::resize(image, IMAGE_SIZE, FilterType::CatmullRom).into_raw();
    let normalize = |features: Vec<f32>| {
        let mean = features.iter().map(|&value| f64::from(value)).sum::<f64>() / features.len() as f64;
        let centred = || features.iter().map(|&value| f64::from(value) - mean);
        let length = (2.0 * centred().map(|value| value * value).sum::<f64>()).sqrt();
        centred().map(|value| (value / length) as f32).collect()
    };
    Ok(network(&images.par_iter().map(resize).collect::<Vec<_>>())?.into_iter().map(normalize).collect())
}
