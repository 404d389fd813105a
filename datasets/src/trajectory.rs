//! One recording: a folder of `0.jpg`, `1.jpg`, … and the poses of those frames in `traj_data.pkl`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::pickle::Pickle;
use crate::pose::Pose;

pub const POSES_FILE: &str = "traj_data.pkl";
const MAX_PICKLE_BYTES: u64 = 64 << 20;

pub struct Trajectory {
    pub name: String,
    pub folder: PathBuf,
    pub poses: Vec<Pose>,
}

impl Trajectory {
    pub fn open(data_folder: &Path, name: &str) -> Result<Self> {
        let folder = data_folder.join(name);
        let path = folder.join(POSES_FILE);
        let poses = read_poses(&path)
            .with_context(|| format!("cannot use {} (restore it, or take {name} out of the split)", path.display()))?;
        Ok(Self { name: name.into(), folder, poses })
    }

    pub fn frame_path(&self, frame: usize) -> PathBuf {
        frame_path(&self.folder, frame)
    }
}

pub fn frame_path(folder: &Path, frame: usize) -> PathBuf {
    folder.join(format!("{frame}.jpg"))
}

pub fn read_poses(path: &Path) -> Result<Vec<Pose>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    ensure!(
        file.metadata()?.len() <= MAX_PICKLE_BYTES,
        "it is larger than the limit of {} MiB",
        MAX_PICKLE_BYTES >> 20
    );
    file.read_to_end(&mut bytes)?;
    decode_poses(&bytes)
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

/// A pickle of protocol 3 that numpy 1 and 2 both load as float64 arrays.
pub fn encode_poses(poses: &[Pose]) -> Vec<u8> {
    let mut pickle = b"\x80\x03}".to_vec();
    let mut entry = |key: &str, values: Vec<f64>, shape: &[usize]| {
        pickle.extend([b"X", &(key.len() as u32).to_le_bytes()[..], key.as_bytes()].concat());
        pickle.extend(b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85C\x01b\x87R(K\x01(");
        shape.iter().for_each(|&len| pickle.extend([b"J", &(len as u32).to_le_bytes()[..]].concat()));
        pickle.extend(b"tcnumpy\ndtype\nX\x02\x00\x00\x00f8\x89\x88\x87R");
        pickle.extend(b"(K\x03X\x01\x00\x00\x00<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89B");
        pickle.extend((8 * values.len() as u32).to_le_bytes());
        pickle.extend(values.into_iter().flat_map(f64::to_le_bytes));
        pickle.extend(b"tbs");
    };
    entry("position", poses.iter().flat_map(|pose| [pose.x, pose.y]).collect(), &[poses.len(), 2]);
    entry("yaw", poses.iter().map(|pose| pose.yaw).collect(), &[poses.len()]);
    pickle.push(b'.');
    pickle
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
