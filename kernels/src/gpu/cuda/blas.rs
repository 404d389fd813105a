//! Products through cuBLASLt, summed in float32.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;

use anyhow::Result;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::*;

use super::driver::{DeviceMemory, Stream};
use super::symbols::{CublasLt, failure};
use crate::Precision;
use crate::gpu::gemm::{Gemm, MatrixLayout};

/// What NVIDIA recommends for Hopper; earlier GPUs use less.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Calls a function of the library, and names it in an error.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: the handles came from this library, pointers to the host outlive the call, and pointers to the
        // device span what the descriptors say.
        match unsafe { ($library.$function)($($argument),*) } {
            cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
            status => Err(failure(format!("{} gave {status:?}", stringify!($function)))),
        }
    };
}

/// Sets an attribute to a value of exactly the type that the documentation gives for it.
macro_rules! set {
    ($library:expr, $function:ident, $object:expr, $attribute:expr, $type:ty = $value:expr) => {{
        let value: $type = $value;
        call!($library, $function($object, $attribute, (&raw const value).cast(), size_of::<$type>()))
    }};
}

/// One shape's descriptors, which are kept for good, and the algorithm chosen for it.
struct Prepared {
    operation: cublasLtMatmulDesc_t,
    layouts: [cublasLtMatrixLayout_t; 3],
    algorithm: Option<cublasLtMatmulAlgo_t>,
}

pub struct Blas {
    library: &'static CublasLt,
    handle: cublasLtHandle_t,
    workspace: DeviceMemory,
    prepared: HashMap<Gemm, Prepared>,
}

// SAFETY: cuBLASLt's handles belong to no thread, and these are used by one at a time.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(library: &'static CublasLt, stream: &Stream) -> Result<Self> {
        let mut handle = ptr::null_mut();
        call!(library, cublasLtCreate(&mut handle))?;
        Ok(Self { library, handle, workspace: stream.allocate(WORKSPACE_BYTES)?, prepared: HashMap::new() })
    }

    /// False if the library has no algorithm for the product.
    pub fn multiply(&mut self, gemm: Gemm, addresses: [u64; 3], bias: Option<u64>, stream: &Stream) -> Result<bool> {
        if !self.prepared.contains_key(&gemm) {
            let (operation, layouts) = (self.operation(&gemm, bias)?, self.layouts(&gemm)?);
            self.prepared
                .insert(gemm, Prepared { operation, layouts, algorithm: self.choose(&gemm, operation, layouts)? });
        }
        let Prepared { operation, layouts: [a_layout, b_layout, d_layout], ref algorithm } = self.prepared[&gemm];
        let Some(algorithm) = algorithm else { return Ok(false) };
        self.set_bias(operation, bias)?;
        let ([a, b, d], workspace) =
            (addresses.map(|address| address as *mut c_void), self.workspace.at(0) as *mut c_void);
        let scales = [1.0, f32::from(gemm.add)];
        let [alpha, beta] = scales.each_ref().map(|scale| ptr::from_ref(scale).cast());
        let (handle, stream) = (self.handle, stream.handle().cast());
        call!(
            self.library,
            cublasLtMatmul(
                handle,
                operation,
                alpha,
                a,
                a_layout,
                b,
                b_layout,
                beta,
                d,
                d_layout,
                d,
                d_layout,
                algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream
            )
        )
        .map(|()| true)
    }

    fn set_bias(&self, operation: cublasLtMatmulDesc_t, bias: Option<u64>) -> Result<()> {
        let Some(bias) = bias else { return Ok(()) };
        set!(self.library, cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, u64 = bias)
    }

    fn operation(&self, gemm: &Gemm, bias: Option<u64>) -> Result<cublasLtMatmulDesc_t> {
        let (mut operation, sums) = (ptr::null_mut(), cublasComputeType_t::CUBLAS_COMPUTE_32F);
        call!(self.library, cublasLtMatmulDescCreate(&mut operation, sums, cudaDataType_t::CUDA_R_32F))?;
        let epilogue = match bias {
            Some(_) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            None => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
        };
        // CUBLAS_OP_N is 0, and CUBLAS_OP_T is 1.
        for (attribute, value) in [
            (CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_a.into()),
            (CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_b.into()),
            (CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32),
        ] {
            set!(self.library, cublasLtMatmulDescSetAttribute, operation, attribute, u32 = value)?;
        }
        self.set_bias(operation, bias).map(|()| operation)
    }

    fn layouts(&self, gemm: &Gemm) -> Result<[cublasLtMatrixLayout_t; 3]> {
        let [a, b, d] =
            [gemm.a, gemm.b, gemm.d].map(|MatrixLayout { precision, rows, cols, leading, batch_stride, .. }| {
                let element = match precision {
                    Precision::F32 => cudaDataType_t::CUDA_R_32F,
                    Precision::Bf16 => cudaDataType_t::CUDA_R_16BF,
                };
                let (library, mut layout) = (self.library, ptr::null_mut());
                call!(
                    library,
                    cublasLtMatrixLayoutCreate(&mut layout, element, rows as u64, cols as u64, leading as i64)
                )?;
                if gemm.batch > 1 {
                    let (count, stride) =
                        (CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
                    set!(library, cublasLtMatrixLayoutSetAttribute, layout, count, i32 = gemm.batch.try_into()?)?;
                    set!(library, cublasLtMatrixLayoutSetAttribute, layout, stride, i64 = batch_stride as i64)?;
                }
                anyhow::Ok(layout)
            });
        Ok([a?, b?, d?])
    }

    /// The library's first choice. Timing several would make two runs differ.
    fn choose(
        &self,
        gemm: &Gemm,
        operation: cublasLtMatmulDesc_t,
        [a, b, d]: [cublasLtMatrixLayout_t; 3],
    ) -> Result<Option<cublasLtMatmulAlgo_t>> {
        let (library, mut wishes) = (self.library, ptr::null_mut());
        call!(library, cublasLtMatmulPreferenceCreate(&mut wishes))?;
        let workspace = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        set!(library, cublasLtMatmulPreferenceSetAttribute, wishes, workspace, u64 = WORKSPACE_BYTES as u64)?;
        // A sum that is split must be joined in float32, not in the output's bf16. Split sums have been reported to
        // lose their last terms where the length is not whole blocks of 64, so those are not split at all.
        let joining = match gemm.depth() % 64 {
            0 => cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            _ => cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_NONE,
        };
        for (attribute, value) in [
            (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, joining as usize),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.a.alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.b.alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm.d.alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm.d.alignment),
        ] {
            set!(library, cublasLtMatmulPreferenceSetAttribute, wishes, attribute, u32 = value as u32)?;
        }
        // SAFETY: the result is plain numbers, and its status of zero means success.
        let (mut best, mut found) = (unsafe { std::mem::zeroed::<cublasLtMatmulHeuristicResult_t>() }, 0);
        // SAFETY: the handles came from this library, and there is room for the one result that is asked for.
        let asked = unsafe {
            (library.cublasLtMatmulAlgoGetHeuristic)(
                self.handle,
                operation,
                a,
                b,
                d,
                d,
                wishes,
                1,
                &mut best,
                &mut found,
            )
        };
        call!(library, cublasLtMatmulPreferenceDestroy(wishes))?;
        match asked {
            cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok((found > 0).then_some(best.algo)),
            cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED => Ok(None),
            status => Err(failure(format!("cublasLtMatmulAlgoGetHeuristic gave {status:?} for {gemm:?}"))),
        }
    }
}
