//! The CUDA driver: the card, its memory and one stream. Only functions that CUDA 12.0 has are called.

use std::ffi::{CString, c_void};
use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::result::{self, DriverError, device, event, graph, module, stream};
use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::Version;
use super::symbols::failure;

/// Uploads pass through this many pinned buffers in turn. The host waits only if it gets that far ahead.
const STAGES: usize = 32;
const STAGE_BYTES: usize = 4 << 20;

/// Whether the machine has a GPU that this process is meant to see, usable or not.
pub fn gpu_present() -> bool {
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.is_empty() || list == "-1");
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let mut devices = Path::new("/dev").read_dir().into_iter().flatten().flatten();
    !hidden && (devices.any(|entry| is_gpu(&entry.file_name().to_string_lossy())) || chosen_device().is_ok())
}

/// Names the driver's function in an error.
fn named<T>(function: &str, outcome: Result<T, DriverError>) -> Result<T> {
    use sys::CUresult::*;
    outcome.map_err(|DriverError(code)| {
        let from_a_kernel = [
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_MISALIGNED_ADDRESS,
            CUDA_ERROR_LAUNCH_FAILED,
            CUDA_ERROR_ILLEGAL_INSTRUCTION,
        ];
        let hint = " (an earlier kernel may be the cause; with CUDA_LAUNCH_BLOCKING=1 the error names it)";
        failure(format!("{function} gave {code:?}{}", if from_a_kernel.contains(&code) { hint } else { "" }))
    })
}

static LOCAL_RANK: AtomicUsize = AtomicUsize::new(0);

/// The ranks of one machine take its visible GPUs in turn. Call this before anything else here.
pub fn choose_card(local_rank: usize) {
    LOCAL_RANK.store(local_rank, Ordering::Relaxed);
}

/// With its ordinal.
fn chosen_device() -> Result<(sys::CUdevice, usize)> {
    // SAFETY: this only tries to load the library. Without it, the calls below would panic.
    ensure!(unsafe { sys::is_culib_present() }, "NVIDIA's driver (libcuda.so.1) is not installed");
    let find = || {
        let count = named("cuInit", result::init()).and_then(|()| named("cuDeviceGetCount", device::get_count()))?;
        let ordinal = LOCAL_RANK.load(Ordering::Relaxed) % count.max(1) as usize;
        named("cuDeviceGet", device::get(ordinal as i32)).map(|device| (device, ordinal))
    };
    find().map_err(|error| anyhow!("the driver offers no GPU: {error}"))
}

pub struct Card {
    pub name: String,
    /// 90 for sm_90.
    pub capability: u32,
    pub memory_bytes: usize,
    /// The newest CUDA that the driver can run.
    pub cuda: Version,
    pub ordinal: usize,
    device: sys::CUdevice,
}

impl Card {
    pub fn has_bf16(&self) -> bool {
        self.capability >= 80
    }

    pub fn chosen() -> Result<Card> {
        let (device, ordinal) = chosen_device()?;
        let mut version = 0;
        // SAFETY: the pointer is valid, and the device came from the driver.
        let (major, minor, memory_bytes) = unsafe {
            named("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version).result())?;
            let attribute = |which| named("cuDeviceGetAttribute", device::get_attribute(device, which));
            let [major, minor] =
                [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR]
                    .map(attribute);
            (major?, minor?, named("cuDeviceTotalMem", device::total_mem(device))?)
        };
        let (name, cuda) = (named("cuDeviceGetName", device::get_name(device))?, Version::from_number(version as u32));
        ensure!(cuda.major >= 12, "the driver of {name} stops at CUDA {cuda}; install driver 525 or later");
        Ok(Card { name, capability: (10 * major + minor) as u32, memory_bytes, cuda, ordinal, device })
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Card { name, capability, memory_bytes, cuda, .. } = self;
        write!(f, "{name}, sm_{capability}, {} GiB, driver for CUDA {cuda}", memory_bytes >> 30)
    }
}

/// Handles that last as long as the process.
#[derive(Clone, Copy)]
struct Queue {
    context: sys::CUcontext,
    stream: sys::CUstream,
}

// SAFETY: any thread may use the driver's handles once it has made their context current.
unsafe impl Send for Queue {}

pub struct DeviceMemory {
    queue: Queue,
    address: sys::CUdeviceptr,
    bytes: usize,
}

impl DeviceMemory {
    pub fn at(&self, start: usize) -> u64 {
        assert!(start < self.bytes);
        self.address + start as u64
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the stream is done with it before it is freed. After a fault these all
        // fail, and that fault has been reported.
        unsafe {
            let _ = result::ctx::set_current(self.queue.context);
            let _ = stream::synchronize(self.queue.stream).and_then(|()| result::free_sync(self.address));
        }
    }
}

pub struct Function {
    handle: sys::CUfunction,
    shared_bytes: u32,
}

// SAFETY: as for `Queue`.
unsafe impl Send for Function {}
// SAFETY: the handle is never changed.
unsafe impl Sync for Function {}

/// A CUDA graph: many launches that the host starts as one.
pub struct Recording {
    context: sys::CUcontext,
    graph: sys::CUgraphExec,
}

// SAFETY: as for `Queue`.
unsafe impl Send for Recording {}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver keeps it until its last launch is over.
        let _ = unsafe { result::ctx::set_current(self.context).and_then(|()| graph::exec_destroy(self.graph)) };
    }
}

