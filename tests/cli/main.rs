//! Tests that run the binary as a user would, or hold its parts against other programs.

mod bad_input;
mod cache;
mod checkpoints;
mod config;
mod data;
mod engines;
mod evaluation;
mod failures;
mod gpu_programs;
mod gpu_runs;
mod imagining;
mod importing;
mod metrics;
mod processes;
mod ranks;
mod readme;
mod references;
mod serving;
mod suites;
mod support;
mod training;
mod upstream;
mod watching;
