//! The commands that the README shows.

use crate::importing::{TINY, drive, record};
use crate::processes::Running;
use crate::support::{Lab, in_project};

/// Runs are cut short. `training.rs` has the whole quick start, and `scripts/release.sh` the installation.
#[test]
fn the_readmes_commands_run_in_its_order() {
    let (lab, readme) = (Lab::new(), include_str!("../../README.md"));
    lab.link("configs", in_project("configs"));
    for (name, turn) in [("left", 0.05), ("right", -0.05)] {
        record(&lab, &format!("drives/{name}"), &drive(&[(20, 0.2, turn)]), |number| format!("{number}.jpg"));
    }
    let blocks = readme.split("```sh\n").skip(1).flat_map(|block| block.lines().take_while(|line| *line != "```"));
    for line in blocks.map(|line| line.split('#').next().unwrap().trim()).filter(|line| *line != "cargo test --release")
    {
        let command = line.strip_prefix("nwm ").or(line.strip_prefix("cargo run --release -- ")).expect(line);
        match command.split(' ').next() {
            Some("train") => drop(lab.run(&format!("{command} {TINY}"))),
            Some("serve") => Running::start(&mut lab.command(&format!("{command} --port 0"))).until_it_says("Drive at"),
            _ => drop(lab.run(command)),
        }
    }
    assert!(lab.path("logs/quickstart/report.html").exists() && lab.path("logs/robot/report.html").exists());
}
