//! A run's `checkpoints` folder. The numbered folders are the truth; `latest` is a convenience.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_datasets::atomic::PARTIAL;

use super::{Checkpoint, Snapshot, TooNew};

pub fn step_name(step: u64) -> String {
    format!("{step:07}")
}

pub struct Shelf {
    pub folder: PathBuf,
}

/// The newest whole checkpoint, and the damaged ones after it.
#[derive(Default)]
pub struct Found {
    pub checkpoint: Option<Checkpoint>,
    pub damaged: Vec<(PathBuf, anyhow::Error)>,
}

impl Shelf {
    pub fn of_run(run_folder: &Path) -> Self {
        Self { folder: run_folder.join("checkpoints") }
    }

    pub fn path_of(&self, step: u64) -> PathBuf {
        self.folder.join(step_name(step))
    }

    /// Where upstream's trainer has saved to the same run.
    pub fn upstream_latest(&self) -> Option<PathBuf> {
        Some(self.folder.join("latest.pth.tar")).filter(|path| path.exists())
    }

    fn entries(&self) -> Result<Vec<(String, PathBuf)>> {
        if !self.folder.is_dir() {
            return Ok(Vec::new());
        }
        let entries = fs::read_dir(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))?;
        entries
            .map(|entry| Ok(entry.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))?))
            .collect()
    }

    /// Steps and their folders, newest first.
    pub fn list(&self) -> Result<Vec<(u64, PathBuf)>> {
        let numbered =
            |(name, path): (String, _)| Some((name.parse().ok().filter(|&step| step_name(step) == name)?, path));
        let mut steps: Vec<_> = self.entries()?.into_iter().filter_map(numbered).collect();
        steps.sort_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    /// Changes nothing. Having checkpoints and no whole one is an error.
    pub fn newest_whole(&self) -> Result<Found> {
        let mut damaged = Vec::new();
        for (step, folder) in self.list()? {
            let whole = Checkpoint::open(&folder).and_then(|checkpoint| {
                let held = checkpoint.state.progress.step;
                ensure!(held == step, "{} holds step {held}", folder.display());
                checkpoint.verify().map(|()| checkpoint)
            });
            match whole {
                Ok(checkpoint) => return Ok(Found { checkpoint: Some(checkpoint), damaged }),
                Err(error) if error.is::<TooNew>() => return Err(error),
                Err(error) => damaged.push((folder, error)),
            }
        }
        match damaged.into_iter().next() {
            None => Ok(Found::default()),
            Some((_, error)) => Err(error.context(format!(
                "{} holds no whole checkpoint (restore one from a backup, or choose another run_name to start afresh)",
                self.folder.display()
            ))),
        }
    }

    /// Keeps a damaged checkpoint under a name that retention leaves alone.
    pub fn set_aside(&self, folder: &Path) -> Result<PathBuf> {
        let mut names = (1..).map(|copy| folder.with_extension(format!("damaged-{copy}")));
        let kept = names.find(|name| !name.exists()).expect("the names are endless");
        fs::rename(folder, &kept).with_context(|| format!("cannot rename {}", folder.display()))?;
        Ok(kept)
    }

    /// Removes what a killed run left half done, and points `latest` at the newest checkpoint. Needs the run's lock.
    pub fn tidy(&self) -> Result<()> {
        for (_, path) in self.entries()?.into_iter().filter(|(name, _)| name.starts_with(PARTIAL)) {
            fs::remove_dir_all(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        if let Some(&(step, _)) = self.list()?.first() {
            let (link, latest) = (self.folder.join(format!("{PARTIAL}latest")), self.folder.join("latest"));
            // A copy that followed links has a folder in its place. That is not ours to delete.
            if latest.is_symlink() || !latest.exists() {
                let point = symlink(step_name(step), &link).and_then(|()| fs::rename(&link, &latest));
                point.with_context(|| format!("cannot write the link {}", latest.display()))?;
            }
        }
        Ok(())
    }

    /// Older checkpoints go only once the new one is safe on disk.
    pub fn add(&self, snapshot: &mut Snapshot, keep_last: usize, keep_every: u64) -> Result<PathBuf> {
        let folder = self.path_of(snapshot.state.progress.step);
        snapshot.write(&folder)?;
        self.tidy()?;
        for (step, old) in self.list()?.into_iter().skip(keep_last).filter(|(step, _)| !step.is_multiple_of(keep_every))
        {
            // Renamed first, so that a kill leaves no numbered folder with files missing.
            let doomed = self.folder.join(format!("{PARTIAL}{step}"));
            let remove = fs::rename(&old, &doomed).and_then(|()| fs::remove_dir_all(doomed));
            remove.with_context(|| format!("cannot remove {}", old.display()))?;
        }
        Ok(folder)
    }
}
