//! The training loop.

pub mod batches;
mod events;
mod gauge;
mod meter;
mod origin;
pub mod run_folder;
mod saver;
mod start;

use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nwm_datasets::prefetch::prefetch;
use nwm_eval::suites::{QuickSuite, Report};
use nwm_kernels::{Buffer, Device, Update};
use nwm_models::denoiser::Denoiser;

use crate::checkpoint::{Fingerprints, Progress};
use crate::config::Config;
use crate::launch::{Team, abandon, catch_signals};
use crate::{Failure, Signalled};
use batches::{Batches, StepBatch};
use gauge::Gauge;
use meter::Meter;
use run_folder::RunFolder;
use saver::Saver;
pub use start::start;

/// What stays the same throughout a run.
pub struct Run<'a> {
    team: &'a Team,
    config: Config,
    folder: RunFolder,
    batches: Batches,
    fingerprints: Fingerprints,
    device: Device,
    /// The samples a second that the hardware allows, if a terminal is there to show it.
    limit: Option<f64>,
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
    pub report: PathBuf,
    /// On rank 0, with the folder that it was saved in.
    pub evaluation: Option<(Report, PathBuf)>,
}

impl Run<'_> {
    pub fn train(&self, mut learner: Learner) -> Result<Finished> {
        let (config, from, size) = (&self.config, learner.progress, self.batches.size as u64);
        let last = from.step + self.steps_left(from);
        let load = |done: u64| self.batches.at(from.observations_seen + done * size, &self.team.ranks);
        catch_signals(&self.team.ranks.signal_slot())?;
        self.folder.say(&format!("Training from step {} to step {last} (at most {} epochs)", from.step, config.epochs));
        if from.step == 0 && config.init_from.is_some() {
            self.evaluate(&mut learner)?;
        }

        thread::scope(|scope| {
            let (mut saver, mut meter) = (
                Saver::new(self, scope, learner.denoiser.model.layout()),
                Meter::new(Gauge::new(self, [from.step, last])),
            );
            let batches = prefetch(scope, config.loader_threads(), 0..last - from.step, &load);
            let learned = self.learn(&mut learner, batches, last, &mut saver, &mut meter);
            // What was learned is kept, unless it is what went wrong, or the other ranks are not here to help.
            match learned {
                Err(error) if self.team.ranks.count() > 1 => abandon(&self.team.ranks, &error),
                Err(error) if meter.skipping() => Err(error),
                learned => learned.and(saver.save_last(&mut learner)),
            }
        })?;

        let step = learner.progress.step;
        let evaluation = if self.team.agreed_signal()?.is_none() { self.evaluate(&mut learner)? } else { None };
        if let Some(signal) = self.team.agreed_signal()? {
            self.folder.say(&format!("Stopped at step {step} by signal {signal}. The same command resumes."));
            bail!(Signalled(signal));
        }
        if evaluation.is_none() && self.team.ranks.leads() {
            self.folder.refresh_report()?;
        }
        Ok(Finished { step, report: self.folder.report(), checkpoint: self.folder.shelf.path_of(step), evaluation })
    }

    /// Until the batches end or a signal comes.
    fn learn(
        &self,
        learner: &mut Learner,
        batches: impl Iterator<Item = Result<StepBatch>>,
        last: u64,
        saver: &mut Saver,
        meter: &mut Meter,
    ) -> Result<()> {
        let config = &self.config;
        for batch in batches {
            let (batch, Progress { step, observations_seen, optimizer_lag }) = (batch?, learner.progress);
            if !self.gather_gradients(&mut learner.denoiser, &batch)? {
                return meter.take(self.team, learner.denoiser.network.reports()?, true);
            }
            let step = step + 1;
            learner
                .denoiser
                .network
                .update(&Update { step: step.saturating_add_signed(-optimizer_lag), ..config.update(step) })?;
            learner.progress =
                Progress { step, observations_seen: observations_seen + self.batches.size as u64, optimizer_lag };
            meter.count(batch.samples);

            let due = |every| step < last && step.is_multiple_of(every);
            let logs = due(config.log_every) || step == last;
            // A GPU has to be waited for to tell its loss.
            if logs || due(config.ckpt_every) || self.device == Device::Cpu {
                meter.take(self.team, learner.denoiser.network.reports()?, step == last)?;
            }
            if logs {
                meter.log(self, learner.progress);
            }
            if due(config.ckpt_every) && !meter.skipping() {
                saver.save(learner)?;
            }
            if due(config.eval_every) {
                meter.pause(|| self.evaluate(learner).map_err(|error| self.carry_on(&error)).ok());
            }
        }
        Ok(())
    }

    /// False if the ranks have given the step up for a signal. They decide before its last pass, which binds them.
    fn gather_gradients(&self, denoiser: &mut Denoiser, batch: &StepBatch) -> Result<bool> {
        let (last, earlier) = batch.parts.split_last().expect("every rank makes a pass");
        let mut undisturbed = earlier.iter().take_while(|_| self.team.ranks.signal().is_none());
        undisturbed.try_for_each(|part| denoiser.accumulate(part, false))?;
        let go_on = self.team.agreed_signal()?.is_none();
        go_on.then(|| denoiser.accumulate(last, true)).transpose().map(|_| go_on)
    }

    /// Until the last epoch is through, or `max_steps` if that comes first.
    fn steps_left(&self, from: Progress) -> u64 {
        let observations = self.config.epochs.saturating_mul(self.batches.set.observations() as u64);
        let by_epochs = observations.saturating_sub(from.observations_seen).div_ceil(self.batches.size as u64);
        by_epochs.min(self.config.max_steps.unwrap_or(u64::MAX).saturating_sub(from.step))
    }

    /// A save or an evaluation that fails in the middle of a run is not worth the run.
    fn carry_on(&self, error: &anyhow::Error) {
        self.folder.say(&format!("Warning: {error:#}. Training goes on, and will try again."));
    }

    fn evaluate(&self, Learner { denoiser, progress, suite }: &mut Learner) -> Result<Option<(Report, PathBuf)>> {
        let (Some(suite), step, started) = (suite, progress.step, Instant::now()) else { return Ok(None) };
        let report = suite.run(denoiser.model, denoiser.network.read(Buffer::Ema), Some(step), &self.team.ranks);
        let Some(report) = report.context(Failure(format!("the evaluation of step {step} failed")))? else {
            return Ok(None);
        };
        let folder = self.folder.record_evaluation(step, &report)?;
        let name = self.config.eval.metrics[0].name();
        let (score, seconds) = (report.overall.metrics[&name], started.elapsed().as_secs_f64());
        self.folder
            .say(&format!("(step={step:07}) Perceptual Loss: {score:.4}, Eval Time: {seconds:.2}, Metric: {name}"));
        report.to_string().lines().for_each(|line| self.folder.say(&format!("    {line}")));
        Ok(Some((report, folder)))
    }
}
