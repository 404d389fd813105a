//! From a `#[cube]` kernel to CUDA source, and through NVRTC to machine code.

use std::ffi::{CString, c_char};
use std::ptr;

use anyhow::Result;
use cubecl::Compiler;
use cubecl::prelude::{AddressType, ExecutionMode};
use cubecl_cpp::cuda::CudaDialect;
use cubecl_cpp::cuda::mma::CudaWmmaCompiler;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::symbols::failure;
use super::{Toolkit, chip};
use crate::gpu::kernel::{Chip, Kernel, assemble};

pub struct Compiled {
    pub ptx: String,
    /// Machine code loads on any driver of the same major version; PTX would need one as new as NVRTC.
    pub cubin: Vec<u8>,
    pub shared_bytes: u32,
    /// The assembler's, which says if registers spill or tensor cores are kept waiting.
    pub report: String,
}

/// A kernel's parameters: its matrices, and then CubeCL's table of their lengths, which ours never read.
pub fn launch_arguments(matrices: impl Iterator<Item = u64>) -> Vec<u64> {
    matrices.chain([0]).collect()
}

/// With the bytes of shared memory that it needs.
fn source(kernel: &Kernel, chip: Chip) -> Result<(CString, u32)> {
    let mut compiler = CppCompiler::<CudaDialect<CudaWmmaCompiler>>::default();
    let supports_features = CppSupportedFeatures { fast_math: true, ..Default::default() };
    let options = CompilationOptions { warp_size: chip.plane as u32, supports_features };
    let index = AddressType::U32.unsigned_type();
    let compiled = compiler.compile(kernel.define(chip), &options, ExecutionMode::Unchecked, index)?;
    let mut source = assemble(&compiled.to_string());
    if let Some(cubes) = kernel.residents(chip) {
        let bounds = format!("__launch_bounds__({}", kernel.threads(chip));
        source = source.replace(&bounds, &format!("{bounds}, {cubes}"));
    }
    Ok((CString::new(source)?, compiled.shared_memory_size().try_into()?))
}

type Size = unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult;
type Contents = unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult;

impl Toolkit {
    /// `capability` is 90 for sm_90.
    pub fn compile(&self, kernel: &Kernel, capability: u32) -> Result<Compiled> {
        let (nvrtc, (source, shared_bytes), mut program) =
            (&self.nvrtc, source(kernel, chip(capability))?, ptr::null_mut());
        let own_instructions = if chip(capability).is_hopper() { "a" } else { "" };
        let architecture = CString::new(format!("--gpu-architecture=sm_{capability}{own_instructions}"))?;
        let options = [architecture.as_ptr(), c"--ptxas-options=--verbose".as_ptr()];
        // The source includes this header, but uses only what NVRTC has built in, so an empty one stands in.
        let (header, header_name) = (c"".as_ptr(), c"cuda_runtime.h".as_ptr());
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and the program is
        // destroyed last.
        let (status, log, ptx, cubin) = unsafe {
            let created =
                (nvrtc.nvrtcCreateProgram)(&mut program, source.as_ptr(), ptr::null(), 1, &header, &header_name);
            let status =
                created.result().and_then(|()| (nvrtc.nvrtcCompileProgram)(program, 2, options.as_ptr()).result());
            let fetch = |size: Size, contents: Contents| {
                let mut len = 0;
                size(program, &mut len).result()?;
                let mut bytes = vec![0u8; len];
                contents(program, bytes.as_mut_ptr().cast()).result().map(|()| bytes)
            };
            let log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog);
            let ptx = status.and_then(|()| fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX));
            let cubin = status.and_then(|()| fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN));
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            (status, log, ptx, cubin)
        };
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned();
        let log = text(log.unwrap_or_default());
        status
            .and_then(|()| Ok(Compiled { ptx: text(ptx?), cubin: cubin?, shared_bytes, report: log.clone() }))
            .map_err(|error| {
                let (name, path) = (kernel.entry_point(), self.nvrtc_path.display());
                failure(format!("{path} cannot compile {name} for sm_{capability}: {:?}\n{log}", error.0))
            })
    }
}
