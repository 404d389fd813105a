//! The networks, each written once over the operations of `nwm_kernels`, and the mathematics of diffusion.
//!
//! Images and latents are channels-last everywhere: `[side, side, channels]`.

pub mod alexnet;
pub mod cdit;
mod convnet;
pub mod denoiser;
pub mod dino;
pub mod dreamsim;
pub mod inception;
pub mod init;
mod layers;
pub mod objective;
pub mod sampler;
pub mod tensor_file;
pub mod vae;
pub mod vit;
