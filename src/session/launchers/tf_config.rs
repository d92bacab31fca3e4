//! TensorFlow's `TF_CONFIG`.

use std::collections::BTreeMap;

use rankwise_engine::error;
use serde::Deserialize;

use super::{Launch, Variables};
use crate::Result;
use crate::config::ClusterConfig;

/// The kinds of task that are ranks, in rank order. An evaluator is not part of the cluster.
const ROLES: [&str; 4] = ["chief", "master", "worker", "ps"];

#[derive(Deserialize)]
struct TfConfig {
    #[serde(default)]
    cluster: BTreeMap<String, Vec<String>>,
    task: Option<Task>,
    /// Kubeflow's dynamic workers are told only of themselves and the servers.
    #[serde(rename = "sparseCluster")]
    sparse_cluster: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
struct Task {
    #[serde(rename = "type")]
    role: String,
    index: usize,
}

pub(super) fn read(variables: &Variables<'_>, _: &ClusterConfig) -> Result<Launch> {
    let refuse = |problem: String| error::config("TF_CONFIG", "the environment", problem);
    let text = variables.get("TF_CONFIG").unwrap_or_default();
    let TfConfig { cluster, task, sparse_cluster } =
        serde_json::from_str(&text).map_err(|e| refuse(e.to_string()))?;
    if sparse_cluster.is_some() {
        let problem = "its sparseCluster does not list all ranks; turn off enableDynamicWorker";
        return Err(refuse(problem.to_owned()));
    }
    let of_role = |role| {
        cluster.get(role).into_iter().flatten().enumerate().map(move |(i, at)| (role, i, at))
    };
    let ranks: Vec<_> = ROLES.into_iter().flat_map(of_role).collect();
    let Some((_, _, first)) = ranks.first() else {
        return Ok(Launch { world_size: 1, ..Launch::default() });
    };
    let task = task.ok_or_else(|| refuse("it names no task".to_owned()))?;
    let rank = ranks.iter().position(|&(role, index, _)| role == task.role && index == task.index);
    let rank = rank
        .ok_or_else(|| refuse(format!("{} {} is no rank of its cluster", task.role, task.index)))?;
    let address = first.parse().map_err(|()| refuse(format!("{first:?} is no host and port")))?;
    Ok(Launch { rank, world_size: ranks.len(), address: Some(address), ..Launch::default() })
}
