//! Finding out whether CUDA can be used, without the panics that its bindings raise when it cannot.

use anyhow::{Result, anyhow, ensure};
use cudarc::{driver, nvrtc};

/// The first GPU's name.
pub fn probe() -> Result<String> {
    // SAFETY: these only try to load NVIDIA's libraries.
    let (has_driver, has_compiler) = unsafe { (driver::sys::is_culib_present(), nvrtc::sys::is_culib_present()) };
    ensure!(has_driver, "NVIDIA's driver (libcuda) is not installed");
    let name = driver::CudaContext::new(0).and_then(|context| context.name());
    let name = name.map_err(|error| anyhow!("the driver offers no GPU: {error}"))?;
    ensure!(has_compiler, "{name} needs libnvrtc; install the CUDA toolkit and put it on LD_LIBRARY_PATH");
    Ok(name)
}

/// Whether the machine has a GPU that this process is meant to see, usable or not.
pub fn gpu_present() -> bool {
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.is_empty() || list == "-1");
    !hidden && std::path::Path::new("/dev/nvidiactl").exists()
}
