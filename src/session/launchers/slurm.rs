//! A step of a Slurm job.

use rankwise_engine::call::digest;
use rankwise_engine::transport::mesh::Address;

use super::{Launch, Variables};
use crate::Result;
use crate::config::ClusterConfig;

/// Steps that share a node must meet at different ports. These lie below Linux's ephemeral ones.
const PORTS: std::ops::Range<u64> = 20_000..32_000;

pub(super) fn read(variables: &Variables<'_>, _: &ClusterConfig) -> Result<Launch> {
    let launch = variables.ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let ids = ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variables.get(name).unwrap_or_default());
    let job = format!("slurm {}", ids.join("."));
    let own_port = PORTS.start + digest(&job) % (PORTS.end - PORTS.start);
    let port = variables.optional("MASTER_PORT", "a port")?.unwrap_or(own_port as u16);
    let first_node = variables.get("SLURM_STEP_NODELIST").and_then(|list| first_host(&list));
    let host = variables.master()?.map(|address| address.host).or(first_node);
    let one_host =
        (variables.get("SLURM_STEP_NUM_NODES").as_deref() == Some("1")).then(|| job.clone());
    Ok(Launch {
        job,
        address: host.map(|host| Address { host, port: Some(port) }),
        one_host,
        ..launch
    })
}

/// Whether this process was started from the shell of `srun --pty`, which has a step's variables though no
/// other task runs the same command. The steps that such a shell starts inherit `SLURM_PTY_PORT`, but their
/// tasks have no terminal.
pub(super) fn is_shell(variables: &Variables<'_>) -> bool {
    let task = variables.get("SLURM_TASK_PID").and_then(|pid| pid.parse::<u32>().ok());
    let input = task.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/fd/0")).ok());
    variables.has("SLURM_PTY_PORT")
        && variables.get("SLURM_PROCID").as_deref() == Some("0")
        && task != Some(std::process::id())
        && input.is_none_or(|it| it.starts_with("/dev/pts"))
}

/// The first host of a list such as `rack[2-3]-node[07,09],login`.
fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    while let Some(at) = rest.find([',', '[']).filter(|&at| rest[at..].starts_with('[')) {
        let (ranges, after) = rest[at + 1..].split_once(']')?;
        host.extend([&rest[..at], ranges.split([',', '-']).next()?]);
        rest = after;
    }
    Some(host + rest.split(',').next()?)
}
