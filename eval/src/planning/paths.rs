//! Paths as JSON: those that another policy proposes, and those of a plan.

use anyhow::{Context, Result, bail};
use nwm_datasets::pose::{Motion, Pose, motions_along};
use serde_json::{Value, json};

use super::Plan;

/// A list of paths, bare or under `candidates`. A path is a list of waypoints, bare or under `waypoints`.
pub fn read_paths(tree: &Value) -> Result<Vec<Vec<Pose>>> {
    let paths = tree.get("candidates").unwrap_or(tree).as_array().context("it must hold a list of paths")?;
    let named = |(number, tree)| {
        path(tree)
            .with_context(|| format!("candidate {number} must be a list of [forward, left] or [forward, left, yaw]"))
    };
    paths.iter().enumerate().map(named).collect()
}

/// Without a yaw, the robot faces the way that it has just come, or backs along it if that is behind it.
fn path(tree: &Value) -> Result<Vec<Pose>> {
    let (rows, mut before) = (tree.get("waypoints").unwrap_or(tree), Pose::default());
    let pose = |row: Vec<f64>| {
        before = match row[..] {
            [x, y, yaw] => Pose { x, y, yaw },
            [x, y] => {
                let Motion { forward, left, .. } = before.motion_to(Pose { x, y, yaw: 0.0 });
                let turn = if forward.hypot(left) > 1e-6 { (left / forward).atan() } else { 0.0 };
                Pose { x, y, yaw: before.yaw + turn }
            }
            _ => bail!("a waypoint has {} numbers", row.len()),
        };
        Ok(before)
    };
    serde_json::from_value::<Vec<Vec<f64>>>(rows.clone())?.into_iter().map(pose).collect()
}

impl Plan {
    /// The candidates' places, from the best to the worst.
    pub fn ranking(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.candidates.len());
        order.sort_by(|&a, &b| self.candidates[a].cost.total_cmp(&self.candidates[b].cost));
        order
    }

    /// `ranked` adds the order and the costs of the candidates.
    pub fn to_json(&self, fps: f64, ranked: bool) -> Value {
        let actions = Vec::from_iter(motions_along(&self.best.waypoints).into_iter().map(Motion::to_array));
        let mut json = json!({
            "waypoints": self.best.waypoints, "actions": actions, "seconds_per_waypoint": fps.recip(), "units": "metres",
            "cost": self.best.cost,
        });
        if ranked {
            json["ranking"] = json!(self.ranking());
            json["costs"] = self.candidates.iter().map(|candidate| candidate.cost).collect();
        }
        json
    }
}
