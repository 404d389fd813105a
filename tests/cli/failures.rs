//! The ways that real runs die: signals, dead and hung ranks, slow and full disks, and too little memory.

use std::process::Command;

use crate::processes::{Running, signal};
use crate::support::{Lab, assert_close, in_project, succeed};

const ENDLESS: &str = "train config.yaml --epochs 1000000 --ckpt-every 100000000 --eval-every 0";

fn newest_step(lab: &Lab) -> u64 {
    lab.list("out/run/checkpoints").iter().filter_map(|name| name.parse().ok()).max().unwrap()
}

fn remove(lab: &Lab, file: &str) {
    std::fs::remove_file(lab.path(file)).unwrap();
}

#[test]
fn a_signal_to_any_rank_saves_one_step_and_loses_nothing() {
    let (lab, train) = (Lab::new(), format!("{ENDLESS} --set global_batch_size=20"));
    for (name, number, rank) in [("TERM", 15, 2), ("INT", 2, 0), ("HUP", 1, 1), ("USR1", 10, 2)] {
        let mut ranks: [_; 3] = lab.ranks(&train, |_, _| {});
        ranks[0].until_it_says("Train Loss");
        signal(name, ranks[rank].id());
        ranks[0].ends(128 + number, &["Saved checkpoint", "Stopped at step"]);
        assert!(ranks[1..].iter_mut().all(|rank| rank.ends(128 + number, &[]).is_empty()));
    }
    let steps = newest_step(&lab);
    assert_eq!(lab.metric("run", "step").len() as u64, steps);
    lab.run(&format!("{train} --nproc 3 --max-steps {steps} --set run_name=calm"));
    assert!(lab.state("run") == lab.state("calm"));
}

#[test]
fn a_signal_cuts_an_evaluation_short() {
    let lab = Lab::new();
    let mut ranks: [_; 2] =
        lab.ranks("train config.yaml --eval-every 2 --set eval.samples=100000 --sampler-steps 1000", |_, _| {});
    ranks[0].until_it_says("step=0000002");
    signal("TERM", ranks[1].id());
    ranks[0].ends(143, &["Stopped at step 2"]);
    assert_eq!((newest_step(&lab), lab.list("out/run/eval").len()), (2, 0));
}

#[test]
fn a_rank_that_dies_or_freezes_ends_the_others_by_name() {
    for (name, victim, words) in
        [("KILL", 2, "rank 2 has died"), ("KILL", 0, "rank 0 has died"), ("STOP", 1, "nothing from rank 1")]
    {
        let lab = Lab::new();
        let mut ranks: [_; 3] = lab.ranks(&format!("{ENDLESS} --set timeouts.silence=4"), |_, _| {});
        ranks[0].until_it_says("Train Loss");
        signal(name, ranks[victim].id());
        let outputs = String::from_iter((0..3).filter(|&rank| rank != victim).map(|rank| ranks[rank].ends(1, &[])));
        assert!(outputs.contains(words), "{outputs}");
    }
}

#[test]
fn a_rank_whose_work_is_stuck_is_found_although_its_heart_beats() {
    let lab = Lab::new();
    lab.run("data encode config.yaml");
    // Rank 1 reaches the cache by a link, which then leads to pipes that nobody writes to.
    lab.link("link", lab.path("out/latents"));
    let mut ranks: [_; 2] = lab.ranks(&format!("{ENDLESS} --set timeouts.stall=3"), |rank, command| {
        command.args(["--set", "cache_dir=link"].iter().filter(|_| rank == 1));
    });
    ranks[0].until_it_says("Train Loss");
    let script = "for file in out/latents/*/*; do pipe=pipes/${file#out/latents/}; mkdir -p ${pipe%/*}; mkfifo $pipe; done; ln -s pipes next; mv -T next link";
    succeed(Command::new("sh").args(["-c", script]).current_dir(lab.path("")));
    ranks[0].ends(1, &["rank 1 hangs"]);
    ranks[1].ends(1, &["rank 1 hangs"]);
}

