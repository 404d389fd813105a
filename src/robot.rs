//! What a config says of the robot that a model is asked about.

use std::cell::LazyCell;

use anyhow::{Context, Result, ensure};
use nwm_datasets::prior::MotionPrior;
use nwm_datasets::split::Split;
use nwm_eval::robot::Robot;

use crate::cli::Units;
use crate::config::Config;
use crate::data;

pub fn choose(config: &Config, Units { dataset, spacing }: &Units) -> Result<Robot> {
    let names = Vec::from_iter(config.trained_on().map(|(name, _)| name.as_str()));
    ensure!(!names.is_empty() || spacing.is_some(), "the model was trained on no poses, so it knows no actions");
    let (name, names) = (dataset.as_deref().or((names.len() == 1).then(|| names[0])), names.join(", "));
    let known = |name| {
        config.dataset(name).with_context(|| format!("the model knows no dataset {name}; it was trained on {names}"))
    };
    match (name, name.map(known).transpose()?, *spacing) {
        (_, dataset, Some(spacing)) => {
            let robot = of_spacing(config, spacing)?;
            Ok(Robot { fps: dataset.map_or(robot.fps, |dataset| dataset.fps), ..robot })
        }
        (Some(name), _, None) => of_dataset(config, &name.into()),
        (None, _, None) => {
            anyhow::bail!(
                "the model was trained on {names}, whose metres differ; pass --dataset NAME or --spacing METRES"
            )
        }
    }
}

/// What the config lacks is measured, if the data is at hand.
pub fn of_dataset(config: &Config, name: &String) -> Result<Robot> {
    let dataset = data::entry(config, name);
    let split = |which| data::open(config, [(name, dataset)], which).ok()?.remove(name);
    let training = LazyCell::new(|| split(|dataset| dataset.train.as_deref()));
    let measured =
        || training.as_ref().map(Split::mean_spacing).or_else(|| Some(split(|it| it.test.as_deref())?.mean_spacing()));
    let spacing = dataset.metric_waypoint_spacing.or_else(measured).with_context(|| {
        format!(
            "the spacing of {name} cannot be measured without its data; set datasets.{name}.metric_waypoint_spacing"
        )
    })?;
    let prior = dataset.motion_prior.or_else(|| MotionPrior::measure(&training.as_ref()?.trajectories));
    let robot = of_spacing(config, spacing)?;
    Ok(Robot { fps: dataset.fps, prior: prior.unwrap_or(robot.prior), paper_prior: dataset.planning_prior, ..robot })
}

/// One of which only the metres between two frames are known.
fn of_spacing(config: &Config, spacing: f64) -> Result<Robot> {
    ensure!(spacing > 1e-9 && spacing.is_finite(), "the spacing must be above 0, not {spacing}");
    let trained = config.trained_on().map(|(_, dataset)| config.horizon(dataset).offsets.into_inner());
    let (nearest, farthest) = trained
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        .unwrap_or((config.distance.min_dist_cat.into(), config.distance.max_dist_cat.into()));
    let (scale, prior) = (config.scale(spacing), MotionPrior::guess(spacing));
    Ok(Robot { scale, spacing, fps: 4.0, offsets: nearest..=farthest, prior, paper_prior: None })
}
