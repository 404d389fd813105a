//! How much host memory training needs, and how much there is.

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use nwm_kernels::{Device, Engine, Layout, Precision};
use nwm_models::cdit::{BatchShape, Cdit};
use nwm_models::denoiser::training_graph;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Refuses a run that cannot fit. `snapshots` is how many copies of the weights it holds to save or evaluate them.
pub fn check(model: &Cdit, shape: BatchShape, engine: Engine, snapshots: usize) -> Result<()> {
    let graph = training_graph(model, shape);
    let layout = Layout::of(&graph);
    let copy = layout.padded_len() * size_of::<f32>();
    // Weights, gradients, two moments, the EMA, and the products' copy of the weights.
    let state = 5 * copy + if engine.precision() == Precision::Bf16 { copy / 2 } else { 0 };
    let on_host = usize::from(engine.device() == Device::Cpu);
    let parts = [on_host * state, on_host * engine.activation_bytes(&graph, &layout), snapshots * copy];
    let (needed, limit) = (parts.iter().sum::<usize>() as u64, limit());
    let [state, activations, snapshot] = parts.map(|bytes| HumanBytes(bytes as u64));
    ensure!(
        needed <= limit,
        "training needs {} of memory ({state} of weights and optimizer, {activations} of activations, {snapshot} to \
         save a checkpoint), and there is {}; choose a smaller model, image_size or batch_size",
        HumanBytes(needed),
        HumanBytes(limit),
    );
    Ok(())
}

/// The machine's, or its container's if that is less.
fn limit() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
}

/// The most that this process has had resident, where the system tells.
pub fn peak_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}
