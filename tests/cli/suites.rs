//! The time, rollout and plan suites.

use nwm_datasets::index::{Entry, Index, trajectories};
use serde_json::Value;

use crate::support::{CONFIG, Lab, number};

/// A model that was trained to see 2 s ahead, and three test trajectories of 4.5 s.
fn trained() -> Lab {
    let lab = Lab::new();
    lab.run("data synth world --trajectories 30 --frames 20 --width 16");
    lab.write("config.yaml", CONFIG.replace("room/", "world/").replace("max_dist_cat: 2", "max_dist_cat: 8"));
    lab.run("train config.yaml --max-steps 20");
    lab
}

fn samples(lab: &Lab, folder: &str) -> Vec<Value> {
    lab.text(&format!("{folder}/samples.jsonl")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn pictures_and_keys_are_upstreams_and_compare_gives_the_same_scores() {
    let lab = trained();
    let time = lab.json("eval out/run --suite time --samples 5 --out scores");
    assert_eq!(lab.list("scores/room/time"), ["id_0", "id_1", "id_2", "id_3", "id_4"]);
    assert_eq!(lab.list("scores/room/time/id_4"), ["1.png", "2.png"]);
    let compared = lab.json("compare scores/gt/room/time scores/room/time --metrics psnr");
    assert_eq!(time["results"]["room_time_psnr_2s"], compared["by_name"]["2"]["psnr"]);
    assert_eq!(serde_json::from_slice::<Value>(&lab.read("scores/room_time.json")).unwrap(), time["results"]);

    let rollout = lab.json("eval out/run --suite rollout --samples 2 --out scores");
    assert_eq!(["1", "4"].map(|rate| lab.list(&format!("scores/room/rollout_{rate}fps/id_1")).len()), [4, 16]);
    for (rate, step) in [(1, "3"), (4, "15")] {
        let compared =
            lab.json(&format!("compare scores/gt/room/rollout_{rate}fps scores/room/rollout_{rate}fps --metrics psnr"));
        assert_eq!(rollout["results"][format!("room_rollout_{rate}fps_psnr_4s")], compared["by_name"][step]["psnr"]);
    }
    assert!(lab.read("scores/gt/room/rollout_1fps/id_0/1.png") == lab.read("scores/gt/room/rollout_4fps/id_0/7.png"));

    let plan = lab.json("eval out/run --suite plan --samples 2 --population 1 --iterations 3");
    let keys = Vec::from_iter(plan["results"].as_object().unwrap().keys());
    assert_eq!(keys, ["room_ate", "room_pos_diff_norm", "room_rpe_trans", "room_yaw_diff_norm"]);
    assert!(number(&plan["metrics"]["ate"]) > 0.0 && number(&plan["baselines"]["prior_mean"]["yaw_error"]) > 0.0);
}

#[test]
fn the_standard_error_is_that_of_the_trajectories_means_where_they_weigh_the_same() {
    let lab = trained();
    let report = lab.json("eval out/run --suite time --seconds 2 --out scores");
    let all = samples(&lab, "scores/time");
    let means = ["walk_00027", "walk_00028", "walk_00029"].map(|name| {
        all.iter().filter(|it| it["trajectory"] == name).map(|it| number(&it["metrics"]["psnr"])).sum::<f64>() / 11.0
    });
    let mean = means.iter().sum::<f64>() / 3.0;
    let error = (means.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / 2.0 / 3.0).sqrt();
    assert_eq!(report["samples"], 33);
    assert!((number(&report["standard_errors"]["psnr"]) / error - 1.0).abs() < 1e-9);
}

#[test]
fn scores_depend_on_no_batch_size_rank_or_interruption() {
    let lab = trained();
    for (suite, options) in [("time", ""), ("rollout", "--protocol paper --metrics psnr"), ("plan", "--population 5")] {
        let eval =
            |out: &str| format!("eval out/run --suite {suite} {options} --samples 7 --sampler-steps 4 --out {out}");
        lab.run(&eval("whole"));
        lab.run(&format!("{} --batch-size 3", eval("batches")));
        lab.ranks::<3>(&eval("ranks"), |_, _| {}).iter_mut().for_each(|rank| drop(rank.ends(0, &[])));
        let first = lab.path(&format!("killed/{suite}/cases/room/0.json"));
        drop(lab.start(&format!("{} --batch-size 1", eval("killed")), || first.exists()));
        let written = first.metadata().unwrap().modified().unwrap();
        lab.run(&eval("killed"));
        assert_eq!(first.metadata().unwrap().modified().unwrap(), written);
        for out in ["batches", "ranks", "killed"] {
            assert_eq!(samples(&lab, &format!("{out}/{suite}")), samples(&lab, &format!("whole/{suite}")), "{out}");
        }
        lab.fails(&format!("{} --seed 1", eval("whole")), 2, &["other weights, data or settings", "--out"]);
    }
}

#[test]
fn an_index_in_the_split_is_followed_and_checked() {
    let (lab, shared) = (trained(), "world/splits/test/time.pkl");
    let drawn = lab.json("eval out/run --suite time --samples 3 --out drawn");
    lab.write(shared, lab.read("drawn/room/time.pkl"));
    let names = lab.text("world/splits/test/traj_names.txt");
    std::fs::remove_file(lab.path("world/splits/test/traj_names.txt")).unwrap();
    assert_eq!(lab.json("eval out/run --suite time --samples 3 --out again"), drawn);
    assert!(!lab.path("again/room/time.pkl").exists());

    lab.write("world/splits/test/traj_names.txt", names);
    for (frame, reach, words) in
        [(12, 8, "past the end of walk_00027"), (0, 8, "2 frames of context"), (5, 3, "reaches 3 frames")]
    {
        let trajectories = trajectories(&lab.path("world/frames"), &lab.path("world/splits/test")).unwrap();
        lab.write(
            shared,
            Index { trajectories, entries: vec![Entry { trajectory: 0, frame, offsets: [0, reach] }] }.to_pickle(),
        );
        lab.fails("eval out/run --suite time", 2, &["time.pkl", words]);
    }
}

#[test]
fn what_cannot_be_scored_is_named() {
    let lab = trained();
    for (options, words) in [
        ("--suite time --seconds 4", &["4 s", "trained on", "-0.5 to 2 s"][..]),
        ("--suite time --seconds 0.3", &["0.3 s", "whole number"]),
        ("--suite rollout --seconds 16", &["16 s", "18 frames"]),
        ("--suite plan --horizon 16 --stride 16", &["16 frames", "trained on", "--stride"]),
        ("--suite plan --horizon 24", &["24 frames", "--horizon"]),
        ("--suite plan --population 4 --elites 5", &["elites"]),
        ("--suite quick --protocol paper", &["no quick suite"]),
        ("--suite time --datasets lab", &["no dataset lab"]),
    ] {
        lab.fails(&format!("eval out/run {options} --out scores"), 2, words);
    }
    std::fs::remove_file(lab.path("world/frames/walk_00028/19.jpg")).unwrap();
    lab.fails("eval out/run --suite time --out scores", 2, &["walk_00028/19.jpg"]);
    assert!(!lab.path("scores").exists());
}
