//! The folder that a dataset grows in, which gets its name only once it is whole.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use image::codecs::jpeg::JpegEncoder;
use rayon::prelude::*;

use super::clips::Shot;
use super::recording::{Kind, Recording, Timeline};
use super::{Settings, ros};
use crate::frame::{self, Decoded, FilterType};
use crate::split::FRAMES;
use crate::trajectory::{POSES_FILE, encode_poses, frame_path};
use crate::{atomic, progress};

const JPEG_QUALITY: u8 = 95;
/// For a recording's frames until their trajectories are known.
const LOOSE: &str = "loose";

pub struct Staging<'a> {
    folder: PathBuf,
    out: PathBuf,
    _lock: File,
    settings: &'a Settings,
    carry_on: &'a (dyn Fn() -> Result<()> + Sync),
    names: RefCell<HashSet<String>>,
}

impl<'a> Staging<'a> {
    /// Clears away what a killed import into `out` has left.
    pub fn new(out: &Path, settings: &'a Settings, carry_on: &'a (dyn Fn() -> Result<()> + Sync)) -> Result<Self> {
        atomic::ensure_vacant(out)?;
        let folder =
            out.with_file_name(format!("{}{}", atomic::PARTIAL, out.file_name().unwrap_or_default().display()));
        atomic::try_folder(&folder)?;
        let lock = File::open(&folder)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another import is writing to {}; stop it, or choose another --out", out.display());
        }
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        Ok(Self { folder, out: out.into(), _lock: lock, settings, carry_on, names: RefCell::default() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes the `wanted` frames as JPEG files. Returns those that cannot be read, with the cause.
    pub fn convert(
        &self,
        recording: &Recording,
        timeline: &Timeline,
        wanted: &BTreeSet<usize>,
    ) -> Result<BTreeMap<usize, String>> {
        let (loose, bar) = (self.folder.join(LOOSE), progress::bar("Importing frames", wanted.len()));
        let (max_side, carry_on) = (self.settings.max_side, self.carry_on);
        fs::create_dir(&loose)?;
        let store = |frame: usize, decoded: Result<Decoded>| {
            carry_on()?;
            bar.inc(1);
            match decoded {
                Ok(decoded) => Ok(fs::write(frame_path(&loose, frame), to_jpeg(decoded, max_side)?).map(|()| None)?),
                Err(error) => Ok(Some((frame, format!("{error:#}")))),
            }
        };
        let mut failures: Vec<Option<_>> = Vec::new();
        match &recording.kind {
            Kind::Images(folder) => {
                failures =
                    wanted.par_iter().map(|&at| store(at, frame::open(&folder.images[at]))).collect::<Result<_>>()?;
            }
            Kind::Ros(files) => ros::images(files, &timeline.topic, wanted, &self.folder, |messages| {
                let stored = messages.into_par_iter().map(|(frame, image)| store(frame, image.decode()));
                stored.collect::<Result<Vec<_>>>().map(|found| failures.extend(found))
            })?,
        }
        Ok(failures.into_iter().flatten().collect())
    }

    /// Moves the converted frames into a trajectory for each clip, and returns their names.
    pub fn file(&self, recording: &str, clips: &[Vec<Shot>]) -> Result<Vec<String>> {
        let (loose, whole, mut names) = (self.folder.join(LOOSE), self.folder.join("whole"), Vec::new());
        for clip in clips {
            let numbered = (0..).map(|number| format!("{recording}_{number}"));
            let mut candidates = (clips.len() == 1).then(|| recording.into()).into_iter().chain(numbered);
            let name =
                candidates.find(|name| self.names.borrow_mut().insert(name.clone())).expect("the names are endless");
            fs::create_dir_all(self.folder.join(FRAMES)).and_then(|()| fs::create_dir(&whole))?;
            for (number, shot) in clip.iter().enumerate() {
                fs::rename(frame_path(&loose, shot.frame), frame_path(&whole, number))?;
            }
            if !self.settings.no_poses {
                fs::write(whole.join(POSES_FILE), encode_poses(&Vec::from_iter(clip.iter().map(|shot| shot.pose))))?;
            }
            fs::rename(&whole, self.folder.join(FRAMES).join(&name))?;
            names.push(name);
        }
        Ok(fs::remove_dir_all(loose).map(|()| names)?)
    }

    pub fn publish(self) -> Result<()> {
        (self.carry_on)()?;
        fs::rename(&self.folder, &self.out).with_context(|| format!("cannot make {}", self.out.display()))
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// A file that any loader reads as we do stays as it is.
fn to_jpeg(Decoded { mut image, plain_jpeg }: Decoded, max_side: u32) -> Result<Vec<u8>> {
    let shorter = image.width().min(image.height());
    if shorter > max_side {
        let size = [image.width(), image.height()]
            .map(|side| (f64::from(side) * f64::from(max_side) / f64::from(shorter)).round() as u32);
        image = frame::resize_to(&image, size, FilterType::Bilinear);
    } else if let Some(bytes) = plain_jpeg {
        return Ok(bytes);
    }
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY).encode_image(&image)?;
    Ok(jpeg)
}
