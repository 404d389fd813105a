//! What the ranks must have in common before step 1.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail, ensure};
use nwm_datasets::atomic::{self, PARTIAL};
use nwm_kernels::ranks::Ranks;
use serde_json::Value;

use crate::config::{dotted, is_path_key};

/// A network file system may take a moment to show another node's file.
const VISIBLE_WITHIN: Duration = Duration::from_secs(5);

/// Paths are left out, since a node may know the same files by another name.
pub fn same_everywhere(ranks: &Ranks, own: &Value) -> Result<()> {
    let all = ranks.gather(own.clone())?.unwrap_or_default();
    for (rank, theirs) in all.iter().enumerate() {
        let (ours, theirs) = (dotted(own), dotted(theirs));
        let mut keys = ours.keys().chain(theirs.keys()).filter(|key| !is_path_key(key));
        if let Some(key) = keys.find(|&key| ours.get(key) != theirs.get(key)) {
            let [ours, theirs] = [&ours, &theirs].map(|all| all.get(key).map_or("unset".into(), ToString::to_string));
            bail!("the ranks differ in {key}: rank 0 has {ours}, and rank {rank} has {theirs}; start all alike");
        }
    }
    ranks.meet()
}

/// `key` is the setting that names the folder.
pub fn same_folder(ranks: &Ranks, folder: &Path, key: &str) -> Result<()> {
    if ranks.count() == 1 {
        return Ok(());
    }
    let name = ranks.by_leader(|| {
        let name = format!("{PARTIAL}{:016x}", rand::random::<u64>());
        atomic::write_file(&folder.join(&name), b"").map(|()| name)
    })?;
    let (probe, deadline) = (folder.join(name), Instant::now() + VISIBLE_WITHIN);
    while !probe.exists() && Instant::now() < deadline {
        // Listing a folder makes such a file system look again.
        let _ = folder.read_dir().map(Iterator::count);
        thread::sleep(Duration::from_millis(100));
    }
    let sightings = ranks.exchange(probe.exists())?;
    ranks.by_leader(|| {
        fs::remove_file(&probe)?;
        let blind = Vec::from_iter((0..sightings.len()).filter(|&rank| !sightings[rank]));
        ensure!(
            blind.is_empty(),
            "ranks {blind:?} do not see rank 0's {}; put {key} on a file system that all nodes share",
            folder.display()
        );
        Ok(())
    })
}
