//! The limits on each setting.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Component, Path};

use anyhow::{Result, ensure};

use super::optimizer::Shape;
use super::{Config, Dataset, Distance, Timeouts};

fn within<T: PartialOrd + Display>(key: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    ensure!(range.contains(&value), "{key} must be from {} to {}, not {value}", range.start(), range.end());
    Ok(())
}

fn positive(key: &str, value: f64) -> Result<()> {
    ensure!(value > 0.0 && value.is_finite(), "{key} must be above 0, not {value}");
    Ok(())
}

impl Config {
    pub(super) fn validate(&self) -> Result<()> {
        let parts = Path::new(&self.run_name).components();
        let inside = parts.clone().count() > 0 && parts.into_iter().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "run_name `{}` must name a folder inside results_dir", self.run_name);
        self.validate_sizes()?;
        let Timeouts { join, silence, stall } = self.timeouts;
        [join, silence, stall]
            .into_iter()
            .try_for_each(|seconds| within("each of timeouts", seconds, 2..=1_000_000))?;
        positive("memory_limit_gib", self.memory_limit_gib.unwrap_or(1.0))?;
        self.validate_optimizer()?;
        self.distance.validate("distance")?;
        let spans = self.action_stats.max.into_iter().zip(self.action_stats.min).map(|(max, min)| max - min);
        spans.into_iter().try_for_each(|span| positive("action_stats.max minus action_stats.min", span))?;
        for (group, datasets) in [("datasets", &self.datasets), ("eval_datasets", &self.eval_datasets)] {
            for (name, dataset) in datasets {
                let names_a_folder = Path::new(name).file_name().is_some_and(|folder| folder == name.as_str());
                ensure!(names_a_folder, "`{name}` in {group} must be a plain name, since results are filed under it");
                dataset.validate(&format!("{group}.{name}"))?;
            }
        }
        ensure!(!self.eval.metrics.is_empty(), "eval.metrics is empty; name a metric, or set eval_every to 0");
        self.sampler().map(drop)
    }

    /// Only an exported model's config may do without them.
    pub(super) fn validate_splits(&self) -> Result<()> {
        for (name, dataset) in self.datasets.iter().chain(&self.eval_datasets) {
            ensure!(dataset.has_split(), "dataset {name} needs a `data_folder`, and a `train` or a `test` split");
        }
        Ok(())
    }

    fn validate_sizes(&self) -> Result<()> {
        let model = self.model;
        for (key, value, range) in [
            ("model.depth", model.depth, 1..=256),
            ("model.width", model.width, 3..=8192),
            ("model.heads", model.heads, 1..=256),
            ("model.patch", model.patch, 1..=64),
            ("image_size", self.image_size, 1..=2048),
            ("context_size", self.context_size, 1..=64),
            ("batch_size", self.batch_size, 1..=4096),
            ("global_batch_size", self.global_batch_size(1), 1..=65_536),
            ("len_traj_pred", self.len_traj_pred, 0..=1_000_000),
            ("checkpoints.keep_last", self.checkpoints.keep_last, 1..=1_000_000),
            ("traj_stride", self.traj_stride.unwrap_or(1), 1..=1_000_000),
            ("eval.samples", self.eval.samples, 1..=100_000),
        ] {
            within(key, value, range)?;
        }
        let (width, heads) = (model.width, model.heads);
        ensure!(width.is_multiple_of(heads), "model.width {width} must be a multiple of model.heads, {heads}");
        for (key, count) in [
            ("epochs", self.epochs),
            ("max_steps", self.max_steps.unwrap_or(1)),
            ("log_every", self.log_every),
            ("ckpt_every", self.ckpt_every),
        ] {
            positive(key, count as f64)?;
        }
        Ok(())
    }

    fn validate_optimizer(&self) -> Result<()> {
        positive("lr", self.lr)?;
        positive("adamw.eps", self.adamw.eps)?;
        self.adamw.betas.iter().try_for_each(|&beta| within("adamw.betas", beta, 0.0..=0.999_999))?;
        within("adamw.weight_decay", self.adamw.weight_decay, 0.0..=100.0)?;
        within("grad_clip_val", self.grad_clip_val, 0.0..=1e9)?;
        within("ema.decay", self.ema.decay, 0.0..=0.999_999)?;
        within("lr_schedule.final_ratio", self.lr_schedule.final_ratio, 0.0..=1.0)?;
        let schedule = &self.lr_schedule;
        ensure!(
            schedule.shape != Shape::Constant || schedule.steps.is_none(),
            "lr_schedule.steps does nothing to a constant rate; set lr_schedule.shape to linear or cosine"
        );
        ensure!(
            schedule.shape == Shape::Constant || schedule.steps > Some(schedule.warmup_steps),
            "a decaying schedule needs lr_schedule.steps, the step at which it ends, above lr_schedule.warmup_steps"
        );
        Ok(())
    }
}

impl Dataset {
    fn has_split(&self) -> bool {
        self.train.is_some() || self.test.is_some()
    }

    fn validate(&self, key: &str) -> Result<()> {
        let located = !self.data_folder.as_os_str().is_empty() || self.synth.is_some();
        ensure!(located || !self.has_split(), "the key `{key}.data_folder` is missing; add it");
        let persistence = self.motion_prior.iter().flat_map(|prior| prior.persistence);
        persistence
            .into_iter()
            .try_for_each(|it| within(&format!("{key}.motion_prior.persistence"), it, -1.0..=1.0))?;
        within(&format!("{key}.goals_per_obs"), self.goals_per_obs, 1..=64)?;
        within(&format!("{key}.len_traj_pred"), self.len_traj_pred.unwrap_or(0), 0..=1_000_000)?;
        positive(&format!("{key}.metric_waypoint_spacing"), self.metric_waypoint_spacing.unwrap_or(1.0))?;
        within(&format!("{key}.weight"), self.weight, 0.0001..=10_000.0)?;
        ensure!(
            self.poses || self.test.is_none(),
            "{key} has no poses, so it cannot be evaluated; take its `test` split out"
        );
        positive(&format!("{key}.fps"), self.fps)?;
        self.distance.map_or(Ok(()), |distance| distance.validate(&format!("{key}.distance")))
    }
}

impl Distance {
    fn validate(self, key: &str) -> Result<()> {
        let Distance { min_dist_cat: min, max_dist_cat: max } = self;
        ensure!(min <= max, "{key}.min_dist_cat ({min}) must not be above {key}.max_dist_cat ({max})");
        Ok(())
    }
}