/// Pinned memory, and the event that says when the GPU has read it.
struct Stage {
    memory: *mut u8,
    read: sys::CUevent,
}

// SAFETY: the memory is ours alone; for the event, see `Queue`.
unsafe impl Send for Stage {}

pub struct Stream {
    queue: Queue,
    /// Takes the queue's place while it records, since another thread may wait for the queue at any time.
    spare: Queue,
    stages: Vec<Stage>,
    uploads: usize,
}

impl Stream {
    pub fn open(card: &Card) -> Result<Self> {
        // SAFETY: the device came from the driver, and the context is never released.
        let context = unsafe {
            let context = named("cuDevicePrimaryCtxRetain", result::primary_ctx::retain(card.device))?;
            named("cuCtxSetCurrent", result::ctx::set_current(context)).map(|()| context)?
        };
        let queue = || {
            named("cuStreamCreate", stream::create(stream::StreamKind::NonBlocking))
                .map(|stream| Queue { context, stream })
        };
        let stage = |_| {
            // SAFETY: the memory is written before it is read.
            let memory = named("cuMemHostAlloc", unsafe { result::malloc_host(STAGE_BYTES, 0) })?.cast();
            Ok(Stage { memory, read: new_event()? })
        };
        Ok(Self {
            queue: queue()?,
            spare: queue()?,
            stages: (0..STAGES).map(stage).collect::<Result<_>>()?,
            uploads: 0,
        })
    }

    pub fn side_stream(&self) -> Result<SideStream> {
        // Above the main one, so that an exchange need not wait for a free multiprocessor behind large products.
        let (_, highest) = named("cuCtxGetStreamPriorityRange", stream::get_priority_range())?;
        let side = named(
            "cuStreamCreateWithPriority",
            stream::create_with_priority(stream::StreamKind::NonBlocking, highest),
        )?;
        Ok(SideStream { main: self.queue.stream, side, event: new_event()? })
    }

