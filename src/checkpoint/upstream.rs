//! The `.pth.tar` checkpoints of facebookresearch/nwm.

use anyhow::{Result, ensure};
use nwm_kernels::{Buffer, Weights};
use nwm_models::denoiser::Denoiser;
use nwm_models::tensor_file::TensorFile;

use super::{Progress, Source};

pub const MODEL: &str = "model.";
pub const EMA: &str = "ema.";
const OPTIMIZER: &str = "opt.state.";

fn holds(file: &TensorFile, prefix: &str) -> bool {
    file.names().any(|name| name.starts_with(prefix))
}

pub fn is_checkpoint(file: &TensorFile) -> bool {
    holds(file, MODEL) || holds(file, EMA)
}

/// Saved as a number, or as a tensor of one.
pub fn count(file: &TensorFile, key: &str) -> Option<u64> {
    let number = file.metadata(key).and_then(|text| text.parse().ok());
    number.or_else(|| Some(file.read(key, &[]).ok()?[0] as u64))
}

impl Source {
    /// Whether training can go on from it as upstream's would.
    pub fn check_resumable(&self) -> Result<()> {
        ensure!(
            holds(&self.tensors, MODEL),
            "{} holds only weights, and no state of a run; use init_from to fine-tune them",
            self.file.display()
        );
        Ok(())
    }

    /// Gives a network that has this checkpoint's weights its EMA and moments too, where it has them.
    pub fn restore_upstream(&self, Denoiser { model, network, .. }: &mut Denoiser) -> Result<()> {
        let (file, order) = (&self.tensors, model.torch_order());
        if holds(file, EMA) {
            network.write(Buffer::Ema, file.weights(network.layout(), EMA)?)?;
        }
        let moments = [("exp_avg", Buffer::FirstMoment), ("exp_avg_sq", Buffer::SecondMoment)];
        for (key, buffer) in moments.into_iter().filter(|_| holds(file, OPTIMIZER)) {
            let values = Weights::build(network.layout(), |parameter, values| {
                let number = order.iter().position(|name| *name == parameter.name).expect("all are ordered");
                file.read_into(&format!("{OPTIMIZER}{number}.{key}"), &parameter.shape, values)
            })?;
            network.write(buffer, values)?;
            nwm_kernels::pulse::beat();
        }
        Ok(())
    }

    /// It does not say how many observations it has seen, so that is worked out and kept within its epoch.
    pub fn upstream_progress(&self, batch_size: u64, epoch_size: u64) -> Progress {
        let (step, updates) = (self.step.unwrap_or(0), count(&self.tensors, &format!("{OPTIMIZER}0.step")));
        let first = count(&self.tensors, "epoch").unwrap_or(0).saturating_mul(epoch_size);
        let observations_seen = step.saturating_mul(batch_size).clamp(first, first.saturating_add(epoch_size));
        Progress { step, observations_seen, optimizer_lag: step as i64 - updates.unwrap_or(0) as i64 }
    }
}
