//! `nwm data`, and the formats that it reads.

use std::fs;

use nwm_datasets::pose::Pose;
use nwm_datasets::trajectory::{encode_poses, read_poses};
use nwm_models::tensor_file::TensorFile;
use serde_json::Value;

use crate::support::{CONFIG, Lab, number, test_data};

fn counts(census: &Value) -> [f64; 4] {
    ["trajectories", "too_short", "frames", "observations"].map(|key| number(&census[key]))
}

fn change_poses(lab: &Lab, walk: usize, change: impl FnOnce(&mut Vec<Pose>)) {
    let path = format!("room/frames/walk_{walk:05}/traj_data.pkl");
    let mut poses = read_poses(&lab.path(&path)).unwrap();
    change(&mut poses);
    lab.write(&path, encode_poses(&poses));
}

#[test]
fn short_trajectories_are_skipped_and_counted() {
    let lab = Lab::new();
    change_poses(&lab, 0, |poses| poses.truncate(3));
    (3..12).for_each(|frame| fs::remove_file(lab.path(&format!("room/frames/walk_00000/{frame}.jpg"))).unwrap());
    assert_eq!(counts(&lab.json("data check config.yaml")), [5.0, 1.0, 51.0, 36.0]);
    lab.run("train config.yaml --max-steps 1");
    assert!(lab.text("out/run/log.txt").contains("27 observations in 3 trajectories, 1 skipped"));
}

#[test]
fn check_finds_every_problem_in_one_pass() {
    let lab = Lab::new();
    fs::remove_dir_all(lab.path("room")).unwrap();
    lab.run("data synth room --trajectories 10 --frames 30 --width 8");
    assert_eq!(lab.json("data check config.yaml --out check.png")["warnings"], serde_json::json!([]));
    assert!(image::open(lab.path("check.png")).is_ok());

    for file in ["walk_00000/0.jpg", "walk_00000/front.png", "walk_00001/traj_data.pkl"] {
        lab.write(&format!("room/frames/{file}"), "junk");
    }
    fs::remove_file(lab.path("room/frames/walk_00001/7.jpg")).unwrap();
    change_poses(&lab, 2, |poses| poses[4].y = f64::INFINITY);
    change_poses(&lab, 3, |poses| poses.truncate(20));
    change_poses(&lab, 4, |poses| poses[9..].iter_mut().for_each(|pose| pose.x += 5.0));
    change_poses(&lab, 5, |poses| poses.iter_mut().for_each(|pose| pose.yaw = pose.yaw.to_degrees()));
    change_poses(&lab, 6, |poses| poses.iter_mut().for_each(|pose| pose.yaw += 1.5));
    fs::remove_dir_all(lab.path("room/frames/walk_00009")).unwrap();
    lab.link("room/frames/walk_00009", lab.path("room/frames/walk_00008"));
    let line = "data check config.yaml --out check.png --set datasets.room.metric_waypoint_spacing=2 --json";
    let census: Value = serde_json::from_str(&lab.fails(line, 2, &[])).unwrap();
    let expected = [
        ("0/0.jpg", "neither a JPEG"),
        ("0/front.png", "number"),
        ("1/7.jpg", "missing"),
        ("1/traj_data.pkl", "ends early"),
        ("2/traj_data.pkl", "frame 4 is not finite"),
        ("3/traj_data.pkl", "20 poses"),
        ("4/traj_data.pkl", "m to frame 9"),
        ("5/traj_data.pkl", "degrees"),
        ("6/traj_data.pkl", "heading disagrees"),
        ("walk_00009", "same as walk_00008"),
        ("frames", "metric_waypoint_spacing is 2"),
    ];
    assert_eq!(census["problems"].as_array().unwrap().len(), expected.len(), "{census:#}");
    for (found, (path, words)) in census["problems"].as_array().unwrap().iter().zip(expected) {
        assert!(
            found["path"].as_str().unwrap().ends_with(path) && found["message"].as_str().unwrap().contains(words),
            "{found}"
        );
    }
}

#[test]
fn a_run_that_tests_on_its_training_data_says_so() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 1 --set datasets.room.test=room/splits/train");
    assert!(lab.text("out/run/log.txt").contains("4 test trajectories of room seem to share a recording"));
}

