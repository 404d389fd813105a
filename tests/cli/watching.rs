//! What people see of a run, and the help that they get: the terminal, TensorBoard, the report, the schema.

use serde_json::json;

use crate::support::{CONFIG, Lab, in_project, number};

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn a_terminal_gets_a_gauge_and_a_log_gets_plain_lines() {
    let (lab, train) = (Lab::new(), "train config.yaml --max-steps 300 --log-every 100");
    let shown = lab.oracle(&format!("oracle_watching.py terminal {} {train}", env!("CARGO_BIN_EXE_nwm")));
    let gauge = |line: &str| {
        ["Training", "/300, loss ", "samples/s", "% of limit)", " left"].iter().all(|part| line.contains(part))
    };
    assert!(shown.as_str().unwrap().split(['\r', '\n']).any(gauge), "{shown}");
    let logged = lab.command(&format!("{train} --set run_name=batch")).output().unwrap().stderr;
    assert_eq!(logged, lab.read("out/batch/log.txt"));
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn tensorboard_sees_one_run_across_a_resume_that_takes_steps_again() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 4 --ckpt-every 2 --eval-every 2");
    std::fs::remove_dir_all(lab.path("out/run/checkpoints/0000004")).unwrap();
    lab.run("train config.yaml --max-steps 6 --eval-every 2");
    let events = lab.oracle("oracle_watching.py tensorboard");
    let losses =
        lab.metric("run", "loss").into_iter().zip(1..).map(|(loss, step)| json!([step, f64::from(loss as f32)]));
    assert_eq!(events["train/loss"], json!(Vec::from_iter(losses)));
    assert_eq!(events["pictures"], json!([2, 4, 6]));
    assert!(number(&events["eval/psnr_copy_last"][2][1]) > number(&events["eval/psnr"][2][1]));
}

#[test]
#[cfg_attr(not(all(test_python, test_browser)), ignore = "needs NWM_TEST_PYTHON and NWM_TEST_BROWSER")]
fn the_report_shows_runs_in_a_browser_and_a_name_as_text() {
    let (lab, name) = (Lab::new(), "<script>alert(1)</script><img>");
    lab.run(&format!("train config.yaml --max-steps 4 --eval-every 2 --set run_name={name}"));
    let page = lab.oracle(&format!("oracle_watching.py report out/{name}/report.html"));
    assert_eq!([&page["title"], &page["lines"], &page["pictures"]], [&json!(name), &json!(1), &json!(["gif", "png"])]);

    lab.run("train config.yaml --max-steps 3 --eval-every 0");
    lab.run("eval out/run --suite rollout --samples 2");
    lab.run(&format!("report out/run out/{name} --out both.html"));
    let page = lab.oracle("oracle_watching.py report both.html");
    assert_eq!(page["lines"], 2);
    assert_eq!(
        page["charts"].as_array().unwrap()[4..],
        ["psnr, during training", "psnr, by horizon", "psnr, room rollout_4fps"]
    );
    lab.fails("report room", 2, &["room", "not a run's folder"]);
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn the_schema_takes_what_nwm_takes_and_finds_a_typo() {
    let lab = Lab::new();
    lab.write("schema.json", lab.run("schema"));
    ["quickstart", "cdit_xl"].iter().for_each(|name| drop(lab.run(&format!("init {name}"))));
    lab.run("train config.yaml --max-steps 1");
    lab.write("upstream.yaml", format!("{CONFIG}train: True\nfrom_checkpoint: ~\nseed: ~\nema: {{ decay: 0.9 }}\n"));
    lab.write("typo.yaml", CONFIG.replace("goals_per_obs", "goal_per_obs").replace("[psnr]", "[mse]"));
    let errors = lab
        .oracle("oracle_watching.py schema quickstart.yaml cdit_xl.yaml out/run/config.yaml upstream.yaml typo.yaml");
    assert_eq!(
        Vec::from_iter(errors.as_object().unwrap().values().map(|it| it.as_array().unwrap().len())),
        [0, 0, 0, 0, 2],
        "{errors}"
    );
}

#[test]
fn the_report_has_the_newest_evaluations_and_none_of_abandoned_steps() {
    let lab = Lab::new();
    lab.run("train config.yaml --max-steps 4 --ckpt-every 2 --eval-every 2");
    std::fs::remove_dir_all(lab.path("out/run/checkpoints/0000004")).unwrap();
    lab.run("train config.yaml --max-steps 3");
    ["eval out/run --samples 5", "eval out/run --samples 7", "report out/run"].iter().for_each(|it| drop(lab.run(it)));
    let page = lab.text("out/run/report.html");
    assert!(page.contains("suite, step 3") && !page.contains("suite, step 4"));
    assert!(page.contains(">7 samples") && !page.contains(">5 samples"));
    assert!(lab.path("out/run/eval.abandoned/0000004-1/scores.json").exists());

    lab.run("train config.yaml --max-steps 1 --set results_dir=other");
    lab.run("report out/run other/run");
    assert!(lab.text("report.html").contains("<h1>out/run, other/run</h1>"));
}

#[test]
fn init_writes_a_ready_file_and_never_over_one() {
    let lab = Lab::new();
    lab.run("init quickstart");
    assert!(lab.read("quickstart.yaml") == std::fs::read(in_project("configs/quickstart.yaml")).unwrap());
    lab.fails("init cdit_s --out config.yaml", 2, &["config.yaml", "--out"]);
    assert_eq!(lab.text("config.yaml"), CONFIG);
}

#[test]
fn every_command_has_an_example_that_parses_and_a_completion() {
    let (lab, mut commands, mut seen) = (Lab::new(), vec![String::new()], 0);
    let completions = lab.run("completions bash");
    while let Some(command) = commands.pop() {
        let help = lab.run(&format!("{command} --help"));
        let example = help.split_once("Example: nwm ").unwrap_or_else(|| panic!("{command} has no example")).1;
        assert!(example.starts_with(command.trim()) && completions.contains(command.rsplit(' ').next().unwrap()));
        lab.run(&format!("{} --help", example.split(['>', '&']).next().unwrap()));
        let listed = help
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .map_while(|line| line.split_whitespace().next());
        commands.extend(listed.filter(|name| *name != "help").map(|name| format!("{command} {name}")));
        seen += 1;
    }
    assert_eq!(seen, 20);
}
