//! Where a run's weights come from: its own checkpoint, another run's, or nowhere.

use std::path::Path;

use anyhow::{Context, Result, bail};
use nwm_eval::suites::hash;
use nwm_kernels::ranks::Ranks;
use nwm_kernels::{Engine, Weights};
use nwm_models::cdit::Cdit;
use nwm_models::denoiser::Denoiser;
use nwm_models::init::initial_weights;
use serde_json::json;

use crate::checkpoint::{Checkpoint, Fingerprints, Gravity, Pedigree, Progress, Shelf, Source};
use crate::cli::WhichWeights;
use crate::config::Config;
use crate::launch::agreement::same_everywhere;

pub enum Origin {
    Own(Checkpoint),
    /// `from_checkpoint`
    Continued(Checkpoint),
    /// One of upstream's, in the run's folder or as `from_checkpoint`.
    Upstream(Source),
    /// `init_from`
    FineTuned(Source),
    Fresh,
}

impl Origin {
    /// The run's own checkpoint wins.
    pub fn choose(own: Option<Checkpoint>, config: &Config, shelf: &Shelf) -> Result<Origin> {
        if let Some(checkpoint) = own {
            return Ok(Origin::Own(checkpoint));
        }
        let continued = |path: &Path| {
            let mut source = Source::find(path, WhichWeights::Model)?;
            match source.checkpoint.take() {
                Some(checkpoint) => checkpoint.verify().map(|()| Origin::Continued(checkpoint)),
                None => source.check_resumable().map(|()| Origin::Upstream(source)),
            }
        };
        match (shelf.upstream_latest(), &config.init_from, &config.from_checkpoint) {
            (Some(latest), ..) => continued(&latest),
            (None, None, None) => Ok(Origin::Fresh),
            (None, Some(path), None) => {
                Source::find(path, WhichWeights::Ema).map(Origin::FineTuned).context("init_from")
            }
            (None, None, Some(path)) => continued(path).context("from_checkpoint"),
            (None, Some(_), Some(_)) => bail!("init_from and from_checkpoint are both set; keep one"),
        }
    }

    fn pedigree(&self) -> Option<Pedigree> {
        match self {
            Origin::Own(checkpoint) | Origin::Continued(checkpoint) => Some(checkpoint.pedigree()),
            Origin::Upstream(source) | Origin::FineTuned(source) => source.pedigree.clone(),
            Origin::Fresh => None,
        }
    }

    /// Takes over what the earlier run worked out at its first start.
    pub fn bequeath(&self, config: &mut Config) -> Result<()> {
        let Some(earlier) = self.pedigree().as_ref().map(Pedigree::config).transpose()? else { return Ok(()) };
        if matches!(self, Origin::Own(_)) && config.batch_size == earlier.batch_size {
            config.global_batch_size = config.global_batch_size.or(earlier.global_batch_size);
        }
        config.inherit_measurements(&earlier);
        Ok(())
    }

    /// Lines for the log, or an error if the config differs in a way that it may not.
    pub fn compare(&self, config: &Config, fingerprints: &Fingerprints, allow_changes: bool) -> Result<Vec<String>> {
        let (verb, place, allowed, advice) = match self {
            Origin::Fresh => return Ok(Vec::new()),
            Origin::Upstream(source) => return Ok(vec![format!("Resuming from {}", source.file.display())]),
            Origin::Own(checkpoint) => (
                "Resuming from",
                &checkpoint.folder,
                Gravity::Nothing,
                "Choose another run_name to start a new run, or pass --allow-changes to resume with these, unless they \
                 change the model's shape. To change batch_size alone, set global_batch_size to what it was.",
            ),
            Origin::Continued(checkpoint) => (
                "Continuing",
                &checkpoint.folder,
                Gravity::Learning,
                "Make the config agree with from_checkpoint, or use init_from.",
            ),
            Origin::FineTuned(source) => {
                ("Fine-tuning", &source.file, Gravity::Meaning, "Make the config agree with init_from.")
            }
        };
        let allowed = if allow_changes { Gravity::Meaning } else { allowed };
        let changes = self.pedigree().map(|it| it.changes(config, fingerprints, allowed, advice)).transpose()?;
        let changes = changes.into_iter().flatten().map(|change| format!("Changed {change}"));
        Ok([format!("{verb} {}", place.display())].into_iter().chain(changes).collect())
    }

    /// Both sizes are in observations.
    pub fn progress(&self, batch_size: usize, epoch_size: usize) -> Progress {
        match self {
            Origin::Own(checkpoint) | Origin::Continued(checkpoint) => checkpoint.state.progress,
            Origin::Upstream(source) => source.upstream_progress(batch_size as u64, epoch_size as u64),
            Origin::FineTuned(_) | Origin::Fresh => Progress::default(),
        }
    }

    pub fn load(&self, model: Cdit, seed: u64, engine: Engine, ranks: &Ranks) -> Result<Denoiser> {
        let weights = match self {
            Origin::Fresh => initial_weights(&model, seed)?,
            Origin::FineTuned(source) => source.weights(&model).context("init_from")?,
            Origin::Upstream(source) => source.weights(&model)?,
            Origin::Own(_) | Origin::Continued(_) => Weights::zeroed(&model.layout())?,
        };
        if ranks.count() > 1 {
            let identity = match self {
                Origin::Own(checkpoint) | Origin::Continued(checkpoint) => {
                    checkpoint.state.checksums.values().cloned().collect()
                }
                _ => hash(&weights),
            };
            same_everywhere(ranks, &json!({ "the weights that they start from": identity }))?;
        }
        let mut denoiser = Denoiser::over(model, engine.load_among(weights, Some(ranks))?);
        match self {
            Origin::Own(checkpoint) | Origin::Continued(checkpoint) => checkpoint.restore(&mut *denoiser.network)?,
            Origin::Upstream(source) => source.restore_upstream(&mut denoiser)?,
            Origin::FineTuned(_) | Origin::Fresh => {}
        }
        Ok(denoiser)
    }
}
