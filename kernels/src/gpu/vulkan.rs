//! Runs the GPU's programs on Vulkan, which Mesa provides in software. This is how they are tested without a GPU.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use cubecl::bytes::Bytes;
use cubecl::future::block_on;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl_wgpu::{WgpuDevice, WgpuRuntime};

use super::backend::{Backend, Shared};
use super::gemm::Product;
use super::kernel::{Chip, Formula, Kernel, Op};
use super::program::{BINDING_ALIGNMENT, Launch, Operand, Space};
use crate::ranks::{Collective, Ranks};

pub struct Vulkan {
    client: ComputeClient<WgpuRuntime>,
    chip: Chip,
}

static DEVICE: LazyLock<Result<Shared<Vulkan>, String>> =
    LazyLock::new(|| Vulkan::open().map(Shared::new).map_err(|error| error.to_string()));

pub fn describe() -> Result<String> {
    Ok(format!("planes of {}", Vulkan::shared()?.lock()?.backend.chip.plane))
}

impl Vulkan {
    fn open() -> Result<Self> {
        let client = std::panic::catch_unwind(|| WgpuRuntime::client(&WgpuDevice::DefaultDevice));
        let client =
            client.map_err(|_| anyhow!("there is no Vulkan device; install mesa-vulkan-drivers and libvulkan1"))?;
        let hardware = &client.properties().hardware;
        ensure!(hardware.plane_size_min == hardware.plane_size_max, "the Vulkan device has no fixed plane size");
        Ok(Self { chip: Chip { plane: hardware.plane_size_max as usize, capability: None }, client })
    }

    fn dispatch<'m>(&mut self, kernel: &Kernel, bindings: impl Iterator<Item = (&'m Handle, usize)>) {
        let mut launcher = KernelLauncher::<WgpuRuntime>::new(KernelSettings::default());
        for (handle, start) in bindings {
            // SAFETY: the length is never read, and the kernels keep within their compiled-in shapes.
            let array = unsafe { ArrayArg::from_raw_parts(handle.clone().offset_start(start as u64), 1) };
            launcher.register_array(array, u32::as_type_native_unchecked());
        }
        let cubes = CubeCount::new_1d(kernel.cubes(self.chip) as u32);
        // SAFETY: as above. CUDA runs them without added bounds checks, so they are tested that way.
        unsafe { launcher.launch_unchecked(cubes, ForChip(kernel.clone(), self.chip), &self.client) };
    }
}

struct ForChip(Kernel, Chip);

impl KernelMetadata for ForChip {
    fn id(&self) -> KernelId {
        KernelId::new::<Self>().info(self.0.clone()).cube_dim(CubeDim::new_1d(self.0.threads(self.1) as u32))
    }

    fn address_type(&self) -> StorageType {
        AddressType::U32.unsigned_type()
    }
}

impl CubeKernel for ForChip {
    fn define(&self) -> KernelDefinition {
        self.0.define(self.1)
    }
}

impl Backend for Vulkan {
    type Memory = Handle;
    type Recording = ();
    const TENSOR_CORES: bool = false;

    fn shared() -> Result<&'static Shared<Self>> {
        DEVICE.as_ref().map_err(|error| anyhow!("{error}"))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Handle> {
        Ok(self.client.create(Bytes::from_bytes_vec(vec![0; bytes])))
    }

    /// Full of NaN, in both precisions, so that reading what nothing wrote spoils the result.
    fn allocate_scratch(&mut self, bytes: usize) -> Result<Handle> {
        Ok(self.client.create(Bytes::from_bytes_vec(vec![0xff; bytes])))
    }

    fn upload(&mut self, to: &Handle, start: usize, values: &[f32]) -> Result<()> {
        let mut bytes = bytemuck::cast_slice(values).to_vec();
        bytes.resize(bytes.len().next_multiple_of(BINDING_ALIGNMENT), 0);
        let staged = self.client.create(Bytes::from_bytes_vec(bytes));
        let [from, into] = [0, start].map(|start| Operand::dense(Space::Arena, start, [1, values.len()]));
        let Launch { kernel, addresses } =
            Launch::new(Op::Map { formula: Formula::Copy, add: false }, &[from, from, from, into]);
        self.dispatch(
            &kernel,
            [&staged, &staged, &staged, to].into_iter().zip(addresses.iter().map(|address| address.1)),
        );
        Ok(())
    }

    fn download(&mut self, from: &Handle, start: usize, values: &mut [f32]) -> Result<()> {
        let beyond = from.size() - (start + size_of_val(values)) as u64;
        let bytes = self.client.read_one(from.clone().offset_start(start as u64).offset_end(beyond))?;
        bytemuck::cast_slice_mut(values).copy_from_slice(&bytes);
        Ok(())
    }

    /// CubeCL compiles each at its first launch.
    fn compile(&mut self, _: Vec<&Kernel>) -> Result<()> {
        Ok(())
    }

    fn launch<'m>(&mut self, launch: &Launch, memory: impl Fn(Space) -> &'m Handle) -> Result<()> {
        self.dispatch(&launch.kernel, launch.addresses.iter().map(|&(space, start)| (memory(space), start)));
        Ok(())
    }

    fn multiply<'m>(&mut self, product: &Product, memory: impl Fn(Space) -> &'m Handle) -> Result<()> {
        self.launch(&product.plain(), memory)
    }

    fn record(&mut self, _: impl FnOnce(&mut Self) -> Result<()>) -> Result<Option<()>> {
        Ok(None)
    }

    fn replay(&mut self, _: &()) -> Result<()> {
        unreachable!("Vulkan records nothing")
    }

    fn collective(&mut self, _: &Ranks) -> Result<Box<dyn Collective>> {
        anyhow::bail!("Vulkan runs one rank only")
    }

    fn address(_: &Handle, _: usize) -> usize {
        unreachable!("Vulkan has no collective")
    }

    fn wait(&mut self) -> Result<()> {
        Ok(block_on(self.client.sync())?)
    }
}
