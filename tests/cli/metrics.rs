//! Each metric against the package that defines it. `tests/oracle_metrics.py` is their side.

use image::imageops::{FilterType, resize};
use nwm_datasets::frame;
use serde_json::json;

use crate::support::{Lab, number};

/// With folders `a` and `b` of pictures that are a few frames apart.
fn lab_with_pairs(count: usize, [width, height]: [u32; 2]) -> Lab {
    let mut lab = Lab::new();
    lab.run("data synth world --trajectories 2 --frames 40 --width 128");
    for (side, gap) in [("a", 0), ("b", 3)] {
        for pair in 0..count {
            let image = frame::read(&lab.path(&format!("world/frames/walk_00000/{}.jpg", 4 * pair + gap))).unwrap();
            frame::write_png(
                &lab.path(&format!("{side}/{pair}.png")),
                &resize(&image, width, height, FilterType::Triangle),
            )
            .unwrap();
        }
    }
    lab.environment.push(("TORCH_HOME", lab.path("torch").into()));
    lab
}

fn assert_agrees(lab: &Lab, metric: &str, expected: f64) {
    let found = number(&lab.json(&format!("compare a b --metrics {metric}"))[metric]);
    println!("{metric}: {found} against {expected}");
    assert!((found / expected - 1.0).abs() < 1e-3, "{metric}: {found} is not {expected}");
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn ssim_and_lpips_match_their_packages_and_serve_training_and_planning() {
    let lab = lab_with_pairs(3, [101, 70]);
    for metric in ["ssim", "lpips"] {
        assert_agrees(&lab, metric, number(&lab.oracle(&format!("oracle_metrics.py {metric}"))));
    }
    lab.run("train config.yaml --max-steps 1 --set image_size=32 --set eval.metrics=[lpips,ssim]");
    assert!(lab.text("out/run/log.txt").contains("Metric: lpips"));
    let report = lab.json("eval out/run --suite plan --protocol paper --samples 1 --sampler-steps 2 --population 6");
    assert_eq!([&report["protocol"]["search"]["cost"], &report["protocol"]["name"]], ["lpips", "paper"]);
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn fid_matches_torcheval_from_torchvisions_file_and_from_the_hub() {
    let lab = lab_with_pairs(5, [90, 64]);
    let expected = number(&lab.oracle("oracle_metrics.py fid"));
    assert_agrees(&lab, "fid", expected);
    std::fs::remove_dir_all(lab.path("torch")).unwrap();
    assert_agrees(&lab, "fid", expected);

    lab.run("train config.yaml --max-steps 1 --set eval.samples=2 --set eval.metrics=[fid]");
    assert!(lab.text("out/run/log.txt").contains("Metric: fid"));
    let report = lab.json("eval out/run --suite time --seconds 0.5 --samples 3 --out scores");
    let compared = lab.json("compare scores/gt/room/time scores/room/time --metrics fid");
    assert_eq!(report["results"]["room_time_fid_0.5s"], compared["by_name"]["0.5"]["fid"]);
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn dreamsim_matches_its_package() {
    // At the networks' own size. The tests of `perceptual` cover the resizing, which the two share.
    let lab = lab_with_pairs(2, [224, 224]);
    assert_agrees(&lab, "dreamsim", number(&lab.oracle("oracle_metrics.py dreamsim")));
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn a_plans_errors_match_evo_and_python_reads_the_index() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 1 --set datasets.room.metric_waypoint_spacing=0.25");
    let report = lab.json("eval out/run --suite plan --population 4 --out scores");
    let mut expected = lab.oracle("oracle_metrics.py paths 0.25");
    for (at, key) in ["ate", "rpe"].into_iter().enumerate() {
        assert!((number(&report["metrics"][key]) - number(&expected["errors"][at])).abs() < 1e-9, "{key}");
    }
    let index = expected["index"].as_array_mut().unwrap();
    index.sort_by_key(|entry| entry[1].as_u64());
    assert_eq!(*index, [1, 2, 3].map(|frame| json!(["walk_00004", frame, 8, 8])));
}

#[test]
fn missing_weights_stop_everything_before_sampling_and_say_where_to_get_them() {
    let mut lab = Lab::new();
    let empty = [("TORCH_HOME", "torch"), ("HF_HUB_CACHE", "hub"), ("HF_HUB_OFFLINE", "1")];
    lab.environment.extend(empty.map(|(name, value)| (name, value.into())));
    lab.run("train config.yaml --max-steps 1 --set image_size=32");
    for (metric, words) in [
        ("lpips", ["alexnet-owt-7be5be79.pth", "alex.pth"]),
        ("dreamsim", ["dreamsim_ensemble_checkpoint.zip", "--metric-weights"]),
        ("fid", ["inception_v3_google-0cc3c7bd.pth", "download.pytorch.org"]),
    ] {
        lab.fails(&format!("eval out/run --suite rollout --metrics psnr,{metric} --out scores"), 2, &words);
        lab.fails(
            &format!("train config.yaml --set run_name=b --set image_size=32 --set eval.metrics=[{metric}]"),
            2,
            &words,
        );
    }
    assert!(!lab.path("scores").exists() && !lab.path("out/b/metrics.jsonl").exists());
    lab.fails("train config.yaml --set run_name=c --set eval.metrics=[lpips]", 2, &["lpips", "image_size"]);
}
