//! The latent cache: each frame is encoded once, and its posterior kept in float16.
//!
//! A file holds a run of frames. Its name is a hash of their paths, sizes and modification times, and its folder's
//! name a hash of the encoder, so whatever changes gets a new file, and no file is ever edited.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use image::RgbImage;
use rand::Rng;
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::split::Split;
use crate::trajectory::Trajectory;
use crate::{atomic, checksum, draws, frame, gaussian, progress};

/// Frames in a file: the most that a kill loses, or that one changed frame costs.
const RUN: usize = 32;
const FORMAT_VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 8;

/// What an encoder makes of one frame.
#[derive(Clone)]
pub struct Posterior {
    pub mean: Vec<f32>,
    /// Empty if the encoder is exact.
    pub log_variance: Vec<f32>,
}

impl Posterior {
    pub fn draw(self, rng: &mut impl Rng) -> Vec<f32> {
        if self.log_variance.is_empty() {
            return self.mean;
        }
        let mut latent = draws::normal(rng, self.mean.len());
        gaussian::spread(&mut latent, &self.mean, &self.log_variance);
        latent
    }
}

pub struct LatentFormat {
    /// Changes whenever the encoder's output would.
    pub identity: String,
    pub image_size: usize,
    pub latent_len: usize,
    pub has_variance: bool,
}

/// One split's latents.
pub struct LatentCache {
    pub folder: PathBuf,
    image_size: usize,
    latent_len: usize,
    record_bytes: usize,
    /// For each trajectory, the key of each run of frames.
    keys: Vec<Vec<u128>>,
    /// A hash of the frames' sizes, which copying the dataset leaves as it is.
    pub fingerprint: String,
}

/// How a file that is there is judged.
#[derive(Clone, Copy, PartialEq)]
pub enum Scrutiny {
    Size,
    /// Reads the whole cache.
    Checksums,
}

/// Frames that the cache lacks.
pub struct Gap {
    /// Among all of the split's runs, lacking or not.
    pub number: usize,
    trajectory: usize,
    frames: Range<usize>,
    scrutiny: Scrutiny,
}

impl Gap {
    pub fn frames(&self) -> usize {
        self.frames.len()
    }
}

fn runs(trajectory: &Trajectory) -> impl Iterator<Item = Range<usize>> {
    let frames = trajectory.poses.len();
    (0..frames).step_by(RUN).map(move |first| first..frames.min(first + RUN))
}

fn advice(trajectory: &Trajectory) -> String {
    format!("restore the frame, or take {} out of the split", trajectory.name)
}

/// With a hash of the frames' sizes.
fn keys(trajectory: &Trajectory) -> Result<(Vec<u128>, u64)> {
    let (folder, mut sizes) = (trajectory.folder.canonicalize()?, Xxh3::new());
    let key = |frames: Range<usize>| {
        let mut hash = Xxh3::new();
        hash.update(folder.as_os_str().as_encoded_bytes());
        for frame in frames {
            let path = trajectory.frame_path(frame);
            let file = fs::metadata(&path)
                .with_context(|| format!("{} has a pose but no image ({})", path.display(), advice(trajectory)))?;
            sizes.update(&file.len().to_le_bytes());
            hash.update(bytemuck::bytes_of(&[frame as i64, file.len() as i64, file.mtime(), file.mtime_nsec()]));
        }
        Ok(hash.digest128())
    };
    Ok((runs(trajectory).map(key).collect::<Result<_>>()?, sizes.digest()))
}

impl LatentCache {
    pub fn open(cache_dir: &Path, format: &LatentFormat, split: &Split) -> Result<Self> {
        let LatentFormat { ref identity, image_size, latent_len, has_variance } = *format;
        let found: Vec<_> = split.trajectories.par_iter().map(keys).collect();
        let (keys, sizes): (_, Vec<u64>) = found.into_iter().collect::<Result<_>>()?;
        Ok(Self {
            folder: cache_dir.join(format!("v{FORMAT_VERSION}-{identity}-{image_size}px")),
            image_size,
            latent_len,
            record_bytes: latent_len * (1 + usize::from(has_variance)) * size_of::<f16>() + CHECKSUM_BYTES,
            keys,
            fingerprint: checksum::of_bytes(bytemuck::cast_slice(&sizes)),
        })
    }

