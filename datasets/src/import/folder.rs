//! A folder of images, and the files that give their times and poses.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::pose_file::{self, Row, seconds};
use super::recording::Timeline;
use super::{LEAST_UNIX_TIME, Settings, axes};
use crate::listing;
use crate::pose::Pose;

const POSE_FILES: [&str; 4] = ["poses.txt", "poses.csv", "groundtruth.txt", "groundtruth.csv"];
const TIME_FILES: [&str; 2] = ["times.txt", "timestamps.txt"];

pub struct Folder {
    pub images: Vec<PathBuf>,
    poses: Option<Listing>,
    times: Option<Listing>,
}

/// A file that may have a line for each image.
#[derive(Clone)]
struct Listing {
    file: PathBuf,
    /// The images that it serves before this folder's, and in all.
    before: usize,
    total: usize,
}

impl Folder {
    pub fn new(mut images: Vec<PathBuf>) -> Self {
        if images.iter().all(|image| number(image).is_some()) {
            images.sort_by(|a, b| number(a).partial_cmp(&number(b)).expect("the numbers are finite"));
        }
        Self { images, poses: None, times: None }
    }

    /// Takes the files that it lacks from `place`, if they are there.
    pub fn look_in(&mut self, place: &Path) {
        for (listing, names) in [(&mut self.poses, &POSE_FILES[..]), (&mut self.times, &TIME_FILES)] {
            let file = names.iter().map(|name| place.join(name)).find(|file| file.is_file());
            *listing = listing.take().or(file.map(|file| Listing { file, before: 0, total: self.images.len() }));
        }
    }

    pub fn timeline(&self, settings: &Settings) -> Result<Timeline> {
        let (rate, mut notes) = (settings.source_fps.unwrap_or(settings.fps), Vec::new());
        let own_times = if settings.source_fps.is_some() { None } else { self.times()? };
        let counted = |start: f64, notes: &mut Vec<String>| {
            notes.push(format!("the images have no times, and are taken to be {rate} a second (--source-fps)"));
            self.counts().into_iter().map(|count| start + count / rate).collect()
        };
        let Some(listing @ Listing { file, .. }) = self.poses.as_ref().filter(|_| !settings.no_poses) else {
            ensure!(
                settings.no_poses,
                "it has no {}; pass --poses FILE, or --no-poses for footage",
                POSE_FILES.join(", ")
            );
            let frames = own_times.unwrap_or_else(|| counted(0.0, &mut notes));
            return Ok(Timeline { frames, poses: Vec::new(), topic: String::new(), notes });
        };
        let rows = pose_file::read(file).with_context(|| format!("cannot use the poses in {}", file.display()))?;
        let (flat, axes) = axes::flatten(&Vec::from_iter(rows.iter().map(|row| row.placement)), settings.axes);
        notes.push(format!("poses from {}, {axes}", file.display()));
        let pose_times: Option<Vec<f64>> = rows.iter().map(|row| row.time).collect();

        let (frames, poses) = match (own_times, pose_times, self.pair(&rows, listing)) {
            (Some(frames), Some(times), _) => (frames, times.into_iter().zip(flat).collect()),
            (own_times, times, Some(places)) => {
                ensure!(
                    rows.len() != listing.total || places.iter().all(Option::is_some),
                    "{} has a row for each image, but names other ones: is one of the two counted from 1?",
                    file.display()
                );
                let timed =
                    || times.map(|times| places.iter().map(|place| place.map_or(f64::NAN, |at| times[at])).collect());
                let frames: Vec<f64> = own_times.or_else(timed).unwrap_or_else(|| counted(0.0, &mut notes));
                let poses = frames.iter().zip(places).filter(|(time, _)| time.is_finite());
                let poses = poses.map(|(&time, place)| (time, place.map_or(Pose::LOST, |at| flat[at]))).collect();
                (frames, poses)
            }
            (None, Some(times), None) if settings.source_fps.is_some() => {
                (counted(times[0], &mut notes), times.into_iter().zip(flat).collect())
            }
            _ => bail!(
                "{} holds {} poses for {} images, and they cannot be matched by time; give one pose for each image, or \
                 times for both (a time column, and images named by their times, --times or --source-fps)",
                file.display(),
                rows.len(),
                listing.total
            ),
        };
        Ok(Timeline { frames, poses, topic: String::new(), notes })
    }

