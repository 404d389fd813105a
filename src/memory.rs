//! Planning memory before step 1: how large a pass may be, and whether its blocks must be recomputed.

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use nwm_kernels::{Engine, EngineKind};
use nwm_models::cdit::{BatchShape, Cdit};
use nwm_models::denoiser::training_graph;

use crate::config::{Config, TokenizerChoice};
use crate::host;

const MIB: usize = 1 << 20;
/// CUDA's context, the libraries' own buffers, the VAE and the evaluator.
const GPU_RESERVE: usize = 3072 * MIB;

pub struct MemoryPlan {
    /// Every pass is padded to this.
    pub shape: BatchShape,
    pub recompute: bool,
    /// For the log.
    pub summary: String,
}

/// Who needs the memory.
#[derive(Clone, Copy)]
pub struct Tenants {
    pub ranks: usize,
    /// The ranks on this machine.
    pub neighbours: usize,
    /// Whether they save checkpoints and evaluate, as a run does and a benchmark does not.
    pub is_run: bool,
}

struct Budget {
    place: &'static str,
    parts: Vec<(&'static str, usize)>,
    limit: usize,
}

impl Budget {
    fn total(&self) -> usize {
        self.parts.iter().map(|part| part.1).sum()
    }

    fn sum(&self) -> String {
        let show = |bytes: usize| HumanBytes(bytes as u64);
        let terms = Vec::from_iter(
            self.parts.iter().filter(|part| part.1 > 0).map(|&(name, bytes)| format!("{} {name}", show(bytes))),
        );
        format!("{} = {} of {} {}", terms.join(" + "), show(self.total()), show(self.limit), self.place)
    }
}

/// The largest pass that fits. More passes cost less than recomputing, so that comes last.
pub fn plan(config: &Config, model: &Cdit, engine: Engine, tenants: Tenants) -> Result<MemoryPlan> {
    let goals = config.datasets.values().filter(|it| it.train.is_some()).map(|it| it.goals_per_obs).max().unwrap_or(1);
    let share = config.global_batch_size(tenants.ranks).div_ceil(tenants.ranks);
    let mut sizes = Vec::from_iter((share.div_ceil(config.batch_size)..=share).map(|passes| share.div_ceil(passes)));
    sizes.dedup();
    let attempt = |observations: usize, recompute| -> Result<Result<MemoryPlan, String>> {
        let shape = BatchShape { observations, samples: observations * goals };
        let budgets = budgets(config, model, engine, tenants, (shape, recompute))?;
        if let Some(over) = budgets.iter().find(|budget| budget.total() > budget.limit) {
            return Ok(Err(over.sum()));
        }
        let (passes, sums) = (share.div_ceil(observations), Vec::from_iter(budgets.iter().map(Budget::sum)).join("; "));
        let manner = if recompute { ", recomputing blocks" } else { "" };
        Ok(Ok(MemoryPlan {
            shape,
            recompute,
            summary: format!("{passes} × {observations} observations a step and rank{manner}: {sums}"),
        }))
    };
    let can_recompute = engine.kind() == EngineKind::Fused;
    if let Err(sum) = attempt(1, can_recompute)? {
        bail!(
            "training does not fit in memory, even one observation at a time: {sum}; choose a smaller model or image_size, or get more memory"
        );
    }
    let recompute = attempt(1, false)?.is_err();
    for observations in sizes {
        if let Ok(plan) = attempt(observations, recompute)? {
            return Ok(plan);
        }
    }
    unreachable!("one observation fits")
}

fn budgets(
    config: &Config,
    model: &Cdit,
    engine: Engine,
    tenants: Tenants,
    (shape, recompute): (BatchShape, bool),
) -> Result<Vec<Budget>> {
    let Tenants { ranks, neighbours, is_run } = tenants;
    let (graph, layout) = (training_graph(model, shape, recompute), model.layout());
    let (copy, evaluates) = (4 * layout.padded_len(), usize::from(is_run && config.eval_every > 0));
    let mut training = vec![
        ("weights and optimizer", engine.state_bytes(&layout, ranks)),
        ("activations", engine.activation_bytes(&graph, &layout)?),
        ("EMA being evaluated", evaluates * (copy + copy / 2)),
    ];
    let helpers = 200 * MIB + usize::from(is_run && config.tokenizer != TokenizerChoice::Pixels) * 700 * MIB;
    // Rank 0 holds the weights, the EMA and both moments; each of the others one of them at a time.
    let checkpoint = ("checkpoint being saved", usize::from(is_run) * (3 + neighbours) * copy);
    let limit = config
        .memory_limit_gib
        .map_or_else(|| host::memory_limit(neighbours), |limit| (limit * (1024 * MIB) as f64) as usize);
    let mut host = Budget {
        place: "on the host",
        parts: vec![checkpoint, ("program, VAE and evaluator", neighbours * helpers)],
        limit,
    };
    let Some(limit) = engine.device_bytes() else {
        host.parts.splice(..0, training.into_iter().map(|(name, bytes)| (name, neighbours * bytes)));
        return Ok(vec![host]);
    };
    training.push(("reserve", GPU_RESERVE));
    Ok(vec![Budget { place: "on the GPU", parts: training, limit }, host])
}
