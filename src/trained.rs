//! A checkpoint with the config that gives its weights their meaning.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use nwm_eval::robot::Robot;
use nwm_eval::tokenizer::Tokenizer;
use nwm_eval::world_model::WorldModel;
use nwm_kernels::Engine;
use nwm_models::cdit::Cdit;
use nwm_models::denoiser::Denoiser;

use crate::checkpoint::{self, Gravity, Source};
use crate::cli::{Options, Units, WhichWeights};
use crate::config::{Config, Override};
use crate::{hub, robot, self_check};

/// Loads a run folder, a checkpoint folder, a weights file or an upstream `.pth.tar`.
pub fn open(checkpoint: &Path, options: &Options, units: &Units) -> Result<WorldModel> {
    Trained::open(checkpoint, options, [])?.load(options, units)
}

/// Writes one safetensors file with the weights and what is needed to use them, and no local path.
pub fn export(checkpoint: &Path, options: &Options, out: &Path) -> Result<()> {
    let mut trained = Trained::open(checkpoint, options, [])?;
    let (tokenizer, model) = trained.shapes(Engine::PLAIN)?;
    for name in Vec::from_iter(trained.config.trained_on().map(|(name, _)| name.clone())) {
        let Ok(Robot { spacing, prior, .. }) = robot::of_dataset(&trained.config, &name) else { continue };
        let dataset = trained.config.datasets.get_mut(&name).expect("it is among the keys");
        (dataset.metric_waypoint_spacing, dataset.motion_prior) = (Some(spacing), Some(prior));
    }
    let Trained { config, source } = trained;
    checkpoint::export(source.weights(&model)?, &config, tokenizer.format()?.identity, source.step, out)
}

pub struct Trained {
    pub config: Config,
    pub source: Source,
}

impl Trained {
    /// `flags` win over the options' own overrides.
    pub fn open(path: &Path, options: &Options, flags: impl IntoIterator<Item = Option<Override>>) -> Result<Self> {
        let source = Source::find(path, options.weights)?;
        let is_export = source.pedigree.is_some() && source.checkpoint.is_none();
        ensure!(
            !is_export || matches!(options.weights, WhichWeights::Ema),
            "{} holds one set of weights; leave --weights out",
            path.display()
        );
        let own = options
            .sampling
            .overrides()
            .into_iter()
            .chain([Override::of("eval.weights_dir", options.metric_weights.as_ref())]);
        let overrides = Vec::from_iter(options.set.iter().cloned().chain(own.chain(flags).flatten()));
        let mut config = match (&options.config, &source.pedigree) {
            (Some(path), _) => Config::read(path, &overrides)?,
            (None, Some(pedigree)) => {
                // The precision that trained it may not exist on this machine.
                let overrides = Vec::from_iter(Override::of("precision", Some("auto")).into_iter().chain(overrides));
                Config::from_tree(pedigree.settings.clone(), &overrides)?
            }
            (None, None) => bail!("{} carries no config; pass --config", path.display()),
        };
        if let Some(pedigree) = &source.pedigree {
            config.inherit_measurements(&pedigree.config()?);
            let advice = "A model is used with the settings that it was trained with.";
            pedigree.changes(&config, &pedigree.fingerprints, Gravity::Learning, advice)?;
        }
        Ok(Self { config, source })
    }

    pub fn load(&self, options: &Options, units: &Units) -> Result<WorldModel> {
        let (config, robot) = (&self.config, robot::choose(&self.config, units)?);
        let engine = options.hardware.engine(config.precision, None)?;
        let (tokenizer, model) = self.shapes(engine)?;
        let denoiser = Denoiser::new(model, engine, self.source.weights(&model)?)?;
        let weight_files = config.weight_files();
        Ok(WorldModel {
            denoiser,
            tokenizer,
            objective: config.objective,
            sampler: config.sampler()?,
            robot,
            engine,
            weight_files,
        })
    }

    /// The tokenizer, if it is the one that the model was trained with, and the model over its latents.
    pub fn shapes(&self, engine: Engine) -> Result<(Tokenizer, Cdit)> {
        let tokenizer = hub::tokenizer(&self.config, engine)?;
        if let Some(pedigree) = &self.source.pedigree {
            ensure!(
                pedigree.fingerprints.tokenizer == tokenizer.format()?.identity,
                "{} was trained with another tokenizer; name that one with --set tokenizer=FOLDER",
                pedigree.place.display()
            );
        }
        let model = self.config.cdit(tokenizer.side, tokenizer.channels)?;
        self_check::attention(&model, engine).map(|()| (tokenizer, model))
    }
}
