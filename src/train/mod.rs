//! The training loop.

pub mod batches;
mod meter;
mod origin;
mod run_folder;
mod start;

use std::path::PathBuf;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Instant;

use anyhow::{Context, Result};
use nwm_datasets::prefetch::prefetch;
use nwm_eval::quick::{QuickSuite, Report};
use nwm_kernels::Buffer;
use nwm_models::denoiser::Denoiser;

use crate::Failure;
use crate::checkpoint::{Fingerprints, Progress, Snapshot, step_name};
use crate::config::Config;
use batches::Batches;
use meter::Meter;
use run_folder::RunFolder;
pub use start::start;

/// What stays the same throughout a run.
pub struct Run {
    config: Config,
    folder: RunFolder,
    batches: Batches,
    fingerprints: Fingerprints,
}

/// What training changes.
pub struct Learner {
    denoiser: Denoiser,
    progress: Progress,
    suite: Option<QuickSuite>,
}

pub struct Finished {
    pub step: u64,
    pub checkpoint: PathBuf,
    /// With the folder that it was saved in.
    pub evaluation: Option<(Report, PathBuf)>,
}

type Saving<'scope> = ScopedJoinHandle<'scope, Result<()>>;

impl Run {
    pub fn train(&self, mut learner: Learner) -> Result<Finished> {
        let (config, from) = (&self.config, learner.progress);
        let steps = self.steps_left(from);
        let position = |done: u64| from.observations_seen + done * config.global_batch_size() as u64;
        let load = |done| self.batches.at(position(done));
        let workers = config.num_workers.clamp(1, rayon::current_num_threads());
        let mut meter = Meter::new();
        let (epochs, last) = (config.epochs, from.step + steps);
        self.folder.say(&format!("Training from step {} to step {last} (at most {epochs} epochs)", from.step));

        thread::scope(|scope| {
            let mut saving = None;
            let learn = || {
                for (done, batch) in (1..).zip(prefetch(scope, workers, 0..steps, &load)) {
                    let (batch, step) = (batch?, from.step + done);
                    batch.parts.iter().try_for_each(|part| learner.denoiser.accumulate(part))?;
                    learner.denoiser.network.update(&config.update(step))?;
                    learner.progress = Progress { step, observations_seen: position(done) };
                    meter.count(batch.samples);

                    let last = step == last;
                    let [logs, saves] = [config.log_every, config.ckpt_every].map(|n| last || step.is_multiple_of(n));
                    if logs || saves {
                        meter.take(learner.denoiser.network.reports()?, last)?;
                    }
                    if logs {
                        meter.log(self, learner.progress);
                    }
                    if saves && !last && !meter.skipping() {
                        self.save(scope, &mut saving, &mut learner)?;
                    }
                    if !last && step.is_multiple_of(config.eval_every) {
                        meter.pause(|| self.evaluate(&mut learner).map_err(|error| self.carry_on(error)).ok());
                    }
                }
                Ok(())
            };
            let learned: Result<()> = { learn }();
            // After an error, what was learned is kept, unless it is what went wrong.
            if learned.is_err() && meter.skipping() {
                return learned;
            }
            let saved = self.save(scope, &mut saving, &mut learner).and_then(|()| saving.map_or(Ok(()), finish));
            learned.and(saved)
        })?;

        let (step, evaluation) = (learner.progress.step, self.evaluate(&mut learner)?);
        Ok(Finished { step, checkpoint: self.folder.shelf.folder.join(step_name(step)), evaluation })
    }

    /// Until the last epoch is through, or `max_steps` if that comes first.
    fn steps_left(&self, from: Progress) -> u64 {
        let observations = self.config.epochs.saturating_mul(self.batches.set.observations() as u64);
        let by_epochs =
            observations.saturating_sub(from.observations_seen).div_ceil(self.config.global_batch_size() as u64);
        by_epochs.min(self.config.max_steps.unwrap_or(u64::MAX).saturating_sub(from.step))
    }

    /// Starts writing a checkpoint behind the loop, once the one before is done.
    fn save<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        saving: &mut Option<Saving<'scope>>,
        learner: &mut Learner,
    ) -> Result<()> {
        saving.take().map_or(Ok(()), finish).unwrap_or_else(|error| self.carry_on(error));
        let (Run { config, folder, fingerprints, .. }, progress) = (self, learner.progress);
        if progress.step > 0 && !folder.shelf.folder.join(step_name(progress.step)).exists() {
            let snapshot = Snapshot::take(&mut *learner.denoiser.network, progress, config, fingerprints)?;
            *saving = Some(scope.spawn(move || {
                let path = folder.shelf.add(snapshot, config.checkpoints.keep_last, config.keep_every())?;
                folder.say(&format!("Saved checkpoint to {}", path.display()));
                Ok(())
            }));
        }
        Ok(())
    }

    /// A save or an evaluation that fails in the middle of a run is not worth the run.
    fn carry_on(&self, error: anyhow::Error) {
        self.folder.say(&format!("Warning: {error:#}. Training goes on, and will try again."));
    }

    fn evaluate(&self, Learner { denoiser, progress, suite }: &mut Learner) -> Result<Option<(Report, PathBuf)>> {
        let (Some(suite), step, started) = (suite, progress.step, Instant::now()) else { return Ok(None) };
        let report = suite.run(denoiser.model, denoiser.network.read(Buffer::Ema)?, Some(step));
        let report = report.context(Failure(format!("the evaluation of step {step} failed")))?;
        let folder = self.folder.evaluations().join(step_name(step));
        report.save(&folder)?;
        let metric = self.config.eval.metrics[0];
        let (score, seconds) = (report.overall.metrics[&metric], started.elapsed().as_secs_f64());
        self.folder.say(&format!(
            "(step={step:07}) Perceptual Loss: {score:.4}, Eval Time: {seconds:.2}, Metric: {}",
            metric.name()
        ));
        report.to_string().lines().for_each(|line| self.folder.say(&format!("    {line}")));
        Ok(Some((report, folder)))
    }
}

fn finish(saving: Saving) -> Result<()> {
    saving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
