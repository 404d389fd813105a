//! What metres and seconds mean to a model.

use std::f64::consts::TAU;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use nwm_datasets::pose::{ActionScale, Motion, wrap};
use nwm_datasets::prior::MotionPrior;
use nwm_models::denoiser::Move;
use serde::{Deserialize, Serialize};

use crate::planning::PaperPrior;

/// A move from where the robot stands, in metres and radians. Left, and a turn to the left, are positive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Action {
    pub forward: f64,
    pub left: f64,
    pub turn: f64,
    /// Without it, the move takes as long as it would at the robot's usual speed.
    pub seconds: Option<f64>,
}

impl FromStr for Action {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers: Result<Vec<f64>, _> = text.split(',').map(|number| number.trim().parse()).collect();
        match numbers.unwrap_or_default()[..] {
            [forward, left, turn, ref rest @ ..] if rest.len() < 2 => {
                Ok(Action { forward, left, turn, seconds: rest.first().copied() })
            }
            _ => bail!("write it as FORWARD_M,LEFT_M,TURN_RAD or FORWARD_M,LEFT_M,TURN_RAD,SECONDS"),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Robot {
    pub scale: ActionScale,
    /// The usual metres between frames.
    pub spacing: f64,
    pub fps: f64,
    /// How far ahead the model was trained to see, in frames.
    pub offsets: RangeInclusive<i64>,
    pub prior: MotionPrior,
    pub paper_prior: Option<PaperPrior>,
}

impl Robot {
    pub fn frames(&self, seconds: f64) -> i64 {
        (seconds * self.fps).round() as i64
    }

    pub fn check_horizon(&self, frames: i64) -> Result<()> {
        let (&nearest, &farthest, fps) = (self.offsets.start(), self.offsets.end(), self.fps);
        let [wanted, from, to] = [frames, nearest, farthest].map(|frames| frames as f64 / fps);
        ensure!(
            self.offsets.contains(&frames),
            "a horizon of {wanted} s ({frames} frames) is beyond what the model was trained on: {from} to {to} s \
             (distance {nearest} to {farthest}, at {fps} frames a second)"
        );
        Ok(())
    }

    pub fn check_reach(&self, metres: f64) -> Result<()> {
        let reach = self.spacing * (*self.offsets.end()).max(-self.offsets.start()).max(1) as f64;
        ensure!(
            metres <= 4.0 * reach,
            "a move of {metres:.2} m is far beyond the {reach:.2} m that the model was trained on; split it into several"
        );
        Ok(())
    }

    /// In the model's units, with the seconds that it takes.
    pub fn translate(&self, Action { forward, left, turn, seconds }: Action) -> Result<(Move, f64)> {
        ensure!((forward + left + turn + seconds.unwrap_or(0.0)).is_finite(), "an action must be finite numbers");
        ensure!(turn.abs() <= TAU + 0.1, "a turn of {turn} is more than a circle; give it in radians");
        self.check_reach(forward.hypot(left))?;
        let usual =
            (forward.hypot(left) / self.spacing).max(wrap(turn).abs() / self.prior.deviation[2].max(0.05) / 2.0);
        let usual = (usual.round() as i64).max(1).clamp(*self.offsets.start(), *self.offsets.end());
        let frames = seconds.map_or(usual, |seconds| self.frames(seconds));
        self.check_horizon(frames)?;
        Ok((self.scale.to_model(Motion { forward, left, turn: wrap(turn) }, frames), frames as f64 / self.fps))
    }
}
