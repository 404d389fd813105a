//! What Linux says of this machine and this process.

use std::fs;
use std::path::Path;

/// The least of the machine's memory, the limits of every control group around this process, and the address
/// spaces of its `processes`.
pub fn memory_limit(processes: usize) -> usize {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let number_after =
        |text: String, label: &str| text.split_once(label)?.1.split_whitespace().next()?.parse::<usize>().ok();
    let machine = number_after(read("/proc/meminfo".as_ref()), "MemTotal:").map(|kibibytes| kibibytes << 10);
    let address_space = number_after(read("/proc/self/limits".as_ref()), "Max address space");
    let mut limits = vec![machine, address_space.map(|each| each.saturating_mul(processes))];
    for line in read("/proc/self/cgroup".as_ref()).lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(groups.map(|group| read(&Path::new(root).join(group).join(file)).trim().parse().ok()));
    }
    limits.into_iter().flatten().min().unwrap_or(usize::MAX)
}

/// A field of what Linux says of this process.
pub fn own_status(field: &str) -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

/// The most that this process has had resident.
pub fn peak_bytes() -> Option<u64> {
    Some(own_status("VmHWM")?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// By default glibc hands back the memory of each batch, and the page faults that follow take a third of a loader's time.
pub fn keep_freed_memory() {
    // SAFETY: these only set the allocator's limits, to the most that it would raise them to by itself.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}
