//! The networks, each written once over the operations of `nwm_kernels`, and the mathematics of diffusion.
//!
//! Images and latents are channels-last everywhere: `[side, side, channels]`.

pub mod cdit;
pub mod denoiser;
pub mod dino;
pub mod init;
mod layers;
pub mod objective;
pub mod sampler;
pub mod tensor_file;
pub mod vae;
