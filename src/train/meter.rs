//! The loss and the speed since the last log line.

use std::time::Instant;

use anyhow::{Result, ensure};
use nwm_kernels::StepReport;
use serde_json::json;

use super::Run;
use super::gauge::Gauge;
use crate::Failure;
use crate::checkpoint::Progress;
use crate::launch::Team;

/// Steps in a row that may be skipped for a gradient that is not finite.
const MAX_SKIPPED: usize = 20;

pub struct Meter {
    since: Instant,
    samples: usize,
    reports: Vec<StepReport>,
    skipped_in_a_row: usize,
    gauge: Gauge,
}

impl Meter {
    pub fn new(gauge: Gauge) -> Self {
        Self { since: Instant::now(), samples: 0, reports: Vec::new(), skipped_in_a_row: 0, gauge }
    }

    pub fn count(&mut self, samples: usize) {
        self.samples += samples;
        self.gauge.step(samples);
    }

    /// Leaves `other_work` out of the training speed.
    pub fn pause<T>(&mut self, other_work: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), other_work());
        self.since += started.elapsed();
        self.gauge.restart();
        result
    }

    /// Fails once the run has diverged, or if it ends while it may have.
    pub fn take(&mut self, team: &Team, mut reports: Vec<StepReport>, last: bool) -> Result<()> {
        // As bits, since JSON has no NaN.
        let shares = team.ranks.exchange(Vec::from_iter(reports.iter().map(|report| report.loss.to_bits())))?;
        for (step, report) in reports.iter_mut().enumerate() {
            report.loss = shares.iter().map(|losses| f32::from_bits(losses[step])).sum();
        }
        self.gauge.note_losses(reports.iter().map(|report| report.loss));
        self.reports.extend(&reports);
        for report in reports {
            self.skipped_in_a_row = if report.gradient_norm.is_finite() { 0 } else { self.skipped_in_a_row + 1 };
        }
        ensure!(
            self.skipped_in_a_row < MAX_SKIPPED && !(last && self.skipping()),
            Failure(format!(
                "the last {} steps had gradients that are not finite; lower lr, or set grad_clip_val",
                self.skipped_in_a_row
            ))
        );
        Ok(())
    }

    /// One skipped step is an accident. After two the weights are suspect, and must not push good checkpoints out.
    pub fn skipping(&self) -> bool {
        self.skipped_in_a_row > 1
    }

    pub fn log(&mut self, run: &Run, Progress { step, observations_seen, .. }: Progress) {
        let reports = std::mem::take(&mut self.reports);
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        let (steps_per_sec, samples_per_sec) =
            (reports.len() as f64 / seconds, std::mem::take(&mut self.samples) as f64 / seconds);
        let taken: Vec<_> = reports.iter().filter(|report| report.gradient_norm.is_finite()).collect();
        let mean = |of: fn(&StepReport) -> f32| {
            taken.iter().map(|&report| f64::from(of(report))).sum::<f64>() / taken.len() as f64
        };
        let (loss, skipped) = (mean(|report| report.loss), reports.len() - taken.len());

        run.folder.say(&format!(
            "(step={step:07}) Train Loss: {loss:.4}, Train Steps/Sec: {steps_per_sec:.2}, Samples/Sec: {samples_per_sec:.2}"
        ));
        run.folder.record(
            step,
            &json!({
                "step": step,
                "loss": loss,
                "samples_per_sec": samples_per_sec,
                "grad_norm": mean(|report| report.gradient_norm),
                "lr": run.config.update(step).rate,
                "epoch": observations_seen as f64 / run.batches.set.observations() as f64,
                "skipped_steps": skipped,
            }),
        );
        if skipped > 0 {
            run.folder.say(&format!("Warning: {skipped} steps were skipped, because their gradients were not finite"));
        }
    }
}
