//! Weights as a user names them: by a run folder, a checkpoint folder or a file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_kernels::Weights;
use nwm_models::cdit::Cdit;
use nwm_models::tensor_file::TensorFile;

use super::{Checkpoint, EMA_FILE, MODEL_FILE, STATE_FILE, Shelf};

const ADVICE: &str = "use an earlier checkpoint, or restore this one from a backup";

pub struct Source {
    pub file: PathBuf,
    /// Unless the file stands alone.
    pub checkpoint: Option<Checkpoint>,
}

impl Source {
    /// `file` says which weights a folder means.
    pub fn find(path: &Path, file: &str) -> Result<Self> {
        let path = path.canonicalize().with_context(|| format!("cannot open the checkpoint {}", path.display()))?;
        let file = match Shelf::of_run(&path).list()?.first() {
            Some((_, newest)) => newest.join(file),
            None if path.is_dir() => path.join(file),
            None => path.clone(),
        };
        let folder = file.parent().unwrap_or(&file);
        let ours = [EMA_FILE, MODEL_FILE].iter().any(|name| file.ends_with(name)) && folder.join(STATE_FILE).exists();
        ensure!(
            !path.is_dir() || ours || file.exists(),
            "{} holds no checkpoint; name a run folder, one of the folders in its `checkpoints`, or a weights file",
            path.display()
        );
        let checkpoint = (ours || path.is_dir()).then(|| Checkpoint::open(folder)).transpose();
        let checkpoint =
            checkpoint.with_context(|| format!("{} holds no usable checkpoint ({ADVICE})", path.display()))?;
        ensure!(
            !file.extension().is_some_and(|extension| ["tar", "pth", "pt"].iter().any(|torch| extension == *torch)),
            "{} is a PyTorch checkpoint, which this release cannot read; docs/formats.md shows how to convert it",
            file.display()
        );
        Ok(Self { file, checkpoint })
    }

    pub fn weights(&self, model: &Cdit) -> Result<Weights> {
        if let (Some(checkpoint), Some(name)) = (&self.checkpoint, self.file.file_name()) {
            checkpoint
                .verify_file(&name.to_string_lossy())
                .with_context(|| format!("cannot load the weights ({ADVICE})"))?;
        }
        TensorFile::open(&self.file)?.weights(&model.layout(), "")
    }
}