    /// Each image's place in time. A number that is skipped in their names is a frame that is missing.
    fn counts(&self) -> Vec<f64> {
        let last_digits =
            |image: &PathBuf| listing::stem(image).rsplit(|char: char| !char.is_ascii_digit()).next()?.parse().ok();
        let numbers: Vec<f64> = self.images.iter().map(last_digits).collect::<Option<_>>().unwrap_or_default();
        match numbers.windows(2).map(|pair| pair[1] - pair[0]).reduce(f64::min).filter(|&step| step >= 1.0) {
            Some(step) if numbers[numbers.len() - 1] < LEAST_UNIX_TIME => {
                numbers.iter().map(|it| (it - numbers[0]) / step).collect()
            }
            _ => (0..self.images.len()).map(|count| count as f64).collect(),
        }
    }

    /// This folder's part of a file that has a line for each image.
    fn own<T>(&self, mut all: Vec<T>, &Listing { before, total, .. }: &Listing) -> Option<Vec<T>> {
        (all.len() == total).then(|| all.drain(before..before + self.images.len()).collect())
    }

    /// Each image's row: by its name or number if the rows have those, and otherwise by order.
    fn pair(&self, rows: &[Row], listing: &Listing) -> Option<Vec<Option<usize>>> {
        let key = |name: &Path| number(name).map_or(listing::stem(name).into(), |number| number.to_string());
        let named = rows.iter().enumerate().filter_map(|(place, row)| Some((key(row.image.as_ref()?.as_ref()), place)));
        let named = HashMap::<String, _>::from_iter(named.filter(|_| listing.total == self.images.len()));
        let places = Vec::from_iter(self.images.iter().map(|image| named.get(&key(image)).copied()));
        if places.iter().any(Option::is_some) {
            Some(places)
        } else {
            self.own((0..rows.len()).map(Some).collect(), listing)
        }
    }

    fn times(&self) -> Result<Option<Vec<f64>>> {
        let Some(listing @ Listing { file, .. }) = &self.times else {
            let stamp = |image: &PathBuf| {
                number(image).filter(|&it| it >= LEAST_UNIX_TIME || listing::stem(image).contains('.'))
            };
            return Ok(self.images.iter().map(|image| stamp(image).map(seconds)).collect());
        };
        let times =
            pose_file::read_times(file).with_context(|| format!("cannot use the times in {}", file.display()))?;
        let count = times.len();
        let own = self
            .own(times, listing)
            .with_context(|| format!("{} holds {count} times, not one for each image", file.display()));
        own.map(Some)
    }
}

fn number(image: &Path) -> Option<f64> {
    listing::stem(image).parse().ok().filter(|number: &f64| number.is_finite())
}

/// Gives the folders the files that the user names: one each, or one for all.
pub fn assign_files(mut folders: Vec<&mut Folder>, settings: &Settings) -> Result<()> {
    let (count, total) = (folders.len(), folders.iter().map(|folder| folder.images.len()).sum());
    for (flag, files) in [("--poses", &settings.poses), ("--times", &settings.times)] {
        let fits = files.len() == count || files.len() <= count.min(1);
        ensure!(
            fits,
            "there are {count} folders of images and {} of {flag}; give one for each, or one for all",
            files.len()
        );
    }
    let mut before = 0;
    for (at, folder) in folders.iter_mut().enumerate() {
        for (listing, files) in [(&mut folder.poses, &settings.poses), (&mut folder.times, &settings.times)] {
            match &files[..] {
                [] => {}
                [file] => *listing = Some(Listing { file: file.clone(), before, total }),
                each => *listing = Some(Listing { file: each[at].clone(), before: 0, total: folder.images.len() }),
            }
        }
        before += folder.images.len();
    }
    Ok(())
}
