//! The fused engine on the CPU.

mod attention;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_bf16.rs")]
mod bf16;
mod convolution;
mod elementwise;
mod execute;
mod loss;
mod matrix;
mod network;
mod norm;
mod optimizer;
mod product;
mod tasks;
mod vector;

pub use bf16::available as has_bf16;
pub use network::CpuNetwork;
