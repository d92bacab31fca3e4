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

/// Says how data-parallel ranks synchronize each variable: by all-reduce or through a parameter server. The default
/// all-reduces every gradient, as DDP does. The fields follow AutoDist's `Strategy` message.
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
    /// A label for the strategy. It has no effect on training.
    pub id: String,
    /// The path at which AutoDist stored the strategy. It has no effect on training.
    pub path: String,
    /// The entries for individual variables. A variable uses the node with its exact name, or else the first node whose
    /// pattern matches its name.
    pub node_config: Vec<Node>,
    /// The synchronizer for variables that match no node. AutoDist's protobuf format cannot store it.
    pub default: Option<Synchronizer>,
    /// The name of each rank's device, such as `node-a:GPU:0`. If the list is empty, the strategy fits any number of
    /// ranks.
    pub replicas: Vec<String>,
}

/// One entry of a [`Strategy`], which says how a variable, or one part of a partitioned variable, is synchronized.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The variable's name, which may end in `:0` as in TensorFlow, or a pattern in which `*` stands for any text.
    pub var_name: String,
    /// The variable's synchronizer, or `None` if each of its parts has its own.
    pub synchronizer: Option<Synchronizer>,
    /// The number of parts along each axis, such as `1,3` for three blocks of columns. It is empty if the variable is
    /// not partitioned.
    pub partitioner: String,
    /// The nodes of a partitioned variable's parts, in order.
    pub part_config: Vec<Node>,
}

impl Node {
    /// Creates a node that gives a whole variable one synchronizer.
    pub fn new(var_name: impl Into<String>, synchronizer: impl Into<Synchronizer>) -> Self {
        Self {
            var_name: var_name.into(),
            synchronizer: Some(synchronizer.into()),
            ..Self::default()
        }
    }

    /// Creates a node that splits a variable as `partitioner` says, such as `"1,3"`. `parts` gives each part's
    /// synchronizer, in order.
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
    /// Creates a strategy from these nodes, with no default synchronizer, so every variable must match a node.
    pub fn new(node_config: Vec<Node>) -> Self {
        let (id, path, replicas) = Default::default();
        Self { id, path, node_config, default: None, replicas }
    }

    /// Creates a strategy that gives every variable the same synchronizer.
    pub fn uniform(synchronizer: impl Into<Synchronizer>) -> Self {
        Self { default: Some(synchronizer.into()), ..Self::new(Vec::new()) }
    }

    /// Builds or reads the strategy that `config` asks for, for the ranks of `group`. A builder uses the group's actual
    /// hosts, and takes the variables in rank 0's order. This is a blocking collective.
    pub fn for_group(config: &SyncConfig, variables: &[Variable], group: &Group) -> Result<Self> {
        let group = private_group(group, "strategy")?;
        let order = common_order(&group, variables)?;
        let variables = Vec::from_iter(order.into_iter().map(|index| variables[index].clone()));
        let strategy = Self::for_hosts(config, &variables, &group.hosts());
        // One rank may be unable to read the file.
        let strategy = strategy.inspect_err(|error| group.abort(error))?;
        group.blocking().barrier().map(|()| strategy)
    }

    /// Like [`for_group`](Self::for_group), but needs no running job: rank `r` is taken to be on the host numbered
    /// `hosts[r]`. It fails if the strategy does not fit the variables or the number of ranks.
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
