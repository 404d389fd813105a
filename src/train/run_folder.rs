//! A run's folder: its lock, its log and its metrics.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use nwm_datasets::atomic;
use nwm_kernels::Layout;
use serde_json::Value;

use crate::checkpoint::Shelf;
use crate::config::Config;
use crate::log;

const METRICS_FILE: &str = "metrics.jsonl";
const CONFIG_FILE: &str = "config.yaml";
const CONFIG_HEADING: &str = "# Every setting of this run. nwm writes this file anew at each start.\n";

pub struct RunFolder {
    path: PathBuf,
    pub shelf: Shelf,
    /// Also the lock, which the system releases however the process ends. Only rank 0 has it, and only it writes.
    log: Option<File>,
}

impl RunFolder {
    /// For the ranks after 0.
    pub fn watch(path: PathBuf) -> Self {
        Self { shelf: Shelf::of_run(&path), path, log: None }
    }

    /// Changes nothing that is already there.
    pub fn lock(path: PathBuf) -> Result<Self> {
        let open = || {
            fs::create_dir_all(&path)
                .and_then(|()| File::options().create(true).append(true).open(path.join("log.txt")))
        };
        let log = open().with_context(|| format!("cannot write to {} (choose another results_dir)", path.display()))?;
        let locked = log.try_lock();
        if let Err(TryLockError::WouldBlock) = locked {
            bail!("another run is writing to {}; stop it, or choose another run_name", path.display());
        }
        let (config, shelf) = (path.join(CONFIG_FILE), Shelf::of_run(&path));
        ensure!(
            fs::read(&config).ok().is_none_or(|text| text.starts_with(CONFIG_HEADING.as_bytes())),
            "the run would overwrite {}, which nwm did not write; move that file, or choose another run_name",
            config.display()
        );
        atomic::try_folder(&shelf.folder)?;
        let folder = Self { path, shelf, log: Some(log) };
        if let Err(error) = locked {
            folder
                .say(&format!("Warning: this file system has no locks ({error}), so a second run would go unnoticed"));
        }
        Ok(folder)
    }

    pub fn evaluations(&self) -> PathBuf {
        self.path.join("eval")
    }

    /// Refuses a disk that cannot take one checkpoint, and warns of one that cannot take all that are to be kept.
    pub fn check_room(&self, layout: &Layout, keep_last: usize) -> Result<()> {
        let (folder, each) = (&self.shelf.folder, 16 * layout.count() as u64);
        // What a killed run left half written is room too.
        self.shelf.tidy()?;
        let (free, to_come) = (fs4::available_space(folder)?, (keep_last + 1).saturating_sub(self.shelf.list()?.len()));
        let room =
            format!("{} has {} free, and a checkpoint takes {}", folder.display(), HumanBytes(free), HumanBytes(each));
        ensure!(free >= each, "{room}; make room, or choose another results_dir");
        if free < each * to_come as u64 {
            self.say(&format!("Warning: {room}. That is too little to keep {keep_last} and write one more."));
        }
        Ok(())
    }

    pub fn try_evaluations(&self) -> Result<()> {
        atomic::try_folder(&self.evaluations())
    }

    /// Records the settings, and sets aside the metrics of steps that will be taken again.
    pub fn begin(&self, config: &Config, step: u64) -> Result<()> {
        let settings = CONFIG_HEADING.to_owned() + &serde_saphyr::to_string(&config.to_tree()?)?;
        atomic::write_file(&self.path.join(CONFIG_FILE), settings.as_bytes())?;
        let path = self.path.join(METRICS_FILE);
        let earlier = path
            .exists()
            .then(|| fs::read(&path))
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))?;
        let lines = earlier.iter().flat_map(|bytes| bytes.split(|&byte| byte == b'\n'));
        // A kill may have left half a line.
        let (kept, abandoned): (Vec<Value>, _) =
            lines.flat_map(serde_json::from_slice).partition(|line: &Value| line["step"].as_u64() <= Some(step));
        abandoned.iter().for_each(|line| self.append("metrics.abandoned.jsonl", line));
        atomic::write_file(&path, String::from_iter(kept.iter().map(|line| format!("{line}\n"))).as_bytes())?;
        self.shelf.tidy()
    }

    /// A full disk must not end the run, so a line that cannot be written is only shown.
    pub fn say(&self, message: &str) {
        let Some(mut log) = self.log.as_ref() else { return };
        let line = format!("[{}] {message}", jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S"));
        log::to_stderr(&line);
        let _ = log.write_all(format!("{line}\n").as_bytes());
    }

    pub fn record(&self, metrics: &Value) {
        if self.log.is_some() {
            self.append(METRICS_FILE, metrics);
        }
    }

    fn append(&self, name: &str, metrics: &Value) {
        let file = File::options().create(true).append(true).open(self.path.join(name));
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{metrics}\n").as_bytes())) {
            self.say(&format!("Warning: cannot write {name}: {error}"));
        }
    }
}
