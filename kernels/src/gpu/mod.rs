//! The fused engine on a GPU.
//!
//! A plan is lowered to a [`Program`] of kernel launches and matrix products, with no device in sight. A backend only
//! moves bytes and makes those calls, so that little is left that only an NVIDIA GPU can test.

mod backend;
pub mod cuda;
mod gemm;
mod kernel;
mod lower;
mod network;
mod program;
#[cfg(feature = "vulkan")]
pub(crate) mod vulkan;

pub use gemm::{Gemm, MatrixLayout, Product};
pub use kernel::Kernel;
pub(crate) use network::GpuNetwork;
pub use program::{Action, Call, Launch, Operand, Program, Space};
