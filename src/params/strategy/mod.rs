//! Strategies, as AutoDist defines them.

mod builders;
mod files;
mod protobuf;
mod resolve;
mod synchronizers;
mod text;

pub(super) use resolve::Assignment;
pub(crate) use resolve::first_ranks;
#[cfg(feature = "train")]
pub(crate) use resolve::matches;
pub use synchronizers::{AllReduceSynchronizer, PSSynchronizer, Synchronizer};

use super::Variable;
use super::agreement::common_order;
use crate::config::sync::Compressor;
use crate::config::{SyncConfig, refuse};
use crate::group::agreement::private_group;
use crate::{Config, Group, Result};

/// The most parts that a builder or a partitioner makes of one variable, and that TOML lists in all.
const MAX_PARTS: usize = 1 << 18;
/// The most bytes of a name or a destination.
const MAX_NAME: usize = 512;

/// Which synchronizer each variable has. The default all-reduces them all.
///
/// ```
/// use rankwise::sync::{Builder, Strategy, Synchronizer, Variable};
///
/// let variables = [Variable::sparse("table", [1000, 8]), Variable::dense("bias", [8])];
/// let strategy = Strategy::for_hosts(&Builder::Parallax.into(), &variables, &[0, 0, 1, 1])?;
/// assert!(matches!(strategy.node_config[0].synchronizer, Some(Synchronizer::PS(_))));
/// assert!(matches!(strategy.node_config[1].synchronizer, Some(Synchronizer::AllReduce(_))));
/// assert_eq!(Strategy::decode(&strategy.encode()?)?, strategy);
/// # Ok::<_, rankwise::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Strategy {
    /// A label, which changes nothing.
    pub id: String,
    /// Where AutoDist stored it, which changes nothing.
    pub path: String,
    /// A variable takes the node of its own name, or else the first whose pattern matches it.
    pub node_config: Vec<Node>,
    /// For the variables that no node names. Protobuf has no place for it.
    pub default: Option<Synchronizer>,
    /// Each rank's device, as in `node-a:GPU:0`. With none, it fits any number of ranks.
    pub replicas: Vec<String>,
}

/// How one variable, or one part of it, is synchronized.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// Its name, which may end in `:0`. In a pattern, `*` stands for any text.
    pub var_name: String,
    /// `None` if its parts have their own.
    pub synchronizer: Option<Synchronizer>,
    /// Empty, or the number of parts along each axis, as in `1,3`.
    pub partitioner: String,
    /// Its parts, in order.
    pub part_config: Vec<Node>,
}

impl Node {
    /// A node for the whole of a variable.
    pub fn new(var_name: impl Into<String>, synchronizer: impl Into<Synchronizer>) -> Self {
        Self {
            var_name: var_name.into(),
            synchronizer: Some(synchronizer.into()),
            ..Self::default()
        }
    }

    /// A node for a variable in parts.
    pub fn partitioned(
        var_name: impl Into<String>,
        partitioner: impl Into<String>,
        parts: impl IntoIterator<Item = Synchronizer>,
    ) -> Self {
        let var_name = var_name.into();
        let part = |(index, synchronizer)| Self::new(part_name(&var_name, index), synchronizer);
        let part_config = parts.into_iter().enumerate().map(part).collect();
        Self { var_name, synchronizer: None, partitioner: partitioner.into(), part_config }
    }
}

/// TensorFlow ends a variable's name in the number of its output.
fn bare(name: &str) -> &str {
    name.strip_suffix(":0").unwrap_or(name)
}

fn part_name(name: &str, index: usize) -> String {
    format!("{}/part_{index}:0", bare(name))
}

impl Default for Strategy {
    fn default() -> Self {
        Self::uniform(AllReduceSynchronizer::default())
    }
}

impl Strategy {
    /// A strategy of these nodes alone.
    pub fn new(node_config: Vec<Node>) -> Self {
        let (id, path, replicas) = Default::default();
        Self { id, path, node_config, default: None, replicas }
    }

    /// One synchronizer for every variable.
    pub fn uniform(synchronizer: impl Into<Synchronizer>) -> Self {
        Self { default: Some(synchronizer.into()), ..Self::new(Vec::new()) }
    }

    /// The strategy that `config` asks for. A builder takes the group's real hosts, and the
    /// variables in the order of rank 0. This is a collective, and it blocks.
    pub fn for_group(config: &SyncConfig, variables: &[Variable], group: &Group) -> Result<Self> {
        let group = private_group(group, "strategy")?;
        let order = common_order(&group, variables)?;
        let variables = Vec::from_iter(order.into_iter().map(|index| variables[index].clone()));
        let strategy = Self::for_hosts(config, &variables, &group.hosts());
        // One rank may be unable to read the file.
        let strategy = strategy.inspect_err(|error| group.abort(error))?;
        group.blocking().barrier().map(|()| strategy)
    }

    /// The strategy of these settings, with no job: rank `r` is on the host with the number `hosts[r]`.
    pub fn for_hosts(config: &SyncConfig, variables: &[Variable], hosts: &[usize]) -> Result<Self> {
        Config { sync: config.clone(), ..Config::default() }.validate()?;
        if let Some(rank) = config.servers.iter().find(|&&rank| rank >= hosts.len()) {
            return Err(refuse(
                "sync.servers",
                format!("rank {rank} is not among {}", hosts.len()),
            ));
        }
        let strategy = match (&config.strategy, config.builder) {
            (Some(file), _) => Self::from_file(file)?,
            (None, Some(builder)) => builder.build(config, variables, hosts)?,
            (None, None) => {
                let spec = config.spec.unwrap_or(crate::CollectiveCommunication::AUTO);
                Self::uniform(AllReduceSynchronizer {
                    spec,
                    compressor: config.compressor,
                    group: 0,
                })
            }
        };
        let fits = strategy.assign(variables, hosts.len());
        fits.map_err(|error| files::locate(error, config.strategy.as_deref()))?;
        Ok(strategy)
    }
}
