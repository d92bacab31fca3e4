//! Attention over sequences whose tokens the context-parallel ranks divide.
//!
//! Rank `r` has the positions `r`, `r + cp_size` and so on of each sequence, as in Striped Attention (Brandon
//! et al. 2023). Every pair of ranks then has the same causal work, also in packed rows and under a window.

mod ring;
mod ulysses;

use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::wait;
use ring::Ring;
use ulysses::Ulysses;

use super::exchange::Transfer;
use super::{Heads, Result, Sequences, Tensor, View};
use crate::config::{ContextParallelConfig, ContextParallelMethod, refuse};
use crate::params::Compute;
use crate::{DType, Group, Mesh};

/// Whether these heads take the ring, or else Ulysses's all-to-all.
pub(crate) fn takes_ring(
    config: &ContextParallelConfig,
    heads: Heads,
    dtype: DType,
) -> Result<bool> {
    let (size, can_divide) = (config.cp_size, config.cp_size <= heads.queries);
    match config.method {
        ContextParallelMethod::Auto if can_divide => {
            // Both count the bytes of a column of one rank's tokens, forward and backward.
            let own = heads.largest_share(size)?.1;
            let by_all_to_all = 4 * (size - 1) * (own.queries + own.key_values) * dtype.size();
            let hops = (2 * size).saturating_sub(3) * dtype.size() + (size - 1) * size_of::<f32>();
            Ok(2 * heads.key_values * hops <= by_all_to_all)
        }
        ContextParallelMethod::Ulysses if can_divide => Ok(false),
        ContextParallelMethod::Ulysses => {
            let problem = format!(
                "ulysses needs a query head for each of {size} ranks, and a rank's layers have {}; use \"ring\"",
                heads.queries
            );
            Err(refuse("context_parallel.method", problem).into())
        }
        ContextParallelMethod::Auto | ContextParallelMethod::Ring => Ok(true),
    }
}

/// One use of attention. Its `sequences` are this rank's rows, with a rotary table for all ranks' positions.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub(crate) mesh: &'a Mesh,
    /// The mesh's context-parallel group.
    pub(crate) group: &'a Group,
    pub(crate) compute: &'a Compute,
    pub(crate) sequences: &'a Sequences,
    pub(crate) window: usize,
}

/// What a forward pass keeps for the backward pass.
pub(crate) enum Kept {
    Ring(Ring),
    Ulysses(Ulysses),
}

impl Kept {
    /// Where the output must be put, if it is needed.
    pub(crate) fn output(&mut self) -> Option<&mut Arc<Tensor>> {
        if let Self::Ring(ring) = self { Some(&mut ring.output) } else { None }
    }

    #[cfg(feature = "train")]
    pub(crate) fn needs_input(&self) -> bool {
        matches!(self, Self::Ring(_))
    }
}

impl Layer<'_> {
    pub(crate) fn forward(self, input: View<'_>) -> Result<(Tensor, Kept)> {
        match takes_ring(self.mesh.context_config(), self.sequences.heads, input.dtype())? {
            true => Ring::forward(self, input).map(|(output, it)| (output, Kept::Ring(it))),
            false => Ulysses::forward(self, input).map(|(output, it)| (output, Kept::Ulysses(it))),
        }
    }

    pub(crate) fn backward(
        self,
        kept: Kept,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        match kept {
            Kept::Ring(ring) => ring.backward(self, input, upstream),
            Kept::Ulysses(ulysses) => ulysses.backward(self, upstream),
        }
    }

    /// Begins an all-to-all with these counts of values, whose result has this `shape`.
    fn all_to_all(
        self,
        input: Tensor,
        counts: [Vec<usize>; 2],
        shape: [usize; 2],
    ) -> crate::Result<Transfer<'static>> {
        self.group.runtime().waiting().may_block()?;
        let (size, output) =
            (input.dtype().size(), self.compute.kernels.empty(input.dtype(), shape)?);
        let room = self.group.room((input.len() + output.len()) * size);
        let group = self.compute.next_call(&wait::block_on(room, Duration::ZERO));
        let [sent, received] =
            counts.map(|all| Vec::from_iter(all.into_iter().map(|it| it * size)));
        let call = group.all_to_all_uneven(input.typed::<u8>(), &sent, output.typed(), &received);
        Ok(Transfer::Running(Box::new(|| Ok(call.wait()?.1.tensor()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_the_ring_for_few_key_heads_and_for_more_ranks_than_heads() {
        let auto = |cp_size, queries, key_values| {
            let config = ContextParallelConfig { cp_size, ..Default::default() };
            takes_ring(&config, Heads { queries, key_values, width: 64 }, DType::BF16).unwrap()
        };
        assert!(auto(2, 9, 3) && auto(2, 64, 8) && auto(64, 32, 32));
        assert!(!auto(2, 32, 32) && !auto(8, 32, 8));
    }
}
