//! Using a trained model: imagining frames, planning moves, and scoring both.

pub mod compare;
pub mod dreamer;
pub mod metrics;
pub mod pictures;
pub mod planning;
pub mod robot;
pub mod suites;
pub mod tokenizer;
pub mod world_model;
