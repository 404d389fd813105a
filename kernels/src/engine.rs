//! Choosing an engine, a device and a precision that go together.

use std::fmt;

use anyhow::{Context, Result, bail};
use nwm_graph::{Graph, Layout, Network, Weights};
use serde::{Deserialize, Serialize};

use crate::plan::{Pass, Plan};
use crate::{cpu, cuda};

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
            Device::Cuda => cuda::probe(),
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
    /// Fills in what is left open with the fastest choice.
    pub fn choose(kind: Option<EngineKind>, device: Option<Device>, precision: Option<Precision>) -> Result<Engine> {
        let device = device.unwrap_or(if cuda::gpu_present() { Device::Cuda } else { Device::Cpu });
        device.describe().context("cannot use CUDA (pass --device cpu to do without it)")?;
        let kind = match (kind, device) {
            (Some(EngineKind::Fused), Device::Cuda) => bail!("the fused engine runs on the CPU; use --engine burn"),
            (None, Device::Cuda) => EngineKind::Burn,
            (kind, _) => kind.unwrap_or(EngineKind::Fused),
        };
        let has_bf16 = kind == EngineKind::Fused && cpu::has_bf16();
        let precision = precision.unwrap_or(if has_bf16 { Precision::Bf16 } else { Precision::F32 });
        if precision == Precision::Bf16 && !has_bf16 {
            bail!("precision bf16 needs the fused engine and a processor with AVX-512 BF16; set precision to auto");
        }
        Ok(Engine { kind, device, precision })
    }

    /// Every combination that works here.
    pub fn available() -> Vec<Engine> {
        let mut engines = Vec::new();
        for device in [Device::Cpu, Device::Cuda] {
            for kind in [EngineKind::Fused, EngineKind::Burn] {
                let choose = |precision| Engine::choose(Some(kind), Some(device), Some(precision)).ok();
                engines.extend([Precision::Bf16, Precision::F32].into_iter().filter_map(choose));
            }
        }
        engines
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
        match (self.kind, self.device) {
            (EngineKind::Fused, _) => Ok(Box::new(cpu::CpuNetwork::new(weights, self.precision)?)),
            (EngineKind::Burn, Device::Cpu) => nwm_burn::on_cpu(weights),
            (EngineKind::Burn, Device::Cuda) => nwm_burn::on_cuda(weights, 0),
        }
    }

    /// Bytes of activations that a training pass of the fused engine holds. The burn engine holds more.
    pub fn activation_bytes(self, graph: &Graph, layout: &Layout) -> usize {
        Plan::new(graph, layout, self.precision, Pass::Training { accumulate: false }).arena_bytes
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Engine { kind, device, precision } = self;
        f.pad(&format!("{kind:?} engine on {device:?} in {precision:?}").to_lowercase())
    }
}
