//! XXH3-64 in hexadecimal: for noticing damage and change, not for security.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

pub fn of_bytes(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// Of the files' contents, joined.
pub fn of_files(paths: &[impl AsRef<Path>]) -> Result<String> {
    let mut hash = Xxh3::new();
    for path in paths.iter().map(AsRef::as_ref) {
        let read = File::open(path).and_then(|file| io::copy(&mut BufReader::with_capacity(1 << 18, file), &mut hash));
        read.with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(format!("{:016x}", hash.digest()))
}
