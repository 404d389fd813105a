//! `nwm predict`, `nwm plan` and `nwm export`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use image::RgbImage;
use nwm_datasets::prior::MotionPrior;
use nwm_datasets::{atomic, frame, listing};
use nwm_eval::pictures;
use nwm_eval::planning::{Plan, read_paths};
use nwm_eval::world_model::{Context, Prediction, WorldModel};
use serde_json::json;

use crate::cli::{ExportArgs, ModelArgs, PlanArgs, PredictArgs, Situation};
use crate::log;

fn start(args: &ModelArgs, situation: &Situation) -> Result<(WorldModel, Context)> {
    let numbers: Option<Vec<u64>> = situation.context.iter().map(|path| listing::stem(path).parse().ok()).collect();
    let as_a_shell_sorts =
        situation.context.is_sorted() && situation.context.windows(2).all(|it| it[0].parent() == it[1].parent());
    ensure!(
        !as_a_shell_sorts || numbers.is_none_or(|numbers| numbers.is_sorted()),
        "--context is in the order of a dictionary, with 10 before 9; name the frames oldest first"
    );
    let images = situation.context.iter().map(|path| frame::read(path)).collect::<Result<Vec<RgbImage>>>()?;
    let mut model = crate::open(&args.checkpoint, &args.options, &situation.units)?;
    let context = model.observe(&images).context("--context")?;
    Ok((model, context))
}

fn spare_inputs<'a>(outputs: &[PathBuf], inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    let outputs = Vec::from_iter(outputs.iter().flat_map(fs::canonicalize));
    for input in inputs {
        let spared = !input.canonicalize().is_ok_and(|input| outputs.contains(&input));
        ensure!(spared, "the result would overwrite {}; choose another --out", input.display());
    }
    Ok(())
}

pub fn predict(PredictArgs { actions, out, situation, model: args }: PredictArgs) -> Result<()> {
    let (stills, animation) =
        match out.extension().map(|it| it.to_ascii_lowercase()).as_ref().and_then(|it| it.to_str()) {
            Some("png") => (vec![out.clone()], None),
            Some("gif") => (Vec::new(), Some(out.clone())),
            _ if listing::is_image(&out) => bail!("--out must be a folder, a .png or a .gif"),
            _ => (
                (0..actions.len()).map(|step| out.join(format!("{step}.png"))).collect(),
                Some(out.join("rollout.gif")),
            ),
        };
    let outputs = Vec::from_iter(stills.iter().chain(&animation).cloned());
    spare_inputs(&outputs, &situation.context)?;
    // Without an animation beside them, numbered pictures are someone's recording and not an earlier prediction.
    if let Some(taken) = stills.iter().find(|still| still.exists() && animation.as_ref().is_some_and(|it| !it.exists()))
    {
        bail!("the result would overwrite {}; choose another --out", taken.display());
    }
    let (mut model, context) = start(&args, &situation)?;
    let Prediction { frames, seconds, .. } = model.predict(&context, &actions, situation.seed)?;
    stills.iter().rev().zip(frames.iter().rev()).try_for_each(|(path, image)| frame::write_png(path, image))?;
    if let Some(path) = &animation {
        // Each frame stays for as long as the next move takes, and the last for a second.
        let shown = [&context.present].into_iter().chain(&frames).zip(seconds.iter().copied().chain([1.0]));
        atomic::write_file(
            path,
            &pictures::animation(shown.map(|(image, seconds)| (pictures::sheet(&[vec![image.clone()]]), seconds)))?,
        )?;
    }
    let text = Vec::from_iter(outputs.iter().map(|path| path.display().to_string())).join("\n");
    args.output.print(&json!({ "frames": stills, "animation": animation, "seconds": seconds }), text)
}

pub fn plan(PlanArgs { goal, candidates, out, situation, model: args, search }: PlanArgs) -> Result<()> {
    let files = ["plan.json", "plan.png"].map(|name| out.join(name));
    spare_inputs(&files, situation.context.iter().chain([&goal]).chain(&candidates))?;
    let read = |path: &Path| {
        let paths = listing::read_text(path)
            .and_then(|text| read_paths(&serde_json::from_str(&text).context("it is not JSON")?));
        paths.with_context(|| format!("cannot use the candidates in {}", path.display()))
    };
    let (goal, paths) = (frame::read(&goal)?, candidates.as_deref().map(read).transpose()?);
    let (search, (mut model, context)) = (search.with(&args.options.sampling), start(&args, &situation)?);
    if paths.is_none() && model.robot.prior == MotionPrior::guess(model.robot.spacing) {
        log::to_stderr(
            "Warning: this robot's training data is not at hand, so its usual motion is guessed from the spacing",
        );
    }
    let plan = match &paths {
        Some(paths) => model.rank(&context, &goal, paths, &search, situation.seed)?,
        None => model.plan(&context, &goal, &search, situation.seed)?,
    };
    let ((picture, grid), mut json) = (plan.picture(), plan.to_json(model.robot.fps, paths.is_some()));
    json["picture"] = json!(files[1]);
    frame::write_png(&files[1], &picture)?;
    atomic::write_file(&files[0], &serde_json::to_vec_pretty(&json)?)?;
    let text = if paths.is_some() { ranking(&plan) } else { waypoints(&plan) };
    args.output.print(
        &json,
        format!("{text}\nThe candidates on a grid of {grid} m, and the imagined path: {}", files[1].display()),
    )
}

fn ranking(plan: &Plan) -> String {
    let line = |number: usize| format!("\n{number:>9} {:>10.5}", plan.candidates[number].cost);
    format!("candidate       cost{}", String::from_iter(plan.ranking().into_iter().map(line)))
}

fn waypoints(Plan { best, .. }: &Plan) -> String {
    let lines = best
        .waypoints
        .iter()
        .zip(1..)
        .map(|(at, frame)| format!("\n{frame:>5} {:>11.3} {:>9.3} {:>9.3}", at.x, at.y, at.yaw));
    format!("frame forward (m)  left (m) yaw (rad){}\ncost: {:.5}", String::from_iter(lines), best.cost)
}

pub fn export(ExportArgs { out, model }: ExportArgs) -> Result<()> {
    crate::export(&model.checkpoint, &model.options, &out)?;
    model.output.print(&json!({ "file": out }), format!("Wrote {}", out.display()))
}
