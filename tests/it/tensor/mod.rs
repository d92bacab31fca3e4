//! Tensor and sequence parallelism.

mod layers;
mod mesh;
mod passes;
mod training;
mod twins;

use rankwise::Mesh;

use crate::support::{settings, with_config};

/// Spells out `tp=`, `sp=`, `level=`, `overlap=` and `ranks=`.
pub(crate) fn spelled(short: &str) -> String {
    let keys = [
        ("tp=", "tensor_parallel.tp_size="),
        ("sp=", "tensor_parallel.sequence_parallel="),
        ("level=", "tensor_parallel.memory_optimization_level="),
        ("overlap=", "tensor_parallel.async_communication="),
        ("ranks=", "cluster.world_size="),
    ];
    let spell = |word: &str| {
        let long =
            keys.iter().find_map(|(short, long)| Some([long, word.strip_prefix(short)?].concat()));
        long.unwrap_or(word.to_owned())
    };
    Vec::from_iter(short.split(' ').map(spell)).join(" ")
}

fn on_mesh<T: Send + 'static>(
    short: &str,
    body: impl Fn(Mesh) -> T + Send + Sync + 'static,
) -> Vec<T> {
    let config = settings(&spelled(short));
    with_config(config.clone(), move |session| body(Mesh::new(&session, &config).unwrap()))
}
