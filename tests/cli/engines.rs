//! The engines against PyTorch's values and against each other.

use crate::support::{Lab, in_project, number};

#[test]
fn every_operation_agrees_with_its_plain_version() {
    let report = Lab::new().json("doctor --operations --device cpu");
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.len() > 30 && checks.iter().all(|check| check["ok"] == true && check["engine"] == "fused"));
}

#[test]
fn both_engines_pass_the_parity_cases() {
    let lab = Lab::new();
    lab.link("cases", in_project("tests/parity"));
    let report = lab.json("doctor --parity cases --device cpu");
    let cases = report["cases"].as_array().unwrap();
    assert!(cases.iter().all(|case| case["ok"] == true && case["errors"].as_object().unwrap().len() == 10));
    for engine in ["fused", "burn"] {
        assert_eq!(cases.iter().filter(|case| case["engine"] == engine && case["precision"] == "f32").count(), 2);
    }
}

#[test]
fn a_case_with_one_wrong_weight_fails_everywhere() {
    let (lab, mut case) = (Lab::new(), std::fs::read(in_project("tests/parity/small.safetensors")).unwrap());
    let (header_len, header) = safetensors::SafeTensors::read_metadata(&case).unwrap();
    let at = 8 + header_len + header.info("weight.final_layer.linear.weight").unwrap().data_offsets.0;
    case[at..at + 2].copy_from_slice(&2f32.to_le_bytes()[2..]);
    lab.write("cases/wrong.safetensors", case);
    let report = lab.fails("doctor --parity cases --device cpu --json", 1, &["failed"]);
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["ok"], false);
    assert!(report["cases"].as_array().unwrap().iter().all(|case| case["ok"] == false));
}

#[test]
fn doctor_checks_each_engine_without_files() {
    let report = Lab::new().json("doctor --device cpu");
    assert_eq!(report["ok"], true);
    assert!(report["checks"].as_array().unwrap().len() >= 2);
}

#[test]
fn bench_reports_each_job() {
    let lab = Lab::new();
    for job in ["train", "sample", "perceptual"] {
        let report = lab.json(&format!("bench {job} --image-size 32 --steps 1 --profile --set model.depth=1"));
        assert!(number(&report["samples_per_sec"]) > 0.0 && number(&report["peak_memory_bytes"]) > 0.0);
        assert!(report["profile"].as_object().unwrap().keys().any(|name| name.starts_with("attention")));
        assert_eq!([&report["engine"], &report["device"]], ["fused", "cpu"]);
    }
}
