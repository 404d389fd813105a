//! `nwm data import`.

use std::path::{Path, absolute};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use nwm_datasets::import::{self, CONTEXT, Imported, Settings};
use nwm_datasets::{atomic, split};
use serde_json::{Value, json};

use crate::cli::ImportArgs;
use crate::{Signalled, launch};

const CONFIG_FILE: &str = "config.yaml";

pub fn import(args: ImportArgs) -> Result<()> {
    let ImportArgs { fps, source_fps, poses, times, no_poses, axes, image_topic, pose_topic, .. } = args;
    let ImportArgs { receive_times, max_gap, min_speed, max_pause, max_side, .. } = args;
    let settings = Settings {
        fps,
        source_fps,
        poses,
        times,
        no_poses,
        axes,
        image_topic,
        pose_topic,
        receive_times,
        max_gap,
        min_speed,
        max_pause,
        max_side,
    };
    let (out, signal) = (absolute(&args.out).context("--out is empty")?, Arc::new(AtomicUsize::new(0)));
    launch::catch_signals(&signal)?;
    let write_config = |folder: &Path, imported: &Imported| {
        atomic::write_file(
            &folder.join(CONFIG_FILE),
            serde_saphyr::to_string(&config(&out, imported, fps)?)?.as_bytes(),
        )
    };
    let carry_on = || match signal.load(Relaxed) {
        0 => Ok(()),
        signal => bail!(Signalled(signal as u8)),
    };
    let imported = import::import(&args.inputs, &out, &settings, &carry_on, write_config)?;

    let Imported { recordings, spacing, horizon } = &imported;
    let mut lines = Vec::from_iter(recordings.iter().map(ToString::to_string));
    lines.extend(
        spacing.map(|spacing| format!("Frames are {spacing:.3} m apart, and goals up to {horizon} frames away")),
    );
    if spacing.is_some() && !recordings.iter().any(|recording| recording.held_out) {
        lines.push(
            "Warning: there is no test split, since that takes a second drive that is long enough for a goal".into(),
        );
    }
    let (mut json, config) = (json!(imported), args.out.join(CONFIG_FILE));
    json["config"] = json!(config);
    args.output.print(&json, format!("{}\nTrain with: nwm train {}", lines.join("\n"), config.display()))
}

fn config(out: &Path, Imported { recordings, spacing, horizon }: &Imported, fps: f64) -> Result<Value> {
    let path = |part| serde_json::to_value(out.join(part));
    let mut dataset = json!({ "data_folder": path(split::FRAMES)?, "train": path(split::TRAIN)? });
    if recordings.iter().any(|recording| recording.held_out) {
        dataset["test"] = path(split::TEST)?;
    }
    (dataset["goals_per_obs"], dataset["fps"]) = (4.into(), fps.into());
    match spacing {
        // A robot that only turns has none, and any will do.
        Some(spacing) => dataset["metric_waypoint_spacing"] = spacing.max(1e-3).into(),
        None => dataset["poses"] = false.into(),
    }
    let name = out.file_name().unwrap_or_default().to_string_lossy().replace('.', "_");
    Ok(json!({
        "run_name": name, "results_dir": "logs", "model": "CDiT-S/2", "image_size": 224, "context_size": CONTEXT,
        "batch_size": 8, "num_workers": 4, "lr": 1e-4, "grad_clip_val": 10.0, "normalize": true,
        "distance": { "min_dist_cat": -(*horizon as i64), "max_dist_cat": horizon }, "len_traj_pred": horizon,
        "datasets": { name: dataset },
    }))
}
