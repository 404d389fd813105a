//! A folder with a tiny dataset and a config, and ways to run `nwm` in it.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nwm_datasets::synth::World;
use serde_json::Value;
use tempfile::TempDir;

/// Its training split has 4 trajectories of 9 observations.
pub const CONFIG: &str = "\
run_name: run
results_dir: out
model: { depth: 1, width: 24, heads: 2, patch: 4 }
tokenizer: pixels
image_size: 8
context_size: 2
batch_size: 4
lr: 2e-3
grad_clip_val: 1.0
distance: { min_dist_cat: -2, max_dist_cat: 2 }
len_traj_pred: 2
log_every: 1
eval: { samples: 3, sampler_steps: 2, metrics: [psnr] }
datasets:
  room:
    data_folder: room/frames
    train: room/splits/train
    test: room/splits/test
    goals_per_obs: 2
";

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn test_data(path: &str) -> PathBuf {
    Path::new(&std::env::var_os("NWM_TEST_DATA").unwrap()).canonicalize().unwrap().join(path)
}

pub fn cuda_wheels(major: u32) -> PathBuf {
    Path::new(&std::env::var_os("NWM_TEST_CUDA").unwrap()).join(major.to_string())
}

pub fn python() -> Command {
    let mut command = Command::new(std::env::var_os("NWM_TEST_PYTHON").unwrap());
    command.arg("-B").env("PYTHONPATH", in_project("reference"));
    // The hub's client crashes on an inherited timeout too long for `epoll`.
    command.env("HF_HUB_ETAG_TIMEOUT", "1200");
    command
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}\n{stdout}\n{stderr}");
    stdout.into()
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64]) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-4), "{found:?}\n{expected:?}");
}

pub struct Lab {
    folder: TempDir,
    /// For every command. At first it hides the GPU, if there is one.
    pub environment: Vec<(&'static str, OsString)>,
}

impl Lab {
    pub fn new() -> Lab {
        let lab = Lab { folder: TempDir::new().unwrap(), environment: vec![("CUDA_VISIBLE_DEVICES", "".into())] };
        World { trajectories: 5, frames: 12, width: 16, seed: 0 }.write(&lab.path("room")).unwrap();
        lab.write("config.yaml", CONFIG);
        lab
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    pub fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn text(&self, path: &str) -> String {
        String::from_utf8(self.read(path)).unwrap()
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), contents).unwrap();
    }

    pub fn edit(&self, path: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.read(path);
        change(&mut bytes);
        self.write(path, bytes);
    }

    pub fn link(&self, name: &str, target: PathBuf) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Arguments are split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nwm"));
        command.args(line.split_whitespace()).current_dir(self.folder.path()).envs(self.environment.clone());
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        succeed(&mut self.command(line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }

    /// Expects this exit status and a message with each of `words`, and returns standard output.
    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, words: &[&str]) -> String {
        let output = self.command(line).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{line}\n{message}");
        words.iter().for_each(|word| assert!(message.contains(word), "{line}: `{word}` is not in\n{message}"));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs one of the scripts in `tests/` here, and returns the JSON that it prints.
    #[track_caller]
    pub fn oracle(&self, line: &str) -> Value {
        let (script, job) = line.split_once(' ').unwrap();
        let output =
            succeed(python().arg(in_project("tests").join(script)).args(job.split(' ')).current_dir(self.path("")));
        serde_json::from_str(&output).unwrap()
    }

    /// The library of `tests/slow_disk.c`.
    pub fn slow_disk(&self) -> PathBuf {
        let library = self.path("slow_disk.so");
        if !library.exists() {
            succeed(
                Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(&library).arg(in_project("tests/slow_disk.c")),
            );
        }
        library
    }

    /// One key of each line of a run's metrics.
    pub fn metric(&self, run: &str, key: &str) -> Vec<f64> {
        let lines = self.text(&format!("out/{run}/metrics.jsonl"));
        lines.lines().map(|line| number(&serde_json::from_str::<Value>(line).unwrap()[key])).collect()
    }

    /// The tensors of a run's newest checkpoint.
    pub fn state(&self, run: &str) -> Vec<u8> {
        let files = ["model", "ema", "optimizer"];
        files.map(|file| self.read(&format!("out/{run}/checkpoints/latest/{file}.safetensors"))).concat()
    }

    pub fn resolved(&self, run: &str) -> Value {
        serde_saphyr::from_str(&self.text(&format!("out/{run}/config.yaml"))).unwrap()
    }
}
