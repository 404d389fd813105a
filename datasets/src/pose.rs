//! Poses on the ground plane, and the moves between them.

use std::f64::consts::{PI, TAU};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A time offset of this many frames is 1 to the model.
const FRAMES_PER_TIME_UNIT: f64 = 128.0;

/// In metres and radians. In JSON it is `[x, y, yaw]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(into = "[f64; 3]")]
pub struct Pose {
    pub x: f64,
    pub y: f64,
    pub yaw: f64,
}

/// In metres and radians, as seen from where it starts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Motion {
    pub forward: f64,
    pub left: f64,
    /// Within [−π, π).
    pub turn: f64,
}

impl Pose {
    /// Where nothing is known.
    pub const LOST: Pose = Pose { x: f64::NAN, y: f64::NAN, yaw: f64::NAN };

    pub fn is_finite(self) -> bool {
        (self.x + self.y + self.yaw).is_finite()
    }

    pub fn motion_to(self, goal: Pose) -> Motion {
        let (dx, dy, (sin, cos)) = (goal.x - self.x, goal.y - self.y, self.yaw.sin_cos());
        Motion { forward: cos * dx + sin * dy, left: cos * dy - sin * dx, turn: wrap(goal.yaw - self.yaw) }
    }

    pub fn after(self, Motion { forward, left, turn }: Motion) -> Pose {
        let (sin, cos) = self.yaw.sin_cos();
        Pose {
            x: self.x + cos * forward - sin * left,
            y: self.y + sin * forward + cos * left,
            yaw: wrap(self.yaw + turn),
        }
    }

    pub fn distance(self, other: Pose) -> f64 {
        (other.x - self.x).hypot(other.y - self.y)
    }
}

impl From<Pose> for [f64; 3] {
    fn from(Pose { x, y, yaw }: Pose) -> Self {
        [x, y, yaw]
    }
}

impl Motion {
    pub fn to_array(self) -> [f64; 3] {
        [self.forward, self.left, self.turn]
    }

    pub fn from_array([forward, left, turn]: [f64; 3]) -> Self {
        Self { forward, left, turn }
    }
}

/// The pose after each motion, starting from the origin.
pub fn follow(motions: &[Motion]) -> Vec<Pose> {
    let step = |pose: &mut Pose, &motion| {
        *pose = pose.after(motion);
        Some(*pose)
    };
    motions.iter().scan(Pose::default(), step).collect()
}

/// The inverse of [`follow`].
pub fn motions_along(waypoints: &[Pose]) -> Vec<Motion> {
    let starts = [Pose::default()].into_iter().chain(waypoints.iter().copied());
    starts.zip(waypoints).map(|(start, &end)| start.motion_to(end)).collect()
}

pub fn wrap(angle: f64) -> f64 {
    (angle + PI).rem_euclid(TAU) - PI
}

/// The forward and left distances, in waypoint spacings, that the model sees as −1 and 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ActionStats {
    pub min: [f64; 2],
    pub max: [f64; 2],
}

impl Default for ActionStats {
    fn default() -> Self {
        Self { min: [-2.5, -4.0], max: [5.0, 4.0] }
    }
}

/// How one dataset's metres become the model's units.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ActionScale {
    pub spacing: f64,
    pub stats: ActionStats,
}

impl ActionScale {
    /// Forward, left, turn and time, for a motion that takes `frames`.
    pub fn to_model(self, motion: Motion, frames: i64) -> [f32; 4] {
        let ActionStats { min, max } = self.stats;
        let map = |metres: f64, axis: usize| (metres / self.spacing - min[axis]) / (max[axis] - min[axis]) * 2.0 - 1.0;
        [map(motion.forward, 0), map(motion.left, 1), motion.turn, frames as f64 / FRAMES_PER_TIME_UNIT]
            .map(|v| v as f32)
    }

    /// The metres forward and left that the model's units stand for.
    pub fn to_metres(self, units: [f64; 2]) -> [f64; 2] {
        let ActionStats { min, max } = self.stats;
        [0, 1].map(|axis| ((units[axis] + 1.0) / 2.0 * (max[axis] - min[axis]) + min[axis]) * self.spacing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_is_seen_from_its_start_and_is_not_clipped() {
        let (facing_north, goal) = (Pose { x: 1.0, y: 1.0, yaw: PI / 2.0 }, Pose { x: 0.0, y: 6.0, yaw: -0.75 * PI });
        let scale = ActionScale { spacing: 0.5, stats: ActionStats::default() };
        let found = scale.to_model(facing_north.motion_to(goal), -32);
        for (found, expected) in found.into_iter().zip([7.0 / 3.0, 0.5, 0.75 * PI as f32, -0.25]) {
            assert!((found - expected).abs() < 1e-6, "{found} is not {expected}");
        }
        assert_eq!(wrap(PI), -PI);
        assert_eq!(scale.to_metres([1.0, 0.5]), [2.5, 1.0]);
    }

    #[test]
    fn motions_and_waypoints_are_inverses() {
        let motions = Vec::from_iter((0..50).map(|i| [0.3, 1.1, 2.3].map(|rate| 3.0 * (rate * f64::from(i)).sin())));
        let again = motions_along(&follow(&Vec::from_iter(motions.iter().copied().map(Motion::from_array))));
        let again = again.into_iter().flat_map(Motion::to_array);
        assert!(again.zip(motions.as_flattened()).all(|(a, b)| (a - b).abs() < 1e-9));
    }
}
