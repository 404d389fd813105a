//! Saving, keeping and resuming checkpoints.

use crate::support::Lab;

#[test]
fn retention_keeps_the_newest_and_the_milestones() {
    let lab = Lab::new();
    lab.run(
        "train config.yaml --max-steps 13 --ckpt-every 2 --set checkpoints.keep_last=2 --set checkpoints.keep_every=4",
    );
    assert_eq!(lab.list("out/run/checkpoints"), ["0000004", "0000008", "0000012", "0000013", "latest"]);
    assert_eq!(lab.path("out/run/checkpoints/latest").read_link().unwrap().to_str(), Some("0000013"));
}

#[test]
fn kills_lose_nothing() {
    let lab = Lab::new();
    let train = "train config.yaml --eval-every 0 --ckpt-every 1";
    let newest =
        || lab.list("out/run/checkpoints").iter().filter_map(|name| name.parse::<u64>().ok()).max().unwrap_or(0);
    for round in 1..=8 {
        let target = newest() + round;
        drop(lab.start(train, || newest() >= target));
    }
    let steps = newest() + 3;
    lab.run(&format!("{train} --max-steps {steps}"));
    lab.run(&format!("{train} --max-steps {steps} --set run_name=calm"));
    assert!(lab.state("run") == lab.state("calm"));
    assert_eq!(lab.list("out/run/checkpoints"), lab.list("out/calm/checkpoints"));
    assert_eq!(lab.metric("run", "loss"), lab.metric("calm", "loss"));
}

#[test]
fn a_changed_setting_is_refused_and_nothing_is_touched() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 2");
    let everything = || {
        (lab.state("run"), ["config.yaml", "log.txt", "metrics.jsonl"].map(|file| lab.text(&format!("out/run/{file}"))))
    };
    let before = everything();
    for (change, shown) in [
        ("lr=1e-3", "lr: was 0.002, is now 0.001"),
        ("batch_size=2", "global_batch_size: was 4, is now 2"),
        ("datasets.room.train=room/splits/test", "datasets.room.train"),
        ("distance.max_dist_cat=1", "datasets.room.distance"),
        ("model.heads=3 --allow-changes", "model.heads: was 2, is now 3"),
    ] {
        lab.fails(&format!("train config.yaml --max-steps 4 --set {change}"), 2, &[shown, "run_name"]);
    }
    assert!(everything() == before);
    lab.run("train config.yaml --max-steps 3 --set lr=1e-3 --allow-changes");
    assert_eq!(lab.metric("run", "lr"), [2e-3, 2e-3, 1e-3]);
}

#[test]
fn a_moved_dataset_resumes_and_a_changed_one_does_not() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 1");
    lab.run("train out/run/config.yaml --max-steps 2");
    std::fs::rename(lab.path("room/frames"), lab.path("moved")).unwrap();
    lab.run("train config.yaml --max-steps 3 --set datasets.room.data_folder=moved");
    assert_eq!(lab.metric("run", "step"), [1.0, 2.0, 3.0]);
    lab.write("moved/walk_00000/0.jpg", lab.read("moved/walk_00003/9.jpg"));
    lab.fails("train config.yaml --set datasets.room.data_folder=moved", 2, &["datasets.room.train"]);
}

#[test]
fn a_damaged_checkpoint_is_kept_and_the_one_before_is_used() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 4 --ckpt-every 2");
    let whole = lab.state("run");
    lab.edit("out/run/checkpoints/0000004/ema.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1);
    lab.fails("eval out/run", 2, &["0000004/ema.safetensors", "damaged"]);
    lab.run("train config.yaml --max-steps 4");
    assert!(lab.state("run") == whole);
    assert_eq!(lab.list("out/run/checkpoints"), ["0000002", "0000004", "0000004.damaged-1", "latest"]);
    assert_eq!(lab.metric("run", "step"), [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(lab.text("out/run/metrics.abandoned.jsonl").lines().count(), 2);
}

#[test]
fn a_run_with_no_whole_checkpoint_never_starts_over() {
    for file in ["model.safetensors", "optimizer.safetensors", "state.json"] {
        let lab = Lab::new();
        lab.run("train config.yaml --max-steps 1");
        lab.edit(&format!("out/run/checkpoints/0000001/{file}"), |bytes| bytes.truncate(100));
        lab.fails("train config.yaml --max-steps 2", 2, &[file, "run_name"]);
        assert_eq!(lab.list("out/run/checkpoints"), ["0000001", "latest"]);
    }
}

#[test]
fn a_state_file_that_still_parses_is_checked_too() {
    let (lab, state) = (Lab::new(), "out/run/checkpoints/0000002/state.json");
    lab.run("train config.yaml --max-steps 2 --ckpt-every 1");
    lab.write(state, lab.text(state).replace("\"observations_seen\": 8", "\"observations_seen\": 9"));
    std::fs::rename(lab.path("out/run/checkpoints/0000001"), lab.path("out/run/checkpoints/0000003")).unwrap();
    lab.fails("train config.yaml", 2, &["0000003 holds step 1"]);
    lab.fails("eval out/run/checkpoints/0000002", 2, &["state.json", "checksum"]);
}

#[test]
fn a_later_format_is_not_taken_for_damage() {
    let (lab, state) = (Lab::new(), "out/run/checkpoints/0000002/state.json");
    lab.run("train config.yaml --max-steps 2 --ckpt-every 1");
    lab.write(state, lab.text(state).replace("\"format_version\": 1", "\"format_version\": 2"));
    lab.fails("train config.yaml --max-steps 3", 2, &["upgrade"]);
}

#[test]
fn from_checkpoint_continues_and_init_from_starts_afresh() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 40 --ckpt-every 30");
    lab.run("train config.yaml --max-steps 40 --set run_name=on --set from_checkpoint=out/run/checkpoints/0000030");
    assert!(lab.state("on") == lab.state("run"));
    lab.fails(
        "train config.yaml --set run_name=odd --set from_checkpoint=out/run --set objective=flow",
        2,
        &["objective"],
    );
    lab.run("train config.yaml --max-steps 1 --set run_name=tuned --set init_from=out/run");
    assert_eq!(lab.metric("tuned", "step"), [1.0]);
    assert!(lab.metric("tuned", "loss")[0] < 0.95 * lab.metric("run", "loss")[0]);
    lab.fails(
        "train config.yaml --set run_name=odd --set init_from=out/run --set model.heads=3",
        2,
        &["init_from", "heads"],
    );
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let lab = Lab::new();
    let _first = lab.start("train config.yaml --epochs 1000000", || lab.path("out/run/config.yaml").exists());
    lab.fails("train config.yaml", 2, &["another run"]);
}
