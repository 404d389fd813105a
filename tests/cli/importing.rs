//! `nwm data import`.

use std::fs;

use image::{Rgb, RgbImage};
use nwm_datasets::frame;
use nwm_datasets::pose::{Motion, Pose, follow, wrap};
use nwm_datasets::trajectory::read_poses;
use serde_json::json;

use crate::processes::signal;
use crate::support::{Lab, number, test_data};

pub const TINY: &str = "--set tokenizer=pixels --set image_size=8 --set model.depth=1 --set model.width=24 \
                    --set eval.samples=2 --set eval.metrics=[psnr] --sampler-steps 2 --max-steps 2";

fn poses(lab: &Lab, trajectory: &str) -> Vec<Pose> {
    read_poses(&lab.path(&format!("made/frames/{trajectory}/traj_data.pkl"))).unwrap()
}

#[track_caller]
fn assert_near(found: &[Pose], expected: &[Pose], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!(
            found.distance(*expected).max(wrap(found.yaw - expected.yaw).abs()) < tolerance,
            "{found:?} is not {expected:?}"
        );
    }
}

/// Each of `parts` is a number of frames, and the metres and radians between them.
pub fn drive(parts: &[(usize, f64, f64)]) -> Vec<Pose> {
    follow(&Vec::from_iter(
        parts.iter().flat_map(|&(frames, forward, turn)| vec![Motion { forward, left: 0.0, turn }; frames]),
    ))
}

