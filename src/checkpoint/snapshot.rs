//! A copy of a run's state, which training can go on past while it is written.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex, TryLockError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nwm_datasets::atomic;
use nwm_datasets::checksum::Hashing;
use nwm_kernels::{Layout, Network, Weights};
use nwm_models::tensor_file;

use super::{FILES, FORMAT_VERSION, Fingerprints, Progress, STATE_FILE, State};
use crate::config::Config;

static WRITING: Mutex<()> = Mutex::new(());

/// Gives a checkpoint that is being written the chance to be finished.
pub fn await_writes(patience: Duration) {
    let deadline = Instant::now() + patience;
    while matches!(WRITING.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub struct Snapshot {
    pub(super) state: State,
    /// In the order of [`FILES`].
    files: Vec<Vec<(&'static str, Weights)>>,
}

impl Snapshot {
    /// Touches all of its memory, which is the slow part of taking a first copy.
    pub fn new(layout: &Arc<Layout>, config: &Config, fingerprints: &Fingerprints) -> Result<Self> {
        let room = |&(prefix, _)| {
            let mut weights = Weights::zeroed(layout)?;
            weights.flat_mut().iter_mut().step_by(1024).for_each(|value| *value = 0.0);
            Ok((prefix, weights))
        };
        let files = FILES.iter().map(|(_, buffers)| buffers.iter().map(room).collect()).collect::<Result<_>>()?;
        let (config, fingerprints, progress) = (config.to_tree()?, fingerprints.clone(), Progress::default());
        Ok(Self {
            state: State { format_version: FORMAT_VERSION, progress, config, fingerprints, checksums: BTreeMap::new() },
            files,
        })
    }

    pub fn take(&mut self, network: &mut dyn Network, progress: Progress) -> Result<()> {
        self.state.progress = progress;
        let buffers = FILES.iter().flat_map(|(_, buffers)| *buffers);
        buffers
            .zip(self.files.iter_mut().flatten())
            .try_for_each(|(&(_, buffer), (_, copy))| network.read_into(buffer, copy))
    }

    /// What the other ranks do while rank 0 takes one.
    pub fn contribute(network: &mut dyn Network) -> Result<()> {
        let mut unused = Weights::zeroed(network.layout())?;
        let mut sharded = FILES.iter().flat_map(|(_, buffers)| *buffers).filter(|(_, buffer)| buffer.is_sharded());
        sharded.try_for_each(|&(_, buffer)| network.read_into(buffer, &mut unused))
    }

    pub(super) fn write(&mut self, folder: &Path) -> Result<()> {
        let _writing = WRITING.lock();
        atomic::write_folder(folder, |folder| {
            for ((name, _), sets) in FILES.into_iter().zip(&self.files) {
                let finite = |weights: &Weights| weights.flat().iter().fold(true, |all, value| all & value.is_finite());
                ensure!(sets.iter().all(|(_, weights)| finite(weights)), "the weights are not finite");
                let file = File::create_new(folder.join(name))?;
                let mut hashing = Hashing::new(&file);
                tensor_file::write(sets, None, &mut hashing)?;
                file.sync_all()?;
                self.state.checksums.insert(name.into(), hashing.checksum());
            }
            atomic::write_file(&folder.join(STATE_FILE), &self.state.sealed()?)
        })
    }
}
