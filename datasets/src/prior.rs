//! How a robot usually moves: what a plan's first candidates are drawn from.

use std::array::from_fn;

use rand::Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::draws;
use crate::pose::Motion;
use crate::trajectory::Trajectory;

const LEAST_VARIANCE: f64 = 1e-18;

/// Of the motion from one frame to the next: forward and left in metres, and the turn in radians.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MotionPrior {
    pub mean: [f64; 3],
    /// Metres to the left that go with a radian of turn. The rest is of what remains of the left without them.
    pub left_per_turn: f64,
    pub deviation: [f64; 3],
    /// The correlation with the motion before.
    pub persistence: [f64; 3],
}

impl MotionPrior {
    /// For a robot of which only the usual distance between frames is known.
    pub fn guess(spacing: f64) -> Self {
        Self {
            mean: [spacing, 0.0, 0.0],
            left_per_turn: 0.5 * spacing,
            deviation: [0.5 * spacing, 0.1 * spacing, 0.15],
            persistence: [0.8; 3],
        }
    }

    /// None if no trajectory has two poses.
    pub fn measure(trajectories: &[Trajectory]) -> Option<Self> {
        let drive =
            |it: &Trajectory| Vec::from_iter(it.poses.windows(2).map(|step| step[0].motion_to(step[1]).to_array()));
        let mut drives = Vec::from_iter(trajectories.iter().map(drive));
        let average = |values: &mut dyn Iterator<Item = f64>| {
            let (sum, count) = values.fold((0.0, 0.0f64), |(sum, count), value| (sum + value, count + 1.0));
            sum / count.max(1.0)
        };
        drives.iter().flatten().next()?;
        let mean: [f64; 3] = from_fn(|i| average(&mut drives.iter().flatten().map(|motion| motion[i])));
        drives.iter_mut().flatten().for_each(|motion| *motion = from_fn(|i| motion[i] - mean[i]));
        let moment = |drives: &[Vec<[f64; 3]>], i: usize, j: usize| {
            average(&mut drives.iter().flatten().map(|it| it[i] * it[j]))
        };
        let left_per_turn = moment(&drives, 1, 2) / moment(&drives, 2, 2).max(LEAST_VARIANCE);
        drives.iter_mut().flatten().for_each(|motion| motion[1] -= left_per_turn * motion[2]);
        let variance: [f64; 3] = from_fn(|i| moment(&drives, i, i).max(LEAST_VARIANCE));
        let change =
            |i: usize| average(&mut drives.iter().flat_map(|it| it.windows(2)).map(|it| (it[1][i] - it[0][i]).powi(2)));
        let persistence = from_fn(|i| (1.0 - change(i) / (2.0 * variance[i])).clamp(0.0, 1.0));
        Some(Self { mean, left_per_turn, deviation: variance.map(f64::sqrt), persistence })
    }

    /// How one drive of `frames` differs from the mean.
    pub fn wander(&self, frames: usize, rng: &mut impl Rng) -> Vec<[f64; 3]> {
        let mut normal = || <[f32; 3]>::try_from(draws::normal(rng, 3)).expect("three were drawn").map(f64::from);
        let mut state = normal();
        let step = || {
            let (fresh, kept) = (normal(), self.persistence);
            state = from_fn(|i| kept[i] * state[i] + (1.0 - kept[i] * kept[i]).sqrt() * fresh[i]);
            let [forward, left, turn] = from_fn(|i| state[i] * self.deviation[i]);
            [forward, left + self.left_per_turn * turn, turn]
        };
        std::iter::repeat_with(step).take(frames).collect()
    }

    pub fn mean_drive(&self, frames: usize) -> Vec<Motion> {
        vec![Motion::from_array(self.mean); frames]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::draws::{Purpose, stream};
    use crate::pose::follow;

    #[test]
    fn drives_drawn_from_a_prior_measure_as_that_prior() {
        let prior = MotionPrior {
            mean: [0.4, -0.1, 0.05],
            left_per_turn: 0.3,
            deviation: [0.2, 0.05, 0.1],
            persistence: [0.9, 0.1, 0.5],
        };
        let drive = |index| {
            let wander = prior.wander(500, &mut stream(1, Purpose::Candidates, index));
            let motions = wander.into_iter().map(|off| Motion::from_array(from_fn(|i| prior.mean[i] + off[i])));
            Trajectory {
                name: String::new(),
                folder: Default::default(),
                frames: Default::default(),
                poses: follow(&Vec::from_iter(motions)),
            }
        };
        let found = MotionPrior::measure(&Vec::from_iter((0..200).map(drive))).unwrap();
        let [found, prior] =
            [found, prior].map(|it| [it.mean, [it.left_per_turn; 3], it.deviation, it.persistence].concat());
        assert!(found.iter().zip(&prior).all(|(a, b)| (a - b).abs() < 0.01), "{found:?}");
    }
}
