//! `nwm init`, `nwm schema` and `nwm completions`.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use clap::CommandFactory;
use serde_json::json;

use crate::cli::{Cli, InitArgs, READY_FILES};
use crate::{config, log};

pub fn init(InitArgs { name, out, output }: InitArgs) -> Result<()> {
    let (_, file, text) = READY_FILES.into_iter().find(|ready| ready.0 == name).expect("clap knows the names");
    let path = out.unwrap_or(file.into());
    let written = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {} (name a new file with --out)", path.display()))?;
    output.print(&json!({ "file": path }), format!("Wrote {}", path.display()))
}

pub fn schema() -> Result<()> {
    log::to_stdout(&serde_json::to_string_pretty(&config::schema())?)
}

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "nwm", &mut script);
    log::to_stdout(String::from_utf8(script)?.trim_end())
}
