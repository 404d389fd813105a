//! A run's folder: its lock, its log and its metrics.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use nwm_datasets::atomic;
use serde_json::Value;

use crate::checkpoint::Shelf;
use crate::config::Config;
use crate::log;

const METRICS_FILE: &str = "metrics.jsonl";

pub struct RunFolder {
    path: PathBuf,
    pub shelf: Shelf,
    /// Also the lock, which the system releases however the process ends.
    log: File,
}

impl RunFolder {
    /// Changes nothing that is already there.
    pub fn lock(path: PathBuf) -> Result<Self> {
        let open = || {
            fs::create_dir_all(&path)
                .and_then(|()| File::options().create(true).append(true).open(path.join("log.txt")))
        };
        let log = open().with_context(|| format!("cannot write to {} (choose another results_dir)", path.display()))?;
        // Some network file systems have no locks. There the run goes on without one.
        if let Err(TryLockError::WouldBlock) = log.try_lock() {
            bail!("another run is writing to {}; stop it, or choose another run_name", path.display());
        }
        Ok(Self { shelf: Shelf::of_run(&path), path, log })
    }

    pub fn evaluations(&self) -> PathBuf {
        self.path.join("eval")
    }

    /// Records the settings, and forgets the metrics of steps that will be taken again.
    pub fn begin(&self, config: &Config, step: u64) -> Result<()> {
        atomic::write_file(&self.path.join("config.yaml"), serde_saphyr::to_string(&config.to_tree()?)?.as_bytes())?;
        let path = self.path.join(METRICS_FILE);
        let earlier = if path.exists() {
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?
        } else {
            Vec::new()
        };
        let done = |line: &&[u8]| {
            line.ends_with(b"\n")
                && serde_json::from_slice::<Value>(line).is_ok_and(|it| it["step"].as_u64() <= Some(step))
        };
        atomic::write_file(
            &path,
            &Vec::from_iter(earlier.split_inclusive(|&byte| byte == b'\n').filter(done)).concat(),
        )?;
        self.shelf.tidy()
    }

    /// A full disk must not end the run, so a line that cannot be written is only shown.
    pub fn say(&self, message: &str) {
        let line = format!("[{}] {message}", jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S"));
        log::to_stderr(&line);
        let _ = (&self.log).write_all(format!("{line}\n").as_bytes());
    }

    pub fn record(&self, metrics: &Value) {
        let file = File::options().create(true).append(true).open(self.path.join(METRICS_FILE));
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{metrics}\n").as_bytes())) {
            self.say(&format!("Warning: cannot write {METRICS_FILE}: {error}"));
        }
    }
}
