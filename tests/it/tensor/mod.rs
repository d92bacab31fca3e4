//! Tensor and sequence parallelism.

mod layers;
mod mesh;
mod passes;
mod training;
mod twins;

use rankwise::Mesh;

use crate::support::{settings, with_config};

/// Spells out `tp=`, `cp=`, `pp=`, `ranks=` and the other short keys below.
pub(crate) fn spelled(short: &str) -> String {
    let keys = [
        ("tp=", "tensor_parallel.tp_size="),
        ("sp=", "tensor_parallel.sequence_parallel="),
        ("level=", "tensor_parallel.memory_optimization_level="),
        ("overlap=", "tensor_parallel.async_communication="),
        ("cp=", "context_parallel.cp_size="),
        ("method=", "context_parallel.method="),
        ("pp=", "pipeline_parallel.pp_size="),
        ("schedule=", "pipeline_parallel.schedule="),
        ("ranks=", "cluster.world_size="),
    ];
    let spell = |word: &str| {
        let long =
            keys.iter().find_map(|(short, long)| Some([long, word.strip_prefix(short)?].concat()));
        long.unwrap_or(word.to_owned())
    };
    Vec::from_iter(short.split(' ').map(spell)).join(" ")
}

pub(crate) fn on_mesh<T: Send + 'static>(
    short: &str,
    body: impl Fn(Mesh) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let config = settings(&spelled(short));
    with_config(config.clone(), move |session| body(Mesh::new(&session, &config).unwrap()))
}
