//! Choosing the horizon, and the recordings that are kept for testing.

use std::collections::HashSet;

use super::clips::SHORTEST;
use super::{CONTEXT, LEAST_UNIX_TIME, Outcome};
use crate::split::{self, Horizon};
use crate::trajectory::fingerprint_of;

const HORIZONS: [usize; 5] = [64, 32, 16, 8, 4];
/// Recordings that are no further apart in Unix time are parts of one drive.
const SAME_DRIVE_SECONDS: f64 = 5.0;
/// Of all frames, that one drive of the test split may have.
const LARGEST_SHARE: f64 = 0.55;

fn observations<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>, ahead: usize) -> usize {
    let horizon = Horizon { context: CONTEXT, ahead, offsets: 0..=0 };
    outcomes.into_iter().flat_map(|outcome| &outcome.clips).map(|clip| horizon.observations(clip.len()).len()).sum()
}

/// The longest that leaves half of the frames as observations.
pub fn horizon(outcomes: &[Outcome]) -> usize {
    let frames = outcomes.iter().map(|outcome| outcome.frames_kept).sum();
    HORIZONS.into_iter().find(|&ahead| 2 * observations(outcomes, ahead) >= frames).unwrap_or(SHORTEST - CONTEXT)
}

/// The last tenth of the drives, each whole, since parts of one are too alike to test each other.
pub fn hold_out(outcomes: &mut [Outcome], horizon: usize) {
    let (drives, total) = (drives(outcomes), outcomes.iter().map(|outcome| outcome.frames_kept).sum::<usize>());
    let members = |drive: &Vec<usize>| Vec::from_iter(drive.iter().map(|&at| &outcomes[at]));
    let usable = Vec::from_iter(drives.iter().filter(|drive| observations(members(drive), horizon) > 0));
    let small = |drive: &&Vec<usize>| {
        members(drive).iter().map(|it| it.frames_kept).sum::<usize>() as f64 <= LARGEST_SHARE * total as f64
    };
    let count = split::held_out(drives.len()).min(usable.len().saturating_sub(1));
    let chosen = Vec::from_iter(usable.into_iter().rev().filter(small).take(count).flatten().copied());
    chosen.into_iter().for_each(|at| outcomes[at].held_out = true);
}

/// Recordings belong together if they share a path, as two cameras do, or follow each other, as a split bag's parts do.
fn drives(outcomes: &[Outcome]) -> Vec<Vec<usize>> {
    let paths = Vec::from_iter(
        outcomes.iter().map(|it| HashSet::<_>::from_iter(it.clips.iter().map(|clip| fingerprint_of(clip)))),
    );
    let together = |a: usize, b: usize| {
        let ([start, end], [other_start, other_end]) = (outcomes[a].span, outcomes[b].span);
        let adjacent = start > LEAST_UNIX_TIME && start.max(other_start) - end.min(other_end) <= SAME_DRIVE_SECONDS;
        adjacent || !paths[a].is_disjoint(&paths[b])
    };
    let mut drives = Vec::<Vec<usize>>::new();
    for at in (0..outcomes.len()).filter(|&at| !outcomes[at].clips.is_empty()) {
        let joined = Vec::from_iter(
            drives.extract_if(.., |drive| drive.iter().any(|&other| together(at, other))).flatten().chain([at]),
        );
        drives.push(joined);
    }
    drives
}
