//! The seam between networks and hardware.
//!
//! A network records itself as a [`Graph`] of coarse operations on matrices. An engine holds its [`Weights`] as a
//! [`Network`], and runs such graphs over them.

mod graph;
mod network;
mod ops;
mod pages;
pub mod pulse;
mod weights;

pub use graph::{Graph, Node, Recorder, Value};
pub use network::{Buffer, EngineFailure, Network, StepReport, Update};
pub use ops::*;
pub use pages::Pages;
pub use weights::{Layout, MAX_RANKS, Parameter, Weights};
