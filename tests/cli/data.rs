//! `nwm data`, and the formats that it reads.

use nwm_datasets::pose::Pose;
use nwm_datasets::trajectory::{encode_poses, read_poses};
use serde_json::Value;

use crate::support::{Lab, number, test_data};

fn counts(census: &Value) -> [f64; 4] {
    ["trajectories", "too_short", "frames", "observations"].map(|key| number(&census[key]))
}

#[test]
fn short_trajectories_are_skipped_and_counted() {
    let lab = Lab::new();
    lab.write("room/frames/walk_00000/traj_data.pkl", encode_poses(&[Pose { x: 0.0, y: 0.0, yaw: 0.0 }; 3]));
    assert_eq!(counts(&lab.json("data check config.yaml")), [5.0, 1.0, 51.0, 36.0]);
    lab.run("train config.yaml --max-steps 1");
    assert!(lab.text("out/run/log.txt").contains("27 observations in 3 trajectories, 1 skipped"));
}

#[test]
fn check_finds_every_problem_in_one_pass() {
    let lab = Lab::new();
    let damaged = ["walk_00000/0.jpg", "walk_00000/7.jpg", "walk_00003/traj_data.pkl"];
    damaged.iter().for_each(|file| lab.write(&format!("room/frames/{file}"), "junk"));
    let census: Value = serde_json::from_str(&lab.fails("data check room/frames --json", 2, &[])).unwrap();
    let found: Vec<_> = census["problems"].as_array().unwrap().iter().map(|it| it["path"].as_str().unwrap()).collect();
    assert_eq!(found, damaged.map(|file| format!("room/frames/{file}")));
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
    let expected: Value = serde_json::from_slice(&std::fs::read(test_data("pickles/expected.json")).unwrap()).unwrap();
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
