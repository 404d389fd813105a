//! Between pictures and the latents that a CDiT works on.

use std::path::Path;

use anyhow::{Result, ensure};
use image::RgbImage;
use nwm_datasets::cache::{LatentFormat, Posterior};
use nwm_datasets::{checksum, frame};
use nwm_kernels::Engine;
use nwm_models::vae::{CONFIG_FILE, Vae, VaeConfig, WEIGHTS_FILE};

pub struct Tokenizer {
    /// Without one, pixels are their own latents.
    vae: Option<(Vae, Box<Path>)>,
    pub image_size: usize,
    /// Of a latent.
    pub side: usize,
    pub channels: usize,
}

impl Tokenizer {
    pub fn pixels(image_size: usize) -> Self {
        Self { vae: None, image_size, side: image_size, channels: 3 }
    }

    pub fn vae(folder: &Path, image_size: usize, engine: Engine) -> Result<Self> {
        let config = VaeConfig::read(folder)?;
        let (stride, channels) = (config.stride(), config.latent_channels);
        ensure!(
            image_size.is_multiple_of(stride),
            "image_size {image_size} must be a multiple of the VAE's stride, {stride}"
        );
        let vae = Some((Vae::open(folder, image_size, engine)?, folder.into()));
        Ok(Self { vae, image_size, side: image_size / stride, channels })
    }

    fn latent_len(&self) -> usize {
        self.side * self.side * self.channels
    }

    /// Reads the weights whole, to hash them.
    pub fn format(&self) -> Result<LatentFormat> {
        let identity = match &self.vae {
            None => "pixels".into(),
            Some((_, folder)) => {
                format!("vae-{}", checksum::of_files(&[CONFIG_FILE, WEIGHTS_FILE].map(|file| folder.join(file)))?)
            }
        };
        let (image_size, latent_len, has_variance) = (self.image_size, self.latent_len(), self.vae.is_some());
        Ok(LatentFormat { identity, image_size, latent_len, has_variance })
    }

    pub fn encode(&mut self, images: &[RgbImage]) -> Result<Vec<Posterior>> {
        self.encode_pixels(frame::to_floats(images))
    }

    /// `pixels` is `[images, size, size, 3]`, in [−1, 1].
    pub fn encode_pixels(&mut self, pixels: Vec<f32>) -> Result<Vec<Posterior>> {
        let len = self.latent_len();
        let (means, log_variances) = match &mut self.vae {
            Some((vae, _)) => vae.encode(&pixels)?,
            None => (pixels, Vec::new()),
        };
        let mut log_variances = log_variances.chunks_exact(len);
        let posterior = |mean: &[f32]| Posterior {
            mean: mean.into(),
            log_variance: log_variances.next().unwrap_or_default().into(),
        };
        Ok(means.chunks_exact(len).map(posterior).collect())
    }

    pub fn decode(&mut self, latents: &[f32]) -> Result<Vec<RgbImage>> {
        Ok(frame::from_floats(&self.decode_pixels(latents)?, self.image_size))
    }

    pub fn decode_pixels(&mut self, latents: &[f32]) -> Result<Vec<f32>> {
        self.vae.as_mut().map_or_else(|| Ok(latents.into()), |(vae, _)| vae.decode(latents))
    }
}
