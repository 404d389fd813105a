//! The line that shows a run's progress in a terminal.

use std::collections::VecDeque;
use std::time::Instant;

use indicatif::ProgressBar;
use nwm_datasets::progress;

use super::Run;

/// The steps that the figures are averaged over.
const WINDOW: usize = 50;

pub struct Gauge {
    bar: ProgressBar,
    /// The samples a second that the products alone would allow.
    limit: Option<f64>,
    /// When each recent step ended, and its samples.
    steps: VecDeque<(Instant, usize)>,
    losses: VecDeque<f32>,
}

impl Gauge {
    pub fn new(run: &Run, [first, last]: [u64; 2]) -> Self {
        let bar = progress::bar_if(run.team.ranks.leads(), "Training", last as usize).with_position(first);
        // The steps of earlier starts must not count as done in no time.
        bar.tick();
        bar.reset_eta();
        Self { bar, limit: run.limit, steps: [(Instant::now(), 0)].into(), losses: VecDeque::new() }
    }

    pub fn note_losses(&mut self, losses: impl Iterator<Item = f32>) {
        self.losses.extend(losses.filter(|loss| loss.is_finite()));
        self.losses.drain(..self.losses.len().saturating_sub(WINDOW));
    }

    /// Leaves what came before out of the speed.
    pub fn restart(&mut self) {
        self.steps = [(Instant::now(), 0)].into();
    }

    pub fn step(&mut self, samples: usize) {
        self.steps.push_back((Instant::now(), samples));
        self.steps.drain(..self.steps.len().saturating_sub(WINDOW));
        let rate = self.steps.iter().skip(1).map(|step| step.1).sum::<usize>() as f64
            / self.steps[0].0.elapsed().as_secs_f64();
        let loss = (!self.losses.is_empty())
            .then(|| format!(", loss {:.4}", self.losses.iter().sum::<f32>() / self.losses.len() as f32));
        let share = self.limit.map(|limit| format!(" ({:.0}% of limit)", 100.0 * rate / limit));
        self.bar.set_message(format!("{}, {rate:.1} samples/s{}", loss.unwrap_or_default(), share.unwrap_or_default()));
        self.bar.inc(1);
    }
}
