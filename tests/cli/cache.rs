//! The latent cache.

use nwm_datasets::synth::World;

use crate::support::Lab;

fn encoded(lab: &Lab, options: &str) -> u64 {
    lab.json(&format!("data encode config.yaml {options}"))["encoded"].as_u64().unwrap()
}

fn files(lab: &Lab) -> Vec<String> {
    let within = |folder: String| lab.list(&folder).into_iter().map(move |name| format!("{folder}/{name}"));
    within("out/latents".into()).flat_map(within).filter(|path| !path.contains("/.")).collect()
}

#[test]
fn only_what_changed_is_encoded_again() {
    let lab = Lab::new();
    assert_eq!([encoded(&lab, ""), encoded(&lab, "")], [48, 0]);
    lab.edit(&files(&lab)[0], |bytes| bytes.truncate(50));
    assert_eq!(encoded(&lab, ""), 12);
    lab.write("room/frames/walk_00001/3.jpg", lab.read("room/frames/walk_00002/3.jpg"));
    assert_eq!(encoded(&lab, ""), 12);
    assert_eq!(encoded(&lab, "--set image_size=16"), 48);
}

#[test]
fn encoding_resumes_after_a_kill() {
    let (lab, options) = (Lab::new(), "--set image_size=256");
    std::fs::remove_dir_all(lab.path("room")).unwrap();
    World { trajectories: 10, frames: 64, width: 16, seed: 0 }.write(&lab.path("room")).unwrap();
    drop(lab.start(&format!("data encode config.yaml {options}"), || !files(&lab).is_empty()));
    let done = 32 * files(&lab).len() as u64;
    assert_eq!(encoded(&lab, options), 9 * 64 - done);
}

#[test]
fn a_flipped_bit_is_never_trained_on() {
    let lab = Lab::new();
    encoded(&lab, "");
    let file = &files(&lab)[0];
    lab.edit(file, |bytes| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
    });
    lab.fails("train config.yaml --max-steps 20", 2, &[file, "nwm data encode"]);
    assert_eq!(encoded(&lab, ""), 12);
    lab.run("train config.yaml --max-steps 20");
    lab.run("train config.yaml --max-steps 20 --set run_name=calm");
    assert!(lab.state("run") == lab.state("calm"));
}
