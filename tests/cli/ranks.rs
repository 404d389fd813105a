//! Many ranks give the run that one does, however they are started.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use nwm_datasets::draws::{Purpose, normal, stream};
use nwm_kernels::ranks::Ranks;
use nwm_kernels::{Buffer, Device, Engine, Update};
use nwm_models::cdit::{Architecture, Cdit};
use nwm_models::denoiser::{Batch, Conditions, Denoiser};
use nwm_models::init::random_weights;
use nwm_models::objective::{Example, Noisiness};

use crate::processes::{Running, free_port, signal, wait_until};
use crate::support::{Lab, assert_close, python, succeed};

/// Neither 2 nor 3 divides the global batch.
const TRAIN: &str = "train config.yaml --bfloat16 0 --set global_batch_size=7 --set batch_size=2 --set eval.samples=7";

fn curves(lab: &Lab, run: &str) -> Vec<f64> {
    [lab.metric(run, "loss"), lab.metric(run, "grad_norm")].concat()
}

fn alone(lab: &Lab, steps: u64) -> Vec<f64> {
    lab.run(&format!("{TRAIN} --max-steps {steps} --set run_name=alone --set cache_dir=own"));
    curves(lab, "alone")
}

#[test]
fn any_number_of_ranks_gives_one_run_and_resumes_on_any_other() {
    let lab = Lab::new();
    let expected = alone(&lab, 20);
    for (steps, options) in
        [(5, "--nproc 3"), (9, "--nproc 1"), (12, "--nproc 2 --engine burn"), (14, "--nproc 9"), (20, "--nproc 2")]
    {
        lab.run(&format!("{TRAIN} --max-steps {steps} {options}"));
    }
    assert_close(&curves(&lab, "run"), &expected);

    let cases = |run: &str| {
        let lines = lab.text(&format!("out/{run}/eval/0000020/samples.jsonl"));
        let parse = |line| serde_json::from_str::<serde_json::Value>(line).unwrap();
        lines
            .lines()
            .map(parse)
            .map(|it| ([it["frame"].clone(), it["offset"].clone()], it["metrics"]["psnr"].as_f64().unwrap()))
            .unzip()
    };
    let ((labels, scores), (expected_labels, expected_scores)): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) =
        (cases("run"), cases("alone"));
    assert!(labels.len() == 7 && labels == expected_labels);
    assert!(scores.iter().zip(expected_scores).all(|(a, b)| (a - b).abs() < 0.01));
}

#[test]
fn ranks_resume_to_the_same_bytes_and_share_out_encoding_and_evaluation() {
    let lab = Lab::new();
    let [mut first, mut second] = lab.ranks("data encode config.yaml", |_, _| {});
    first.ends(0, &["48 are new"]);
    assert_eq!(second.ends(0, &[]), "");
    for (run, steps) in [("whole", 10), ("halves", 5), ("halves", 10)] {
        lab.run(&format!("train config.yaml --nproc 3 --set run_name={run} --max-steps {steps}"));
    }
    assert!(lab.state("whole") == lab.state("halves"));
    assert_eq!(lab.resolved("whole")["global_batch_size"], 12);
    let [mut first, _second] = lab.ranks("eval out/whole --json", |_, _| {});
    assert_eq!(first.ends(0, &[]), lab.run("eval out/whole --json"));
}

#[test]
fn ranks_with_different_data_hold_identical_weights() {
    let model = Cdit {
        architecture: Architecture { depth: 2, width: 24, heads: 2, patch: 2 },
        context: 1,
        side: 4,
        channels: 3,
    };
    let train = |engine: Engine, ranks: Ranks| {
        let mut denoiser =
            Denoiser::over(model, engine.load_among(random_weights(&model, 0).unwrap(), Some(&ranks)).unwrap());
        let mut rng = stream(0, Purpose::Noise, ranks.rank() as u64);
        for step in 1..=3 {
            let [contexts, clean, noise] = [(); 3].map(|_| normal(&mut rng, model.latent_len()));
            let (conditions, example) = (
                Conditions { contexts, samples: vec![(0, [0.1; 4])], ..Default::default() },
                Example::new(clean, noise, Noisiness::Level(9), 1.0),
            );
            denoiser.accumulate(&Batch::for_training(&model, &conditions, &[example]), true).unwrap();
            let update = Update {
                step,
                rate: 1e-2,
                betas: [0.9; 2],
                epsilon: 1e-8,
                weight_decay: 0.0,
                clip: Some(0.1),
                ema_decay: 0.5,
            };
            denoiser.network.update(&update).unwrap();
        }
        let held = [Buffer::Weights, Buffer::Ema].map(|buffer| denoiser.network.read(buffer).unwrap().flat().to_vec());
        ranks.leave().map(|()| held).unwrap()
    };
    for engine in Engine::available(Device::Cpu) {
        let (listener, mut streams) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), <[[Option<TcpStream>; 3]; 3]>::default());
        for (a, b) in [(0, 1), (0, 2), (1, 2)] {
            streams[a][b] = TcpStream::connect(listener.local_addr().unwrap()).ok();
            streams[b][a] = Some(listener.accept().unwrap().0);
        }
        let held: Vec<_> = std::thread::scope(|scope| {
            let join = |(rank, own): (usize, [_; 3])| {
                Ranks::new(rank, own.into(), 60, |fault| panic!("{}", fault.message)).unwrap()
            };
            let threads = Vec::from_iter(
                streams.into_iter().enumerate().map(join).map(|ranks| scope.spawn(move || train(engine, ranks))),
            );
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(held[0] == held[1] && held[0] == held[2] && held[0][0] != held[0][1], "{engine}");
    }
}

