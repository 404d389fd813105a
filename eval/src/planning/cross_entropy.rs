//! The cross-entropy method over a motion for every frame.

use std::array::from_fn;

use anyhow::Result;
use nwm_datasets::draws;
use nwm_datasets::pose::{Motion, follow};

use super::{Route, Settled, Trial};

/// The share of the prior's spread that later iterations keep, so that few or equal elites do not end the search.
const LEAST_SPREAD: f64 = 0.15;

/// Forward, left and turn for each frame.
type Drive = Vec<[f64; 3]>;

pub(super) fn search(trial: &mut Trial, search: &Settled) -> Result<Route> {
    let robot = trial.question.robot;
    let allowed = |drive: Drive| {
        let mut motions = Vec::from_iter(drive.into_iter().map(Motion::from_array));
        search.constraints.iter().for_each(|constraint| constraint.impose(&mut motions));
        motions
    };
    let route = |motions: &Vec<Motion>| Route::along(follow(motions), robot, search.stride);
    let (mut mean, mut elites) = (vec![robot.prior.mean; search.frames], Vec::<Drive>::new());
    for _ in 0..search.iterations {
        // A random mix of the elites' differences from their mean has their covariance, and is as smooth as they are.
        let draw = |_| {
            let (mut drive, spread) = (mean.clone(), if elites.is_empty() { 1.0 } else { LEAST_SPREAD });
            add(&mut drive, spread, &robot.prior.wander(search.frames, &mut trial.rng));
            for (elite, normal) in elites.iter().zip(draws::normal(&mut trial.rng, elites.len())) {
                let share = f64::from(normal) / (elites.len() as f64).sqrt();
                add(&mut drive, share, elite);
                add(&mut drive, -share, &mean);
            }
            allowed(drive)
        };
        let drives = Vec::from_iter((0..search.population).map(draw));
        let order = trial.order(&drives.iter().map(route).collect::<Result<Vec<_>>>()?)?;
        elites = order[..search.elites].iter().map(|&at| drives[at].iter().map(|it| it.to_array()).collect()).collect();
        mean.fill([0.0; 3]);
        elites.iter().for_each(|elite| add(&mut mean, 1.0 / search.elites as f64, elite));
    }
    route(&allowed(mean))
}

fn add(to: &mut Drive, share: f64, drive: &Drive) {
    to.iter_mut().zip(drive).for_each(|(to, motion)| *to = from_fn(|i| to[i] + share * motion[i]));
}
