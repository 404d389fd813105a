//! Upstream's checkpoints as `torch.save` writes them, and ours as PyTorch reads them.

use nwm::{Auto, Device, Hardware, Options};
use nwm_kernels::checks::relative_error;
use nwm_models::denoiser::Conditions;
use nwm_models::tensor_file::TensorFile;

use crate::support::{CONFIG, Lab, number};

/// Against what the oracle's `forward` saved last.
fn assert_same_output(lab: &Lab, checkpoint: &str, with_config: bool) {
    let set = ["precision=f32", "datasets.room.metric_waypoint_spacing=1"].map(|set| set.parse().unwrap()).into();
    let hardware = Hardware { device: Auto(Some(Device::Cpu)), ..Default::default() };
    let options = Options { config: with_config.then(|| lab.path("config.yaml")), set, hardware, ..Default::default() };
    let mut model = nwm::open(&lab.path(checkpoint), &options, &Default::default()).unwrap();
    let wave = |len: u16| Vec::from_iter((0..len).map(|at| (0.7 * f32::from(at)).sin()));
    let conditions =
        Conditions { contexts: wave(384), samples: vec![(0, [0.5, -0.2, 0.1, 0.25])], ..Default::default() };
    let found = model.denoiser.estimate(&conditions, &wave(192), &[400.0]).unwrap().value;
    let expected = TensorFile::open(&lab.path("expected.safetensors")).unwrap().read("output", &[1, 8, 8, 3]).unwrap();
    assert!(relative_error(&found, &expected) < 1e-4, "{checkpoint}");
}

#[test]
#[cfg_attr(not(test_python), ignore = "needs NWM_TEST_PYTHON")]
fn a_pytorch_checkpoint_predicts_and_trains_on_as_it_would_there() {
    let (lab, latest) = (Lab::new(), "out/run/checkpoints/latest.pth.tar");
    lab.write("config.yaml", CONFIG.replace("depth: 1", "depth: 2") + "ema: { warmup: false }\n");
    lab.oracle("oracle_upstream.py save");
    for checkpoint in ["out/run", latest, "trapped.pth.tar", "old.pth"] {
        assert_same_output(&lab, checkpoint, true);
    }
    assert!(!lab.path("executed").exists());
    assert_eq!(lab.json("eval out/run --config config.yaml")["step"], 12);

    let untouched = lab.read(latest);
    lab.run("train config.yaml --max-steps 13");
    lab.run("export out/run --out shared.safetensors");
    let error = number(&lab.oracle("oracle_upstream.py step"));
    assert!(error < 1e-3, "{error}");
    assert!(lab.read(latest) == untouched);
    ["out/run", "shared.safetensors"].iter().for_each(|checkpoint| assert_same_output(&lab, checkpoint, false));

    lab.run("train config.yaml --max-steps 15");
    lab.run(&format!("train config.yaml --max-steps 15 --set run_name=on --set from_checkpoint={latest}"));
    assert!(lab.state("on") == lab.state("run"));
    lab.run("train config.yaml --max-steps 1 --set run_name=tuned --set init_from=old.pth");
    assert_eq!(lab.list("out/tuned/eval"), ["0000000", "0000001"]);

    lab.fails("train config.yaml --set run_name=odd --set from_checkpoint=old.pth", 2, &["old.pth", "init_from"]);
    lab.fails("eval old.pth", 2, &["--config"]);
    lab.fails("eval old.pth --config config.yaml --set model.depth=1", 2, &["old.pth", "depth"]);
    lab.fails("eval old.pth --config config.yaml --set context_size=1", 2, &["pos_embed", "context_size"]);
    for file in ["old.pth", "trapped.pth.tar"] {
        let whole = lab.read(file);
        for at in (0..400).map(|step| step * 37 % 5000) {
            let mut damaged = whole.clone();
            damaged[at] = damaged[at].wrapping_add(at as u8 | 1);
            lab.write("damaged.pth", damaged);
            let Ok(file) = TensorFile::open(&lab.path("damaged.pth")) else { continue };
            assert!(file.read("ema.pos_embed", &[3, 4, 24]).ok().is_none_or(|values| values.len() == 288));
        }
        lab.write(file, &whole[..whole.len() - 100]);
        lab.fails(&format!("eval {file} --config config.yaml"), 2, &[file, "not a whole PyTorch file"]);
    }
}

#[test]
fn an_export_has_no_path_and_works_without_the_data() {
    let (lab, context) = (Lab::new(), "--context room/frames/walk_00004/0.jpg room/frames/walk_00004/1.jpg");
    lab.run("train config.yaml --max-steps 3");
    lab.run("export out/run --out shared.safetensors");
    let card = TensorFile::open(&lab.path("shared.safetensors")).unwrap().metadata("nwm").unwrap().to_owned();
    assert!(!card.contains('/'), "{card}");
    let scores = |checkpoint: &str| lab.json(&format!("eval {checkpoint} --config config.yaml"));
    assert_eq!(scores("shared.safetensors"), scores("out/run"));

    let plan = |checkpoint: &str| lab.json(&format!("plan {checkpoint} {context} --goal room/frames/walk_00004/5.jpg"));
    let expected = plan("out/run");
    std::fs::remove_dir_all(lab.path("room/splits")).unwrap();
    assert_eq!(plan("shared.safetensors"), expected);

    lab.fails("eval shared.safetensors", 2, &["`test` split"]);
    lab.fails("export out/run --out out/run/checkpoints/latest/model.safetensors", 2, &["not an export"]);
    lab.edit("shared.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1);
    lab.fails(&format!("predict shared.safetensors {context} --action 0.1,0,0"), 2, &["damaged"]);
}