/// A folder of pictures whose red is their number, and `poses.csv` in it.
pub fn record(lab: &Lab, folder: &str, poses: &[Pose], name: impl Fn(usize) -> String) {
    let rows = poses.iter().map(|Pose { x, y, yaw }| format!("{x},{y},{yaw}\n"));
    lab.write(&format!("{folder}/poses.csv"), format!("x,y,yaw\n{}", String::from_iter(rows)));
    for number in 0..poses.len() {
        RgbImage::from_pixel(16, 12, Rgb([number as u8, 0, 0]))
            .save(lab.path(&format!("{folder}/{}", name(number))))
            .unwrap();
    }
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs NWM_TEST_DATA")]
fn kittis_own_poses_give_those_of_its_pickles() {
    let lab = Lab::new();
    lab.link("kitti", test_data("kitti07"));
    lab.run("data import kitti/frames --poses kitti/poses_kitti_format.txt --out made");
    for name in ["kitti07_0", "kitti07_1"] {
        assert_near(
            &poses(&lab, name),
            &read_poses(&lab.path(&format!("kitti/frames/{name}/traj_data.pkl"))).unwrap(),
            1e-6,
        );
        assert!(
            number(&lab.json(&format!("compare made/frames/{name} kitti/frames/{name} --metrics psnr"))["psnr"]) > 40.0
        );
    }
    let census = lab.json("data check made/config.yaml --out check.png");
    assert!(census["warnings"][0]["message"].as_str().unwrap().contains("same recording"), "{census}");
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn every_kind_of_ros_recording_imports_and_trains() {
    let lab = Lab::new();
    lab.oracle("oracle_recordings.py bags");
    let report = lab.json("data import bags --out made");
    assert_eq!(lab.list("made/frames").len(), 10);
    let circle = |yaw: f64| Pose { x: 2.0 * yaw.sin(), y: 2.0 - 2.0 * yaw.cos(), yaw };
    for name in lab.list("made/frames") {
        assert_near(
            &poses(&lab, &name)[..24],
            &Vec::from_iter((0..24).map(|frame| circle(f64::from(frame) / 8.0))),
            1e-4,
        );
        let pixel = frame::read(&lab.path(&format!("made/frames/{name}/10.jpg"))).unwrap()[(15, 11)];
        assert!(pixel.0.iter().zip([90, 100, 200]).all(|(a, b)| a.abs_diff(b) <= 1), "{name}: {pixel:?}");
    }
    assert!((number(&report["spacing"]) - 0.25).abs() < 0.01);
    // The others are one drive several times over, and this one was on another day.
    assert_eq!(lab.text("made/splits/test/traj_names.txt"), "LZ4\n");
    assert_eq!(lab.json("data check made/config.yaml --out check.png")["warnings"], json!([]));
    assert_eq!(lab.json(&format!("train made/config.yaml {TINY}"))["eval"]["step"], 2);

    lab.fails("data import bags/NONE.bag --image-topic /rear --out other", 2, &["/camera/depth, /camera/image"]);
    lab.fails("data import bags/NONE.bag --image-topic /camera/depth --out other", 2, &["depth images"]);
    for file in
        ["LZ4.bag", "MCAP-NONE/MCAP-NONE.mcap", "SQLITE3-NONE/SQLITE3-NONE.db3", "SQLITE3-FILE/SQLITE3-FILE.db3.zstd"]
    {
        lab.edit(&format!("bags/{file}"), |bytes| bytes.truncate(bytes.len() * 4 / 5));
        match file.contains("db3") {
            true => drop(lab.fails(&format!("data import bags/{file} --out other"), 2, &[file])),
            false => {
                assert!(lab.run(&format!("data import bags/{file} --out saved-{}", &file[..3])).contains("cut short"))
            }
        }
    }
    assert!(!lab.list("").iter().any(|name| name.contains("other")));
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn images_as_people_have_them_are_read_as_pillow_shows_them() {
    let lab = Lab::new();
    lab.oracle("oracle_recordings.py images");
    for (form, plain) in lab.list("forms").iter().zip(lab.list("plain")) {
        assert!(
            number(&lab.json(&format!("compare forms/{form} plain/{plain} --metrics psnr"))["psnr"]) > 40.0,
            "{form}"
        );
    }
    lab.run("data import forms --no-poses --out made");
    assert_eq!(lab.oracle("oracle_recordings.py modes"), json!([["JPEG", "RGB", 64, 48]]));
    lab.run(&format!("train made/config.yaml {TINY}"));
}

#[test]
fn gaps_jumps_and_standstills_cut_and_a_turn_in_place_does_not() {
    let lab = Lab::new();
    let parts = [
        (10, 0.2, 0.0),
        (12, 0.0, 0.2),
        (3, 0.0, 0.0),
        (5, 0.2, 0.0),
        (9, 0.0, 0.0),
        (10, 0.2, 0.0),
        (1, 9.0, 0.0),
        (40, 0.2, 0.0),
    ];
    let mut path = drive(&parts);
    path[62] = Pose::LOST;
    record(&lab, "run", &path, |number| format!("frame{number}.png"));
    lab.write("run/frame85.png", "junk");
    lab.write("run/._frame3.png", "junk");
    let report = lab.json("data import run --out made");
    assert_eq!(
        report["recordings"][0]["dropped"],
        json!({ "no_pose": 1, "standstill": 8, "unreadable": 1, "too_short": 4 })
    );
    for (clip, frames) in [0..30, 38..49, 49..62, 63..85].into_iter().enumerate() {
        assert_near(&poses(&lab, &format!("run_{clip}")), &path[frames], 1e-12);
    }
    assert_eq!((lab.list("made/splits"), &report["horizon"]), (vec!["train".to_owned()], &json!(4)));
    lab.run(&format!("train made/config.yaml {TINY}"));
}

#[test]
fn frames_meet_their_poses_by_time() {
    let (lab, path) = (Lab::new(), drive(&[(101, 0.05, 0.0)]));
    record(&lab, "tum/rgb", &path, |number| format!("{}.png", 1_400_000_000_000_000_000 + 50_000_000 * number));
    fs::remove_file(lab.path("tum/rgb/poses.csv")).unwrap();
    // A camera that looks along x in a world with z up, moving at 1 m/s, whose poses stop for a second.
    let times = (0..=40).map(|tick| 0.13 * f64::from(tick) - 0.01).filter(|time| !(2.1..2.9).contains(time));
    let rows = times.map(|time| format!("{} {time} 0 1.5 -0.5 0.5 -0.5 0.5\r\n", 1.4e9 + time));
    lab.write("tum/groundtruth.txt", format!("\u{feff}# trajectory\r\n\r\n{}", String::from_iter(rows)));
    lab.run("data import tum/rgb --out made");
    for (name, ticks) in [("rgb_0", 0..9), ("rgb_1", 12..21)] {
        assert_near(
            &poses(&lab, name),
            &Vec::from_iter(ticks.map(|tick| Pose { x: f64::from(tick) / 4.0, y: 0.0, yaw: 0.0 })),
            1e-6,
        );
    }
    assert!(frame::read(&lab.path("made/frames/rgb_1/0.jpg")).unwrap()[(0, 0)][0].abs_diff(60) <= 1);
}

#[test]
fn what_cannot_be_matched_is_named_and_nothing_is_written() {
    let (lab, path) = (Lab::new(), drive(&[(20, 0.2, 0.15)]));
    record(&lab, "run", &path, |number| format!("{number}.jpg"));
    record(&lab, "degrees", &Vec::from_iter(path.iter().map(|&it| Pose { yaw: it.yaw.to_degrees(), ..it })), |it| {
        format!("{it}.jpg")
    });
    record(&lab, "parked", &drive(&[(20, 0.0, 0.0)]), |number| format!("{number}.jpg"));
    lab.write("few.csv", "x,y,yaw\n0,0,0\n");
    lab.write("late.csv", "t,x,y,yaw\n100,0,0,0\n101,1,0,0\n");
    lab.write("times.txt.1", String::from_iter((0..20).map(|second| format!("{second}\n"))));
    for (options, words) in [
        ("run --poses few.csv", &["few.csv", "1 poses for 20 images"][..]),
        ("run --times times.txt.1", &["1.000 times a second", "--fps"]),
        ("run --times times.txt.1 --fps 1 --poses late.csv", &["100.000 to 101.000", "one clock"]),
        ("run --poses absent.txt", &["absent.txt"]),
        ("degrees", &["degrees", "yaw_deg"]),
        ("parked", &["standstill"]),
        ("room/frames", &["--poses", "--no-poses"]),
        ("config.yaml", &["config.yaml", ".mcap"]),
    ] {
        lab.fails(&format!("data import {options} --out made"), 2, words);
    }
    assert!(!lab.list("").iter().any(|name| name.contains("made")));
    lab.fails("data import run --out room", 2, &["room", "already there"]);
}

#[test]
fn an_interrupted_import_leaves_no_dataset_and_runs_again() {
    let (lab, import) = (Lab::new(), "data import first second --out made");
    ["first", "second"]
        .iter()
        .for_each(|run| record(&lab, run, &drive(&[(20, 0.2, 0.1)]), |number| format!("{number}.png")));
    // Reading a pipe that nobody writes to holds the import in its second recording.
    fs::rename(lab.path("second/19.png"), lab.path("held")).unwrap();
    crate::support::succeed(std::process::Command::new("mkfifo").arg(lab.path("second/19.png")));
    let under_way = || lab.path(".partial-made/frames/first").exists();

    let mut running = lab.start(import, under_way);
    lab.fails(import, 2, &["another import"]);
    signal("TERM", running.id());
    lab.write("second/19.png", "");
    running.ends(143, &[]);
    assert!(!lab.path(".partial-made").exists());

    drop(lab.start(import, under_way));
    assert!(!lab.path("made").exists());
    fs::rename(lab.path("held"), lab.path("second/19.png")).unwrap();
    lab.run(import);
    assert!(lab.list("made/frames") == ["first", "second"] && !lab.path(".partial-made").exists());
}

#[test]
fn one_drive_is_never_on_both_sides_of_the_split() {
    let (lab, stamp) =
        (Lab::new(), |seconds: f64| move |frame: usize| format!("{:.2}.png", 1.7e9 + seconds + frame as f64 / 4.0));
    record(&lab, "runs/a/images", &drive(&[(20, 0.2, 0.01)]), stamp(0.0));
    fs::rename(lab.path("runs/a/images/poses.csv"), lab.path("runs/a/poses.csv")).unwrap();
    record(&lab, "runs/a/depth", &drive(&[(20, 0.2, 0.01)]), stamp(0.0));
    record(&lab, "runs/b_first_part", &drive(&[(20, 0.2, 0.02)]), stamp(900.0));
    record(&lab, "runs/c_left", &drive(&[(40, 0.2, 0.03)]), |frame| format!("{frame}.png"));
    record(&lab, "runs/d_right", &drive(&[(40, 0.2, 0.03)]), |frame| format!("{frame}.jpg"));
    record(&lab, "runs/e_second_part", &drive(&[(30, 0.2, 0.04)]), stamp(906.0));
    record(&lab, "runs/f_short", &drive(&[(9, 0.2, 0.05)]), |frame| format!("{frame}.png"));
    assert_eq!(lab.json("data import runs --out made")["horizon"], 8);
    assert_eq!(lab.text("made/splits/test/traj_names.txt"), "b_first_part\ne_second_part\n");
    assert_eq!(lab.text("made/splits/train/traj_names.txt"), "images\nc_left\nd_right\nf_short\n");
}

#[test]
fn rows_that_name_their_images_keep_their_times_or_are_refused() {
    let lab = Lab::new();
    record(&lab, "run", &drive(&[(100, 0.05, 0.0)]), |frame| format!("{frame}.png"));
    let table = |rows: std::ops::Range<usize>, time: fn(usize) -> usize| {
        let row = |frame| {
            format!("{frame},{},{},{},0,0\n", time(frame) / 20, time(frame) % 20 * 50_000_000, frame as f64 / 20.0)
        };
        lab.write("run/poses.csv", format!("frame,sec,nanosec,x,y,yaw\n{}", String::from_iter(rows.map(row))));
    };
    table(1..101, |frame| frame);
    lab.fails("data import run --out made", 2, &["counted from 1"]);
    table(0..100, |frame| frame % 50);
    lab.fails("data import run --out made", 2, &["clock goes back from 2.450 to 0.000"]);
    table(0..98, |frame| frame);
    assert_eq!(
        lab.json("data import run --out made")["recordings"][0]["dropped"],
        json!({ "resampled": 78, "no_pose": 2 })
    );
}
