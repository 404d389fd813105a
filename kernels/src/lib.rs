//! The operations that networks are written in, and the two engines that run them.

pub mod checks;
mod cpu;
mod engine;
pub mod gpu;
pub mod limit;
mod plan;
pub mod profile;
pub mod ranks;

pub use engine::{Device, Engine, EngineKind, Precision};
pub use nwm_graph::*;
pub use plan::{Factor, Pass, Target};
