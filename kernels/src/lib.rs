//! The operations that networks are written in, and the two engines that run them.

pub mod checks;
mod cpu;
mod cuda;
mod engine;
mod plan;

pub use engine::{Device, Engine, EngineKind, Precision};
pub use nwm_graph::*;
