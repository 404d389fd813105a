//! From the flags to an engine that is known to work.

use anyhow::{Result, bail};
use nwm_kernels::ranks::Ranks;
use nwm_kernels::{Device, Engine, EngineKind};

use crate::cli::Hardware;
use crate::config::PrecisionChoice;
use crate::{Failure, log, parity, self_check};

impl Hardware {
    /// Where there are `ranks`, all of them use the engine that works on every one.
    pub(crate) fn engine(&self, precision: PrecisionChoice, ranks: Option<&Ranks>) -> Result<Engine> {
        let engine = Engine::choose(self.engine.0, self.device.0, precision.0)?;
        // GPUs, drivers and libraries vary more than any test can cover, so the fused engine proves itself each time.
        let needs_proof = engine.kind() == EngineKind::Fused && engine.device() != Device::Cpu;
        let mut fault = needs_proof.then(|| self_check::training(engine)).and_then(|outcome| match outcome {
            Ok(errors) => parity::fault(&errors, engine.precision()),
            Err(error) => Some(format!("{error:#}")),
        });
        if let Some(ranks) = ranks.filter(|ranks| ranks.count() > 1) {
            fault = ranks
                .exchange(fault.map(|fault| format!("on rank {}, {fault}", ranks.rank())))?
                .into_iter()
                .flatten()
                .next();
        }
        let Some(fault) = fault else { return Ok(engine) };
        let problem = format!("the {engine} failed its start-up check: {fault}");
        if self.engine.0.is_some() {
            bail!(Failure(format!("{problem}; pass --engine burn")));
        }
        if ranks.is_none_or(Ranks::leads) {
            log::to_stderr(&format!(
                "Warning: {problem}. The burn engine, which is several times slower, is used instead."
            ));
        }
        Engine::choose(Some(EngineKind::Burn), Some(engine.device()), None)
    }
}
