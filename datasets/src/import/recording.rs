//! Finding the recordings among what a user names, and reading their times and poses.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::folder::{self, Folder};
use super::{Settings, ros};
use crate::listing::{self, is_image};
use crate::pose::Pose;

const MAX_DEPTH: usize = 4;
/// Seconds by which a message may be late. More is a clock that has started again.
const MAX_DISORDER: f64 = 1.0;

pub enum Kind {
    Images(Folder),
    /// The files of one recording, in order.
    Ros(Vec<PathBuf>),
}

pub struct Recording {
    pub path: PathBuf,
    /// Unique, and safe as a folder's.
    pub name: String,
    pub kind: Kind,
}

/// When each frame was taken, and where the robot was.
pub struct Timeline {
    /// In seconds, in the order in which they are stored. Not finite for an image that the poses do not name.
    pub frames: Vec<f64>,
    /// In order of time, and empty for footage. A pose that was lost is not finite.
    pub poses: Vec<(f64, Pose)>,
    /// That of the frames, in a ROS recording.
    pub topic: String,
    pub notes: Vec<String>,
}

impl Recording {
    /// `scratch` takes what has to be unpacked.
    pub fn timeline(&self, settings: &Settings, scratch: &Path) -> Result<Timeline> {
        let mut timeline = match &self.kind {
            Kind::Images(folder) => folder.timeline(settings)?,
            Kind::Ros(files) => ros::timeline(files, settings, scratch)?,
        };
        for times in [timeline.frames.clone(), timeline.poses.iter().map(|pose| pose.0).collect()] {
            if let Some([before, after]) = times.array_windows().find(|[before, after]| before - after > MAX_DISORDER) {
                bail!(
                    "its clock goes back from {before:.3} to {after:.3} s; split it there, or for ROS pass --receive-times"
                );
            }
        }
        timeline.poses.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(timeline)
    }
}

pub fn find_all(inputs: &[PathBuf], settings: &Settings) -> Result<Vec<Recording>> {
    let (mut found, mut places, mut names) = (Vec::new(), HashSet::new(), HashSet::new());
    for input in inputs {
        let within = find(input, 0).with_context(|| format!("cannot read {}", input.display()))?;
        ensure!(
            !within.is_empty(),
            "{} is no folder of JPEG or PNG images, and no .bag, .mcap or .db3",
            input.display()
        );
        found.extend(within);
    }
    let mut recordings = Vec::new();
    for (path, kind) in found {
        // One that is named twice, or by a link too, would end up on both sides of the split.
        let place = path.canonicalize()?;
        if places.insert(place.clone()) {
            let name = unique(name_of(if path.file_name().is_some() { &path } else { &place }), &mut names);
            recordings.push(Recording { path, name, kind });
        }
    }
    let folders = recordings.iter_mut().filter_map(|recording| match &mut recording.kind {
        Kind::Images(folder) => Some(folder),
        Kind::Ros(_) => None,
    });
    folder::assign_files(folders.collect(), settings)?;
    Ok(recordings)
}

fn find(path: &Path, depth: usize) -> Result<Vec<(PathBuf, Kind)>> {
    if !path.metadata()?.is_dir() {
        return Ok(Vec::from_iter(ros::is_recording(path).then(|| (path.into(), Kind::Ros(vec![path.into()])))));
    }
    let entries = listing::in_order(path)?;
    let having = |test: fn(&Path) -> bool| Vec::from_iter(entries.iter().filter(|it| test(it)).cloned());
    let (images, bags) = (having(is_image), having(ros::is_recording));
    if !bags.is_empty() && path.join("metadata.yaml").exists() {
        return Ok(vec![(path.into(), Kind::Ros(bags))]);
    }
    let mut found = Vec::new();
    let is_depth = |folder: &Path| listing::stem(folder).to_lowercase().contains("depth");
    let is_wanted =
        |entry: &&PathBuf| ros::is_recording(entry) || (depth < MAX_DEPTH && entry.is_dir() && !is_depth(entry));
    for entry in entries.iter().filter(is_wanted) {
        found.extend(find(entry, depth + 1)?);
    }
    // A map or a photo beside the recordings is not one.
    if images.len() > 1 && (found.is_empty() || images.len() >= super::clips::SHORTEST) {
        found = vec![(path.into(), Kind::Images(Folder::new(images)))];
    }
    // The files in a folder are those of the one recording in it, and those beside a folder that the user names are its.
    if let [(own, Kind::Images(folder))] = &mut found[..] {
        folder.look_in(path);
        (depth == 0 && own == path).then(|| folder.look_in(&path.join("..")));
    }
    Ok(found)
}

fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = ros::EXTENSIONS.iter().find_map(|extension| name.strip_suffix(extension)).unwrap_or(&name);
    name.chars().take(60).map(|char| if char.is_alphanumeric() || char == '-' { char } else { '_' }).collect()
}

fn unique(name: String, taken: &mut HashSet<String>) -> String {
    let mut names = [name.clone()].into_iter().chain((2..).map(|copy| format!("{name}-copy{copy}")));
    names.find(|name| taken.insert(name.clone())).expect("the names are endless")
}
