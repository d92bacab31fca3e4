//! The ops of a transformer, as methods of a [`Pass`].

use candle_core::Tensor;
use rankwise_engine::compute::Kernels;

use super::parameters::handles;
use super::{HeadShare, Heads, Parameter, Pass, Result, Rotary};
use crate::ops::{Attend, CrossEntropy, Embedding, Linear, RmsNorm, Sequences, SwiGlu};

impl Heads {
    /// Describes a layer with `queries` query heads and `key_values` key/value heads, each of dimension `width`. It
    /// fails if a number is 0, or if `key_values` does not divide `queries`.
    pub fn new(queries: usize, key_values: usize, width: usize) -> Result<Self> {
        let heads = Self { queries, key_values, width };
        Ok(heads.check().map(|()| heads)?)
    }

    /// Returns the heads that tensor-parallel rank `rank` of `tp_size` holds. A key/value head stays with its query
    /// heads. If there are fewer key/value heads than ranks, several ranks hold the same one and divide its query
    /// heads.
    ///
    /// It fails if `tp_size` exceeds the number of query heads, or if `rank` is not below `tp_size`.
    pub fn share(self, tp_size: usize, rank: usize) -> Result<HeadShare> {
        Ok(self.share_of(tp_size, rank)?)
    }
}

/// The settings for [`Pass::attention`]: the heads, the rotary position embedding (RoPE) and the lengths of the
/// sequences that are packed end to end in a batch. All layers of a pass can share one `Attention`.
#[derive(Clone, Debug)]
pub struct Attention(Sequences, Rotary);

// Its tensor is on the host and never changes, so no panic can leave it half changed.
impl std::panic::UnwindSafe for Attention {}
impl std::panic::RefUnwindSafe for Attention {}

impl Attention {
    /// Prepares attention with this rank's `heads` over packed sequences of the given `lengths`. Under context
    /// parallelism, give the lengths of this rank's [shards](crate::Mesh::context_shard) of the sequences. It fails if
    /// the head dimension is odd.
    pub fn new(heads: Heads, rotary: impl Into<Rotary>, lengths: &[usize]) -> Result<Self> {
        let rotary = rotary.into();
        let rope = |positions| Ok(rotary.table(heads.width, 0..positions)?.into());
        Ok(Self(Sequences::new(heads, lengths, rope)?, rotary))
    }
}

impl Pass {
    /// Looks up each token's row in `table`, like `F.embedding`. The `padding` token adds nothing to the gradient, as
    /// with `padding_idx`.
    ///
    /// Under tensor parallelism, each rank holds a slice of the table's rows, and every rank must pass all tokens.
    pub fn embed(&self, table: &Parameter, tokens: &[u32], padding: Option<u32>) -> Result<Tensor> {
        self.apply(Embedding::new(&self.context, &table.0, tokens, padding)?, None)
    }

    /// Applies RMSNorm to each row `x` of `input`, which gives `x / sqrt(mean(x * x) + eps) * weight`.
    pub fn rms_norm(&self, input: &Tensor, weight: &Parameter, eps: f64) -> Result<Tensor> {
        self.apply(RmsNorm::new(&self.context, &weight.0, eps), Some(input))
    }

    /// Applies [`rms_norm`](Self::rms_norm) to each query head and each key head of an input for
    /// [`attention`](Self::attention), which is known as QK-norm. All query heads use `weights[0]`, all key heads use
    /// `weights[1]`, and the value heads pass through unchanged.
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

    /// Applies a linear layer without bias for each of `weights`, which have the shape `[outputs, width]`, and
    /// concatenates the results along the last axis. Every tensor-parallel rank must hold the whole weights.
    pub fn linear(&self, input: &Tensor, weights: &[Parameter]) -> Result<Tensor> {
        self.apply(
            Linear::replicated(&self.context, input.dims2()?.0, &handles(weights))?,
            Some(input),
        )
    }

    /// Applies a [`linear`](Self::linear) layer whose output features are divided among the tensor-parallel ranks, like
    /// Megatron's `ColumnParallelLinear`. It returns this rank's output features for all tokens.
    ///
    /// `biases` is empty or has one bias for each weight. Ranks that hold the same slice of a weight sum its gradient.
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

    /// Applies a [`linear`](Self::linear) layer whose input features are divided among the tensor-parallel ranks, like
    /// Megatron's `RowParallelLinear`. It takes this rank's input features for all tokens, and sums the ranks' results.
    pub fn row_linear(&self, input: &Tensor, weight: &Parameter) -> Result<Tensor> {
        self.apply(Linear::row(&self.context, input.dims2()?.0, &weight.0)?, Some(input))
    }

    /// Applies the rotary position embedding and then causal grouped-query attention within each sequence. Each input
    /// row holds all query heads, then all key heads, then all value heads. Each output row holds one result for each
    /// query head.
    ///
    /// At `memory_optimization_level` 1 and above, the backward pass recomputes the attention scores.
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

    /// Applies SwiGLU, `silu(gate) * up`, where `gate` is the first half of each row and `up` is the second half.
    pub fn swiglu(&self, input: &Tensor) -> Result<Tensor> {
        self.apply(SwiGlu, Some(input))
    }

    /// Computes the logits of the output layer `weight` and their cross-entropy loss in one op. It returns the sum, not
    /// the mean, over the tokens whose target is not [`NO_TARGET`](super::NO_TARGET).
    ///
    /// Under tensor parallelism, each rank holds a slice of the weight's rows, and every rank must pass all targets.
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
