//! A run's folder: its lock, its log, its metrics and its report.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use nwm_datasets::{atomic, listing};
use nwm_eval::suites::Report;
use nwm_kernels::Layout;
use serde_json::Value;

use super::events::Events;
use crate::checkpoint::{Shelf, step_name};
use crate::config::Config;
use crate::log;
use crate::report::{self, REPORT_FILE};

pub const EVALUATIONS: &str = "eval";
pub const METRICS_FILE: &str = "metrics.jsonl";
pub const CONFIG_FILE: &str = "config.yaml";
const CONFIG_HEADING: &str = "# Every setting of this run. nwm writes this file anew at each start.\n";

pub struct RunFolder {
    path: PathBuf,
    pub shelf: Shelf,
    /// Also the lock, which the system releases however the process ends. Only rank 0 has it, and only it writes.
    log: Option<File>,
    /// On rank 0, once the run has begun.
    events: Option<Events>,
}

impl RunFolder {
    /// For the ranks after 0.
    pub fn watch(path: PathBuf) -> Self {
        Self { shelf: Shelf::of_run(&path), path, log: None, events: None }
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
        let folder = Self { path, shelf, log: Some(log), events: None };
        if let Err(error) = locked {
            folder
                .say(&format!("Warning: this file system has no locks ({error}), so a second run would go unnoticed"));
        }
        Ok(folder)
    }

    pub fn evaluations(&self) -> PathBuf {
        self.path.join(EVALUATIONS)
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

    /// Records the settings, and sets aside the metrics and evaluations of steps that will be taken again.
    pub fn begin(&mut self, config: &Config, step: u64) -> Result<()> {
        let settings = CONFIG_HEADING.to_owned() + &serde_saphyr::to_string(&config.to_tree()?)?;
        atomic::write_file(&self.path.join(CONFIG_FILE), settings.as_bytes())?;
        let path = self.path.join(METRICS_FILE);
        let (kept, abandoned): (Vec<_>, _) =
            json_lines(&path)?.into_iter().partition(|line| line["step"].as_u64() <= Some(step));
        abandoned.iter().for_each(|line| self.append("metrics.abandoned.jsonl", line));
        atomic::write_file(&path, String::from_iter(kept.iter().map(|line| format!("{line}\n"))).as_bytes())?;
        self.abandon_evaluations(step).context("cannot set later evaluations aside")?;
        self.events = Some(Events::create(&self.path.join("tensorboard"), step).context("cannot start an event file")?);
        self.shelf.tidy()
    }

    fn abandon_evaluations(&self, after: u64) -> Result<()> {
        let aside = self.path.join("eval.abandoned");
        for folder in listing::visible(&self.evaluations()).unwrap_or_default() {
            let step = listing::stem(&folder);
            if step.parse().is_ok_and(|step: u64| step > after) {
                let vacant = (1..).map(|number| aside.join(format!("{step}-{number}"))).find(|name| !name.exists());
                fs::create_dir_all(&aside)?;
                fs::rename(&folder, vacant.expect("numbers do not end"))?;
            }
        }
        Ok(())
    }

    /// A full disk must not end the run, so a line that cannot be written is only shown.
    pub fn say(&self, message: &str) {
        let Some(mut log) = self.log.as_ref() else { return };
        let line = format!("[{}] {message}", jiff::Zoned::now().strftime("%Y-%m-%d %H:%M:%S"));
        log::to_stderr(&line);
        let _ = log.write_all(format!("{line}\n").as_bytes());
    }

    pub fn record(&self, step: u64, metrics: &Value) {
        let Some(events) = &self.events else { return };
        self.append(METRICS_FILE, metrics);
        let scalars = metrics.as_object().into_iter().flatten().filter(|(key, _)| *key != "step");
        // The line in metrics.jsonl has failed too, and said so.
        let _ =
            events.scalars(step, scalars.filter_map(|(key, value)| Some((format!("train/{key}"), value.as_f64()?))));
    }

    /// Saves an evaluation, and returns its folder.
    pub fn record_evaluation(&self, step: u64, report: &Report) -> Result<PathBuf> {
        let folder = self.evaluations().join(step_name(step));
        report.save(&folder)?;
        let baselines = report.overall.baselines.iter().map(|(name, scores)| (format!("_{name}"), scores));
        for (events, (suffix, scores)) in
            self.events.iter().cycle().zip([(String::new(), &report.overall.metrics)].into_iter().chain(baselines))
        {
            events.scalars(step, scores.iter().map(|(metric, &score)| (format!("eval/{metric}{suffix}"), score)))?;
        }
        self.events.iter().try_for_each(|events| events.image(step, "eval/pictures", &report.sheet))?;
        self.refresh_report().map(|()| folder)
    }

    pub fn report(&self) -> PathBuf {
        self.path.join(REPORT_FILE)
    }

    pub fn refresh_report(&self) -> Result<()> {
        report::write(std::slice::from_ref(&self.path), &self.report())
    }

    fn append(&self, name: &str, metrics: &Value) {
        let file = File::options().create(true).append(true).open(self.path.join(name));
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{metrics}\n").as_bytes())) {
            self.say(&format!("Warning: cannot write {name}: {error}"));
        }
    }
}

/// The file may be missing, and a kill may have left half a line.
pub fn json_lines(path: &Path) -> Result<Vec<Value>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    Ok(bytes.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice).collect())
}
