//! Recorded trajectories, and the way from their frames to training samples.

pub mod atomic;
pub mod cache;
pub mod check;
pub mod checksum;
pub mod draws;
pub mod frame;
#[cfg(test)]
mod fuzz;
mod gaussian;
pub mod health;
pub mod import;
pub mod index;
pub mod listing;
pub mod plot;
pub mod pose;
pub mod prefetch;
pub mod prior;
pub mod progress;
pub mod split;
pub mod synth;
pub mod training;
pub mod trajectory;
