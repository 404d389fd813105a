//! Choosing an engine, a device and a precision that go together.

use std::fmt;

use anyhow::{Context, Result, ensure};
use nwm_graph::{Graph, Layout, Network, Weights};
use serde::{Deserialize, Serialize};

use crate::cpu::{self, CpuNetwork};
use crate::gpu::{GpuNetwork, Program, cuda};
use crate::plan::{Pass, Plan, Processor};
use crate::ranks::{Ranks, Replicated};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    Fused,
    Burn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
    /// For tests of the GPU's kernels.
    #[cfg(feature = "vulkan")]
    Vulkan,
}

/// Of the factors of products. Sums, norms, softmax and the optimizer are always float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    Bf16,
}

impl Precision {
    #[inline(always)]
    pub fn bytes(self) -> usize {
        match self {
            Precision::F32 => 4,
            Precision::Bf16 => 2,
        }
    }
}

impl Device {
    /// What this machine has of the device, or why it cannot be used.
    pub fn describe(self) -> Result<String> {
        match self {
            Device::Cpu => {
                let vectors = if cpu::has_bf16() { "AVX-512 BF16" } else { "float32 only" };
                Ok(format!("{} threads, {vectors}", rayon::current_num_threads()))
            }
            Device::Cuda => Ok(cuda::System::get()?.card.to_string()),
            #[cfg(feature = "vulkan")]
            Device::Vulkan => crate::gpu::vulkan::describe(),
        }
    }
}

/// A combination that this machine can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Engine {
    #[serde(rename = "engine")]
    kind: EngineKind,
    device: Device,
    precision: Precision,
}

impl Engine {
    /// Fills in what is left open with the fastest choice. A GPU that is there but unusable is an error.
    pub fn choose(kind: Option<EngineKind>, device: Option<Device>, precision: Option<Precision>) -> Result<Engine> {
        let device = device.unwrap_or_else(|| if cuda::gpu_present() { Device::Cuda } else { Device::Cpu });
        let card_is_old = || cuda::System::get().is_ok_and(|system| !system.card.has_bf16());
        let fused_suits = device == Device::Cpu || (precision != Some(Precision::F32) && !card_is_old());
        let kind = kind.unwrap_or(if fused_suits { EngineKind::Fused } else { EngineKind::Burn });
        let offered: &[Precision] = match (kind, device) {
            (EngineKind::Fused, Device::Cpu) if cpu::has_bf16() => &[Precision::Bf16, Precision::F32],
            (EngineKind::Burn, _) | (_, Device::Cpu) => &[Precision::F32],
            (EngineKind::Fused, _) => &[Precision::Bf16],
        };
        let engine = Engine { kind, device, precision: precision.unwrap_or(offered[0]) };
        ensure!(offered.contains(&engine.precision), "this machine has no {engine}; set precision to auto");
        engine.check_device().map(|()| engine)
    }

    fn check_device(self) -> Result<()> {
        match (self.device, self.kind) {
            (Device::Cpu, _) => Ok(()),
            (Device::Cuda, kind) => {
                let ready = cuda::System::get().and_then(|system| match kind {
                    EngineKind::Fused => system.check_fused(),
                    EngineKind::Burn => system.check_burn(),
                });
                ready.context("cannot use CUDA (pass --device cpu to do without it)")
            }
            #[cfg(feature = "vulkan")]
            (Device::Vulkan, kind) => {
                ensure!(kind == EngineKind::Fused, "only the fused engine runs on Vulkan");
                self.device.describe().map(drop)
            }
        }
    }

    /// Every combination that works on a device.
    pub fn available(device: Device) -> Vec<Engine> {
        let kinds = [EngineKind::Fused, EngineKind::Burn].into_iter();
        let pairs = kinds.flat_map(|kind| [Precision::Bf16, Precision::F32].map(|precision| (kind, precision)));
        pairs.filter_map(|(kind, precision)| Engine::choose(Some(kind), Some(device), Some(precision)).ok()).collect()
    }

