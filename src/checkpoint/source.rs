//! Weights as a user names them: by a run folder, a checkpoint folder or a file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nwm_kernels::Weights;
use nwm_models::cdit::Cdit;
use nwm_models::tensor_file::TensorFile;

use super::{Checkpoint, EMA_FILE, MODEL_FILE, Pedigree, STATE_FILE, Shelf, export, upstream};
use crate::cli::WhichWeights;

const ADVICE: &str = "use an earlier checkpoint, or restore this one from a backup";

pub struct Source {
    pub file: PathBuf,
    pub(super) tensors: TensorFile,
    /// What the wanted tensors' names start with.
    prefix: &'static str,
    pub step: Option<u64>,
    /// Unless the file is bare weights, or upstream's.
    pub pedigree: Option<Pedigree>,
    /// Unless the file stands alone.
    pub checkpoint: Option<Checkpoint>,
}

impl Source {
    /// `which` chooses where `path` holds both.
    pub fn find(path: &Path, which: WhichWeights) -> Result<Self> {
        let path = path.canonicalize().with_context(|| format!("cannot open the checkpoint {}", path.display()))?;
        let (name, prefix) = match which {
            WhichWeights::Ema => (EMA_FILE, upstream::EMA),
            WhichWeights::Model => (MODEL_FILE, upstream::MODEL),
        };
        let shelf = Shelf::of_run(&path);
        let file = match shelf.list()?.first() {
            Some((_, newest)) => newest.join(name),
            None if path.is_dir() => shelf.upstream_latest().unwrap_or(path.join(name)),
            None => path.clone(),
        };
        let (folder, named_as_ours) =
            (file.parent().unwrap_or(&file), file.ends_with(EMA_FILE) || file.ends_with(MODEL_FILE));
        let ours = named_as_ours && folder.join(STATE_FILE).exists();
        ensure!(
            !path.is_dir() || ours || file.exists(),
            "{} holds no checkpoint; name a run folder, one of the folders in its `checkpoints`, or a weights file",
            path.display()
        );
        let checkpoint = (ours || (path.is_dir() && named_as_ours)).then(|| Checkpoint::open(folder)).transpose();
        let checkpoint =
            checkpoint.with_context(|| format!("{} holds no usable checkpoint ({ADVICE})", path.display()))?;
        let tensors = TensorFile::open(&file)?;
        let (step, pedigree) = match (&checkpoint, export::read_card(&tensors, &file)?) {
            (Some(checkpoint), _) => (Some(checkpoint.state.progress.step), Some(checkpoint.pedigree())),
            (None, Some((step, pedigree))) => (step, Some(pedigree)),
            (None, None) => (upstream::count(&tensors, "train_steps"), None),
        };
        let prefix = if upstream::is_checkpoint(&tensors) { prefix } else { "" };
        Ok(Self { file, tensors, prefix, step, pedigree, checkpoint })
    }

    pub fn weights(&self, model: &Cdit) -> Result<Weights> {
        if let (Some(checkpoint), Some(name)) = (&self.checkpoint, self.file.file_name()) {
            checkpoint
                .verify_file(&name.to_string_lossy())
                .with_context(|| format!("cannot load the weights ({ADVICE})"))?;
        }
        let weights = self.tensors.weights(&model.layout(), self.prefix);
        let weights = weights.context("the weights do not fit the config's model, image_size and context_size")?;
        export::verify(&self.tensors, &weights).map(|()| weights)
    }
}
