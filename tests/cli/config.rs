//! Configs as upstream and its users write them.

use serde_json::json;

use crate::support::{CONFIG, Lab, in_project, number};

#[test]
fn upstreams_flags_idle_keys_and_side_files_are_understood() {
    let lab = Lab::new();
    lab.write(
        "config.yaml",
        format!("{CONFIG}train: True\nuse_wandb: True\ncross_attend: 0\nnormalize: True\ntraj_stride: 2\n"),
    );
    lab.write(
        "config/data_config.yaml",
        "action_stats: {min: [-1, -2], max: [3, 2]}\nroom: {metric_waypoint_spacing: 0.7}",
    );
    lab.write("config/data_hyperparams_plan.yaml", "room: {mu: [0.1, 0, 0], var_scale: [0.2, 0.1, 0.1]}");
    lab.write(
        "config/eval_config.yaml",
        "traj_stride: 8\neval_datasets: {other: {data_folder: room/frames, test: room/splits/train}}",
    );
    lab.run("train --config config.yaml --epochs 1 --global-seed 5 --log-every 2 --ckpt-every 4 --eval-every 0 --bfloat16 1 --torch-compile 0");
    let resolved = lab.resolved("run");
    assert_eq!([&resolved["seed"], &resolved["traj_stride"], &resolved["ckpt_every"]], [5, 2, 4]);
    assert_eq!(resolved["action_stats"], json!({ "min": [-1.0, -2.0], "max": [3.0, 2.0] }));
    assert_eq!(resolved["datasets"]["room"]["metric_waypoint_spacing"], 0.7);
    assert_eq!(resolved["datasets"]["room"]["planning_prior"]["mu"][0], 0.1);
    assert!(lab.json("eval out/run --datasets other")["datasets"]["other"].is_object());
}

#[test]
fn spacing_is_known_for_upstreams_datasets_and_measured_for_others() {
    let lab = Lab::new();
    lab.write("config.yaml", format!("{CONFIG}  scand: {{ data_folder: room/frames, train: room/splits/test }}"));
    lab.run("train config.yaml --max-steps 1");
    let spacing = |name: &str| number(&lab.resolved("run")["datasets"][name]["metric_waypoint_spacing"]);
    assert_eq!(spacing("scand"), 0.38);
    assert!((0.17..0.23).contains(&spacing("room")));
}

#[test]
fn files_as_people_save_them_train_alike() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 2");
    let as_windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let names = "room/splits/train/traj_names.txt";
    lab.write(names, as_windows(lab.text(names).replace('\n', " \n\n")));
    let config = CONFIG.replace("2e-3", "'0.002'").replace("run_name: run", "run_name: 7\nfrom_checkpoint: ~");
    lab.write(
        "config.yaml",
        as_windows(config.replace("context_size: 2", "context_size: &two 2").replace("obs: 2", "obs: *two")),
    );
    lab.run("train config.yaml --max-steps 2");
    assert!(lab.state("7") == lab.state("run"));
}

#[test]
fn the_ready_configs_are_valid() {
    let lab = Lab::new();
    lab.link("configs", in_project("configs"));
    for size in ["s", "b", "l", "xl"] {
        lab.fails(&format!("train configs/cdit_{size}.yaml"), 2, &["data_splits/recon/train/traj_names.txt"]);
    }
}
