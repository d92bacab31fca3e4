//! Turns the settings into the cluster that they describe, and checks that they fit its size.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_engine::sim::{Fault, Line, Randomness, Topology};

use super::MAX_RANKS;
use crate::config::{LineConfig, SimConfig, refuse};
use crate::{Config, Result};

/// The job's first processes, and all that its faults can start.
pub(super) fn processes(Config { cluster, sim, .. }: &Config) -> usize {
    cluster.world_size
        + sim.random_joins
        + sim.faults.iter().map(Fault::new_processes).sum::<usize>()
}

pub(crate) fn topology(config: &Config, ranks: usize) -> Result<Topology> {
    config.validate()?;
    let sim = &config.sim;
    if ranks > MAX_RANKS {
        let problem = format!("at most {MAX_RANKS} ranks can be simulated, not {ranks}");
        return Err(refuse("cluster.world_size", problem));
    }
    let SimConfig { ranks_per_host, latency, jitter, bandwidth, .. } = *sim;
    let mut hosts =
        vec![Line { latency, jitter, bits_per_second: bandwidth }; ranks.div_ceil(ranks_per_host)];
    all_below("sim.hosts", "host", hosts.len(), sim.hosts.iter().map(|line| &line.hosts))?;
    all_below("sim.links", "host", hosts.len(), sim.links.iter().map(|line| &line.hosts))?;

    for change in &sim.hosts {
        change.hosts.iter().for_each(|&host| apply(change, &mut hosts[host]));
    }
    let mut links = BTreeMap::new();
    for change in &sim.links {
        let mut pair = [change.hosts[0], change.hosts[1]];
        pair.sort_unstable();
        apply(change, links.entry(pair).or_insert(hosts[pair[0]].through(hosts[pair[1]])));
    }
    let local = Line {
        latency: sim.local_latency,
        jitter: Duration::ZERO,
        bits_per_second: sim.local_bandwidth,
    };
    Ok(Topology { ranks, ranks_per_host, hosts, links, local })
}

/// Checks the planned faults, and gives the bounds of the others.
pub(super) fn randomness(config @ Config { cluster, sim, .. }: &Config) -> Result<Randomness> {
    all_below(
        "sim.faults",
        "rank",
        processes(config),
        sim.faults.iter().map(|fault| &fault.ranks),
    )?;
    Ok(Randomness {
        faults: sim.random_faults,
        joins: sim.random_joins,
        within: sim.fault_window,
        within_calls: sim.fault_calls,
        // So that some end before they are noticed, and some after the survivors have gone on.
        longest: 3 * cluster.heartbeat_timeout,
    })
}

fn apply(change: &LineConfig, line: &mut Line) {
    line.latency = change.latency.unwrap_or(line.latency);
    line.jitter = change.jitter.unwrap_or(line.jitter);
    line.bits_per_second = change.bandwidth.unwrap_or(line.bits_per_second);
}

fn all_below<'a>(
    key: &str,
    what: &str,
    count: usize,
    lists: impl Iterator<Item = &'a Vec<usize>>,
) -> Result<()> {
    for (index, numbers) in lists.enumerate() {
        if let Some(number) = numbers.iter().find(|&&number| number >= count) {
            let problem = format!("there is no {what} {number}; the last is {}", count - 1);
            return Err(refuse(&format!("{key}[{index}]"), problem));
        }
    }
    Ok(())
}
