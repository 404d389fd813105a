//! Using a trained model: turning its latents into pictures, and scoring them.

pub mod compare;
pub mod metrics;
mod perceptual;
mod pictures;
pub mod quick;
pub mod tokenizer;