    /// What the other engines are checked against.
    pub const PLAIN: Engine = Engine { kind: EngineKind::Burn, device: Device::Cpu, precision: Precision::F32 };

    /// The float32 engine of the same device, or else the CPU's.
    pub fn exact(self) -> Engine {
        let on = |device| Engine::choose(None, Some(device), Some(Precision::F32));
        if self.precision == Precision::F32 {
            self
        } else {
            on(self.device).or_else(|_| on(Device::Cpu)).unwrap_or(Engine::PLAIN)
        }
    }

    pub fn kind(self) -> EngineKind {
        self.kind
    }

    pub fn device(self) -> Device {
        self.device
    }

    pub fn precision(self) -> Precision {
        self.precision
    }

    pub fn load(self, weights: Weights) -> Result<Box<dyn Network>> {
        self.load_among(weights, None)
    }

    /// One network that `ranks` train together. Each must give the same weights.
    pub fn load_among(self, weights: Weights, ranks: Option<&Ranks>) -> Result<Box<dyn Network>> {
        let ranks = ranks.filter(|ranks| ranks.count() > 1);
        let plain = match (self.kind, self.device) {
            (EngineKind::Fused, Device::Cpu) => return Ok(Box::new(CpuNetwork::new(weights, self.precision, ranks)?)),
            (EngineKind::Fused, Device::Cuda) => return Ok(Box::new(GpuNetwork::<cuda::Cuda>::new(weights, ranks)?)),
            #[cfg(feature = "vulkan")]
            (_, Device::Vulkan) => return Ok(Box::new(GpuNetwork::<crate::gpu::vulkan::Vulkan>::new(weights, ranks)?)),
            (EngineKind::Burn, Device::Cpu) => nwm_burn::on_cpu(weights)?,
            (EngineKind::Burn, Device::Cuda) => {
                let cuda::System { card, toolkit } = cuda::System::get()?;
                toolkit.show_headers_to_burn()?;
                // TF32 came with the same generation as bf16.
                nwm_burn::on_cuda(weights, card.ordinal, card.has_bf16())?
            }
        };
        Ok(match ranks {
            Some(ranks) => Box::new(Replicated(plain, ranks.clone())),
            None => plain,
        })
    }

    /// Bytes of weights, gradients and optimizer state that one of `ranks` holds.
    pub fn state_bytes(self, layout: &Layout, ranks: usize) -> usize {
        let (copy, rounded) = (4 * layout.padded_len(), usize::from(self.precision == Precision::Bf16));
        match self.kind {
            EngineKind::Fused => 2 * copy + rounded * copy / 2 + 3 * copy / ranks,
            // With a second set of gradients while they are added up.
            EngineKind::Burn => 6 * copy,
        }
    }

    /// Bytes of activations that a training pass holds: exact for the fused engine, and a guess for the other.
    pub fn activation_bytes(self, graph: &Graph, layout: &Layout) -> Result<usize> {
        let pass = Pass::Training { accumulate: false };
        let arena_bytes = |processor| Plan::new(graph, layout, self.precision, pass, processor).arena_bytes;
        Ok(match (self.kind, self.device) {
            (EngineKind::Fused, Device::Cpu) => arena_bytes(Processor::Cpu),
            (EngineKind::Fused, device) => Program::new(graph, layout, pass, None, device == Device::Cuda)?.arena_bytes,
            (EngineKind::Burn, _) => 4 * arena_bytes(Processor::Gpu),
        })
    }

    /// The memory of its GPU, if that is apart from the host's.
    pub fn device_bytes(self) -> Option<usize> {
        (self.device == Device::Cuda).then(cuda::System::get)?.ok().map(|system| system.card.memory_bytes)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Engine { kind, device, precision } = self;
        f.pad(&format!("{kind:?} engine on {device:?} in {precision:?}").to_lowercase())
    }
}
