//! `nwm predict` and `nwm plan`.

use image::AnimationDecoder;
use serde_json::{Value, json};

use crate::support::{CONFIG, Lab, number};

const CONTEXT: &str = "--context room/frames/walk_00004/0.jpg room/frames/walk_00004/1.jpg";
const GOAL: &str = "--goal room/frames/walk_00004/7.jpg";

fn trained() -> Lab {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 10");
    lab
}

#[test]
fn a_rollout_becomes_frames_and_an_animation() {
    let (lab, predict) = (trained(), format!("predict out/run {CONTEXT} --action 0.4,0,0.2"));
    let result = lab.json(&format!("{predict} --action -0.2,0,-0.1,-0.25 --action 0,0,0.3 --out dream"));
    assert_eq!(result["seconds"], json!([0.5, -0.25, 0.25]));
    assert_eq!(lab.list("dream"), ["0.png", "1.png", "2.png", "rollout.gif"]);
    let gif = image::codecs::gif::GifDecoder::new(std::io::Cursor::new(lab.read("dream/rollout.gif"))).unwrap();
    assert_eq!(gif.into_frames().count(), 4);

    let first = |line: &str| {
        lab.run(&format!("{line} --out one.png"));
        lab.read("one.png")
    };
    assert!(first(&predict) == lab.read("dream/0.png"));
    assert!(first(&predict.replace("--context", "--context room/frames/walk_00000/5.jpg")) == lab.read("dream/0.png"));
    assert!(first(&format!("{predict} --seed 1")) != lab.read("dream/0.png"));
}

#[test]
fn metres_need_a_dataset_where_there_are_several() {
    let lab = Lab::new();
    let other = "  hall: { data_folder: room/frames, train: room/splits/train, metric_waypoint_spacing: 0.5 }\n";
    lab.write("config.yaml", CONFIG.to_owned() + other);
    lab.run("train config.yaml --max-steps 10");
    let predict = |options: &str| {
        lab.run(&format!("predict out/run {CONTEXT} {options} --out one.png"));
        lab.read("one.png")
    };
    assert!(predict("--action 1,0.5,0 --dataset hall") == predict("--action 2,1,0 --spacing 1"));
    lab.fails(&format!("predict out/run {CONTEXT} --action 1,0,0"), 2, &["hall, room", "--dataset", "--spacing"]);
    lab.fails(&format!("predict out/run {CONTEXT} --action 1,0,0 --dataset yard"), 2, &["yard", "hall, room"]);
}

#[test]
fn plans_keep_their_constraints() {
    let lab = trained();
    let actions = |constraints: &str| -> Vec<[f64; 3]> {
        let plan = lab.json(&format!("plan out/run {CONTEXT} {GOAL} --population 8 --constraint {constraints}"));
        assert_eq!(plan, serde_json::from_slice::<Value>(&lab.read("plan/plan.json")).unwrap());
        serde_json::from_value(plan["actions"].clone()).unwrap()
    };
    let turns = |actions: &[[f64; 3]]| actions.iter().any(|action| action[2].abs() > 1e-9);
    let [forward_first, turn_first, no_left] = ["forward-first", "turn-first", "no-left,no-sideways"].map(actions);
    assert!(!turns(&forward_first[..4]) && turns(&forward_first[4..]));
    assert!(turns(&turn_first[..4]) && !turns(&turn_first[4..]));
    assert!(turns(&no_left) && no_left.iter().all(|action| action[1].abs() < 1e-9 && action[2] < 1e-9));
    assert!(image::open(lab.path("plan/plan.png")).is_ok());
}

#[test]
fn a_plan_that_is_ranked_has_its_own_cost() {
    let lab = trained();
    let plan = lab.json(&format!("plan out/run {CONTEXT} {GOAL} --population 8"));
    lab.write(
        "paths.json",
        json!([[[0.2, 0.0], [0.4, 0.2]], plan, [[0.2, 0.0, 0.0], [0.4, 0.2, 0.25 * std::f64::consts::PI]]]).to_string(),
    );
    let ranked = lab.json(&format!("plan out/run {CONTEXT} {GOAL} --candidates paths.json"));
    assert!((number(&ranked["costs"][1]) / number(&plan["cost"]) - 1.0).abs() < 1e-4);
    assert_eq!(ranked["costs"][0], ranked["costs"][2]);
    assert_eq!(ranked["cost"], ranked["costs"][number(&ranked["ranking"][0]) as usize]);
}

#[test]
fn a_question_that_cannot_be_answered_is_named() {
    let lab = trained();
    lab.write("paths.json", "[[[0.1, 0.0]], [[1, 2, 3, 4]]]");
    lab.write("far.json", "[[[20, 0], [40, 0]]]");
    lab.write("dream/0.png", lab.read("room/frames/walk_00004/0.jpg"));
    for (line, words) in [
        ("predict out/run --context dream/0.png --action 0.1,0,0".into(), &["needs 2 context images", "given 1"][..]),
        (format!("predict out/run {CONTEXT} --action 0.1,0,0 --action 0.1,0,0,3"), &["action 2", "3 s", "trained on"]),
        (format!("predict out/run {CONTEXT} --action 30,0,0"), &["30.00 m", "trained on"]),
        (format!("predict out/run {CONTEXT} --action 0,0,90"), &["radians"]),
        (format!("predict out/run {CONTEXT} --action 0,0,0 --out dream"), &["overwrite dream/0.png"]),
        ("predict out/run --context a/10.jpg a/9.jpg --action 0,0,0".into(), &["oldest first"]),
        (format!("plan out/run {CONTEXT} {GOAL} --candidates far.json"), &["candidate 0", "metres"]),
        (format!("predict out/run {CONTEXT} --action 1,0"), &["FORWARD_M,LEFT_M,TURN_RAD"]),
        (format!("predict out/run {CONTEXT} --action nan,0,0"), &["finite"]),
        (format!("predict out/run {CONTEXT} --action 0,0,0 --spacing 0"), &["spacing"]),
        (format!("predict out/run {CONTEXT} dream/0.png --action 0,0,0 --out dream"), &["overwrite dream/0.png"]),
        (format!("plan out/run {CONTEXT} --goal config.yaml"), &["config.yaml", "JPEG"]),
        (format!("plan out/run {CONTEXT} {GOAL} --stride 4"), &["trained on", "--stride"]),
        (format!("plan out/run {CONTEXT} {GOAL} --cost fid"), &["fid", "--cost"]),
        (format!("plan out/run {CONTEXT} {GOAL} --candidates paths.json"), &["paths.json", "candidate 1"]),
    ] {
        lab.fails(&line, 2, words);
    }
}