#[test]
fn slurms_variables_are_enough() {
    let (lab, job) = (Lab::new(), std::process::id().to_string());
    let task = |rank: &str| {
        let variables =
            [("PROCID", rank), ("LOCALID", rank), ("NTASKS", "2"), ("STEP_NODELIST", "localhost"), ("JOB_ID", &job)];
        Running::start(
            lab.command(&format!("{TRAIN} --max-steps 3"))
                .envs(variables.map(|(name, value)| (format!("SLURM_{name}"), value))),
        )
    };
    let [mut first, mut second] = ["0", "1"].map(task);
    first.ends(0, &["ranks: 2"]);
    second.ends(0, &[]);
    assert_close(&curves(&lab, "run"), &alone(&lab, 3));
    // A batch script has some of them, but is one process.
    succeed(
        lab.command("train config.yaml --max-steps 1 --set run_name=script")
            .env("SLURM_PROCID", "0")
            .env("SLURM_NTASKS", "8"),
    );
}

#[test]
fn strangers_are_dropped_and_the_port_closes_once_all_have_joined() {
    let (lab, port) = (Lab::new(), free_port());
    let start = |rank| Running::start(&mut lab.rank("train config.yaml --epochs 1000000", [rank, 2], port));
    let mut first = start(0);
    wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
    assert!(TcpStream::connect(("127.0.0.2", port)).is_err(), "it listens on other addresses too");
    let _strangers = [&b""[..], b"GET / HTTP/1.1\r\n\r\n", b"\x02\0\0\0{}"].map(|words| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(words).unwrap();
        stream
    });
    let _second = start(1);
    first.until_it_says("step=0000003");
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
}

#[test]
fn ranks_that_differ_are_refused_before_step_1() {
    let lab = Lab::new();
    for (setting, words) in [
        ("lr=1e-3", &["differ in lr", "rank 1 has 0.001"][..]),
        ("datasets.room.train=room/splits/test", &["the training data"]),
        ("results_dir=elsewhere", &["ranks [1] do not see", "results_dir"]),
        ("cache_dir=elsewhere", &["ranks [1] do not see", "cache_dir"]),
    ] {
        let [mut first, mut second] = lab.ranks("train config.yaml", |rank, command| {
            command.args(["--set", setting].iter().filter(|_| rank == 1));
        });
        first.ends(2, words);
        second.ends(2, &[]);
    }
    assert!(!lab.path("out/run/metrics.jsonl").exists());
    Running::start(&mut lab.rank("train config.yaml --set timeouts.join=2", [0, 3], free_port()))
        .ends(1, &["never came: [1, 2]"]);
}

