//! ROS 1 and ROS 2 recordings, read twice: for their times and poses, and then for the images that are wanted.

mod bag;
mod message;
mod pixels;
mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Settings;
use super::axes::{self, Placement};
use super::recording::Timeline;
use message::{Content, Message};
pub use pixels::Image;

pub const EXTENSIONS: [&str; 6] = [".bag", ".bag.active", ".mcap", ".mcap.zstd", ".db3", ".db3.zstd"];
/// Of one message, and of one chunk of them.
const MAX_BYTES: usize = 1 << 30;
const IMAGES_AT_ONCE: usize = 32;

pub fn is_recording(path: &Path) -> bool {
    EXTENSIONS.iter().any(|extension| path.as_os_str().as_encoded_bytes().ends_with(extension.as_bytes()))
        && path.is_file()
}

/// A file ends in the middle of a record, as it does when the recorder dies.
#[derive(Debug)]
struct CutShort;

impl std::fmt::Display for CutShort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it is cut short")
    }
}

/// Returns a note for each file that is cut short.
fn each_message(
    files: &[PathBuf],
    scratch: &Path,
    mut visit: impl FnMut(Message) -> Result<()>,
) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for file in files {
        match storage::read(file, scratch, &mut visit) {
            Err(error) if error.is::<CutShort>() => {
                notes.push(format!("Warning: {} is cut short, and is read as far as it goes", file.display()))
            }
            outcome => outcome.with_context(|| format!("cannot read {}", file.display()))?,
        }
    }
    Ok(notes)
}

pub fn timeline(files: &[PathBuf], settings: &Settings, scratch: &Path) -> Result<Timeline> {
    // By topic, with whether each may be chosen unasked.
    let mut images = BTreeMap::<String, (bool, Vec<f64>)>::new();
    let mut poses = BTreeMap::<String, (bool, Vec<(f64, Placement)>)>::new();
    let mut encodings = BTreeMap::new();
    let mut notes = each_message(files, scratch, |message| {
        let Some((stamp, content)) = message.decode()? else { return Ok(()) };
        let (topic, time) =
            (message.topic.to_owned(), if settings.receive_times || stamp == 0.0 { message.received } else { stamp });
        match content {
            Content::Image(image) => {
                let readable = encodings.entry(topic.clone()).or_insert_with(|| image.check_encoding()).is_ok();
                images.entry(topic).or_insert((readable, Vec::new())).1.push(time);
            }
            Content::Pose { placement, is_odometry } => {
                poses.entry(topic).or_insert((is_odometry, Vec::new())).1.push((time, placement))
            }
        }
        Ok(())
    })?;
    ensure!(notes.is_empty() || !images.is_empty(), "it is cut short before its first image");
    let (topic, frames) = choose(images, settings.image_topic.as_deref(), "images", "--image-topic")?;
    encodings.remove(&topic).transpose().with_context(|| format!("cannot use {topic}"))?;
    notes.push(format!("images from {topic}"));
    let mut timeline = Timeline { frames, poses: Vec::new(), notes, topic };
    if !settings.no_poses {
        let (topic, poses) =
            choose(poses, settings.pose_topic.as_deref(), "poses", "--pose-topic, or pass --no-poses")?;
        let (times, placements): (Vec<_>, Vec<_>) = poses.into_iter().unzip();
        let (poses, axes) = axes::flatten(&placements, settings.axes);
        timeline.poses = times.into_iter().zip(poses).collect();
        timeline.notes.push(format!("poses from {topic}, {axes}"));
    }
    Ok(timeline)
}

/// The topic that is `named`, or else the only one of the preferred, or else the only one.
fn choose<T>(
    mut topics: BTreeMap<String, (bool, T)>,
    named: Option<&str>,
    what: &str,
    flag: &str,
) -> Result<(String, T)> {
    let (all, any_preferred) =
        (Vec::from_iter(topics.keys().cloned()).join(", "), topics.values().any(|topic| topic.0));
    topics.retain(|name, (preferred, _)| match named {
        Some(named) => name.trim_start_matches('/') == named.trim_start_matches('/'),
        None => *preferred == any_preferred,
    });
    ensure!(!all.is_empty(), "it has no topic of {what}; name another recording, or see {flag}");
    match (topics.pop_first(), topics.is_empty()) {
        (Some((name, (_, content))), true) => Ok((name, content)),
        _ => bail!("its topics of {what} are {all}; choose one with {flag}"),
    }
}

/// Hands over the `wanted` images of `topic` with their numbers, a few at a time.
pub fn images(
    files: &[PathBuf],
    topic: &str,
    wanted: &BTreeSet<usize>,
    scratch: &Path,
    mut take: impl FnMut(Vec<(usize, Image<'static>)>) -> Result<()>,
) -> Result<()> {
    let (mut numbers, mut batch) = (0.., Vec::new());
    each_message(files, scratch, |message| {
        if message.topic == topic
            && let Some((_, Content::Image(image))) = message.decode()?
            && let Some(number) = numbers.next().filter(|number| wanted.contains(number))
        {
            batch.push((number, image.into_owned()));
        }
        if batch.len() < IMAGES_AT_ONCE { Ok(()) } else { take(std::mem::take(&mut batch)) }
    })?;
    take(batch)
}
