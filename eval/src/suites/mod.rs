//! Scoring a model on held-out trajectories.

mod cases;
mod indexed;
mod plan;
mod prediction;
mod quick;
mod report;
mod sample;
mod track;

use nwm_datasets::checksum;
use nwm_kernels::Weights;
use serde::{Deserialize, Serialize};

pub use cases::TestSet;
pub use indexed::{IndexedSuite, Judge, Settings};
pub use quick::{QuickSettings, QuickSuite};
pub use report::{Horizon, PICTURES_FILE, Protocol, ROLLOUTS_FILE, Report, SAMPLES_FILE, SCORES_FILE};
pub use sample::Summary;
pub use track::TestData;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Suite {
    /// One prediction for each of a seeded set of goals.
    Quick,
    /// One prediction for each of several times ahead.
    Time,
    /// Predictions from predictions.
    Rollout,
    /// The path to a frame that lies ahead.
    Plan,
}

impl Suite {
    pub fn picture_layout(self) -> &'static str {
        match self {
            Suite::Quick => "context | truth | prediction",
            Suite::Plan => "context | goal | the plan's imagined end",
            Suite::Time | Suite::Rollout => "truth above prediction",
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub fn hash(weights: &Weights) -> String {
    checksum::of_bytes(bytemuck::cast_slice(weights.flat()))
}
