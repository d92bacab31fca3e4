//! AutoDist's eight ways to make a strategy.

use std::collections::BTreeMap;

use rankwise_engine::call::digest;
use rankwise_engine::error;

use super::{
    AllReduceSynchronizer, MAX_PARTS, Node, PSSynchronizer, Strategy, Synchronizer, bare,
    first_ranks,
};
use crate::config::SyncConfig;
use crate::config::sync::Builder;
use crate::params::Variable;
use crate::{CollectiveCommunication, Result};

impl Builder {
    /// The axis along which a variable is cut, and into how many parts.
    fn cut(self, variable: &Variable, seed: u64) -> Result<(usize, usize)> {
        let axis = match self {
            Self::PS | Self::PSLoadBalancing | Self::AllReduce | Self::Parallax => {
                return Ok((0, 1));
            }
            Self::RandomAxisPartitionAR if !variable.is_sparse => {
                let axes = (0..variable.shape.len()).filter(|&axis| variable.shape[axis] > 1);
                let (axes, draw) = (Vec::from_iter(axes), digest(&(seed, &variable.name)) >> 32);
                axes.get(draw as usize % axes.len().max(1)).copied().unwrap_or(0)
            }
            _ => 0,
        };
        let len = variable.shape.get(axis).map_or(1, |&len| len.max(1));
        let is_even = self != Self::UnevenPartitionedPS;
        let count = (2..len.min(MAX_PARTS)).find(|&count| len.is_multiple_of(count) == is_even);
        match count.unwrap_or(len) {
            count @ ..=MAX_PARTS => Ok((axis, count)),
            _ => Err(error::variable(
                &variable.name,
                format!(
                    "its axis of {len} has no divisor up to {MAX_PARTS}; uneven-partitioned-ps needs none"
                ),
            )),
        }
    }

    pub(super) fn build(
        self,
        config: &SyncConfig,
        variables: &[Variable],
        hosts: &[usize],
    ) -> Result<Strategy> {
        let replicas =
            if config.replicas.is_empty() { name_replicas(hosts) } else { config.replicas.clone() };
        let mut servers = Servers::new(config, &replicas)?;
        let spec = config.spec.unwrap_or(match self {
            Self::AllReduce | Self::Parallax => CollectiveCommunication::NCCL,
            _ => CollectiveCommunication::AUTO,
        });
        let reduced = |index: usize| {
            let group = i32::try_from(index / config.chunk_size).unwrap_or(i32::MAX);
            Synchronizer::from(AllReduceSynchronizer { spec, compressor: config.compressor, group })
        };
        let (mut nodes, mut parts_before) = (Vec::new(), 0);
        for variable in variables {
            let (axis, count) = self.cut(variable, config.seed)?;
            let is_served = self.serves() && (self != Self::Parallax || variable.is_sparse);
            let parts = match is_served {
                true if self == Self::PS => servers.place(0, count),
                true => servers.place(variable.size(), count),
                false => (parts_before..parts_before + count).map(reduced).collect(),
            };
            parts_before += count;
            let name = format!("{}:0", bare(&variable.name));
            nodes.push(match &parts[..] {
                [whole] => Node::new(name, whole.clone()),
                _ => {
                    let along = |other| if other == axis { count } else { 1 }.to_string();
                    let counts = Vec::from_iter((0..variable.shape.len()).map(along));
                    Node::partitioned(name, counts.join(","), parts)
                }
            });
        }
        Ok(Strategy { id: self.name().to_owned(), replicas, ..Strategy::new(nodes) })
    }
}

pub(super) fn name_replicas(hosts: &[usize]) -> Vec<String> {
    let mut counts = BTreeMap::new();
    let name = |host| {
        let count = counts.entry(host).and_modify(|count| *count += 1).or_insert(0_usize);
        format!("host-{host}:CPU:{count}")
    };
    hosts.iter().map(name).collect()
}

/// The servers, each with the number of values that it holds so far.
struct Servers(Vec<(PSSynchronizer, f64)>);

impl Servers {
    fn new(config: &SyncConfig, replicas: &[String]) -> Result<Self> {
        let firsts = first_ranks(replicas)?.into_iter().enumerate();
        let hosts = firsts.filter(|(rank, (_, first))| rank == first);
        let destinations: Vec<_> = match config.servers.is_empty() {
            true => hosts.map(|(_, (host, _))| format!("{host}:CPU:0")).collect(),
            false => config.servers.iter().map(usize::to_string).collect(),
        };
        let SyncConfig { local_replication, sync, .. } = *config;
        let staleness = config.staleness as i32;
        let idle = |reduction_destination| {
            (PSSynchronizer { reduction_destination, local_replication, sync, staleness }, 0.0)
        };
        Ok(Self(destinations.into_iter().map(idle).collect()))
    }

    /// Has the servers take `count` parts in turn, the least loaded first.
    fn place(&mut self, size: usize, count: usize) -> Vec<Synchronizer> {
        let mut order = Vec::from_iter(0..self.0.len());
        order.sort_by(|&one, &other| self.0[one].1.total_cmp(&self.0[other].1));
        let take = |index: usize| {
            let (synchronizer, load) = &mut self.0[index];
            *load += size as f64 / count as f64;
            synchronizer.clone().into()
        };
        order.into_iter().cycle().take(count).map(take).collect()
    }
}
