//! XXH3-64 in hexadecimal: for noticing damage and change, not for security.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

pub fn of_bytes(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

/// Of the files' contents, joined.
pub fn of_files(paths: &[impl AsRef<Path>]) -> Result<String> {
    let mut hash = Hashing::new(io::sink());
    for path in paths.iter().map(AsRef::as_ref) {
        let read = File::open(path).and_then(|file| io::copy(&mut BufReader::with_capacity(1 << 18, file), &mut hash));
        read.with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(hash.checksum())
}

/// Hashes what passes through it, in pieces that are still in the processor's cache when they are written.
pub struct Hashing<W> {
    to: W,
    hash: Xxh3,
}

impl<W> Hashing<W> {
    pub fn new(to: W) -> Self {
        Self { to, hash: Xxh3::new() }
    }

    pub fn checksum(&self) -> String {
        format!("{:016x}", self.hash.digest())
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.to.write(&bytes[..bytes.len().min(1 << 19)])?;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}
