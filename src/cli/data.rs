//! The flags of `nwm data`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use nwm_datasets::import::Body;
use nwm_datasets::synth::World;

use super::{ConfigArgs, Hardware, Output, word};

#[derive(Subcommand)]
pub enum DataCommand {
    /// Make a dataset and a config from folders of images or from ROS recordings
    #[command(after_help = "Example: nwm data import drives/ --out data/robot --fps 5")]
    Import(ImportArgs),
    /// Find all that is wrong with the trajectories of a config, or of a folder, and draw them
    #[command(after_help = "Example: nwm data check config.yaml --out paths.png")]
    Check(CheckArgs),
    /// Fill the latent cache ahead of training
    #[command(after_help = "Example: nwm data encode config.yaml")]
    Encode(EncodeArgs),
    /// Generate a dataset of walks through a ray-cast room
    #[command(after_help = "Example: nwm data synth data/room --trajectories 20")]
    Synth(SynthArgs),
}

fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&number| number > 0.0).ok_or("it must be a number above 0")
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..1e9).contains(number)).ok_or("it must be a number, and not negative")
}

#[derive(Args)]
pub struct ImportArgs {
    /// Folders of images, .bag, .mcap or .db3 files, ROS 2 recordings, or folders of any of those
    #[arg(required = true, value_name = "RECORDING")]
    pub inputs: Vec<PathBuf>,
    /// A folder that does not exist yet
    #[arg(long, value_name = "FOLDER")]
    pub out: PathBuf,
    /// Frames a second of the dataset
    #[arg(long, visible_alias = "rate", value_name = "N", default_value_t = 4.0, value_parser = positive)]
    pub fps: f64,
    /// Poses in KITTI, TUM or CSV form: one file for each folder of images, or one for all [default: poses.txt,
    /// poses.csv or groundtruth.txt, in the folder or beside it]
    #[arg(long, value_name = "FILE")]
    pub poses: Vec<PathBuf>,
    /// Import footage that has no poses
    #[arg(long, conflicts_with_all = ["poses", "pose_topic", "axes"])]
    pub no_poses: bool,
    /// Each image's time, one to a line [default: times.txt, or the images' names]
    #[arg(long, value_name = "FILE")]
    pub times: Vec<PathBuf>,
    /// Frames a second of images that have no times [default: --fps]
    #[arg(long, value_name = "N", value_parser = positive, conflicts_with = "times")]
    pub source_fps: Option<f64>,
    /// robot (x forward, z up) or camera (z forward, y down) [default: whichever fits the motion]
    #[arg(long, value_parser = word::<Body>)]
    pub axes: Option<Body>,
    /// Where a ROS recording has several
    #[arg(long, value_name = "TOPIC")]
    pub image_topic: Option<String>,
    /// Where a ROS recording has several
    #[arg(long, visible_alias = "odom-topic", value_name = "TOPIC")]
    pub pose_topic: Option<String>,
    /// Match ROS messages by when they were recorded, and not by their stamps
    #[arg(long)]
    pub receive_times: bool,
    /// Poses that are further apart than this are a gap
    #[arg(long, value_name = "SECONDS", default_value_t = 0.5, value_parser = positive)]
    pub max_gap: f64,
    /// A robot that is slower, and does not turn, stands still
    #[arg(long, value_name = "METRES_A_SECOND", default_value_t = 0.02, value_parser = not_negative)]
    pub min_speed: f64,
    /// A longer standstill is cut out
    #[arg(long, value_name = "SECONDS", default_value_t = 1.0, value_parser = not_negative)]
    pub max_pause: f64,
    /// Frames are shrunk until their shorter side is at most this
    #[arg(long, value_name = "PIXELS", default_value_t = 480, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_side: u32,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct CheckArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    /// The picture of the trajectories and the actions [default: a new file in the temporary folder]
    #[arg(long, value_name = "PNG")]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct EncodeArgs {
    #[command(flatten)]
    pub config: ConfigArgs,
    #[command(flatten)]
    pub hardware: Hardware,
}

#[derive(Args)]
pub struct SynthArgs {
    /// A folder that does not exist yet
    pub folder: PathBuf,
    /// One in ten is held out
    #[arg(long, value_name = "N", default_value_t = World::default().trajectories)]
    pub trajectories: usize,
    /// In each trajectory
    #[arg(long, value_name = "N", default_value_t = World::default().frames)]
    pub frames: usize,
    /// Of a frame, in pixels
    #[arg(long, value_name = "N", default_value_t = World::default().width)]
    pub width: u32,
    /// Decides the walks
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub output: Output,
}