fn torchrun(lab: &Lab, options: &str, line: &str) -> Command {
    let mut command = python();
    command
        .args(["-m", "torch.distributed.run", "--no-python"])
        .args(options.split(' '))
        .arg(env!("CARGO_BIN_EXE_nwm"));
    command.args(line.split(' ')).current_dir(lab.path("")).envs(lab.environment.clone());
    command
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn torchrun_starts_two_and_three_ranks_and_shows_their_errors() {
    let lab = Lab::new();
    let expected = alone(&lab, 20);
    for (run, options) in [
        ("static", format!("--nproc-per-node 2 --master-port {}", free_port())),
        (
            "c10d",
            format!(
                "--nproc-per-node 3 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{} --local-addr 127.0.0.1",
                free_port()
            ),
        ),
    ] {
        succeed(&mut torchrun(&lab, &options, &format!("{TRAIN} --max-steps 20 --set run_name={run}")));
        assert_close(&curves(&lab, run), &expected);
    }
    let options = format!("--nproc-per-node 2 --master-port {}", free_port());
    Running::start(&mut torchrun(&lab, &options, "train config.yaml --set len_traj_pred=99"))
        .ends(1, &["traceback : rank"]);
}

/// Two network namespaces with one link between them, removed when dropped with all that runs in them.
struct Nodes([String; 2]);

const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

impl Nodes {
    fn new(name: &str) -> Nodes {
        let nodes = Nodes([0, 1].map(|node| format!("nwm-{name}-{}-{node}", std::process::id())));
        nodes.0.iter().for_each(|node| drop(ip(&format!("netns add {node}"))));
        ip(&format!("link add wire netns {} type veth peer name wire netns {}", nodes.0[0], nodes.0[1]));
        for (node, address) in nodes.0.iter().zip(ADDRESSES) {
            for step in [&format!("address add {address}/24 dev wire"), "link set wire up", "link set lo up"] {
                ip(&format!("-n {node} {step}"));
            }
        }
        nodes
    }

    fn start(&self, node: usize, command: &Command) -> Running {
        let mut inside = Command::new("ip");
        inside.args(["netns", "exec", &self.0[node]]).arg(command.get_program()).args(command.get_args());
        inside.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Running::start(inside.current_dir(command.get_current_dir().unwrap()))
    }

    fn processes(&self, node: usize) -> Vec<u32> {
        ip(&format!("netns pids {}", self.0[node])).lines().map(|id| id.parse().unwrap()).collect()
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        for node in &self.0 {
            let _ = Command::new("sh")
                .args(["-c", &format!("ip netns pids {node} | xargs -r kill -9; ip netns delete {node}")])
                .status();
        }
    }
}

fn ip(line: &str) -> String {
    succeed(Command::new("ip").args(line.split(' ')))
}

#[test]
#[cfg_attr(not(all(test_python, test_root)), ignore = "needs NWM_TEST_PYTHON and NWM_TEST_ROOT")]
fn two_nodes_restart_after_a_kill_and_end_with_the_same_bytes() {
    let (lab, nodes) = (Lab::new(), Nodes::new("restart"));
    let train = "train config.yaml --max-steps 400 --epochs 999 --ckpt-every 20 --eval-every 0";
    // With its first checkpoint held up, the run cannot end before the kill.
    lab.write("hold", "");
    let mut agents = [0, 1].map(|node| {
        let rendezvous =
            format!("--rdzv-backend c10d --rdzv-endpoint {}:29400 --rdzv-conf is_host={}", ADDRESSES[0], 1 - node);
        let options =
            format!("--nnodes 2 --nproc-per-node 2 --max-restarts 3 {rendezvous} --local-addr {}", ADDRESSES[node]);
        let mut command = torchrun(&lab, &options, train);
        nodes.start(node, command.env("LD_PRELOAD", lab.slow_disk()))
    });
    agents[0].until(|_| lab.list("out/run/checkpoints").iter().any(|name| name.starts_with(".partial")));
    signal("KILL", nodes.processes(1).into_iter().find(|&process| process != agents[1].id()).unwrap());
    std::fs::remove_file(lab.path("hold")).unwrap();
    let outputs = agents.each_mut().map(|agent| agent.ends(0, &[])).concat();
    assert_eq!(lab.text("out/run/log.txt").matches("Training from step").count(), 2, "{outputs}");

    lab.run(&format!("{train} --nproc 4 --set run_name=calm"));
    assert!(lab.state("run") == lab.state("calm"));
}

#[test]
#[cfg_attr(not(test_root), ignore = "needs NWM_TEST_ROOT")]
fn a_cut_link_ends_both_nodes_and_nothing_else_needs_a_network() {
    let (lab, nodes) = (Lab::new(), Nodes::new("cut"));
    let line =
        "train config.yaml --epochs 1000000 --set timeouts.silence=4 --set eval.metrics=[perceptual] --eval-every 5";
    let mut ranks =
        [0, 1].map(|rank| nodes.start(rank, lab.rank(line, [rank, 2], 29500).env("MASTER_ADDR", ADDRESSES[0])));
    ranks[0].until_it_says("Metric: perceptual");
    ip(&format!("-n {} link set wire down", nodes.0[1]));
    ranks[0].ends(1, &["nothing from rank 1 for 4 s"]);
    ranks[1].ends(1, &["nothing from rank 0 for 4 s"]);
}
