//! The cases of the time and rollout suites.

use std::path::{Path, PathBuf};

use anyhow::Result;
use image::RgbImage;
use nwm_datasets::draws::{self, Purpose};
use nwm_datasets::frame;
use nwm_datasets::pose::{ActionScale, Pose};
use nwm_models::denoiser::Move;
use rayon::prelude::*;

use super::sample::{Label, Sample};
use super::track::{Series, Stop, Track};
use super::{Settings, Suite};
use crate::dreamer::{Conventions, Dream, Dreamer};
use crate::metrics::Scorer;

/// Where the true frames go, beside the datasets' folders.
const TRUTH_FOLDER: &str = "gt";

fn picture_path(out: &Path, track: &Track, series: &Series, id: usize, stop: &Stop) -> PathBuf {
    out.join(&track.name).join(&series.name).join(format!("id_{id}/{}.png", stop.name))
}

/// From one frame to a later one. `pose` gives a frame's as seen from frame 0.
fn step(pose: impl Fn(i64) -> Pose, [from, to]: [i64; 2], scale: ActionScale, conventions: Conventions) -> Move {
    let between = |from, to| scale.to_model(pose(from).motion_to(pose(to)), to - from);
    match conventions {
        // The difference loses the offset of the model's units, stays in the first heading, and is not wrapped.
        Conventions::Paper if from > 0 => std::array::from_fn(|i| between(0, to)[i] - between(0, from)[i]),
        _ => between(from, to),
    }
}

/// The moves of each dream that a case makes of a series.
fn moves(track: &Track, id: usize, series: &Series, settings: &Settings) -> Vec<Vec<Move>> {
    let step = |from, to| step(|offset| track.pose(id, offset), [from, to], track.robot.scale, settings.conventions);
    let offsets = series.stops.iter().map(|stop| stop.offset);
    match settings.suite {
        Suite::Time => offsets.map(|offset| vec![step(0, offset)]).collect(),
        _ => vec![[0].into_iter().chain(offsets.clone()).zip(offsets).map(|(from, to)| step(from, to)).collect()],
    }
}

/// Each case's samples. Its pictures go to `out`.
pub fn score(
    track: &Track,
    ids: &[usize],
    settings: &Settings,
    (dreamer, scorer): (&mut Dreamer, &mut Scorer),
    out: &Path,
) -> Result<Vec<Vec<Sample>>> {
    let (mut contexts, mut lasts) = (Vec::new(), Vec::new());
    for &id in ids {
        let mut frames = track.context(id, settings)?;
        contexts.push(dreamer.tokenizer.encode(&frames)?);
        lasts.extend(frames.pop().map(|last| settings.conventions.truth(last)));
    }
    let (lasts, mut samples) = (scorer.describe(lasts)?, Vec::from_iter(ids.iter().map(|_| Vec::new())));
    for series in &track.series {
        // With its own moves, and then with the next case's from the same noise.
        let dreams = ids.iter().zip(&contexts).flat_map(|(&id, context)| {
            let noise = draws::stream(settings.seed, Purpose::EvaluationNoise, id as u64);
            let both = [id, id + 1].into_iter().flat_map(|id| moves(track, id, series, settings));
            both.map(move |moves| Dream { context, moves, noise: noise.clone() })
        });
        let seen = dreamer.roll(settings.sampler, dreams.collect())?.concat();
        for (at, (&id, seen)) in ids.iter().zip(seen.chunks_exact(2 * series.stops.len())).enumerate() {
            let (own, wrong) = seen.split_at(series.stops.len());
            let truths = track.frames(id, series.stops.iter().map(|stop| stop.offset), settings)?;
            let truths = Vec::from_iter(truths.into_iter().map(|truth| settings.conventions.truth(truth)));
            let predictions = dreamer.pictures(own)?;
            for (folder, pictures) in [(out.join(TRUTH_FOLDER), &truths), (out.into(), &predictions)] {
                let save = |(stop, picture)| frame::write_png(&picture_path(&folder, track, series, id, stop), picture);
                series.stops.par_iter().zip(pictures).try_for_each(save)?;
            }
            for (step, stop) in series.stops.iter().enumerate().filter(|(_, stop)| stop.seconds.is_some()) {
                let pictures = [truths[step].clone(), predictions[step].clone()];
                let pictures = pictures.into_iter().chain(dreamer.pictures(&wrong[step..=step])?);
                let found = scorer.describe(pictures.collect())?;
                let label =
                    Label { series: Some(series.name.clone()), seconds: stop.seconds, ..track.label(id, stop.offset) };
                samples[at].push(Sample::of_pictures(label, scorer, &found[0], [&found[1], &lasts[at], &found[2]])?);
            }
        }
    }
    Ok(samples)
}

/// The last frame of a case's context, followed in one row by the truth and in the next by the predictions.
pub fn rows(track: &Track, id: usize, settings: &Settings, out: &Path) -> Result<Vec<Vec<RgbImage>>> {
    let series = &track.series[track.series.len() - 1];
    let row = |folder: PathBuf| {
        let scored = series.stops.iter().filter(|stop| stop.seconds.is_some());
        let later = scored.map(|stop| frame::read(&picture_path(&folder, track, series, id, stop)));
        track.frames(id, 0..=0, settings)?.into_iter().map(Ok).chain(later).collect()
    };
    [out.join(TRUTH_FOLDER), out.into()].into_iter().map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_papers_second_step_goes_too_far_in_the_first_heading_and_does_not_wrap() {
        let poses =
            [[0.0; 3], [1.0, 0.0, 3.0], [1.0 + 3f64.cos(), 3f64.sin(), -3.0]].map(|[x, y, yaw]| Pose { x, y, yaw });
        let scale = ActionScale { spacing: 1.0, stats: Default::default() };
        for (conventions, expected) in [
            (Conventions::Default, [1.0, 0.0, std::f64::consts::TAU - 6.0, 1.0]),
            (Conventions::Paper, [3f64.cos() + 1.25, 3f64.sin(), -6.0, 1.0]),
        ] {
            let [x, y, turn, time] = step(|frame| poses[frame as usize], [1, 2], scale, conventions).map(f64::from);
            let [forward, left] = scale.to_metres([x, y]);
            let found = [forward, left, turn, 128.0 * time];
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?}");
        }
    }
}
