//! Exchanges between GPUs through NCCL, on a stream of their own so that they overlap the backward pass.

use std::ffi::{CStr, c_void};
use std::time::Duration;
use std::{ptr, thread};

use anyhow::Result;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};

use super::driver::SideStream;
use super::symbols::{Nccl, failure};
use crate::ranks::{Collective, Exchange, Ranks};

/// Lasts as long as the process. When a rank fails, the links between the ranks end the others.
pub struct OverNccl {
    library: &'static Nccl,
    communicator: ncclComm_t,
    stream: SideStream,
    rank: usize,
    ranks: usize,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for OverNccl {}

fn named(library: &Nccl, function: &str, status: ncclResult_t) -> Result<()> {
    if status == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL ignores the argument, and returns a string of its own.
    let detail = unsafe { CStr::from_ptr((library.ncclGetLastError)(ptr::null_mut())) }.to_string_lossy();
    Err(failure(format!("{function} gave {status:?}: {detail} (NCCL_DEBUG=INFO says more)")))
}

impl OverNccl {
    /// The GPU's context must be current. Returns once every rank has called it.
    pub fn new(library: &'static Nccl, stream: SideStream, ranks: &Ranks) -> Result<Self> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        let shared = ranks.by_leader(|| {
            // SAFETY: the pointer is valid.
            named(library, "ncclGetUniqueId", unsafe { (library.ncclGetUniqueId)(&mut id) })
                .map(|()| id.internal.to_vec())
        })?;
        id.internal.copy_from_slice(&shared);
        let (mut communicator, rank, count) = (ptr::null_mut(), ranks.rank(), ranks.count());
        // SAFETY: the pointer is valid, and every rank has the same id and count.
        let status = unsafe { (library.ncclCommInitRank)(&mut communicator, count as i32, id, rank as i32) };
        named(library, "ncclCommInitRank", status)?;
        watch(library, communicator as usize, ranks.clone());
        Ok(Self { library, communicator, stream, rank, ranks: count })
    }
}

/// A network that fails under an exchange leaves it waiting for ever, and NCCL tells only those who ask.
fn watch(library: &'static Nccl, communicator: usize, ranks: Ranks) {
    thread::spawn(move || {
        let mut state = ncclResult_t::ncclSuccess;
        while matches!(state, ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress) {
            thread::sleep(Duration::from_millis(500));
            // SAFETY: the communicator is never destroyed, and this call may run beside any other.
            unsafe { (library.ncclCommGetAsyncError)(communicator as ncclComm_t, &mut state) };
        }
        let error = named(library, "an exchange", state).expect_err("the state is an error");
        ranks.fail(format!("rank {}: {error:#}", ranks.rank()), 1)
    });
}

impl Collective for OverNccl {
    unsafe fn start(&mut self, exchange: Exchange, address: usize, len: usize) -> Result<()> {
        self.stream.follow()?;
        let Self { library, communicator, .. } = *self;
        let (count, float, stream) = (len / self.ranks, ncclDataType_t::ncclFloat32, self.stream.handle().cast());
        // With these two addresses, NCCL works in place.
        let (whole, own) = (address as *mut c_void, (address + 4 * self.rank * count) as *mut c_void);
        // SAFETY: the caller vouches for the span.
        unsafe {
            match exchange {
                Exchange::ReduceScatter => {
                    let status = (library.ncclReduceScatter)(
                        whole,
                        own,
                        count,
                        float,
                        ncclRedOp_t::ncclSum,
                        communicator,
                        stream,
                    );
                    named(library, "ncclReduceScatter", status)
                }
                Exchange::AllGather => named(
                    library,
                    "ncclAllGather",
                    (library.ncclAllGather)(own, whole, count, float, communicator, stream),
                ),
            }
        }
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.rejoin()
    }
}