#[test]
fn training_goes_on_behind_a_slow_save_which_is_not_taken_for_a_hang() {
    let (lab, line) =
        (Lab::new(), "train config.yaml --max-steps 9 --ckpt-every 5 --set timeouts.stall=3 --set timeouts.silence=3");
    lab.write("hold", "");
    let mut ranks: [_; 2] = lab.ranks(line, |_, command| _ = command.env("LD_PRELOAD", lab.slow_disk()));
    ranks[0].until_it_says("step=0000009");
    std::thread::sleep(std::time::Duration::from_secs(6));
    assert!(!ranks[0].output().contains("Saved"));
    remove(&lab, "hold");
    ranks.iter_mut().for_each(|rank| drop(rank.ends(0, &[])));
    assert_eq!(lab.list("out/run/checkpoints"), ["0000005", "0000009", "latest"]);
}

#[test]
fn a_full_disk_keeps_the_old_checkpoints_and_is_tried_again() {
    let (lab, train) = (Lab::new(), "train config.yaml --nproc 2 --ckpt-every 2 --set checkpoints.keep_last=1");
    lab.run(&format!("{train} --max-steps 2"));
    lab.write("full", "");
    let mut run = Running::start(lab.command(&format!("{train} --max-steps 7")).env("LD_PRELOAD", lab.slow_disk()));
    run.until_it_says("Make room");
    assert!(run.output().contains("Training goes on") && newest_step(&lab) == 2);
    remove(&lab, "full");
    run.ends(0, &[]);
    assert_eq!(lab.list("out/run/checkpoints"), ["0000007", "latest"]);
}

#[test]
fn every_rank_skips_and_stops_when_the_gradient_is_not_finite() {
    let lab = Lab::new();
    let mut ranks: [_; 2] = lab.ranks("train config.yaml --set lr=1e30 --ckpt-every 10", |_, _| {});
    ranks[0].ends(1, &["steps were skipped", "not finite"]);
    ranks[1].ends(1, &[]);
    assert!(lab.list("out/run/checkpoints").is_empty());
}

#[test]
fn passes_shrink_and_then_recompute_until_they_fit() {
    let (lab, sizes) = (Lab::new(), "--set model.depth=12 --set image_size=64 --set datasets.room.goals_per_obs=8");
    let train = |limit: f64| {
        let options = format!(
            "--max-steps 2 --eval-every 0 --bfloat16 0 --set run_name={limit} --set memory_limit_gib={}",
            limit / 1024.0
        );
        lab.run(&format!("train config.yaml {sizes} {options}"));
        (lab.text(&format!("out/{limit}/log.txt")), lab.metric(&limit.to_string(), "grad_norm"))
    };
    let (log, expected) = train(4000.0);
    assert!(log.contains("1 × 4 observations a step and rank:"), "{log}");
    for (limit, words) in [(400.0, "2 × 2 observations a step and rank:"), (240.0, "recomputing blocks")] {
        let (log, found) = train(limit);
        assert!(log.contains(words), "{log}");
        assert_close(&found, &expected);
    }
}

#[test]
fn xl_is_refused_with_the_sum_under_a_limit_of_12_gib() {
    let lab = Lab::new();
    let script =
        format!("ulimit -v {}; exec {} train config.yaml --set model=CDiT-XL/2", 12 << 20, env!("CARGO_BIN_EXE_nwm"));
    let mut command = Command::new("sh");
    command.args(["-c", &script]).current_dir(lab.path("")).envs(lab.environment.clone());
    Running::start(&mut command).ends(2, &["GiB weights and optimizer + ", "of 12.00 GiB on the host"]);
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn a_short_soak_ends_with_the_same_bytes() {
    let mut soak = crate::support::python();
    succeed(soak.arg(in_project("scripts/soak.py")).args([
        "--kills",
        "12",
        "--nwm",
        env!("CARGO_BIN_EXE_nwm"),
        "--device",
        "cpu",
    ]));
}
