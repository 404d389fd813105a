//! Rules that a path must keep.

use nwm_datasets::pose::Motion;
use serde::{Deserialize, Serialize};

/// Each allows a convex set of paths, so that the mean of paths that keep it keeps it too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Constraint {
    /// The first half goes straight ahead.
    ForwardFirst,
    /// The second half does.
    TurnFirst,
    /// Neither turns nor steps to the left.
    #[serde(alias = "no-left-turns")]
    NoLeft,
    #[serde(alias = "no-right-turns")]
    NoRight,
    NoReverse,
    NoSideways,
}

impl Constraint {
    pub fn impose(self, drive: &mut [Motion]) {
        let half = drive.len().div_ceil(2);
        for (frame, Motion { forward, left, turn }) in drive.iter_mut().enumerate() {
            match self {
                Constraint::ForwardFirst if frame >= half => {}
                Constraint::TurnFirst if frame < half => {}
                Constraint::ForwardFirst | Constraint::TurnFirst => {
                    (*forward, *left, *turn) = (forward.max(0.0), 0.0, 0.0)
                }
                Constraint::NoLeft => (*left, *turn) = (left.min(0.0), turn.min(0.0)),
                Constraint::NoRight => (*left, *turn) = (left.max(0.0), turn.max(0.0)),
                Constraint::NoReverse => *forward = forward.max(0.0),
                Constraint::NoSideways => *left = 0.0,
            }
        }
    }
}