    fn path(&self, trajectory: usize, frame: usize) -> PathBuf {
        self.folder.join(format!("{:032x}", self.keys[trajectory][frame / RUN]))
    }

    fn lacks(&self, Gap { trajectory, frames, scrutiny, .. }: &Gap) -> bool {
        let expected = (frames.len() * self.record_bytes) as u64;
        !fs::metadata(self.path(*trajectory, frames.start)).is_ok_and(|file| file.len() == expected)
            || (*scrutiny == Scrutiny::Checksums && self.read(*trajectory, frames.clone()).is_err())
    }

    pub fn gaps(&self, split: &Split, scrutiny: Scrutiny) -> Vec<Gap> {
        let all =
            split.trajectories.iter().enumerate().flat_map(|(index, it)| runs(it).map(move |frames| (index, frames)));
        let all = all.enumerate().map(|(number, (trajectory, frames))| Gap { number, trajectory, frames, scrutiny });
        Vec::from_iter(all).into_par_iter().filter(|gap| self.lacks(gap)).collect()
    }

    pub fn fill(
        &self,
        split: &Split,
        gaps: &[Gap],
        show_progress: bool,
        mut encode: impl FnMut(&[RgbImage]) -> Result<Vec<Posterior>>,
    ) -> Result<()> {
        let bar = progress::bar_if(show_progress, "Encoding frames", gaps.iter().map(Gap::frames).sum());
        for gap in gaps {
            // Another run may have got there first.
            if self.lacks(gap) {
                let trajectory = &split.trajectories[gap.trajectory];
                let prepare = |frame| frame::prepare(&trajectory.frame_path(frame), self.image_size);
                let images: Result<Vec<_>> = gap.frames.clone().into_par_iter().map(prepare).collect();
                let images = images.with_context(|| format!("a frame is damaged ({})", advice(trajectory)))?;
                let records: Result<Vec<_>> = encode(&images)?.into_iter().map(record).collect();
                let records = records.with_context(|| format!("cannot encode {}", trajectory.folder.display()))?;
                atomic::write_file(&self.path(gap.trajectory, gap.frames.start), &records.concat())?;
            }
            bar.inc(gap.frames() as u64);
        }
        Ok(())
    }

    pub fn read(&self, trajectory: usize, frames: Range<usize>) -> Result<Vec<Posterior>> {
        let (mut posteriors, mut first) = (Vec::with_capacity(frames.len()), frames.start);
        while first < frames.end {
            let (path, end) = (self.path(trajectory, first), frames.end.min((first + 1).next_multiple_of(RUN)));
            posteriors.extend(self.read_file(&path, first % RUN, end - first).with_context(|| {
                format!("cannot use the cached latents {} (`nwm data encode CONFIG` repairs the cache)", path.display())
            })?);
            first = end;
        }
        Ok(posteriors)
    }

    fn read_file(&self, path: &Path, first: usize, count: usize) -> Result<Vec<Posterior>> {
        let mut records = vec![f16::ZERO; count * self.record_bytes / size_of::<f16>()];
        File::open(path)?.read_exact_at(bytemuck::cast_slice_mut(&mut records), (first * self.record_bytes) as u64)?;
        let posterior = |record: &[f16]| {
            let (values, checksum) = record.split_at(record.len() - CHECKSUM_BYTES / size_of::<f16>());
            let expected = xxh3_64(bytemuck::cast_slice(values)).to_le_bytes();
            ensure!(bytemuck::cast_slice::<_, u8>(checksum) == expected, "its checksum is wrong");
            let (mean, log_variance) = values.split_at(self.latent_len);
            Ok(Posterior { mean: mean.to_f32_vec(), log_variance: log_variance.to_f32_vec() })
        };
        records.chunks(self.record_bytes / size_of::<f16>()).map(posterior).collect()
    }
}

fn record(Posterior { mean, log_variance }: Posterior) -> Result<Vec<u8>> {
    let values = Vec::<f16>::from_f32_slice(&[mean, log_variance].concat());
    ensure!(values.iter().all(|value| value.is_finite()), "the tokenizer gave values that are not finite");
    let bytes: &[u8] = bytemuck::cast_slice(&values);
    Ok([bytes, &xxh3_64(bytes).to_le_bytes()].concat())
}
