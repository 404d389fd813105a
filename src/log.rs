//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

use anyhow::Result;
use serde::Serialize;

use crate::cli::Output;

/// A closed terminal must not end a run, so a failure is ignored.
pub fn to_stderr(line: &str) {
    let _ = nwm_datasets::progress::above(|| stderr().write_all(format!("{line}\n").as_bytes()));
}

pub fn to_stdout(line: &str) -> Result<()> {
    Ok(writeln!(stdout(), "{line}")?)
}

impl Output {
    pub fn print(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        let result = if self.json { serde_json::to_string(json)? } else { text.to_string() };
        to_stdout(&result)
    }
}

/// With commas between the thousands.
pub fn grouped(count: usize) -> impl Display {
    indicatif::HumanCount(count as u64)
}
