//! Each mistake gets exit status 2 and a message that names it.

use nwm_datasets::pose::Pose;
use nwm_datasets::trajectory::encode_poses;

use crate::support::{CONFIG, Lab};

#[test]
fn bad_settings_are_named_before_anything_is_written() {
    let lab = Lab::new();
    for (setting, words) in [
        ("batch_sise=2", &["batch_sise", "did you mean `batch_size`"][..]),
        ("datasets.room.goal_per_obs=2", &["datasets.room.goal_per_obs", "`goals_per_obs`"]),
        ("weight_decay=0.1", &["`adamw.weight_decay`"]),
        ("ema=0.9", &["ema.decay"]),
        ("grad_clip_val=-1", &["grad_clip_val"]),
        ("lr_schedule.steps=9", &["lr_schedule.shape"]),
        ("model=CDiT-M/2", &["CDiT-M/2", "CDiT-XL/2"]),
        ("model.heads=5", &["model.width", "model.heads"]),
        ("image_size=10", &["image_size", "multiple of 4"]),
        ("image_size=0", &["image_size"]),
        ("image_size=2048", &["image_size", "tokens"]),
        ("model={depth:256,width:8192,heads:8,patch:2}", &["model"]),
        ("model.depth=256 --set model.width=8192", &["does not fit", "smaller model"]),
        ("batch_size=-1", &["batch_size", "whole number"]),
        ("lr=fast", &["lr", "a number"]),
        ("lr=0", &["lr", "above 0"]),
        ("lr.peak=1", &["lr.peak"]),
        ("lr_schedule.shape=cosine", &["lr_schedule.steps"]),
        ("distance.min_dist_cat=9", &["distance.min_dist_cat"]),
        ("eval.sampler=euler", &["eval.sampler", "ddpm"]),
        ("precision=fp16", &["precision", "auto"]),
        ("precision=bf16 --engine burn", &["precision"]),
        ("tokenizer=pixel", &["tokenizer", "pixels"]),
        ("run_name=../elsewhere", &["run_name"]),
        ("run_name=null", &["run_name", "missing"]),
        ("len_traj_pred=64", &["too short", "12 frames", "len_traj_pred"]),
        ("datasets.room.train=nowhere", &["nowhere/traj_names.txt"]),
        ("datasets.room.data_folder=nowhere", &["data_folder", "nowhere"]),
        ("results_dir=config.yaml/below", &["results_dir"]),
    ] {
        lab.fails(&format!("train config.yaml --set {setting}"), 2, words);
    }
    lab.write("twice.yaml", format!("{CONFIG}lr: 1\n"));
    lab.fails("train twice.yaml", 2, &["twice.yaml", "lr"]);
    lab.fails("train absent.yaml", 2, &["absent.yaml"]);
    lab.fails("train config.yaml --device cuda", 2, &["CUDA", "--device cpu"]);
    lab.fails("eval absent", 2, &["absent"]);
    lab.fails("eval room", 2, &["room", "holds no checkpoint"]);
    assert!(!lab.path("out").exists());
}

#[test]
fn damaged_data_is_named_before_step_1() {
    let (frame, poses) = ("room/frames/walk_00002/5.jpg", "room/frames/walk_00002/traj_data.pkl");
    let cut = |bytes: &mut Vec<u8>| bytes.truncate(bytes.len() - 30);
    let not_finite = |bytes: &mut Vec<u8>| *bytes = encode_poses(&[Pose { x: f64::NAN, y: 0.0, yaw: 0.0 }; 12]);
    type Damage = Option<fn(&mut Vec<u8>)>;
    let cases: [(&str, Damage); 9] = [
        (frame, None),
        (frame, Some(cut)),
        (frame, Some(Vec::clear)),
        ("room/frames/walk_00004/5.jpg", Some(cut)),
        (poses, None),
        (poses, Some(cut)),
        (poses, Some(not_finite)),
        ("room/splits/train/traj_names.txt", Some(Vec::clear)),
        ("room/splits/test/traj_names.txt", None),
    ];
    for (file, damage) in cases {
        let lab = Lab::new();
        match damage {
            Some(damage) => lab.edit(file, damage),
            None => std::fs::remove_file(lab.path(file)).unwrap(),
        }
        lab.fails("train config.yaml --set eval.samples=9", 2, &[file]);
        assert!(!lab.path("out/run/metrics.jsonl").exists());
        assert!(lab.fails("data check config.yaml", 2, &[]).contains(file));
    }
}

#[test]
fn a_missing_vae_says_how_to_get_it() {
    let mut lab = Lab::new();
    lab.environment.extend([("HF_HUB_CACHE", lab.path("hub").into()), ("HF_HUB_OFFLINE", "1".into())]);
    for command in ["fetch", "train"] {
        lab.fails(&format!("{command} config.yaml --set tokenizer=sd-vae"), 1, &["nwm fetch"]);
    }
}

#[test]
fn a_run_folder_that_would_fail_later_or_lose_a_file_is_refused() {
    for file in ["out/run/checkpoints", "out/run/eval", "out/run/config.yaml"] {
        let lab = Lab::new();
        lab.write(file, "mine");
        lab.fails("train config.yaml", 2, &[file]);
        assert_eq!(lab.text(file), "mine");
        assert!(!lab.path("out/run/metrics.jsonl").exists());
    }
}
