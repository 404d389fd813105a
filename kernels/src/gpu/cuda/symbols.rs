//! The functions of NVRTC, cuBLASLt and NCCL that we call.
//!
//! cudarc would load whichever version the system offers first, and panic at a missing symbol. These tables are
//! filled from the file that we chose, all at once, and the compiler checks each signature against cudarc's.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result};
use cudarc::cublaslt::sys::*;
use cudarc::nccl::sys::{
    self as nccl, ncclAllGather, ncclCommGetAsyncError, ncclCommInitRank, ncclGetLastError, ncclGetUniqueId,
    ncclReduceScatter,
};
use cudarc::nvrtc::sys::*;
use libloading::Library;
use nwm_graph::EngineFailure;

pub fn failure(message: String) -> anyhow::Error {
    EngineFailure(message).into()
}

/// The library stays loaded for good.
pub fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of us.
    let library = unsafe { Library::new(path) }.with_context(|| format!("cannot load {}", path.display()))?;
    Ok(Box::leak(Box::new(library)))
}

macro_rules! returned {
    ($first:ty $(, $other:ty)?) => {
        $first
    };
}

macro_rules! symbols {
    ($table:ident -> $usual:ty { $($name:ident($($argument:ty),*) $(-> $own:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> returned!($($own,)? $usual),)*
        }

        impl $table {
            pub fn load(path: &Path) -> Result<Self> {
                let library = open(path)?;
                $(const _: unsafe fn($($argument),*) -> returned!($($own,)? $usual) = $name;)*
                let lacks = |name| format!("{} lacks {name}", path.display());
                // SAFETY: the signatures are those of NVIDIA's headers, from which cudarc's are generated.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }.with_context(|| lacks(stringify!($name)))?,)* })
            }
        }
    };
}

symbols!(Nvrtc -> nvrtcResult {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetPTXSize(nvrtcProgram, *mut usize);
    nvrtcGetPTX(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
});

symbols!(CublasLt -> cublasStatus_t {
    cublasLtCreate(*mut cublasLtHandle_t);
    cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType_t);
    cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void, usize);
    cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType_t, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, *const c_void, usize);
    cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t);
    cublasLtMatmulPreferenceSetAttribute(
        cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
    );
    cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t);
    cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
        cublasLtMatmulPreference_t, c_int, *mut cublasLtMatmulHeuristicResult_t, *mut c_int
    );
    cublasLtMatmul(
        cublasLtHandle_t, cublasLtMatmulDesc_t,
        *const c_void, *const c_void, cublasLtMatrixLayout_t, *const c_void, cublasLtMatrixLayout_t,
        *const c_void, *const c_void, cublasLtMatrixLayout_t, *mut c_void, cublasLtMatrixLayout_t,
        *const cublasLtMatmulAlgo_t, *mut c_void, usize, cudaStream_t
    );
});

symbols!(Nccl -> nccl::ncclResult_t {
    ncclGetUniqueId(*mut nccl::ncclUniqueId);
    ncclCommInitRank(*mut nccl::ncclComm_t, c_int, nccl::ncclUniqueId, c_int);
    ncclReduceScatter(
        *const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclRedOp_t, nccl::ncclComm_t, nccl::cudaStream_t
    );
    ncclAllGather(*const c_void, *mut c_void, usize, nccl::ncclDataType_t, nccl::ncclComm_t, nccl::cudaStream_t);
    ncclCommGetAsyncError(nccl::ncclComm_t, *mut nccl::ncclResult_t);
    ncclGetLastError(nccl::ncclComm_t) -> *const c_char;
});
