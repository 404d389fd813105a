//! How far a path is from the true one.

use nwm_datasets::pose::{Pose, wrap};

use crate::metrics::Scores;

/// For paths of two or more waypoints from one start, with no alignment. Distances are in `unit`s.
pub fn path_errors(path: &[Pose], truth: &[Pose], unit: f64) -> Scores {
    let gaps = Vec::from_iter(path.iter().zip(truth).map(|(a, b)| [(a.x - b.x) / unit, (a.y - b.y) / unit]));
    let drifts = Vec::from_iter(gaps.windows(2).map(|pair| [0, 1].map(|axis| pair[1][axis] - pair[0][axis])));
    let rms = |all: &[[f64; 2]]| (all.as_flattened().iter().map(|it| it * it).sum::<f64>() / all.len() as f64).sqrt();
    let last = gaps.len() - 1;
    let errors = [
        ("ate", rms(&gaps)),
        ("rpe", rms(&drifts)),
        ("position_error", rms(&gaps[last..])),
        ("yaw_error", wrap(path[last].yaw - truth[last].yaw).abs()),
    ];
    errors.into_iter().map(|(name, error)| (name.into(), error)).collect()
}
