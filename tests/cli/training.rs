//! What a run learns, and what that does not depend on.

use nwm_datasets::synth::World;

use crate::support::{CONFIG, Lab, assert_close, in_project, number, succeed};

#[test]
fn the_quick_start_beats_its_baselines_in_prediction_rollouts_and_planning() {
    let lab = Lab::new();
    lab.link("quickstart.yaml", in_project("configs/quickstart.yaml"));
    let result = lab.json("train quickstart.yaml");
    let psnr = number(&result["eval"]["metrics"]["psnr"]);
    for baseline in ["copy_last", "shuffled_actions"] {
        assert!(psnr > number(&result["eval"]["baselines"][baseline]["psnr"]) + 4.0, "{result}");
    }
    assert!(image::open(result["pictures"].as_str().unwrap()).is_ok());

    let rollouts = "--suite rollout --seconds 0.25,0.5,0.75,1,1.25,1.5,1.75,2 --samples 24 --metrics psnr";
    let rollouts = lab.json(&format!("eval logs/quickstart {rollouts}"))["horizons"].take();
    assert_eq!(rollouts.as_array().unwrap().len(), 2 + 8);
    for horizon in rollouts.as_array().unwrap() {
        assert!(number(&horizon["metrics"]["psnr"]) > number(&horizon["baselines"]["copy_last"]["psnr"]), "{horizon}");
    }
    let plans = lab.json("eval logs/quickstart --suite plan --samples 12");
    assert!(number(&plans["metrics"]["ate"]) < number(&plans["baselines"]["prior_mean"]["ate"]) / 2.0, "{plans}");
}

#[test]
fn stopping_and_resuming_gives_the_same_bytes() {
    let lab = Lab::new();
    for (index, options) in
        ["", "--set objective=flow --bfloat16 0", "--engine burn --set global_batch_size=7"].iter().enumerate()
    {
        let train = |run: &str, steps| {
            lab.run(&format!("train config.yaml --set run_name={run} --max-steps {steps} {options}"))
        };
        let [whole, halves] = ["whole", "halves"].map(|name| format!("{name}{index}"));
        train(&whole, 20);
        train(&halves, 10);
        assert!(lab.state(&whole) != lab.state(&halves));
        train(&halves, 20);
        assert!(lab.state(&whole) == lab.state(&halves), "{options}");
        assert_eq!(lab.metric(&whole, "loss"), lab.metric(&halves, "loss"));
    }
}

#[test]
fn threads_change_nothing_and_the_seed_does() {
    let lab = Lab::new();
    let train = |run: &str, threads: &str, options: &str| {
        let line = format!(
            "train config.yaml --max-steps 4 --set run_name={run} --set image_size=32 --set model.width=160 {options}"
        );
        succeed(lab.command(&line).env("RAYON_NUM_THREADS", threads));
        lab.state(run)
    };
    let one = train("one", "1", "--set num_workers=0");
    assert!(one == train("five", "5", "--set num_workers=3"));
    assert!(one != train("other", "1", "--seed 1"));
}

#[test]
fn engines_and_micro_batches_agree_on_mixed_datasets() {
    let lab = Lab::new();
    World { trajectories: 3, frames: 9, width: 20, seed: 1 }.write(&lab.path("hall")).unwrap();
    lab.write(
        "config.yaml",
        format!("{CONFIG}  hall: {{ data_folder: hall/frames, train: hall/splits/train, goals_per_obs: 3 }}"),
    );
    let train = |run: &str, options: &str| {
        lab.run(&format!(
            "train config.yaml --max-steps 12 --bfloat16 0 --set run_name={run} --set global_batch_size=7 {options}"
        ));
        [lab.metric(run, "loss"), lab.metric(run, "grad_norm")].concat()
    };
    let whole = train("whole", "--set batch_size=7");
    assert_close(&train("parts", "--set batch_size=3"), &whole);
    assert_close(&train("plain", "--engine burn"), &whole);
    assert!(lab.text("out/whole/log.txt").contains("Dataset contains 48 images"));
}

#[test]
fn a_run_folder_holds_what_scripts_read() {
    let lab = Lab::new();
    lab.run("train config.yaml --epochs 1 --log-every 3 --eval-every 4 --set lr_schedule.warmup_steps=6");
    assert_eq!(
        lab.list("out/run"),
        ["checkpoints", "config.yaml", "eval", "log.txt", "metrics.jsonl", "report.html", "tensorboard"]
    );
    assert_eq!(lab.list("out/run/eval"), ["0000004", "0000008", "0000009"]);
    assert_eq!(lab.metric("run", "step"), [3.0, 6.0, 9.0]);
    assert_eq!(lab.metric("run", "lr"), [1e-3, 2e-3, 2e-3]);
    let log = lab.text("out/run/log.txt");
    let shapes: Vec<String> = log.lines().map(|line| line.replace(|c: char| c.is_ascii_digit(), "0")).collect();
    for start in
        ["CDiT Parameters: 00,000", "(step=0000000) Train Loss: 0.0000, Train Steps/Sec: ", "Saved checkpoint to /"]
    {
        assert!(
            shapes.iter().any(|line| line.starts_with(&format!("[0000-00-00 00:00:00] {start}"))),
            "{start}\n{log}"
        );
    }
    assert!(log.lines().any(|line| line.contains("(step=0000004) Perceptual Loss: ") && line.ends_with("psnr")));
}

#[test]
fn a_diverged_run_stops_and_saves_nothing_bad() {
    let lab = Lab::new();
    lab.fails("train config.yaml --set lr=1e30 --ckpt-every 10", 1, &["not finite", "lower lr"]);
    assert!(lab.list("out/run/checkpoints").is_empty());
    lab.run("train config.yaml --max-steps 2");
    lab.fails("train config.yaml --max-steps 8 --set lr=1e30 --allow-changes", 1, &["not finite"]);
    assert_eq!(lab.list("out/run/checkpoints"), ["0000002", "latest"]);
}
