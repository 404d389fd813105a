//! Navigation world models: the `nwm` command, and what it does with a trained model as a library.
//!
//! [`open`] gives a [`WorldModel`], which predicts, plans and ranks. [`evaluate`] scores a checkpoint, and [`export`]
//! makes a file to share. `examples/navigate.rs` is a whole program.
//!
//! ```no_run
//! # fn main() -> anyhow::Result<()> {
//! let mut model = nwm::open("logs/quickstart".as_ref(), &Default::default(), &Default::default())?;
//! let context = model.observe(&[nwm::read_image("now.jpg".as_ref())?])?;
//! let ahead = nwm::Action { forward: 0.5, ..Default::default() };
//! model.predict(&context, &[ahead], 0)?.frames[0].save("ahead.png")?;
//! # Ok(()) }
//! ```

mod checkpoint;
mod cli;
mod commands;
mod config;
mod data;
mod evaluation;
mod exit;
mod hardware;
mod host;
mod hub;
mod launch;
mod log;
mod memory;
mod parity;
mod report;
mod robot;
mod self_check;
mod serve;
mod train;
mod trained;

pub use cli::{Evaluation, Hardware, Options, Sampling, Units, WhichWeights};
pub use config::{Auto, Override};
pub use evaluation::{Evaluated, evaluate};
pub use image::RgbImage;
pub use nwm_datasets::frame::read as read_image;
pub use nwm_datasets::pose::Pose;
pub use nwm_eval::dreamer::Conventions;
pub use nwm_eval::metrics::Metric;
pub use nwm_eval::planning::{Candidate, Constraint, Cost, Plan, Search};
pub use nwm_eval::robot::Action;
pub use nwm_eval::suites::{Report, Suite};
pub use nwm_eval::world_model::{Context, Prediction, WorldModel};
pub use nwm_kernels::{Device, EngineKind};
pub use nwm_models::sampler::Method;
pub use trained::{export, open};

use exit::{Failure, Signalled};

/// Runs the command line.
pub fn main() -> std::process::ExitCode {
    host::keep_freed_memory();
    commands::run(<cli::Cli as clap::Parser>::parse().command).map_or_else(|error| exit::report(&error), |()| 0).into()
}
