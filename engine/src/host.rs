//! What this process may use of its machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The processors that this thread may run on.
#[cfg(target_os = "linux")]
pub fn allowed_cpus() -> BTreeSet<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect(),
        Err(_) => counted_cpus(),
    }
}

/// The processors that this thread may run on.
#[cfg(not(target_os = "linux"))]
pub fn allowed_cpus() -> BTreeSet<usize> {
    counted_cpus()
}

fn counted_cpus() -> BTreeSet<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

/// How many of `cpus` processors the cgroup's quota lets run at once.
pub fn within_quota(cpus: usize) -> usize {
    let unified = cgroup_files("", "cpu.max").into_iter().filter_map(|text| {
        let (quota, period) = text.split_once(' ')?;
        cores_of_quota(quota, period)
    });
    let quotas = cgroup_files("cpu", "cpu.cfs_quota_us");
    let periods = cgroup_files("cpu", "cpu.cfs_period_us");
    let legacy = quotas.iter().zip(&periods).filter_map(|(q, p)| cores_of_quota(q, p));
    unified.chain(legacy).fold(cpus, usize::min).max(1)
}

/// `None` for "max" and "-1", which both mean no limit.
fn cores_of_quota(quota: &str, period: &str) -> Option<usize> {
    quota.trim().parse::<usize>().ok()?.checked_div(period.trim().parse().ok()?)
}

/// The cores that this thread may use: the smaller of its affinity mask and the cgroup's quota.
pub fn cores() -> usize {
    within_quota(allowed_cpus().len())
}

/// The smaller of the machine's memory and the cgroup's limit in bytes, where either is known.
pub fn memory_limit() -> Option<u64> {
    let limits = [cgroup_files("", "memory.max"), cgroup_files("memory", "memory.limit_in_bytes")];
    let limits = limits.iter().flatten().filter_map(|text| text.trim().parse().ok());
    limits.chain(physical_memory()).min()
}

fn physical_memory() -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

/// The text of `file` in this process's cgroup and in each of its parents, since any of them may
/// hold the tightest limit. `controller` is empty for the unified hierarchy.
fn cgroup_files(controller: &str, file: &str) -> Vec<String> {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let listed = controllers.split(',').any(|name| name == controller);
        listed.then(|| PathBuf::from(path.trim_start_matches('/')))
    });
    let root = Path::new("/sys/fs/cgroup").join(controller);
    let groups = own.iter().flat_map(|path| path.ancestors());
    groups.filter_map(|group| std::fs::read_to_string(root.join(group).join(file)).ok()).collect()
}

/// The bytes that may still be written in `folder`, or where it would be made, if that is known.
pub fn free_space(folder: &Path) -> Option<u64> {
    let folder = std::path::absolute(folder).ok()?;
    let system = rustix::fs::statvfs(folder.ancestors().find(|folder| folder.exists())?).ok()?;
    Some(system.f_bavail.saturating_mul(system.f_frsize))
}

/// This machine's name.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A text that nobody can guess.
pub fn secret() -> crate::Result<String> {
    Ok(format!("{:032x}", u128::from_ne_bytes(crate::machine::Machine::Real.random()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_round_down_and_may_be_unlimited() {
        assert_eq!(cores_of_quota("250000", "100000\n"), Some(2));
        assert_eq!(cores_of_quota("max", "100000"), None);
        assert_eq!(cores_of_quota("-1\n", "100000"), None);
    }
}
