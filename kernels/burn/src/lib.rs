//! The `burn` engine: every operation as a few float32 tensor calls, differentiated by Burn.
//!
//! It is the plain version that the fused engine is tested against. It is a crate of its own because it is slow to
//! compile and seldom changes.

mod network;
mod ops;
mod products;

use anyhow::Result;
use burn_cuda::{Cuda, CudaDevice};
use burn_flex::Flex;
use nwm_graph::{Network, Weights};

use network::BurnNetwork;
use products::Products;

pub fn on_cpu(weights: Weights) -> Result<Box<dyn Network>> {
    Ok(Box::new(BurnNetwork::<Flex>::new(weights, Default::default(), Products::Exact)?))
}

/// The caller has made sure that the CUDA libraries load.
pub fn on_cuda(weights: Weights, ordinal: usize, has_tf32: bool) -> Result<Box<dyn Network>> {
    let products = if has_tf32 { Products::Tf32 } else { Products::Exact };
    Ok(Box::new(BurnNetwork::<Cuda>::new(weights, CudaDevice::new(ordinal), products)?))
}
