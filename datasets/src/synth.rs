//! A generated dataset: a robot wanders through one ray-cast room, whose colours tell where it stands.

use std::f64::consts::{PI, TAU};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage};
use rand::RngExt;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::atomic;
use crate::draws::{self, Purpose};
use crate::pose::{Pose, wrap};
use crate::split::{self, FRAMES};
use crate::trajectory::{POSES_FILE, encode_poses, frame_path};

/// Metres from the centre to each wall, and from the camera to the floor and the ceiling.
const HALF_ROOM: f64 = 4.0;
const HALF_HEIGHT: f64 = 1.2;
const PANELS_PER_WALL: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct World {
    pub trajectories: usize,
    /// In each trajectory.
    pub frames: usize,
    /// Of a frame, in pixels. Frames are 4:3.
    pub width: u32,
    pub seed: u64,
}

impl Default for World {
    fn default() -> Self {
        Self { trajectories: 100, frames: 80, width: 96, seed: 0 }
    }
}

impl World {
    /// Writes a new folder in the usual layout.
    pub fn write(&self, folder: &Path) -> Result<()> {
        ensure!((2..=1_000_000).contains(&self.trajectories), "a world needs 2 to 1,000,000 trajectories");
        ensure!((1..=100_000).contains(&self.frames), "a world's trajectories need 1 to 100,000 frames");
        ensure!((4..=4096).contains(&self.width), "a world's frames need a width of 4 to 4,096");
        let names: Vec<String> = (0..self.trajectories).map(|index| format!("walk_{index:05}")).collect();
        let (train, test) = names.split_at(names.len() - split::held_out(names.len()));
        atomic::write_folder(folder, |folder| {
            split::write_lists(folder, train, test)?;
            let record = |(index, name)| self.record(index, &folder.join(FRAMES).join(name));
            names.par_iter().enumerate().try_for_each(record)
        })
    }

    fn record(&self, index: usize, folder: &Path) -> Result<()> {
        let poses = self.walk(index);
        fs::create_dir_all(folder)?;
        for (frame, &pose) in poses.iter().enumerate() {
            let mut jpeg = Vec::new();
            JpegEncoder::new_with_quality(&mut jpeg, 95).encode_image(&view(pose, self.width))?;
            fs::write(frame_path(folder, frame), jpeg)?;
        }
        Ok(fs::write(folder.join(POSES_FILE), encode_poses(&poses))?)
    }

    /// Drives forward with a drifting rate of turn, and steers toward the centre when a wall comes near.
    fn walk(&self, index: usize) -> Vec<Pose> {
        let mut rng = draws::stream(self.seed, Purpose::World, index as u64);
        let [x, y] = [(); 2].map(|_| rng.random_range(-1.5..1.5));
        let (mut pose, mut turn) = (Pose { x, y, yaw: rng.random_range(-PI..PI) }, 0.0);
        let step = || {
            let before = pose;
            let ahead = [pose.x + 1.2 * pose.yaw.cos(), pose.y + 1.2 * pose.yaw.sin()];
            turn = match ahead.iter().any(|at| at.abs() > HALF_ROOM - 1.2) {
                true => 0.35 * wrap((-pose.y).atan2(-pose.x) - pose.yaw).signum(),
                false => (0.8 * turn + rng.random_range(-0.2..0.2f64)).clamp(-0.35, 0.35),
            };
            let (yaw, speed) = (wrap(pose.yaw + turn), rng.random_range(0.12..0.28));
            pose = Pose { x: pose.x + speed * yaw.cos(), y: pose.y + speed * yaw.sin(), yaw };
            before
        };
        std::iter::repeat_with(step).take(self.frames).collect()
    }
}

/// A 90° view.
fn view(pose: Pose, width: u32) -> RgbImage {
    let (height, (sin, cos)) = (width * 3 / 4, pose.yaw.sin_cos());
    let column = |column: u32| {
        let left = 1.0 - (2 * column + 1) as f64 / width as f64;
        let ray = [cos - left * sin, sin + left * cos];
        let to_wall = |from: f64, along: f64| (HALF_ROOM.copysign(along) - from) / along;
        let depth = to_wall(pose.x, ray[0]).min(to_wall(pose.y, ray[1]));
        (ray, depth, wall_colour(pose.x + depth * ray[0], pose.y + depth * ray[1]))
    };
    let columns: Vec<_> = (0..width).map(column).collect();
    RgbImage::from_fn(width, height, |column, row| {
        let (ray, depth, wall) = columns[column as usize];
        let up = (height as f64 - (2 * row + 1) as f64) / width as f64;
        let reach = HALF_HEIGHT / up.abs();
        let [x, y] = [pose.x + reach * ray[0], pose.y + reach * ray[1]].map(|at| at / HALF_ROOM);
        let colour = match (reach < depth, up > 0.0) {
            (false, _) => wall,
            (true, true) => [0.8 + 0.1 * x, 0.8 + 0.1 * y, 0.85],
            (true, false) => [0.35 + 0.25 * x, 0.35 + 0.25 * y, 0.3],
        };
        Rgb(colour.map(|value| (255.0 * value) as u8))
    })
}

/// Hue runs once round the room, in panels that are light and dark by turns.
fn wall_colour(x: f64, y: f64) -> [f64; 3] {
    let (wall, along) = if x.abs() > y.abs() { (1.0 - x.signum(), y / x) } else { (2.0 - y.signum(), -x / y) };
    let panel = ((wall + (along + 1.0) / 2.0) * PANELS_PER_WALL).floor();
    let (hue, light) = (TAU * panel / (4.0 * PANELS_PER_WALL), if panel % 2.0 == 0.0 { 0.6 } else { 0.42 });
    [0.0, 1.0, 2.0].map(|channel| light + 0.38 * (hue - channel * TAU / 3.0).cos())
}
