//! The CUDA backend: one stream, kernels compiled by NVRTC, and products by cuBLASLt.

mod blas;
mod compiler;
mod driver;
mod nccl;
mod symbols;
mod toolkit;

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use rayon::prelude::*;

use super::backend::{Backend, Shared};
use super::gemm::Product;
use super::kernel::{Chip, Kernel};
use super::program::{Launch, Operand, Space};
use crate::ranks::{Collective, Ranks};
use blas::Blas;
pub use compiler::{Compiled, launch_arguments};
pub use driver::{Card, choose_card, gpu_present};
use driver::{DeviceMemory, Function, Recording, Stream};
use nccl::OverNccl;
pub use toolkit::{NEWEST, Toolkit, Version};

fn chip(capability: u32) -> Chip {
    Chip { plane: 32, capability: Some(capability) }
}

/// This process's GPU, and libraries that suit its driver.
pub struct System {
    pub card: Card,
    pub toolkit: Toolkit,
}

impl System {
    pub fn get() -> Result<&'static System> {
        static FOUND: LazyLock<Result<System, String>> = LazyLock::new(|| {
            let find = || Card::chosen().and_then(|card| Ok(System { toolkit: Toolkit::find(card.cuda)?, card }));
            find().map_err(|error| format!("{error:#}"))
        });
        FOUND.as_ref().map_err(|error| anyhow!("{error}"))
    }

    /// Burn hands the driver PTX, which it can load only from an NVRTC no newer than itself.
    pub fn check_burn(&self) -> Result<()> {
        let (compiler, driver) = (Toolkit::version_for_burn(), self.card.cuda);
        ensure!(
            compiler <= driver,
            "the burn engine needs an NVRTC no newer than the driver's CUDA {driver}, and finds {compiler}; run `{}`",
            driver.install(["nvrtc"])
        );
        self.toolkit.header_folders().map(drop)
    }

    pub fn check_fused(&self) -> Result<()> {
        let Card { name, capability, .. } = &self.card;
        ensure!(self.card.has_bf16(), "the fused engine needs sm_80 or later, and {name} is sm_{capability}");
        self.toolkit.blas().map(drop)
    }
}

pub(crate) struct Cuda {
    system: &'static System,
    stream: Stream,
    blas: Blas,
    functions: HashMap<Kernel, Function>,
}

impl Cuda {
    fn open() -> Result<Self> {
        let system = System::get()?;
        let stream = Stream::open(&system.card)?;
        Ok(Self { system, blas: Blas::new(system.toolkit.blas()?.1, &stream)?, stream, functions: HashMap::new() })
    }
}

impl Backend for Cuda {
    type Memory = DeviceMemory;
    type Recording = Recording;
    const TENSOR_CORES: bool = true;

    fn shared() -> Result<&'static Shared<Self>> {
        static DEVICE: LazyLock<Result<Shared<Cuda>, String>> =
            LazyLock::new(|| Cuda::open().map(Shared::new).map_err(|error| format!("{error:#}")));
        DEVICE.as_ref().map_err(|error| symbols::failure(error.clone()))
    }

    fn enter(&mut self) -> Result<()> {
        self.stream.enter()
    }

    fn allocate(&mut self, bytes: usize) -> Result<DeviceMemory> {
        self.stream.allocate(bytes)
    }

    fn upload(&mut self, to: &DeviceMemory, start: usize, values: &[f32]) -> Result<()> {
        self.stream.upload(to, start, bytemuck::cast_slice(values))
    }

    fn download(&mut self, from: &DeviceMemory, start: usize, values: &mut [f32]) -> Result<()> {
        self.stream.download(from, start, bytemuck::cast_slice_mut(values))
    }

    fn compile(&mut self, kernels: Vec<&Kernel>) -> Result<()> {
        let System { card, toolkit } = self.system;
        let new: HashSet<_> = kernels.into_iter().filter(|kernel| !self.functions.contains_key(kernel)).collect();
        let compiled = new.into_par_iter().map(|kernel| Ok((kernel, toolkit.compile(kernel, card.capability)?)));
        for (kernel, Compiled { cubin, shared_bytes, .. }) in compiled.collect::<Result<Vec<_>>>()? {
            self.functions.insert(kernel.clone(), self.stream.load(&cubin, &kernel.entry_point(), shared_bytes)?);
        }
        Ok(())
    }

    fn launch<'m>(
        &mut self,
        Launch { kernel, addresses }: &Launch,
        memory: impl Fn(Space) -> &'m DeviceMemory,
    ) -> Result<()> {
        let arguments = launch_arguments(addresses.iter().map(|&(space, start)| memory(space).at(start)));
        let chip = chip(self.system.card.capability);
        self.stream.launch(&self.functions[kernel], [kernel.cubes(chip), kernel.threads(chip)], arguments)
    }

    fn multiply<'m>(&mut self, product: &Product, memory: impl Fn(Space) -> &'m DeviceMemory) -> Result<()> {
        let address = |operand: Operand| memory(operand.space).at(operand.start);
        if self.blas.multiply(
            product.gemm(),
            product.matrices().map(address),
            product.bias.map(address),
            &self.stream,
        )? {
            return Ok(());
        }
        let plain = product.plain();
        self.compile(vec![&plain.kernel])?;
        self.launch(&plain, memory)
    }

    fn record(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<Option<Recording>> {
        // Whoever sets this wants an error to name its kernel.
        if std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1") {
            return Ok(None);
        }
        self.stream.start_recording()?;
        let (outcome, recording) = (work(self), self.stream.finish_recording());
        outcome.and(recording).map(Some)
    }

    fn replay(&mut self, recording: &Recording) -> Result<()> {
        self.stream.replay(recording)
    }

    fn collective(&mut self, ranks: &Ranks) -> Result<Box<dyn Collective>> {
        Ok(Box::new(OverNccl::new(self.system.toolkit.nccl()?.1, self.stream.side_stream()?, ranks)?))
    }

    fn address(memory: &DeviceMemory, start: usize) -> usize {
        memory.at(start) as usize
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.wait()
    }
}
