//! The GPU engine at work without a GPU: on software Vulkan, and on `tests/simulated_cuda.cpp`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Lab, cuda_wheels, in_project, number, succeed};

/// Within bf16's tolerance.
fn assert_similar(lab: &Lab, runs: [&str; 2], lines: usize) {
    for key in ["loss", "grad_norm"] {
        let [found, expected] = runs.map(|run| lab.metric(run, key));
        let close = found.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 2e-2);
        assert!(close && found.len() == lines, "{found:?} {expected:?}");
    }
}

/// Runs on `device` what a GPU must get right, through the real commands.
fn assert_trains_like_the_cpu(lab: &Lab, device: &str) {
    let train = |run: &str, steps: u64, device: &str| {
        let options = "--set global_batch_size=7 --log-every 3";
        lab.json(&format!(
            "train config.yaml --device {device} --engine fused --set run_name={run} --max-steps {steps} {options}"
        ))
    };
    let (whole, on_cpu) = (train("whole", 12, device), train("cpu", 12, "cpu"));
    train("halves", 6, device);
    train("halves", 12, device);
    assert!(lab.state("whole") == lab.state("halves"));
    assert_similar(lab, ["whole", "cpu"], 4);
    assert!((number(&whole["eval"]["metrics"]["psnr"]) - number(&on_cpu["eval"]["metrics"]["psnr"])).abs() < 0.1);
    lab.fails(&format!("train config.yaml --device {device} --set lr=1e30 --ckpt-every 10"), 1, &["not finite"]);
}

#[test]
#[cfg_attr(not(test_vulkan), ignore = "needs NWM_TEST_VULKAN")]
fn the_kernels_agree_with_their_plain_versions_and_pass_parity_on_vulkan() {
    let lab = Lab::new();
    lab.link("cases", in_project("tests/parity"));
    let report = lab.json("doctor --device vulkan --operations --parity cases");
    assert_eq!(report["ok"], true);
    assert!(report["cases"].as_array().unwrap().len() == 2 && report["checks"].as_array().unwrap().len() > 30);
}

#[test]
#[cfg_attr(not(test_vulkan), ignore = "needs NWM_TEST_VULKAN")]
fn a_run_on_vulkan_trains_like_the_cpu() {
    let lab = Lab::new();
    assert_trains_like_the_cpu(&lab, "vulkan");
    // More steps between log lines than the device has rows for their reports.
    for device in ["vulkan", "cpu"] {
        let small = "--set batch_size=1 --set model.patch=8 --set lr=1e-4 --eval-every 0";
        lab.run(&format!(
            "train config.yaml --device {device} --set run_name=long_{device} --max-steps 1030 --log-every 2000 {small}"
        ));
    }
    assert!((lab.metric("long_vulkan", "loss")[0] / lab.metric("long_cpu", "loss")[0] - 1.0).abs() < 1e-3);
}

/// A folder in which the simulation has the names of NVIDIA's libraries.
static SIMULATION: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulated_cuda");
    std::fs::create_dir_all(folder.join("kernels")).unwrap();
    let mut compiler = Command::new("g++");
    compiler
        .args(["-O2", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-I"])
        .arg(cuda_wheels(13).join("nvidia/cu13/include"));
    compiler.arg("-I").arg(cuda_wheels(13).join("nvidia/nccl/include"));
    compiler.args(["tests/simulated_cuda.cpp", "tests/simulated_device.cpp"].map(in_project));
    std::fs::copy(in_project("tests/simulated_device.h"), folder.join("kernels/simulated_device.h")).unwrap();
    succeed(compiler.arg("-o").arg(folder.join("libcuda.so.1")));
    for name in
        ["libnvrtc.so.13", "libcublasLt.so.13", "libnccl.so.2"].iter().filter(|name| !folder.join(name).exists())
    {
        std::os::unix::fs::symlink("libcuda.so.1", folder.join(name)).unwrap();
    }
    folder
});

