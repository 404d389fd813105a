//! One recording: a folder of `0.jpg`, `1.jpg`, … and the poses of those frames in `traj_data.pkl`.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nwm_pickle::{Array, Pickle};
use rayon::prelude::*;

use crate::pose::Pose;
use crate::{checksum, listing};

pub const POSES_FILE: &str = "traj_data.pkl";
/// A larger number in a name is a time, or a date.
const MAX_FRAMES: usize = 2_000_000;

pub struct Trajectory {
    pub name: String,
    pub folder: PathBuf,
    /// All zero in footage that has none.
    pub poses: Vec<Pose>,
    pub frames: Frames,
}

/// The images in a trajectory's folder.
#[derive(Default)]
pub struct Frames {
    /// One more than the highest number.
    pub count: usize,
    /// Those that are not called as [`frame_path`] has it, such as `7.JPG` or `007.png`.
    other_names: HashMap<usize, Box<OsStr>>,
    pub unnumbered: Vec<OsString>,
}

impl Frames {
    pub fn list(folder: &Path) -> Result<Self> {
        let (mut frames, mut numbered) = (Frames::default(), Vec::new());
        for path in listing::visible(folder)?.iter().filter(|path| listing::is_image(path)) {
            let name = path.file_name().unwrap_or_default();
            match listing::stem(path).parse().ok().filter(|&number| number < MAX_FRAMES) {
                Some(number) => numbered.push((number, name != frame_path("".as_ref(), number), name.to_owned())),
                None => frames.unnumbered.push(name.into()),
            }
        }
        frames.unnumbered.sort();
        numbered.sort();
        for rivals in numbered.chunk_by(|a, b| a.0 == b.0) {
            frames.count = rivals[0].0 + 1;
            match rivals {
                [(number, true, name)] => drop(frames.other_names.insert(*number, name.as_os_str().into())),
                [(number, true, first), (.., second), ..] => {
                    bail!("{first:?} and {second:?} are both frame {number}; keep one")
                }
                _ => {}
            }
        }
        Ok(frames)
    }

    pub fn path(&self, folder: &Path, frame: usize) -> PathBuf {
        self.other_names.get(&frame).map_or_else(|| frame_path(folder, frame), |name| folder.join(&**name))
    }
}

impl Trajectory {
    fn open(data_folder: &Path, name: &str, has_poses: bool) -> Result<Self> {
        let (folder, advice) = (data_folder.join(name), || format!("restore it, or take {name} out of the split"));
        let frames =
            Frames::list(&folder).with_context(|| format!("cannot use {} ({})", folder.display(), advice()))?;
        let path = folder.join(POSES_FILE);
        let poses = if has_poses { read_poses(&path) } else { Ok(vec![Pose::default(); frames.count]) };
        let poses = poses.with_context(|| {
            let footage = if path.exists() { "" } else { "; footage needs `poses: false`" };
            format!("cannot use {} ({}{footage})", path.display(), advice())
        })?;
        Ok(Self { name: name.into(), folder, poses, frames })
    }

    pub fn open_all(data_folder: &Path, names: &[String], has_poses: bool) -> Result<Vec<Self>> {
        ensure!(data_folder.is_dir(), "data_folder {} is not a folder", data_folder.display());
        let opened: Vec<_> = names.par_iter().map(|name| Trajectory::open(data_folder, name, has_poses)).collect();
        opened.into_iter().collect()
    }

    pub fn frame_path(&self, frame: usize) -> PathBuf {
        self.frames.path(&self.folder, frame)
    }
}

/// Of the names and poses. It stays the same when the dataset is moved.
pub fn fingerprint(trajectories: &[Trajectory]) -> String {
    let each = trajectories.iter().map(|it| format!("{}{}", it.name, fingerprint_of(&it.poses)));
    checksum::of_bytes(String::from_iter(each).as_bytes())
}

