//! From the flags to an engine that is known to work.

use anyhow::{Result, bail};
use nwm_kernels::{Device, Engine, EngineKind};

use crate::cli::Hardware;
use crate::config::PrecisionChoice;
use crate::{Failure, log, parity, self_check};

impl Hardware {
    pub fn engine(&self, precision: PrecisionChoice) -> Result<Engine> {
        let engine = Engine::choose(self.engine.0, self.device.0, precision.0)?;
        if engine.kind() == EngineKind::Burn || engine.device() == Device::Cpu {
            return Ok(engine);
        }
        // GPUs, drivers and libraries vary more than any test can cover, so the fused engine proves itself each time.
        let fault = match self_check::training(engine) {
            Ok(errors) => parity::fault(&errors, engine.precision()),
            Err(error) => Some(format!("{error:#}")),
        };
        let Some(fault) = fault else { return Ok(engine) };
        let problem = format!("the {engine} failed its start-up check: {fault}");
        if self.engine.0.is_some() {
            bail!(Failure(format!("{problem}; pass --engine burn")));
        }
        log::to_stderr(&format!(
            "Warning: {problem}. The burn engine, which is several times slower, is used instead."
        ));
        Engine::choose(Some(EngineKind::Burn), Some(engine.device()), None)
    }
}