    pub fn handle(&self) -> sys::CUstream {
        self.queue.stream
    }

    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is live.
        named("cuCtxSetCurrent", unsafe { result::ctx::set_current(self.queue.context) })
    }

    pub fn allocate(&self, bytes: usize) -> Result<DeviceMemory> {
        // SAFETY: the memory is zeroed before anything else that the stream does with it.
        let address = unsafe { result::malloc_sync(bytes) };
        if address == Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) {
            let (free, total) = named("cuMemGetInfo", result::mem_get_info())?;
            let [bytes, free, total] = [bytes, free, total].map(|bytes| bytes as f64 / f64::from(1 << 30));
            anyhow::bail!(
                "the GPU has {free:.1} of its {total:.1} GiB free, and {bytes:.1} GiB more are needed; \
                 lower batch_size, and set global_batch_size to keep the run the same"
            );
        }
        let memory = DeviceMemory { queue: self.queue, address: named("cuMemAlloc", address)?, bytes };
        // SAFETY: the range is the allocation.
        named("cuMemsetD8Async", unsafe { result::memset_d8_async(memory.address, 0, bytes, self.handle()) })?;
        Ok(memory)
    }

    pub fn upload(&mut self, to: &DeviceMemory, start: usize, bytes: &[u8]) -> Result<()> {
        assert!(start + bytes.len() <= to.bytes);
        for (piece, start) in bytes.chunks(STAGE_BYTES).zip((start..).step_by(STAGE_BYTES)) {
            self.uploads += 1;
            let Stage { memory, read } = self.stages[self.uploads % STAGES];
            // SAFETY: the event says that the stage's last copy is over, and the piece fits both it and `to`.
            unsafe {
                named("cuEventSynchronize", event::synchronize(read))?;
                memory.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                let staged = std::slice::from_raw_parts(memory, piece.len());
                named("cuMemcpyHtoDAsync", result::memcpy_htod_async(to.at(start), staged, self.handle()))?;
                named("cuEventRecord", event::record(read, self.handle()))?;
            }
        }
        Ok(())
    }

    pub fn download(&self, from: &DeviceMemory, start: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(start + bytes.len() <= from.bytes);
        // SAFETY: the range was just checked, and `bytes` is borrowed until the copy has been waited for.
        named("cuMemcpyDtoHAsync", unsafe { result::memcpy_dtoh_async(bytes, from.at(start), self.handle()) })?;
        self.wait()
    }

    /// The module stays loaded for good.
    pub fn load(&self, cubin: &[u8], name: &str, shared_bytes: u32) -> Result<Function> {
        // SAFETY: NVRTC made the image, and the driver copies it.
        unsafe {
            let loaded = named(&format!("cuModuleLoadData of {name}"), module::load_data(cubin.as_ptr().cast()))?;
            let handle =
                named(&format!("cuModuleGetFunction of {name}"), module::get_function(loaded, CString::new(name)?))?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let allowed = result::function::set_function_attribute(handle, limit, shared_bytes.try_into()?);
            named(&format!("cuFuncSetAttribute of {name}"), allowed).map(|()| Function { handle, shared_bytes })
        }
    }

    pub fn launch(&self, function: &Function, [blocks, threads]: [usize; 2], mut arguments: Vec<u64>) -> Result<()> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter_mut().map(|argument| std::ptr::from_mut(argument).cast()).collect();
        let (grid, block) = ((blocks.try_into()?, 1, 1), (threads.try_into()?, 1, 1));
        // SAFETY: every parameter is an address, and the kernel keeps within the shapes that its program laid out.
        named("cuLaunchKernel", unsafe {
            result::launch_kernel(function.handle, grid, block, function.shared_bytes, self.handle(), &mut pointers)
        })
    }

    /// Until it is finished, launches are noted and not made.
    pub fn start_recording(&mut self) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        named("cuStreamBeginCapture", unsafe { stream::begin_capture(self.spare.stream, mode) })?;
        std::mem::swap(&mut self.queue, &mut self.spare);
        Ok(())
    }

    pub fn finish_recording(&mut self) -> Result<Recording> {
        std::mem::swap(&mut self.queue, &mut self.spare);
        let mut graph = std::ptr::null_mut();
        // SAFETY: the stream is live, and what is instantiated does not need the graph that it came from.
        unsafe {
            let noted = named("cuStreamEndCapture", stream::end_capture(self.spare.stream))?;
            let made = sys::cuGraphInstantiateWithFlags(&mut graph, noted, 0).result();
            named("cuGraphInstantiate", made).and(named("cuGraphDestroy", graph::destroy(noted)))?;
        }
        Ok(Recording { context: self.queue.context, graph })
    }

    pub fn replay(&self, recording: &Recording) -> Result<()> {
        // SAFETY: the caller has kept the memory that was recorded.
        named("cuGraphLaunch", unsafe { graph::launch(recording.graph, self.handle()) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        named("cuStreamSynchronize", unsafe { stream::synchronize(self.handle()) })
    }
}

fn new_event() -> Result<sys::CUevent> {
    named("cuEventCreate", event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING))
}

/// A second stream, for work that runs beside the main one's. The host waits for neither.
pub struct SideStream {
    main: sys::CUstream,
    side: sys::CUstream,
    event: sys::CUevent,
}

impl SideStream {
    pub fn handle(&self) -> sys::CUstream {
        self.side
    }

    /// What this stream is given next waits for what the main one has been given so far.
    pub fn follow(&self) -> Result<()> {
        self.order(self.main, self.side)
    }

    /// The other way round.
    pub fn rejoin(&self) -> Result<()> {
        self.order(self.side, self.main)
    }

    fn order(&self, earlier: sys::CUstream, later: sys::CUstream) -> Result<()> {
        // SAFETY: the handles are live. A wait keeps to the record before it, so the event can be used again at once.
        unsafe {
            named("cuEventRecord", event::record(self.event, earlier))?;
            named(
                "cuStreamWaitEvent",
                stream::wait_event(later, self.event, sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT),
            )
        }
    }
}
