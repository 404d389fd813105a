//! `nwm eval` and `nwm compare`.

use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::support::{Lab, number};

#[test]
fn eval_repeats_the_runs_own_evaluation_however_the_checkpoint_is_named() {
    let lab = Lab::new();
    let during = lab.json("train config.yaml --max-steps 5 --set eval.metrics=[perceptual,psnr]")["eval"].take();
    for name in ["", "/checkpoints/latest", "/checkpoints/0000005/ema.safetensors"] {
        assert_eq!(lab.json(&format!("eval out/run{name}")), during);
    }
    assert_eq!([&during["step"], &during["samples"]], [5, 3]);
    assert!(number(&during["baselines"]["copy_last"]["perceptual"]) > 0.0);
    let saved = lab.list("out/run/eval/0000005").into_iter().find(|name| name.starts_with("quick-")).unwrap();
    assert_eq!(
        image::open(lab.path(&format!("out/run/eval/0000005/{saved}/pictures.png"))).unwrap().width(),
        3 * 128 + 8
    );
    lab.fails("eval out/run --config config.yaml --set objective=flow", 2, &["objective: was \"epsilon\""]);

    lab.write("bare.safetensors", lab.read("out/run/checkpoints/latest/ema.safetensors"));
    lab.fails("eval bare.safetensors", 2, &["--config"]);
    assert_eq!(lab.json("eval bare.safetensors --config config.yaml")["metrics"]["psnr"], during["metrics"]["psnr"]);
    lab.fails("eval bare.safetensors --config config.yaml --set model.width=48", 2, &["bare.safetensors", "shape"]);
    for options in ["--seed 1", "--weights model", "--sampler ddpm", "--sampler-steps 3"] {
        assert_ne!(lab.json(&format!("eval out/run {options}"))["metrics"], during["metrics"], "{options}");
    }
}

#[test]
fn a_samples_score_does_not_depend_on_how_many_there_are() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 5");
    let scores = |count: usize| {
        lab.run(&format!("eval out/run --samples {count} --out scores"));
        lab.text("scores/samples.jsonl")
    };
    let many = scores(19);
    assert!(many.starts_with(&scores(2)));
    assert!(many.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["offset"] != 0));
}

#[test]
fn compare_pairs_folders_by_name() {
    let lab = Lab::new();
    let save = |path: &str, side, grey| {
        lab.write(path, "");
        RgbImage::from_pixel(side, side, Rgb([grey; 3])).save(lab.path(path)).unwrap();
    };
    for (path, grey) in [("a/1.png", 0), ("b/1.png", 51), ("a/deep/2.png", 7), ("b/deep/2.png", 7)] {
        save(path, 8, grey);
    }
    lab.write("a/.hidden.png", "junk");
    let [different, same, both] =
        ["a/1.png b/1.png", "a/deep b/deep", "a b"].map(|pair| lab.json(&format!("compare {pair}")));
    assert!((number(&different["psnr"]) - 13.9794).abs() < 1e-4);
    assert_eq!([&same["perceptual"], &same["psnr"]], [0.0, 100.0]);
    assert_eq!(both["pairs"], 2);
    assert!((number(&both["perceptual"]) - number(&different["perceptual"]) / 2.0).abs() < 1e-5);

    save("b/3.png", 9, 0);
    lab.fails("compare a b", 2, &["b/3.png", "counterpart"]);
    lab.fails("compare a/1.png b/3.png", 2, &["equal sizes"]);
}
