//! Process-wide settings that speed up training, and that a library must leave to its host.

/// # Safety
/// No other thread may have been started.
pub(crate) unsafe fn for_training() {
    // Each rank has a pool of its own. candle's pools are shared by all ranks, ignore the cores
    // that a rank is bound to, and spin.
    for variable in ["CANDLE_NUM_THREADS", "RAYON_NUM_THREADS"] {
        // SAFETY: no other thread reads the environment.
        unsafe { std::env::set_var(variable, "1") };
    }
    // NCCL then starts kernels in the order of their launches, so those of several groups may overlap. Calls
    // with unchecked signatures have no such order, and are not to be refused for that.
    for (variable, value) in [("NCCL_LAUNCH_ORDER_IMPLICIT", "1"), ("NCCL_LAUNCH_RACE_FATAL", "0")]
    {
        if std::env::var_os(variable).is_none() {
            // SAFETY: as above.
            unsafe { std::env::set_var(variable, value) };
        }
    }
    keep_freed_memory();
}

/// Each step frees and allocates the same activations. By default glibc returns them to the
/// kernel, which then spends a tenth of the step on faulting them in again.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn keep_freed_memory() {
    for (option, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1)]
    {
        // SAFETY: it takes plain numbers, and only changes where later allocations come from.
        unsafe { libc::mallopt(option, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn keep_freed_memory() {}
