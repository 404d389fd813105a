//! Choosing frames at a steady rate, and cutting them into stretches of unbroken motion.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::Settings;
use super::recording::Timeline;
use crate::health::jumps;
use crate::pose::{Pose, wrap};

/// In frames: a context and a short horizon.
pub const SHORTEST: usize = 8;
/// Radians a second below which a robot does not turn.
const MIN_TURN_RATE: f64 = 0.05;
/// Seconds within which a frame takes a pose as it is, and by which it may lie outside the poses.
const SAME_MOMENT: f64 = 1e-5;
const OVERHANG: f64 = 0.02;

/// Why a frame is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    Resampled,
    NoPose,
    Standstill,
    Unreadable,
    TooShort,
}

impl Loss {
    pub fn reason(self) -> &'static str {
        match self {
            Loss::Resampled => "between the frames of the chosen rate",
            Loss::NoPose => "no pose at their time, or a gap in the poses (--max-gap)",
            Loss::Standstill => "at a standstill (--min-speed, --max-pause)",
            Loss::Unreadable => "unreadable",
            Loss::TooShort => "in stretches too short to train on, between gaps, jumps or standstills",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Shot {
    /// In the timeline.
    pub frame: usize,
    pub pose: Pose,
}

pub struct Clips {
    pub clips: Vec<Vec<Shot>>,
    pub dropped: BTreeMap<Loss, usize>,
    pub notes: Vec<String>,
}

impl Clips {
    pub fn cut(timeline: &Timeline, settings: &Settings) -> Result<Clips> {
        let notes = Vec::from_iter(check_clocks(timeline, settings.fps)?);
        let shot = |frame| match &timeline.poses[..] {
            [] => Shot { frame, pose: Pose::default() },
            poses => Shot { frame, pose: pose_at(poses, timeline.frames[frame], settings.max_gap) },
        };
        let runs = resample(&timeline.frames, settings.fps.recip());
        let mut clips = Clips {
            clips: Vec::from_iter(runs.into_iter().map(|run| run.into_iter().map(shot).collect())),
            dropped: BTreeMap::new(),
            notes,
        };
        let timed = timeline.frames.iter().filter(|time| time.is_finite()).count();
        clips.count(Loss::Resampled, timed);
        clips.count(Loss::NoPose, clips.len() + timeline.frames.len() - timed);
        clips.remove(|shot| !shot.pose.is_finite(), Loss::NoPose);
        if !timeline.poses.is_empty() {
            clips.clips = clips.clips.iter().flat_map(|clip| cut_at_jumps(clip)).collect();
            let idle = BTreeSet::from_iter(clips.clips.iter().flat_map(|clip| idle_frames(clip, settings)));
            clips.remove(|shot| idle.contains(&shot.frame), Loss::Standstill);
        }
        Ok(clips)
    }

    pub fn frames(&self) -> BTreeSet<usize> {
        self.clips.iter().flatten().map(|shot| shot.frame).collect()
    }

    fn len(&self) -> usize {
        self.clips.iter().map(Vec::len).sum()
    }

    fn count(&mut self, loss: Loss, before: usize) {
        if let lost @ 1.. = before - self.len() {
            *self.dropped.entry(loss).or_default() += lost;
        }
    }

    /// Cuts the clips there, and drops the pieces that are too short.
    pub fn remove(&mut self, unwanted: impl Fn(&Shot) -> bool, loss: Loss) {
        let before = self.len();
        self.clips = self.clips.iter().flat_map(|clip| clip.split(&unwanted)).map(Vec::from).collect();
        self.count(loss, before);
        let before = self.len();
        self.clips.retain(|clip| clip.len() >= SHORTEST);
        self.count(Loss::TooShort, before);
    }
}

/// With a note if the frames cannot be evenly spaced at `fps`.
fn check_clocks(Timeline { frames, poses, .. }: &Timeline, fps: f64) -> Result<Option<String>> {
    let mut times = Vec::from_iter(frames.iter().copied().filter(|time| time.is_finite()));
    times.sort_by(f64::total_cmp);
    times.dedup();
    let mut intervals = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
    intervals.sort_by(f64::total_cmp);
    let rate = intervals.get(intervals.len() / 2).map_or(fps, |interval| interval.recip());
    ensure!(
        rate > 0.9 * fps,
        "its frames come {rate:.3} times a second, and --fps is {fps}; lower that, or give times in seconds"
    );
    if let (Some((first, _)), Some((last, _)), [start, .., end]) = (poses.first(), poses.last(), &times[..]) {
        ensure!(
            start <= last && first <= end,
            "its frames are from {start:.3} to {end:.3} s and its poses from {first:.3} to {last:.3} s; put both on one \
             clock, which for ROS --receive-times does"
        );
    }
    let (stride, even) = (rate / fps, rate / (rate / fps).round());
    let uneven = stride < 4.0 && (stride - stride.round()).abs() > 0.1;
    Ok(uneven
        .then(|| format!("its {rate:.1} frames a second are unevenly spaced at {fps}; --fps {even:.1} would be even")))
}

/// The frames nearest to ticks that are `period` apart. A run ends where no frame is near enough.
fn resample(times: &[f64], period: f64) -> Vec<Vec<usize>> {
    let mut order = Vec::from_iter((0..times.len()).filter(|&frame| times[frame].is_finite()));
    order.sort_by(|&a, &b| times[a].total_cmp(&times[b]));
    let (mut runs, mut rest) = (Vec::<Vec<usize>>::new(), &order[..]);
    while let Some((&first, after)) = rest.split_first() {
        let (mut run, mut tick) = (vec![first], times[first]);
        rest = after;
        loop {
            let (last, next_tick) = (times[run[run.len() - 1]], tick + period);
            rest = &rest[rest.partition_point(|&frame| times[frame] - last < 0.5 * period)..];
            let near = rest.iter().take_while(|&&frame| times[frame] - last < 1.75 * period).enumerate();
            let miss = |frame: usize| (times[frame] - next_tick).abs();
            let Some((at, &frame)) = near.min_by(|a, b| miss(*a.1).total_cmp(&miss(*b.1))) else { break };
            // A camera that runs a little off the rate would drift away from the ticks.
            tick = if miss(frame) > 0.6 * period { times[frame] } else { next_tick };
            run.push(frame);
            rest = &rest[at + 1..];
        }
        runs.push(run);
    }
    runs
}

/// Not finite where there is none.
fn pose_at(poses: &[(f64, Pose)], time: f64, max_gap: f64) -> Pose {
    let after = poses.partition_point(|&(at, _)| at < time - SAME_MOMENT);
    match (after.checked_sub(1).map(|before| poses[before]), poses.get(after).copied()) {
        (_, Some((at, pose))) if at - time <= SAME_MOMENT => pose,
        (Some((start, from)), Some((end, to))) if end - start <= max_gap + SAME_MOMENT => {
            let share = (time - start) / (end - start);
            let yaw = wrap(from.yaw + share * wrap(to.yaw - from.yaw));
            Pose { x: from.x + share * (to.x - from.x), y: from.y + share * (to.y - from.y), yaw }
        }
        (Some((at, pose)), None) | (None, Some((at, pose))) if (at - time).abs() <= OVERHANG => pose,
        _ => Pose::LOST,
    }
}

fn cut_at_jumps(clip: &[Shot]) -> Vec<Vec<Shot>> {
    let landings = jumps(&Vec::from_iter(clip.iter().map(|shot| shot.pose)));
    let bounds = [vec![0], landings, vec![clip.len()]].concat();
    bounds.windows(2).map(|pair| clip[pair[0]..pair[1]].into()).collect()
}

/// Those inside a pause that is too long. Its first and last frames belong to the motion around it.
fn idle_frames(clip: &[Shot], settings: &Settings) -> Vec<usize> {
    let still = |pair: &&[Shot]| {
        let (from, to) = (pair[0].pose, pair[1].pose);
        from.distance(to) * settings.fps < settings.min_speed
            && wrap(to.yaw - from.yaw).abs() * settings.fps < MIN_TURN_RATE
    };
    let steps = Vec::from_iter(clip.windows(2));
    let pauses =
        steps.split(|step| !still(step)).filter(|pause| pause.len() as f64 > settings.max_pause * settings.fps);
    pauses.flat_map(|pause| pause.iter().skip(1).map(|step| step[0].frame)).collect()
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use crate::draws::{Purpose, stream};

    #[test]
    fn any_jittery_camera_gives_one_run_at_the_rate_and_a_gap_gives_two() {
        let mut rng = stream(0, Purpose::World, 0);
        for rate in [3.95, 4.0, 4.05, 5.0, 7.5, 10.0, 15.0, 29.97, 60.0] {
            let mut times = Vec::from_iter(
                (0..(100.0 * rate) as u32).map(|at| (f64::from(at) + rng.random_range(-0.05..0.05)) / rate),
            );
            let lengths = |times: &[f64]| Vec::from_iter(resample(times, 0.25).iter().map(Vec::len));
            assert!(matches!(lengths(&times)[..], [394..=406]), "{rate}: {:?}", lengths(&times));
            times.retain(|time| !(50.0..51.0).contains(time));
            assert_eq!(lengths(&times).len(), 2, "{rate}");
        }
    }

    #[test]
    fn a_pose_is_interpolated_the_short_way_round_and_never_across_a_gap() {
        let poses = [(0.0, [0.0, 3.0]), (1.0, [4.0, -3.0]), (5.0, [9.0, 0.0])]
            .map(|(time, [x, yaw])| (time, Pose { x, y: 0.0, yaw }));
        let Pose { x, yaw, .. } = pose_at(&poses, 0.25, 1.0);
        assert!(x == 1.0 && (yaw - (3.0 + (std::f64::consts::TAU - 6.0) / 4.0)).abs() < 1e-12);
        assert_eq!(
            [-0.5, -0.01, 1.0, 2.0, 5.0, 5.5].map(|time| pose_at(&poses, time, 1.0).is_finite()),
            [false, true, true, false, true, false]
        );
    }
}
