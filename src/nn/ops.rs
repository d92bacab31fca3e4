//! The ops of a transformer, as methods of a [`Pass`].

use candle_core::Tensor;
use rankwise_engine::compute::Kernels;

use super::parameters::handles;
use super::{HeadShare, Heads, Parameter, Pass, Result, Rotary};
use crate::ops::{Attend, CrossEntropy, Embedding, Linear, RmsNorm, Sequences, SwiGlu};

impl Heads {
    /// `key_values` must divide `queries`.
    pub fn new(queries: usize, key_values: usize, width: usize) -> Result<Self> {
        let heads = Self { queries, key_values, width };
        Ok(heads.check().map(|()| heads)?)
    }

    /// Those of `rank` among `tp_size` ranks. A key and value head stays with its query heads. With fewer
    /// of those than ranks, several ranks hold the same one and divide its query heads.
    pub fn share(self, tp_size: usize, rank: usize) -> Result<HeadShare> {
        Ok(self.share_of(tp_size, rank)?)
    }
}

/// Causal grouped-query attention with rotary positions, over sequences that lie end to end. All
/// layers of a pass can share one.
#[derive(Clone, Debug)]
pub struct Attention(Sequences, Rotary);

// Its tensor is on the host and never changes, so no panic can leave it half changed.
impl std::panic::UnwindSafe for Attention {}
impl std::panic::RefUnwindSafe for Attention {}

impl Attention {
    /// For this rank's `heads`, and sequences of these `lengths`. Under context parallelism, those are the
    /// lengths of this rank's [shards](crate::Mesh::context_shard).
    pub fn new(heads: Heads, rotary: impl Into<Rotary>, lengths: &[usize]) -> Result<Self> {
        let rotary = rotary.into();
        let rope = |positions| Ok(rotary.table(heads.width, 0..positions)?.into());
        Ok(Self(Sequences::new(heads, lengths, rope)?, rotary))
    }
}

impl Pass {
    /// The row of `table` for each token. The `padding` token adds nothing to the gradient.
    /// Tensor-parallel ranks each hold a slice of its rows, and all give all tokens.
    pub fn embed(&self, table: &Parameter, tokens: &[u32], padding: Option<u32>) -> Result<Tensor> {
        self.apply(Embedding::new(&self.context, &table.0, tokens, padding)?, None)
    }

    /// Divides each row by the root of `eps` plus its mean square, and multiplies it by `weight`.
    pub fn rms_norm(&self, input: &Tensor, weight: &Parameter, eps: f64) -> Result<Tensor> {
        self.apply(RmsNorm::new(&self.context, &weight.0, eps), Some(input))
    }

    /// Applies [`rms_norm`](Self::rms_norm) to each query and each key head of an
    /// [`attention`](Self::attention)'s input, with one weight for all of either.
    pub fn head_norm(
        &self,
        input: &Tensor,
        heads: Heads,
        weights: &[Parameter; 2],
        eps: f64,
    ) -> Result<Tensor> {
        self.apply(
            RmsNorm::of_heads(heads, weights.clone().map(|weight| weight.0), eps),
            Some(input),
        )
    }

    /// Multiplies each row by the transpose of each weight, of the shape `[outputs, width]`, and
    /// puts the results side by side. Tensor-parallel ranks all hold the same weights.
    pub fn linear(&self, input: &Tensor, weights: &[Parameter]) -> Result<Tensor> {
        self.apply(
            Linear::replicated(&self.context, input.dims2()?.0, &handles(weights))?,
            Some(input),
        )
    }

    /// A [`linear`](Self::linear) layer whose outputs the tensor-parallel ranks divide, with a bias for each
    /// weight or for none. It gives this rank's outputs for all tokens. Ranks that hold the same slice sum
    /// its gradient.
    pub fn column_linear(
        &self,
        input: &Tensor,
        weights: &[Parameter],
        biases: &[Parameter],
    ) -> Result<Tensor> {
        let layer =
            Linear::column(&self.context, input.dims2()?.0, &handles(weights), &handles(biases))?;
        self.apply(layer, Some(input))
    }

    /// A [`linear`](Self::linear) layer whose inputs the tensor-parallel ranks divide. It takes this rank's
    /// inputs for all tokens, and sums the ranks' results.
    pub fn row_linear(&self, input: &Tensor, weight: &Parameter) -> Result<Tensor> {
        self.apply(Linear::row(&self.context, input.dims2()?.0, &weight.0)?, Some(input))
    }

    /// Each input row holds all query heads, then all key heads, then all value heads. Each output
    /// row holds one result for each query head. From `memory_optimization_level` 1, scores are
    /// computed again in the backward pass.
    pub fn attention(&self, input: &Tensor, attention: &Attention) -> Result<Tensor> {
        let (mut op, compute) = (Attend::new(&attention.0), &self.context.params.compute);
        if let Some(group) = self.mesh().group(crate::Axis::Context) {
            let positions = 0..attention.0.longest() * group.size();
            op.sequences.rope = attention.1.table(attention.0.heads.width, positions)?.into();
        }
        if compute.kernels.gpu().is_some() && matches!(self.form, super::Form::Fused) {
            let table = compute.host.download(op.sequences.rope.view())?;
            op.sequences.rope = compute.kernels.upload(table)?.into();
        }
        self.apply(op, Some(input))
    }

    /// The SiLU of each row's first half, the gate, times its second half.
    pub fn swiglu(&self, input: &Tensor) -> Result<Tensor> {
        self.apply(SwiGlu, Some(input))
    }

    /// The output layer and its loss in one: the sum over rows of the cross-entropy between the
    /// logits that `weight` gives and the row's target, unless that is [`NO_TARGET`](super::NO_TARGET).
    /// Tensor-parallel ranks each hold a slice of its rows, and all give all targets.
    pub fn cross_entropy(
        &self,
        input: &Tensor,
        weight: &Parameter,
        targets: &[u32],
    ) -> Result<Tensor> {
        self.apply(
            CrossEntropy::new(&self.context, input.dims2()?.0, &weight.0, targets, None)?,
            Some(input),
        )
    }
}
