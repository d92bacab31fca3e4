//! Which cores a rank gets, and what it inherits from its launcher.

use std::process::Command;

use rankwise_engine::host;

/// An equal share of the allowed processors for each rank, or `None` if there is none. Where ranks
/// outnumber processors, each processor gets as many: the kernel does not spread ranks that yield.
pub(super) fn core_shares(ranks: usize) -> Option<Vec<Vec<usize>>> {
    let mut cpus: Vec<_> = host::allowed_cpus().into_iter().collect();
    // A quota smaller than the mask means that other jobs use the same processors.
    if host::cores() < cpus.len() || (cpus.len() < ranks && !ranks.is_multiple_of(cpus.len())) {
        return None;
    }
    // The hardware threads of one core go to one rank.
    cpus.sort_by_cached_key(|&cpu| first_sibling(cpu).unwrap_or(cpu));
    let (width, sharers) = ((cpus.len() / ranks).max(1), (ranks / cpus.len()).max(1));
    Some(cpus.chunks(width).flat_map(|share| vec![share.to_vec(); sharers]).collect())
}

fn first_sibling(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    std::fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
}

/// Binds the process to `cpus`, and has it killed if the launcher is.
#[cfg(target_os = "linux")]
pub(super) fn prepare(command: &mut Command, cpus: Option<&[usize]>) {
    use std::os::unix::process::CommandExt;

    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
    use rustix::thread::{CpuSet, sched_setaffinity};

    let mask = cpus.map(|cpus| {
        let mut mask = CpuSet::new();
        cpus.iter().for_each(|&cpu| mask.set(cpu));
        mask
    });
    let launcher = getpid();
    let in_child = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(launcher) {
            return Err(rustix::io::Errno::SRCH.into());
        }
        Ok(mask.iter().try_for_each(|mask| sched_setaffinity(None, mask))?)
    };
    // SAFETY: between fork and exec the closure makes only system calls. It neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(in_child) };
}

#[cfg(not(target_os = "linux"))]
pub(super) fn prepare(_command: &mut Command, _cpus: Option<&[usize]>) {}
