//! Files and folders that appear whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::Builder;

/// What the names of unfinished files and folders start with.
pub const PARTIAL: &str = ".partial-";

fn beside(path: &Path) -> Result<&Path> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(parent)?;
    Ok(parent)
}

pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    write_with(path, |mut file| Ok(file.write_all(bytes)?))
}

pub fn write_with(path: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    let write = || -> Result<()> {
        // The umask decides who may read it, as for any other file.
        let file =
            Builder::new().prefix(PARTIAL).permissions(Permissions::from_mode(0o666)).tempfile_in(beside(path)?)?;
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Fails if `path` already holds anything.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let write = || -> Result<()> {
        let parent = beside(path)?;
        let partial = Builder::new().prefix(PARTIAL).tempdir_in(parent)?;
        fill(partial.path())?;
        File::open(partial.path())?.sync_all()?;
        fs::rename(partial.path(), path)?;
        Ok(File::open(parent)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// An empty folder may be replaced, unless it is the working directory.
pub fn ensure_vacant(folder: &Path) -> Result<()> {
    let empty = folder.file_name().is_some() && folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    let vacant = (empty && !folder.is_symlink()) || folder.symlink_metadata().is_err();
    ensure!(vacant, "{} is already there; name a new folder", folder.display());
    Ok(())
}

/// Makes a folder if it is missing, and proves that it takes a file.
pub fn try_folder(path: &Path) -> Result<()> {
    let probe = fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path)?.write_all(b"nwm"));
    probe.with_context(|| format!("cannot write to {}, which must be a folder with room", path.display()))
}
