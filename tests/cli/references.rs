//! Against PyTorch, diffusers, transformers and numpy. `tests/oracle.py` is their side.

use std::path::Path;

use nwm_datasets::frame;
use nwm_datasets::pose::Pose;
use nwm_datasets::trajectory::read_poses;
use nwm_eval::tokenizer::Tokenizer;
use nwm_kernels::checks::relative_error;
use nwm_kernels::{Device, Engine, Precision};
use nwm_models::tensor_file::TensorFile;

use crate::support::{Lab, number, succeed, test_data};

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Checks a VAE against the `pixels`, `latents` and `decoded` that the oracle saved.
fn assert_vae_agrees(lab: &Lab, folder: &Path, engine: Engine, tolerance: f64) {
    let file = TensorFile::open(&lab.path("expected.safetensors")).unwrap();
    let read = |name| file.read(name, file.shape(name).unwrap()).unwrap();
    let size = file.shape("pixels").unwrap()[1];
    let mut tokenizer = Tokenizer::vae(folder, size, engine).unwrap();
    let posteriors = tokenizer.encode(&frame::from_floats(&read("pixels"), size)).unwrap();
    let (means, log_variances): (Vec<_>, Vec<_>) = posteriors.into_iter().map(|it| (it.mean, it.log_variance)).unzip();
    let decoded = frame::to_floats(&tokenizer.decode(&read("latents")).unwrap());
    let errors = [(means.concat(), "latents"), (log_variances.concat(), "log_variances"), (decoded, "decoded")]
        .map(|(found, name)| relative_error(&found, &read(name)));
    println!("VAE on the {engine}: {errors:?}");
    // Decoded pictures are rounded to bytes.
    assert!(errors[0] < tolerance && errors[1] < tolerance && errors[2] < 0.02, "{engine}: {errors:?}");
}

#[test]
#[cfg_attr(not(all(test_data, test_python)), ignore = "needs NWM_TEST_DATA and NWM_TEST_PYTHON")]
fn real_frames_agree_with_the_reference() {
    let lab = Lab::new();
    lab.link("kitti", test_data("kitti07/frames/kitti07_0"));
    let expected = lab.oracle("oracle.py real_frames");
    let (file, paths) =
        (TensorFile::open(&lab.path("expected.safetensors")).unwrap(), expected["paths"].as_array().unwrap());
    let prepared =
        Vec::from_iter(paths.iter().map(|path| frame::prepare(&lab.path(path.as_str().unwrap()), 224).unwrap()));
    let pixels = file.read("pixels", &[paths.len(), 224, 224, 3]).unwrap();
    for (found, expected) in prepared.chunks(1).zip(pixels.chunks(224 * 224 * 3)) {
        let gap = mean(frame::to_floats(found).iter().zip(expected).map(|(a, b)| f64::from(a - b).abs()));
        println!("pixels: {:.3}/255", gap * 255.0);
        assert!(gap < 1.0 / 255.0);
    }

    let vae = lab.json("fetch config.yaml --set tokenizer=sd-vae");
    let engine = Engine::choose(None, Some(Device::Cpu), None).unwrap();
    assert_vae_agrees(&lab, Path::new(vae["tokenizer"].as_str().unwrap()), engine, 0.02);

    let gap = mean(expected["perceptual"].as_object().unwrap().iter().map(|(pair, distance)| {
        (number(&lab.json(&format!("compare {pair}"))["perceptual"]) - number(distance)).abs()
    }));
    println!("perceptual: {gap}");
    assert!(gap < 0.01);
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn a_vae_that_diffusers_saved_runs_on_every_engine_and_keys_the_cache() {
    let lab = Lab::new();
    lab.oracle("oracle.py small_vae");
    for engine in Engine::available(Device::Cpu) {
        assert_vae_agrees(
            &lab,
            &lab.path("vae"),
            engine,
            if engine.precision() == Precision::F32 { 1e-4 } else { 2e-2 },
        );
    }
    let options = "config.yaml --set tokenizer=vae --set image_size=16";
    lab.run(&format!("train {options} --max-steps 2"));
    assert_eq!(lab.json(&format!("data encode {options}"))["encoded"], 0);
    lab.edit("vae/diffusion_pytorch_model.safetensors", |bytes| *bytes.iter_mut().nth_back(3).unwrap() ^= 1);
    assert_eq!(lab.json(&format!("data encode {options}"))["encoded"], 48);
    lab.fails(&format!("train {options} --max-steps 3"), 2, &["tokenizer: was"]);
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn fresh_parity_cases_of_other_sizes_pass() {
    let lab = Lab::new();
    lab.oracle("oracle.py parity_cases");
    let report = lab.json("doctor --parity cases --device cpu");
    assert_eq!(report["ok"], true);
    for case in report["cases"].as_array().unwrap().iter().filter(|case| case["precision"] == "f32") {
        assert!(number(&case["errors"]["dpm"]) < 1e-4, "{case}");
    }
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn python_reads_our_files_and_we_read_numpys() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 1");
    let found = lab.oracle("oracle.py exchange_files");
    let last = read_poses(&lab.path("room/frames/walk_00000/traj_data.pkl")).unwrap()[11];
    assert_eq!(found, serde_json::json!([last.x, last.y, last.yaw]));
    assert_eq!(lab.list("pickles").len(), 32);
    for name in lab.list("pickles") {
        let poses =
            read_poses(&lab.path(&format!("pickles/{name}"))).unwrap_or_else(|error| panic!("{name}: {error:#}"));
        assert_eq!(
            poses,
            [[1.0, 2.0, -1.0], [3.0, 4.0, 0.0], [5.0, -6.0, 2.0]].map(|[x, y, yaw]| Pose { x, y, yaw }),
            "{name}"
        );
    }
}

#[test]
#[cfg_attr(not(test_data), ignore = "needs NWM_TEST_DATA")]
fn kitti_learns_as_it_does_with_upstreams_code() {
    let lab = Lab::new();
    let losses = [(0, 300), (1, 100), (2, 100)].map(|(seed, steps)| {
        let line = format!("train config.yaml --seed {seed} --max-steps {steps} --eval-every 0 --set run_name={seed}");
        let results = format!("--set=results_dir={}", lab.path("out").display());
        succeed(lab.command(&line).arg(results).current_dir(test_data("kitti07")));
        lab.metric(&seed.to_string(), "loss")
    });
    // The noise levels that one seed happens to draw move its first hundred losses by about 0.01.
    let early = losses.iter().map(|losses| losses[0]).sum::<f64>() / 3.0;
    assert!((0.37..0.40).contains(&early) && (0.20..0.23).contains(&losses[0][2]), "{losses:?}");
    let mut eval = lab.command("eval --samples 2");
    succeed(eval.arg(lab.path("out/0")).current_dir(test_data("kitti07")));
}
