//! Layers that stand in for those of `candle_nn`, divided among the tensor-parallel ranks of a
//! [`Mesh`]. [`Shards`] has an example, and `docs/tensor-parallel.md` a whole model.
//!
//! All those ranks must call the same layers with the same inputs, forward and backward. With
//! `sequence_parallel`, the values between layers are a rank's [`share`](Mesh::share) of the tokens,
//! which are the last axis but one.
//!
//! Under context parallelism, each rank gives the model its [`context_shard`](Mesh::context_shard) of every
//! sequence, and [`SelfAttention`] attends to the tokens of all.

pub(super) mod attention;
mod context;
mod dropout;
pub(super) mod linear;
pub mod mappings;
mod mlp;
pub(super) mod norm;
mod shards;
pub(super) mod vocabulary;

pub use attention::{KeyValueCache, SelfAttention};
use candle_core::{Result, Tensor};
pub use dropout::Dropout;
pub use linear::{ColumnLinear, RowLinear};
pub use mlp::GatedMlp;
pub use norm::{LayerNorm, RmsNorm};
pub use shards::Shards;
pub use vocabulary::{Embedding, argmax, cross_entropy};

use super::recompute;
use crate::Mesh;

/// Runs a model's `count` blocks, each on the result of the one before. From
/// `memory_optimization_level` 2, only their inputs are kept and the backward pass runs `block` again,
/// so it must give the same result. A [`Dropout`] does. Gradients then pass only through its input, its
/// result and the variables that it uses, and only once.
pub fn blocks<F>(mesh: &Mesh, input: &Tensor, count: usize, block: F) -> Result<Tensor>
where
    F: Fn(usize, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
{
    recompute::by_level(mesh, input, count, move |run, input| block(run.index, input))
}

/// The axis of the tokens.
fn token_axis(tensor: &Tensor) -> usize {
    tensor.rank().saturating_sub(2)
}
