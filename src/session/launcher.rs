//! Learns this process's place in a job from the variables that `rankwise run` sets.

use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use rankwise_engine::error;
use rankwise_engine::transport::processes::Placement;

use crate::Result;
use crate::config::ClusterConfig;

/// `None` if no launcher started this process.
pub(super) fn placement(cluster: &ClusterConfig) -> Result<Option<Placement>> {
    /// All ranks make their sessions in the same order, so the nth ones find each other.
    static SESSIONS: AtomicU64 = AtomicU64::new(0);

    if std::env::var_os("RANKWISE_RANK").is_none() {
        return Ok(None);
    }
    let world_size =
        variable("RANKWISE_WORLD_SIZE", "a number from 1 to 65536", |n| (1..=1 << 16).contains(n))?;
    let rank = variable("RANKWISE_RANK", "a number below the world size", |&r| r < world_size)?;
    let job = variable("RANKWISE_JOB", "a name of 1 to 64 bytes", |job: &String| {
        (1..=64).contains(&job.len())
    })?;
    Ok(Some(Placement {
        job: format!("{job}-{}", SESSIONS.fetch_add(1, Ordering::Relaxed)),
        rank,
        world_size,
        join_timeout: cluster.join_timeout,
        single_copy: cluster.single_copy,
        launcher: variable("RANKWISE_LAUNCHER_PID", "a process id", |&pid| pid > 0).ok(),
    }))
}

fn variable<T: FromStr>(name: &str, allowed: &str, accepts: impl Fn(&T) -> bool) -> Result<T> {
    let text = std::env::var(name).unwrap_or_default();
    let problem = || format!("expected {allowed}, but got {text:?}");
    let value = text.parse().ok().filter(accepts);
    value.ok_or_else(|| error::config(name, "the environment", problem()))
}
