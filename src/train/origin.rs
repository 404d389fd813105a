//! Where a run's weights come from: its own checkpoint, another run's, or nowhere.

use anyhow::{Context, Result, bail, ensure};
use nwm_kernels::ranks::Ranks;
use nwm_kernels::{Engine, Weights};
use nwm_models::cdit::Cdit;
use nwm_models::denoiser::Denoiser;
use nwm_models::init::initial_weights;

use crate::checkpoint::{Checkpoint, EMA_FILE, Fingerprints, Gravity, MODEL_FILE, Progress, Shelf, Source};
use crate::config::Config;

pub enum Origin {
    Own(Checkpoint),
    /// `from_checkpoint`
    Continued(Checkpoint),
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
        let upstream = shelf.folder.join("latest.pth.tar");
        ensure!(!upstream.exists(), "this release cannot resume {}; choose another run_name", upstream.display());
        Ok(match (&config.init_from, &config.from_checkpoint) {
            (None, None) => Origin::Fresh,
            (Some(path), None) => Origin::FineTuned(Source::find(path, EMA_FILE).context("init_from")?),
            (None, Some(path)) => {
                let checkpoint = Source::find(path, MODEL_FILE).context("from_checkpoint")?.checkpoint;
                let checkpoint =
                    checkpoint.context("from_checkpoint needs a checkpoint folder; init_from takes bare weights")?;
                checkpoint.verify().context("from_checkpoint")?;
                Origin::Continued(checkpoint)
            }
            (Some(_), Some(_)) => bail!("init_from and from_checkpoint are both set; keep one"),
        })
    }

    fn checkpoint(&self) -> Option<&Checkpoint> {
        match self {
            Origin::Own(checkpoint) | Origin::Continued(checkpoint) => Some(checkpoint),
            Origin::FineTuned(source) => source.checkpoint.as_ref(),
            Origin::Fresh => None,
        }
    }

    /// Takes over what the earlier run worked out at its first start.
    pub fn bequeath(&self, config: &mut Config) -> Result<()> {
        let Some(earlier) = self.checkpoint().map(Checkpoint::config).transpose()? else { return Ok(()) };
        if matches!(self, Origin::Own(_)) && config.batch_size == earlier.batch_size {
            config.global_batch_size = config.global_batch_size.or(earlier.global_batch_size);
        }
        config.inherit_spacings(&earlier);
        Ok(())
    }

    /// Lines for the log, or an error if the config differs in a way that it may not.
    pub fn compare(&self, config: &Config, fingerprints: &Fingerprints, allow_changes: bool) -> Result<Vec<String>> {
        let Some(checkpoint) = self.checkpoint() else { return Ok(Vec::new()) };
        let (verb, allowed, advice) = match self {
            Origin::Own(_) => (
                "Resuming from",
                Gravity::Nothing,
                "Choose another run_name to start a new run, or pass --allow-changes to resume with these, unless they \
                 change the model's shape. To change batch_size alone, set global_batch_size to what it was.",
            ),
            Origin::Continued(_) => {
                ("Continuing", Gravity::Learning, "Make the config agree with from_checkpoint, or use init_from.")
            }
            _ => ("Fine-tuning", Gravity::Meaning, "Make the config agree with init_from."),
        };
        let changes =
            checkpoint.changes(config, fingerprints, if allow_changes { Gravity::Meaning } else { allowed }, advice)?;
        let changes = changes.into_iter().map(|change| format!("Changed {change}"));
        Ok([format!("{verb} {}", checkpoint.folder.display())].into_iter().chain(changes).collect())
    }

    pub fn load(&self, model: Cdit, seed: u64, engine: Engine, ranks: &Ranks) -> Result<(Denoiser, Progress)> {
        let weights = match self {
            Origin::Fresh => initial_weights(&model, seed)?,
            Origin::FineTuned(source) => source.weights(&model).context("init_from")?,
            Origin::Own(_) | Origin::Continued(_) => Weights::zeroed(&model.layout())?,
        };
        let mut denoiser = Denoiser::over(model, engine.load_among(weights, Some(ranks))?);
        let (Origin::Own(checkpoint) | Origin::Continued(checkpoint)) = self else {
            return Ok((denoiser, Progress::default()));
        };
        checkpoint.restore(&mut *denoiser.network)?;
        Ok((denoiser, checkpoint.state.progress))
    }
}