pub fn simulated(settings: &[(&'static str, &str)]) -> Lab {
    let mut lab = Lab::new();
    lab.environment
        .extend([("LD_LIBRARY_PATH", SIMULATION.as_os_str().into()), ("SIM_CACHE", SIMULATION.join("kernels").into())]);
    lab.environment
        .extend([("CUDA_VISIBLE_DEVICES", "0")].iter().chain(settings).map(|&(name, value)| (name, value.into())));
    lab
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn a_run_on_simulated_cuda_trains_like_the_cpu() {
    let lab = simulated(&[]);
    assert_trains_like_the_cpu(&lab, "auto");
    assert!(lab.text("out/whole/log.txt").contains("fused engine on cuda in bf16"));
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn fused_attention_agrees_with_its_plain_version_on_both_kinds_of_tensor_core() {
    for capability in ["80", "90"] {
        let lab = simulated(&[("SIM_CAPABILITY", capability)]);
        let report = lab.json("doctor --device cuda --engine fused --operations=attention");
        assert_eq!(report["ok"], true);
    }
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn a_gpu_that_misbehaves_is_named_and_never_swapped_for_the_cpu() {
    let fused = "train config.yaml --engine fused";
    simulated(&[("SIM_FAULT", "nwm_attend")]).fails(
        fused,
        1,
        &["attention: attend", "cuLaunchKernel", "--engine burn"],
    );
    simulated(&[("SIM_FAULT", "products")]).fails(fused, 1, &["start-up check", "grad is off"]);
    // Only this model's heads, of 12, need that kernel.
    simulated(&[("SIM_FAULT", "nwm_softmax")]).fails(
        "train config.yaml --set image_size=16",
        1,
        &["this model's attention", "--engine burn"],
    );
    simulated(&[("SIM_CAPABILITY", "75")]).fails(fused, 2, &["sm_80", "sm_75"]);
    simulated(&[("SIM_DRIVER", "11080")]).fails("train config.yaml", 2, &["driver 525", "--device cpu"]);
    simulated(&[("SIM_FAULT", "init")]).fails("train config.yaml --device cuda", 2, &["cuInit", "--device cpu"]);
    simulated(&[("SIM_FAULT", "algorithms")]).run("doctor --device cuda --engine fused");
    simulated(&[]).fails("train config.yaml --set model.width=27 --set model.heads=3", 2, &["even model.width"]);

    simulated(&[("SIM_MEMORY_MB", "3000")]).fails("train config.yaml", 2, &["does not fit", "on the GPU"]);
    let lab = simulated(&[("SIM_FREE_MB", "40")]);
    lab.fails("train config.yaml --set image_size=64 --set batch_size=32", 2, &["GiB free", "batch_size"]);
    assert!(!lab.path("out/run/metrics.jsonl").exists());
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn the_burn_engine_takes_over_where_the_fused_one_cannot_run() {
    for (setting, warning) in [(("SIM_FAULT", "products"), "failed its start-up check"), (("SIM_CAPABILITY", "75"), "")]
    {
        // Burn itself needs more of CUDA than is simulated, so getting as far as its failure is the proof.
        let mut lab = simulated(&[setting]);
        lab.environment.push(("PYTHONPATH", cuda_wheels(13).into()));
        lab.fails("train config.yaml", 1, &[warning, "the burn engine failed"]);
    }
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn doctor_finds_the_wheels() {
    let mut lab = Lab::new();
    lab.write("venv/lib/python3.12/.keep", "");
    lab.link("venv/lib/python3.12/site-packages", cuda_wheels(13));
    lab.environment.push(("VIRTUAL_ENV", lab.path("venv").into()));
    let found = lab.json("doctor --device cpu")["found"].take();
    for part in ["nvrtc", "cublasLt", "nccl", "headers"] {
        assert!(
            found[part]["usable"] == true && found[part]["detail"].as_str().unwrap().contains("venv/lib"),
            "{found}"
        );
    }
}

#[test]
#[cfg_attr(not(test_cuda), ignore = "needs NWM_TEST_CUDA")]
fn ranks_on_simulated_nccl_train_like_one_and_name_the_rank_that_fails() {
    let (lab, train) = (simulated(&[]), "train config.yaml --set global_batch_size=7 --set batch_size=2");
    for (run, steps, options) in
        [("cpu", 6, "--device cpu"), ("whole", 6, "--nproc 3"), ("halves", 3, "--nproc 3"), ("halves", 6, "--nproc 3")]
    {
        lab.run(&format!("{train} --set run_name={run} --max-steps {steps} {options}"));
    }
    assert!(lab.state("whole") == lab.state("halves"));
    assert_similar(&lab, ["whole", "cpu"], 6);

    let [mut first, mut second] = lab.ranks(&format!("{train} --engine fused"), |rank, command| {
        command.env("SIM_FAULT", ["", "nwm_loss"][rank]);
    });
    first.ends(1, &["on rank 1, the GPU failed in `loss: loss"]);
    second.ends(1, &[]);

    let [mut first, _second] = lab.ranks(&format!("{train} --epochs 1000000"), |_, _| {});
    first.until_it_says("Train Loss");
    lab.write("cut", "");
    first.ends(1, &["rank 1: an exchange gave ncclRemoteError"]);
}
