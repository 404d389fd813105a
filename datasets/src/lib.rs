//! Recorded trajectories, and the way from their frames to training samples.

pub mod atomic;
pub mod cache;
pub mod check;
pub mod checksum;
pub mod draws;
pub mod frame;
mod pickle;
pub mod pose;
pub mod prefetch;
pub mod progress;
pub mod split;
pub mod synth;
pub mod training;
pub mod trajectory;
