//! Large blocks of host memory.

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::MmapMut;

/// Zeroed, page-aligned memory. Unlike a `Vec` it fails without aborting, and goes back to the system when dropped.
pub struct Pages(MmapMut);

impl Pages {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes).with_context(|| format!("cannot allocate {bytes} bytes"))?;
        // Huge pages spare most page faults and TLB misses. The memory works without them.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map))
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
