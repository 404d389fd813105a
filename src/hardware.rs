//! From the flags to an engine that is known to work.

use anyhow::{Result, bail};
use nwm_kernels::ranks::Ranks;
use nwm_kernels::{Engine, EngineKind};

use crate::cli::Hardware;
use crate::config::PrecisionChoice;
use crate::{Failure, log, self_check};

impl Hardware {
    /// Where there are `ranks`, all of them use the engine that works on every one.
    pub(crate) fn engine(&self, precision: PrecisionChoice, ranks: Option<&Ranks>) -> Result<Engine> {
        let engine = Engine::choose(self.engine.0, self.device.0, precision.0)?;
        let mut fault =
            self_check::is_due(engine).then(|| self_check::fault(self_check::training(engine), engine)).flatten();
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