pub fn fingerprint_of(poses: &[Pose]) -> String {
    checksum::of_bytes(bytemuck::cast_slice(&Vec::from_iter(poses.iter().map(|&pose| <[f64; 3]>::from(pose)))))
}

/// The mean distance between neighbouring frames, in metres.
pub fn mean_spacing<'a>(trajectories: impl Iterator<Item = &'a [Pose]>) -> f64 {
    let steps = trajectories.flat_map(|poses| poses.windows(2));
    let (total, count) =
        steps.fold((0.0, 0.0), |(total, count), step| (total + step[0].distance(step[1]), count + 1.0));
    total / count
}

pub fn frame_path(folder: &Path, frame: usize) -> PathBuf {
    folder.join(format!("{frame}.jpg"))
}

pub fn read_poses(path: &Path) -> Result<Vec<Pose>> {
    let poses = read_any_poses(path)?;
    if let Some(frame) = poses.iter().position(|pose| !pose.is_finite()) {
        bail!("the pose of frame {frame} is not finite");
    }
    Ok(poses)
}

/// Finite or not.
pub fn read_any_poses(path: &Path) -> Result<Vec<Pose>> {
    decode_poses(&nwm_pickle::read_file(path)?)
}

fn decode_poses(bytes: &[u8]) -> Result<Vec<Pose>> {
    let pickle = Pickle::parse(bytes)?;
    let (position, yaw) = (pickle.array("position")?, pickle.array("yaw")?);
    match (&position.shape[..], &yaw.shape[..]) {
        ([frames, 2] | [frames @ 0], [yaws] | [yaws, 1]) if frames == yaws => {}
        (position, yaw) => {
            bail!("`position` has shape {position:?} and `yaw` {yaw:?}, where [T, 2] and [T] are needed")
        }
    }
    let poses = position.values.chunks_exact(2).zip(yaw.values).map(|(at, yaw)| Pose { x: at[0], y: at[1], yaw });
    Ok(poses.collect())
}

pub fn encode_poses(poses: &[Pose]) -> Vec<u8> {
    let position = Array { shape: vec![poses.len(), 2], values: poses.iter().flat_map(|it| [it.x, it.y]).collect() };
    let yaw = Array { shape: vec![poses.len()], values: poses.iter().map(|pose| pose.yaw).collect() };
    nwm_pickle::write::arrays(&[("position", position), ("yaw", yaw)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::mutations;

    fn poses(count: usize) -> Vec<Pose> {
        (0..count).map(|i| Pose { x: i as f64, y: -0.5 * i as f64, yaw: 0.1 * i as f64 }).collect()
    }

    #[test]
    fn poses_survive_a_round_trip() {
        for count in [0, 1, 2, 300] {
            assert_eq!(decode_poses(&encode_poses(&poses(count))).unwrap(), poses(count));
        }
    }

    #[test]
    fn damage_gives_an_error_or_no_more_poses() {
        let whole = encode_poses(&poses(3));
        assert!((0..whole.len()).all(|len| decode_poses(&whole[..len]).is_err()));
        assert!(mutations(&whole, 50_000).flat_map(|bytes| decode_poses(&bytes)).all(|poses| poses.len() <= 3));
    }

    #[test]
    fn deep_nesting_and_floods_of_objects_are_refused() {
        let deep = [&b"\x80\x02}X\x08\x00\x00\x00position)"[..], &[0x85; 100_000], b"s."].concat();
        assert_eq!(decode_poses(&deep).unwrap_err().to_string(), "`position` is not an array of numbers");
        assert!(decode_poses(&vec![b'N'; 9 << 20]).unwrap_err().to_string().contains("limit"));
    }

    #[test]
    fn a_list_that_holds_itself_is_refused() {
        let error = decode_poses(b"\x80\x02}X\x08\x00\x00\x00position]q\x00h\x00as.").unwrap_err();
        assert_eq!(error.to_string(), "`position` is not an array of numbers");
    }
}
