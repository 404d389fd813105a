//! Writing checkpoints behind the training loop. All ranks hand over their shards, and rank 0 writes.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nwm_kernels::{Layout, pulse};

use super::{Learner, Run};
use crate::checkpoint::Snapshot;

const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// Hands the snapshot's memory back, with how its writing went.
type Job<'scope> = ScopedJoinHandle<'scope, Result<(Snapshot, Result<()>)>>;

pub struct Saver<'scope, 'env> {
    run: &'env Run<'env>,
    scope: &'scope Scope<'scope, 'env>,
    /// On rank 0.
    job: Option<Job<'scope>>,
}

impl<'scope, 'env> Saver<'scope, 'env> {
    /// The snapshot's memory is taken behind the first steps, so that the first save is as quick as the others.
    pub fn new(run: &'env Run, scope: &'scope Scope<'scope, 'env>, layout: Arc<Layout>) -> Self {
        let prepare = move || Ok((Snapshot::new(&layout, &run.config, &run.fingerprints)?, Ok(())));
        Self { run, scope, job: run.team.ranks.leads().then(|| scope.spawn(prepare)) }
    }

    fn settle(&mut self) -> Result<Option<(Snapshot, Result<()>)>> {
        let join = |job: Job| pulse::patiently(|| job.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.job.take().map(join).transpose()
    }

    pub fn save(&mut self, learner: &mut Learner) -> Result<()> {
        self.start(learner, |run, error| run.carry_on(error))
    }

    /// Starts on a checkpoint of the present step unless there is one, once the one before is done.
    fn start(&mut self, learner: &mut Learner, on_failure: fn(&Run, &anyhow::Error)) -> Result<()> {
        let (run, network, progress) = (self.run, &mut *learner.denoiser.network, learner.progress);
        let mut snapshot = self.settle()?.map(|(snapshot, _)| snapshot);
        let wanted =
            run.team.ranks.by_leader(|| Ok(progress.step > 0 && !run.folder.shelf.path_of(progress.step).exists()))?;
        match &mut snapshot {
            Some(snapshot) if wanted => snapshot.take(network, progress)?,
            None if wanted => Snapshot::contribute(network)?,
            _ => {}
        }
        let write = move |mut snapshot| {
            let written = if wanted { run.write(&mut snapshot) } else { Ok(()) };
            Ok((snapshot, written.inspect_err(|error| on_failure(run, error))))
        };
        self.job = snapshot.map(|snapshot| self.scope.spawn(move || write(snapshot)));
        Ok(())
    }

    /// Saves and waits. There is no later chance, so a full disk is tried again for a while, unless a signal presses.
    pub fn save_last(mut self, learner: &mut Learner) -> Result<()> {
        self.start(learner, |_, _| {})?;
        if let Some((mut snapshot, mut written)) = self.settle()? {
            let (run, deadline) = (self.run, Instant::now() + Duration::from_secs(self.run.config.timeouts.stall));
            while let Some(error) = written.as_ref().err().filter(|error| is_full_disk(error))
                && Instant::now() < deadline
                && run.team.ranks.signal().is_none()
            {
                run.folder.say(&format!("Warning: {error:#}. Make room; the last checkpoint is being tried again."));
                written = pulse::patiently(|| {
                    thread::sleep(RETRY_PAUSE);
                    run.write(&mut snapshot)
                });
            }
            written?;
        }
        self.run.team.ranks.meet()
    }
}

fn is_full_disk(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

impl Run<'_> {
    fn write(&self, snapshot: &mut Snapshot) -> Result<()> {
        let path = self.folder.shelf.add(snapshot, self.config.checkpoints.keep_last, self.config.keep_every())?;
        self.folder.say(&format!("Saved checkpoint to {}", path.display()));
        Ok(())
    }
}
