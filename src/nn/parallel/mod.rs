//! Megatron-style replacements for the layers of `candle_nn`, divided among the tensor-parallel ranks of a [`Mesh`].
//! [`Shards`] has an example, and `docs/tensor-parallel.md` has a whole model.
//!
//! All ranks of a tensor-parallel group must run the same layers on the same batch, forward and backward. With
//! `sequence_parallel`, the activations between layers hold only a rank's [`share`](Mesh::share) of the tokens, which
//! lie along the second-to-last axis.
//!
//! Under context parallelism, each rank gives the model its [`context_shard`](Mesh::context_shard) of every sequence,
//! and [`SelfAttention`] attends to the tokens of all those ranks.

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

/// Runs a model's `count` blocks in sequence. `block` gets the block's index and the previous block's output, or
/// `input` for the first block.
///
/// At `memory_optimization_level` 2 and above this is gradient checkpointing: only the blocks' inputs are kept, and the
/// backward pass reruns `block`. It must then give the same result, as this module's [`Dropout`] does. Gradients flow
/// only from a block's output to its input and the variables that it uses, and the backward pass can run only once.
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
