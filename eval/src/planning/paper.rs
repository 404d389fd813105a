//! Planning as the paper's code does it, with its faults.

use std::array::from_fn;
use std::f64::consts::PI;

use anyhow::Result;
use nwm_datasets::draws;
use nwm_datasets::pose::{Motion, Pose};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Route, Settled, Trial};
use crate::robot::Robot;

/// The mean and standard deviation of a step's forward and left in the model's units, and of the last turn over π.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PaperPrior {
    pub mu: [f64; 3],
    pub var_scale: [f64; 3],
}

impl PaperPrior {
    /// For a dataset that has none, the measured speed with the sideways and turning spreads that all of upstream's have.
    pub(super) fn of(robot: &Robot) -> Self {
        let units = |forward| f64::from(robot.scale.to_model(Motion { forward, left: 0.0, turn: 0.0 }, 1)[0]);
        let (mean, deviation) = (robot.prior.mean[0], robot.prior.deviation[0]);
        let measured =
            Self { mu: [units(mean), 0.0, 0.0], var_scale: [units(mean + deviation) - units(mean), 0.1, 0.1] };
        robot.paper_prior.unwrap_or(measured)
    }
}

/// One step again and again, in the starting heading although the robot turns to face along it, and a last turn.
pub(super) fn route([forward, left, last_turn]: [f64; 3], robot: &Robot, frames: usize) -> Route {
    let [x, y] = robot.scale.to_metres([forward, left]);
    let yaw = |frame| if frame == 0 { 0.0 } else { y.atan2(x) + if frame == frames { PI * last_turn } else { 0.0 } };
    let step = |frame| robot.scale.to_model(Motion { forward: x, left: y, turn: yaw(frame) - yaw(frame - 1) }, 1);
    let pose = |frame| Pose { x: x * frame as f64, y: y * frame as f64, yaw: yaw(frame) };
    Route { waypoints: (1..=frames).map(pose).collect(), moves: (1..=frames).map(step).collect() }
}

pub(super) fn search(trial: &mut Trial, search: &Settled) -> Result<Route> {
    let robot = trial.question.robot;
    let PaperPrior { mu: mut mean, var_scale: mut deviation } = PaperPrior::of(robot);
    for _ in 0..search.iterations {
        let normals = draws::normal(&mut trial.rng, 3 * search.population);
        let draws = normals.chunks_exact(3).map(|normal| from_fn(|i| mean[i] + deviation[i] * f64::from(normal[i])));
        let routes = Vec::from_iter(draws.map(|draw| route(draw, robot, search.frames)));
        // The refit takes the last turn in radians, and the next route multiplies it by π again.
        let last_move = |&at: &usize| routes[at].moves[search.frames - 1].map(f64::from);
        let elites = Vec::from_iter(trial.order(&routes)?[..search.elites].iter().map(last_move));
        mean = from_fn(|i| elites.iter().map(|elite| elite[i]).sum::<f64>() / elites.len() as f64);
        if elites.len() > 1 {
            let squares = |i: usize| elites.iter().map(|elite| (elite[i] - mean[i]).powi(2)).sum::<f64>();
            deviation = from_fn(|i| (squares(i) / (elites.len() - 1) as f64).sqrt());
        }
    }
    Ok(route(mean, robot, search.frames))
}

#[cfg(test)]
mod tests {
    use nwm_datasets::pose::ActionScale;
    use nwm_datasets::prior::MotionPrior;

    use super::*;

    #[test]
    fn a_route_turns_at_its_first_step_and_its_last_and_never_changes_its_step() {
        let (scale, prior) = (ActionScale { spacing: 2.0, stats: Default::default() }, MotionPrior::guess(2.0));
        let robot = Robot { scale, spacing: 2.0, fps: 4.0, offsets: -64..=64, prior, paper_prior: None };
        let Route { waypoints, moves } = route([-0.2, 0.125, 0.5], &robot, 3);
        let expected = [PI / 4.0, 0.0, PI / 2.0].map(|turn| [-0.2, 0.125, turn as f32, 1.0 / 128.0]);
        assert!(moves.as_flattened().iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() < 1e-6));
        assert!(waypoints[2].distance(Pose { x: 3.0, y: 3.0, yaw: 0.0 }) < 1e-9);
    }
}