#[test]
fn frames_by_other_names_links_and_hidden_files_train_alike() {
    let (lab, walk) = (Lab::new(), |name: &str| format!("room/frames/walk_00001/{name}"));
    lab.run("train config.yaml --max-steps 9");
    let rename = |from: &str, to: &str| fs::rename(lab.path(from), lab.path(to)).unwrap();
    image::open(lab.path(&walk("5.jpg"))).unwrap().into_rgba16().save(lab.path(&walk("5.png"))).unwrap();
    rename(&walk("5.jpg"), &walk("._5.jpg"));
    rename(&walk("6.jpg"), &walk("0006.JPG"));
    rename("room/frames/walk_00002", "elsewhere");
    lab.link("room/frames/walk_00002", lab.path("elsewhere"));
    lab.run("data check config.yaml --out check.png");
    lab.run("train config.yaml --max-steps 9 --set run_name=varied");
    assert!(lab.state("varied") == lab.state("run"));
    lab.write(&walk("6.png"), "");
    lab.fails("train config.yaml", 2, &["0006.JPG", "6.png", "keep one"]);
}

#[test]
fn an_image_or_a_pickle_past_the_limits_is_refused() {
    let lab = Lab::new();
    lab.edit("room/frames/walk_00000/0.jpg", |bytes| {
        let size = bytes.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap() + 5;
        bytes[size..size + 4].copy_from_slice(&[0x30, 0, 0x30, 0]);
    });
    lab.fails("train config.yaml", 2, &["0.jpg", "12288 × 12288", "64 megapixels"]);
    fs::File::create(lab.path("room/frames/walk_00000/traj_data.pkl")).unwrap().set_len(1 << 40).unwrap();
    lab.fails("train config.yaml", 2, &["traj_data.pkl", "64 MiB"]);
}

#[test]
fn footage_trains_all_but_the_action_embedders() {
    let lab = Lab::new();
    (0..4).for_each(|walk| fs::remove_file(lab.path(&format!("room/frames/walk_{walk:05}/traj_data.pkl"))).unwrap());
    lab.fails("train config.yaml", 2, &["traj_data.pkl", "poses: false"]);
    lab.write("config.yaml", CONFIG.replace("test: room/splits/test", "poses: false"));
    let moves = |run: &str, options: &str| {
        lab.run(&format!("train config.yaml --max-steps 6 --set run_name={run} {options}"));
        let file = TensorFile::open(&lab.path(&format!("out/{run}/checkpoints/latest/optimizer.safetensors"))).unwrap();
        [("y_embedder.x_emb", 8), ("time_embedder", 24)].map(|(name, len)| {
            file.read(&format!("exp_avg.{name}.mlp.2.bias"), &[len]).unwrap().iter().any(|&it| it != 0.0)
        })
    };
    assert_eq!([moves("fused", ""), moves("burn", "--engine burn")], [[false, true]; 2]);
    let driven = "--set datasets.driven.data_folder=room/frames --set datasets.driven.train=room/splits/test";
    assert_eq!(moves("mixed", driven), [true; 2]);
}

#[test]
fn synth_writes_a_dataset_and_never_over_one() {
    let lab = Lab::new();
    lab.run("data synth made --trajectories 2 --frames 70 --width 8");
    assert_eq!(counts(&lab.json("data check made/frames")), [2.0, 0.0, 140.0, 6.0]);
    lab.fails("data synth made", 2, &["made", "already"]);
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs NWM_TEST_DATA")]
fn pickles_from_real_tools_give_their_poses() {
    let expected: Value = serde_json::from_slice(&fs::read(test_data("pickles/expected.json")).unwrap()).unwrap();
    for (file, expected) in expected.as_object().unwrap() {
        let poses = read_poses(&test_data("pickles").join(file)).unwrap();
        let [x, y, yaw] =
            [&expected["last_position"][0], &expected["last_position"][1], &expected["last_yaw"]].map(number);
        assert_eq!(
            (poses.len() as f64, poses[poses.len() - 1]),
            (number(&expected["frames"]), Pose { x, y, yaw }),
            "{file}"
        );
    }
}
