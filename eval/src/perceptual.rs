//! The bundled perceptual distance: one minus the cosine between two images' centred DINOv2-S class tokens.

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::frame::{self, FilterType};
use nwm_kernels::Engine;
use nwm_models::dino::{Dino, IMAGE_SIZE};
use nwm_models::tensor_file::TensorFile;
use rayon::prelude::*;

static WEIGHTS: &[u8] = include_bytes!("../weights/dinov2-small.int8.safetensors");
const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
const IMAGES_PER_PASS: usize = 8;

pub struct Perceptual(Dino);

/// Centred, and of length 1.
pub struct Embedding(Vec<f64>);

impl Perceptual {
    pub fn load(engine: Engine) -> Result<Self> {
        Ok(Self(Dino::load(&TensorFile::embedded("the bundled DINOv2 weights", WEIGHTS)?, engine)?))
    }

    pub fn embed(&mut self, images: &[RgbImage]) -> Result<Vec<Embedding>> {
        let mut embeddings = Vec::new();
        for pass in images.chunks(IMAGES_PER_PASS) {
            let pixels: Vec<_> = pass.par_iter().map(normalized).collect();
            embeddings.extend(self.0.class_tokens(&pixels)?.iter().map(|token| Embedding::of(token)));
        }
        Ok(embeddings)
    }
}

fn normalized(image: &RgbImage) -> Vec<f32> {
    let resized = frame::resize(image, IMAGE_SIZE, FilterType::CatmullRom);
    let channel = |value: u8, at: usize| (f32::from(value) / 255.0 - IMAGENET_MEAN[at]) / IMAGENET_DEVIATION[at];
    resized.pixels().flat_map(|pixel| [0, 1, 2].map(|at| channel(pixel[at], at))).collect()
}

impl Embedding {
    fn of(token: &[f32]) -> Self {
        let mean = token.iter().map(|&value| f64::from(value)).sum::<f64>() / token.len() as f64;
        let centred = || token.iter().map(|&value| f64::from(value) - mean);
        let length = centred().map(|value| value * value).sum::<f64>().sqrt();
        Self(centred().map(|value| value / length).collect())
    }

    /// Half the squared distance equals one minus the cosine, and is exactly zero for equal images.
    pub fn distance(&self, other: &Self) -> f64 {
        self.0.iter().zip(&other.0).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / 2.0
    }
}
