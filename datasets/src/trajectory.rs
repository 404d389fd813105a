//! One recording: a folder of `0.jpg`, `1.jpg`, … and the poses of those frames in `traj_data.pkl`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nwm_pickle::{Array, Pickle};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::pose::Pose;

pub const POSES_FILE: &str = "traj_data.pkl";

pub struct Trajectory {
    pub name: String,
    pub folder: PathBuf,
    pub poses: Vec<Pose>,
}

impl Trajectory {
    fn open(data_folder: &Path, name: &str) -> Result<Self> {
        let folder = data_folder.join(name);
        let path = folder.join(POSES_FILE);
        let poses = read_poses(&path)
            .with_context(|| format!("cannot use {} (restore it, or take {name} out of the split)", path.display()))?;
        Ok(Self { name: name.into(), folder, poses })
    }

    pub fn open_all(data_folder: &Path, names: &[String]) -> Result<Vec<Self>> {
        ensure!(data_folder.is_dir(), "data_folder {} is not a folder", data_folder.display());
        let opened: Vec<_> = names.par_iter().map(|name| Trajectory::open(data_folder, name)).collect();
        opened.into_iter().collect()
    }

    pub fn frame_path(&self, frame: usize) -> PathBuf {
        frame_path(&self.folder, frame)
    }
}

/// Of the names and poses. It stays the same when the dataset is moved.
pub fn fingerprint(trajectories: &[Trajectory]) -> String {
    let mut hash = Xxh3::new();
    for Trajectory { name, poses, .. } in trajectories {
        hash.update(name.as_bytes());
        poses.iter().for_each(|pose| hash.update(bytemuck::bytes_of(&[pose.x, pose.y, pose.yaw])));
    }
    format!("{:016x}", hash.digest())
}

pub fn frame_path(folder: &Path, frame: usize) -> PathBuf {
    folder.join(format!("{frame}.jpg"))
}

pub fn read_poses(path: &Path) -> Result<Vec<Pose>> {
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
    let poses: Vec<Pose> = poses.collect();
    if let Some(frame) = poses.iter().position(|pose| !(pose.x + pose.y + pose.yaw).is_finite()) {
        bail!("the pose of frame {frame} is not finite");
    }
    Ok(poses)
}

pub fn encode_poses(poses: &[Pose]) -> Vec<u8> {
    let position = Array { shape: vec![poses.len(), 2], values: poses.iter().flat_map(|it| [it.x, it.y]).collect() };
    let yaw = Array { shape: vec![poses.len()], values: poses.iter().map(|pose| pose.yaw).collect() };
    nwm_pickle::write::arrays(&[("position", position), ("yaw", yaw)])
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::draws::{Purpose, stream};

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
    fn damage_gives_an_error_or_finite_poses() {
        let (whole, mut rng) = (encode_poses(&poses(3)), stream(0, Purpose::World, 0));
        assert!((0..whole.len()).all(|len| decode_poses(&whole[..len]).is_err()));
        for _ in 0..50_000 {
            let mut bytes = whole.clone();
            (0..rng.random_range(1..4)).for_each(|_| bytes[rng.random_range(0..whole.len())] = rng.random());
            assert!(decode_poses(&bytes).unwrap_or_default().iter().all(|pose| pose.x.is_finite()));
        }
    }

    #[test]
    fn a_list_that_holds_itself_is_refused() {
        let error = decode_poses(b"\x80\x02}X\x08\x00\x00\x00position]q\x00h\x00as.").unwrap_err();
        assert_eq!(error.to_string(), "`position` is not an array of numbers");
    }
}
