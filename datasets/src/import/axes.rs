//! From poses in space, in a camera's axes or a robot's, to poses on the ground.

use nalgebra::{Matrix3, Quaternion, UnitQuaternion, Vector3};
use serde::Deserialize;

use crate::pose::Pose;

/// Takes the body's coordinates to the world's.
#[derive(Clone, Copy)]
pub struct Placement {
    pub position: Vector3<f64>,
    pub rotation: Matrix3<f64>,
}

impl Placement {
    pub fn of_quaternion(position: [f64; 3], [x, y, z, w]: [f64; 4]) -> Self {
        let rotation = *UnitQuaternion::from_quaternion(Quaternion::new(w, x, y, z)).to_rotation_matrix().matrix();
        Self { position: position.into(), rotation }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Body {
    /// x forward, y left, z up.
    Robot,
    /// x right, y down, z forward.
    Camera,
}

impl Body {
    fn forward_left_up(self) -> [Vector3<f64>; 3] {
        match self {
            Body::Robot => [Vector3::x(), Vector3::y(), Vector3::z()],
            Body::Camera => [Vector3::z(), -Vector3::x(), -Vector3::y()],
        }
    }
}

/// The body's axes and the world's may each be either kind. Those are taken under which the robot stands upright and
/// moves along its heading. Also says which they are.
pub fn flatten(placements: &[Placement], body: Option<Body>) -> (Vec<Pose>, String) {
    let known = Vec::from_iter(placements.iter().filter(|it| (it.position.sum() + it.rotation.sum()).is_finite()));
    let fit = |&(body, world): &(Body, Body)| {
        let ([forward, _, up], [.., sky]) = (body.forward_left_up(), world.forward_left_up());
        let upright = known.iter().map(|it| (it.rotation * up).dot(&sky)).sum::<f64>() / known.len().max(1) as f64;
        let steps = known.windows(2).map(|pair| (pair[1].position - pair[0].position, pair[0].rotation * forward));
        let (along, all) =
            steps.fold((0.0, 1e-9), |(along, all), (step, ahead)| (along + step.dot(&ahead).abs(), all + step.norm()));
        upright + along / all / 2.0
    };
    let bodies = [Body::Camera, Body::Robot].into_iter().filter(|&kind| body.is_none_or(|body| body == kind));
    let choices = bodies.flat_map(|body| [(body, Body::Camera), (body, Body::Robot)]);
    let (body, world) = choices.max_by(|a, b| fit(a).total_cmp(&fit(b))).expect("there is a choice");

    let ([forward, ..], [north, west, sky]) = (body.forward_left_up(), world.forward_left_up());
    let flat = |Placement { position, rotation }: &Placement| {
        let ahead = rotation * forward;
        Pose { x: position.dot(&north), y: position.dot(&west), yaw: ahead.dot(&west).atan2(ahead.dot(&north)) }
    };
    let steps = || known.windows(2).map(|pair| pair[1].position - pair[0].position);
    let climbs =
        steps().map(|step| step.dot(&sky).abs()).sum::<f64>() > 0.25 * steps().map(|step| step.norm()).sum::<f64>();
    let warning = if climbs { ". Warning: much of the motion is up or down, and is left out" } else { "" };
    let [body, world] =
        [(body, ["a robot's axes (x forward)", "a camera's axes (z forward)"]), (world, ["z up", "y down"])]
            .map(|(kind, names)| names[usize::from(kind == Body::Camera)]);
    (placements.iter().map(flat).collect(), format!("read as {body} in a world with {world}{warning}"))
}

#[cfg(test)]
mod tests {
    use nalgebra::Rotation3;

    use super::*;
    use crate::pose::{Motion, follow};

    #[test]
    fn each_pair_of_axes_is_recognised_in_curves_lines_and_turns_in_place() {
        for [forward, turn] in [[0.3, 0.2], [0.3, 0.0], [-0.3, 0.0], [0.0, 0.2]] {
            let poses = follow(&[Motion { forward, left: 0.0, turn }; 12]);
            for (body, world) in
                [Body::Robot, Body::Camera].into_iter().flat_map(|it| [(it, Body::Robot), (it, Body::Camera)])
            {
                let [body, world] = [body, world].map(|axes| Matrix3::from_columns(&axes.forward_left_up()));
                let place = |pose: &Pose| Placement {
                    position: world * Vector3::new(pose.x, pose.y, 0.4),
                    rotation: world * Rotation3::new(Vector3::z() * pose.yaw).matrix() * body.transpose(),
                };
                let (found, how) = flatten(&Vec::from_iter(poses.iter().map(place)), None);
                let [found, expected] = [&found, &poses].map(|poses| poses[0].motion_to(poses[11]).to_array());
                assert!(
                    found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9),
                    "{how}: {found:?} is not {expected:?}"
                );
            }
        }
    }
}
