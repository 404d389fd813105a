//! Signs that poses are not what they should be.

use std::collections::{HashMap, HashSet};
use std::f64::consts::{PI, TAU};
use std::fmt;
use std::path::Path;

use crate::checksum;
use crate::pose::{Pose, wrap};
use crate::trajectory::{Frames, fingerprint_of};

/// A step is a jump if it is this long in metres, and this many times as long as the steps around it.
const JUMP_METRES: f64 = 0.5;
const JUMP_RATIO: f64 = 8.0;
/// The cosine between heading and motion that a robot which drives forward stays above on average.
const LEAST_AGREEMENT: f64 = 0.7;
/// Metres that a robot must get from its start for its motion to be more than the noise of its poses.
const LEAST_TRAVEL: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Degrees,
    Clockwise,
    /// The mean angle from the motion to the heading, and their agreement.
    Heading(f64, f64),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Fault::Degrees => f.write_str("yaw seems to be in degrees, and must be in radians"),
            Fault::Clockwise => {
                f.write_str("the heading disagrees with the motion: yaw seems to run clockwise, and must not")
            }
            Fault::Heading(angle, agreement) => write!(
                f,
                "the heading disagrees with the motion (mean cosine {agreement:.2}, mean angle {:.0}°); yaw must be \
                 counterclockwise from the x axis, in radians",
                angle.to_degrees()
            ),
        }
    }
}

/// The frames that the robot jumps to.
pub fn jumps(poses: &[Pose]) -> Vec<usize> {
    let steps = Vec::from_iter(poses.windows(2).map(|pair| pair[0].distance(pair[1])));
    let is_jump = |&at: &usize| {
        let mut around = steps[at.saturating_sub(3)..steps.len().min(at + 4)].to_vec();
        around.sort_by(|a, b| b.total_cmp(a));
        // One wrong pose makes two long steps.
        around.get(2).is_some_and(|usual| steps[at] > JUMP_RATIO * usual)
    };
    (0..steps.len()).filter(|&at| steps[at] > JUMP_METRES).filter(is_jump).map(|at| at + 1).collect()
}

pub fn heading_fault(poses: &[Pose]) -> Option<Fault> {
    let landings = jumps(poses);
    let steps = || poses.windows(2).zip(1..).filter(|(_, frame)| !landings.contains(frame)).map(|(pair, _)| pair);
    // How far the steps go along the heading and across it, as shares of their length.
    let agreement = |unit: f64| {
        let mut sums = [0.0, 0.0, 1e-12];
        for pair in steps() {
            let yaw = unit * pair[0].yaw + wrap(unit * (pair[1].yaw - pair[0].yaw)) / 2.0;
            let motion = Pose { yaw, ..pair[0] }.motion_to(pair[1]);
            sums = [sums[0] + motion.forward, sums[1] + motion.left, sums[2] + pair[0].distance(pair[1])];
        }
        [sums[0] / sums[2], sums[1] / sums[2]]
    };
    let ([along, across], [in_degrees, _]) = (agreement(1.0), agreement(PI / 180.0));
    let (travels, largest) = (
        poses.iter().any(|pose| pose.distance(poses[0]) > LEAST_TRAVEL),
        poses.iter().map(|it| it.yaw.abs()).fold(0.0, f64::max),
    );
    let spins = 2 * steps().filter(|pair| (pair[1].yaw - pair[0].yaw).abs() > PI / 2.0).count() > poses.len();
    match travels {
        true if largest > PI && in_degrees > LEAST_AGREEMENT.max(along + 0.05) => Some(Fault::Degrees),
        false if largest > TAU && spins => Some(Fault::Degrees),
        true if agreement(-1.0)[0] > LEAST_AGREEMENT.max(along + 0.05) => Some(Fault::Clockwise),
        true if along < LEAST_AGREEMENT => Some(Fault::Heading(-across.atan2(along), along)),
        _ => None,
    }
}

/// How a test trajectory is tied to a training one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kinship {
    Same,
    /// By their names, such as `run7_0` and `run7_1`, or by equal poses under other pictures.
    SameRecording,
}

/// A trajectory's name and poses.
pub type Named<'a> = (&'a str, &'a [Pose]);

/// For each of `test` that has kin in `train`, its name and theirs. All lie in `data_folder`.
pub fn kin<'a>(data_folder: &Path, train: &[Named<'a>], test: &[Named<'a>]) -> Vec<(Kinship, [&'a str; 2])> {
    let first_frame = |name: &str| {
        let folder = data_folder.join(name);
        checksum::of_files(&[Frames::list(&folder).ok()?.path(&folder, 0)]).ok()
    };
    let tested = HashSet::<_>::from_iter(test.iter().map(|it| fingerprint_of(it.1)));
    let marks = |&(name, poses): &Named| {
        let path = Some(fingerprint_of(poses)).filter(|path| tested.contains(path));
        let content = path.clone().and_then(|path| Some(path + &first_frame(name)?));
        let same = [Some(name.into()), content].into_iter().flatten().map(|mark| (Kinship::Same, mark));
        same.chain(
            [path, recording_of(name).map(String::from)]
                .into_iter()
                .flatten()
                .map(|mark| (Kinship::SameRecording, mark)),
        )
    };
    let trained = HashMap::<_, _>::from_iter(train.iter().flat_map(|it| marks(it).map(|mark| (mark, it.0))));
    test.iter().filter_map(|it| marks(it).find_map(|mark| Some((mark.0, [it.0, *trained.get(&mark)?])))).collect()
}

/// What comes before a piece's number, if that has a number of its own, as a date has. `walk_7` is a whole walk.
fn recording_of(name: &str) -> Option<&str> {
    let (recording, piece) = name.rsplit_once('_')?;
    let piece = piece.strip_prefix('r').unwrap_or(piece);
    (piece.len() <= 3 && piece.parse::<u16>().is_ok() && recording.contains(|char: char| char.is_ascii_digit()))
        .then_some(recording)
}
