//! The questions that a served model answers. It keeps nothing between them: a `state` carries the context.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use image::RgbImage;
use nwm_datasets::frame;
use nwm_datasets::index::{self, Index, Wanted};
use nwm_eval::pictures;
use nwm_eval::planning::{Search, read_paths};
use nwm_eval::robot::Action;
use nwm_eval::world_model::{Context, Prediction, WorldModel};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::{Options, Units};
use crate::config::Config;
use crate::trained::Trained;

const STARTS: usize = 12;
const MAX_ACTIONS: usize = 256;
const MAX_FRAMES: usize = 2000;

pub struct Api {
    model: Mutex<WorldModel>,
    /// Contexts from the model's data, at its size.
    starts: Vec<Vec<RgbImage>>,
    description: Value,
}

/// Pictures are JPEG or PNG files in base64.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Question {
    context: Option<Vec<String>>,
    state: Option<String>,
    start: Option<usize>,
    seed: u64,
    actions: Vec<Action>,
    goal: Option<String>,
    search: Search,
    candidates: Value,
    frames: Vec<String>,
}

impl Api {
    pub fn open(checkpoint: &Path, options: &Options, units: &Units) -> Result<Self> {
        let trained = Trained::open(checkpoint, options, [])?;
        let (model, config) = (trained.load(options, units)?, &trained.config);
        // The data may be on another machine, and then there are only the user's own pictures to start from.
        let starts = starts(config, units.dataset.as_deref()).unwrap_or_default();
        let robot = &model.robot;
        let description = json!({
            "name": config.run_name, "step": trained.source.step, "context_size": config.context_size, "image_size": config.image_size,
            "spacing": robot.spacing, "fps": robot.fps, "offsets": [robot.offsets.start(), robot.offsets.end()], "motion_prior": robot.prior,
            "starts": Vec::from_iter(starts.iter().flat_map(|frames| frames.last()).map(encode)),
        });
        Ok(Self { model: Mutex::new(model), starts, description })
    }

    pub fn describe(&self) -> Value {
        self.description.clone()
    }

    /// None if there is no such path.
    pub fn call(&self, path: &str, body: &[u8]) -> Option<Result<Value>> {
        let answer: fn(&Self, &Question) -> Result<Value> = match path {
            "/api/predict" => Self::predict,
            "/api/plan" => |api, question| api.plan(question, false),
            "/api/rank" => |api, question| api.plan(question, true),
            "/api/animation" => |api, question| api.animation(question),
            _ => return None,
        };
        let question = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(body));
        Some(question.context("cannot read the request").and_then(|question| answer(self, &question)))
    }

    fn context(&self, model: &mut WorldModel, question: &Question) -> Result<Context> {
        match (&question.context, &question.state, question.start) {
            (Some(images), None, None) => {
                let newest = &images[images.len().saturating_sub(model.denoiser.model.context)..];
                model.observe(&newest.iter().map(|image| decode(image)).collect::<Result<Vec<_>>>().context("context")?)
            }
            (None, Some(state), None) => model.context_from_bytes(&BASE64_STANDARD.decode(state).unwrap_or_default()),
            (None, None, Some(start)) => {
                model.observe_prepared(self.starts.get(start).context("there is no such start")?)
            }
            _ => bail!("give one of context, state and start"),
        }
    }

    fn predict(&self, question: &Question) -> Result<Value> {
        ensure!(question.actions.len() <= MAX_ACTIONS, "a request may have {MAX_ACTIONS} actions");
        let mut model = self.model.lock();
        let context = self.context(&mut model, question)?;
        let Prediction { frames, seconds, context } = model.predict(&context, &question.actions, question.seed)?;
        let state = BASE64_STANDARD.encode(context.to_bytes());
        Ok(
            json!({ "frames": Vec::from_iter(frames.iter().map(encode)), "seconds": seconds, "present": encode(&context.present), "state": state }),
        )
    }

    fn plan(&self, question: &Question, ranked: bool) -> Result<Value> {
        let Question { goal, search, candidates, seed, .. } = question;
        let (goal, mut model) = (decode(goal.as_ref().context("give a goal")?).context("goal")?, self.model.lock());
        let context = self.context(&mut model, question)?;
        let plan = match ranked {
            true => model.rank(&context, &goal, &read_paths(candidates).context("candidates")?, search, *seed)?,
            false => model.plan(&context, &goal, search, *seed)?,
        };
        let mut answer = plan.to_json(model.robot.fps, ranked);
        answer["picture"] = encode(&plan.picture().0).into();
        Ok(answer)
    }

    fn animation(&self, Question { frames, .. }: &Question) -> Result<Value> {
        ensure!((1..=MAX_FRAMES).contains(&frames.len()), "an animation must have 1 to {MAX_FRAMES} frames");
        let (size, seconds) =
            (&self.description["image_size"], self.description["fps"].as_f64().map_or(0.25, f64::recip));
        let shown = |frame: &String| {
            let image = decode(frame)?;
            ensure!(*size == image.width() && *size == image.height(), "a frame must have the model's size, {size}");
            Ok((pictures::sheet(&[vec![image]]), seconds))
        };
        let gif = pictures::animation(frames.iter().map(shown).collect::<Result<Vec<_>>>()?)?;
        Ok(json!({ "gif": BASE64_STANDARD.encode(gif) }))
    }
}

fn starts(config: &Config, dataset: Option<&str>) -> Option<Vec<Vec<RgbImage>>> {
    let dataset = dataset.map_or_else(|| Some(config.trained_on().next()?.1), |name| config.dataset(name))?;
    let trajectories =
        index::trajectories(&dataset.data_folder, dataset.test.as_ref().or(dataset.train.as_ref())?).ok()?;
    let (context, size) = (config.context_size, config.image_size);
    let index = Index::draw(trajectories, Wanted { context, offsets: [0; 2], stride: 1, count: STARTS, seed: 0 });
    let frames = |entry: &index::Entry| {
        let paths = (entry.frame + 1 - context..=entry.frame)
            .map(|frame| index.trajectories[entry.trajectory].frame_path(frame));
        paths.map(|path| frame::prepare(&path, size).ok()).collect()
    };
    Some(index.entries.iter().filter_map(frames).collect())
}

fn encode(image: &RgbImage) -> String {
    BASE64_STANDARD.encode(frame::to_png(image))
}

/// With or without the start of a data URL.
fn decode(text: &str) -> Result<RgbImage> {
    let bytes =
        BASE64_STANDARD.decode(text.rsplit(',').next().unwrap_or_default()).context("a picture is not base64")?;
    Ok(frame::decode(bytes)?.image)
}
