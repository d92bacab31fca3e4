//! What a device computes for training. The CPU's kernels are the oracle for CUDA's.

pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod tensor;
mod view;

use std::ops::Range;

pub use tensor::{Tensor, Typed, words};
pub use view::{Operand, View, ViewMut};

use crate::device::Device;
use crate::element::DType;
use crate::kernel::squares::ExactSquares;
use crate::update::OptimizerStep;
use crate::{Error, Result, error};

/// In a list of rows or targets, stands for none.
pub const NO_ROW: u32 = u32::MAX;

/// Where a result goes.
pub struct Target<'a> {
    /// The memory.
    pub view: ViewMut<'a>,
    /// Whether the result is added to what is there, and does not replace it.
    pub adds: bool,
}

impl<'a> From<ViewMut<'a>> for Target<'a> {
    fn from(view: ViewMut<'a>) -> Self {
        Self { view, adds: false }
    }
}

/// Causal grouped-query attention with rotary positions, over sequences that lie end to end.
///
/// An input row has all query heads, then all key heads, then all value heads.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The number of query heads.
    pub queries: usize,
    /// The number of key heads, and of value heads.
    pub key_values: usize,
    /// The width of a head, which is even.
    pub width: usize,
    /// The rows of each sequence.
    pub sequences: &'a [Range<usize>],
    /// `[positions, width]` in `f32`: the cosine for each pair of a head, and then the sines.
    pub rope: View<'a>,
    /// The most keys that a query sees, with its own: a sliding window, or `usize::MAX`.
    pub window: usize,
}

impl Attention<'_> {
    fn scale(&self) -> f32 {
        (self.width as f32).sqrt().recip()
    }

    /// The keys that any query at these positions sees.
    fn seen_by(&self, positions: Range<usize>) -> Range<usize> {
        (positions.start + 1).saturating_sub(self.window)..positions.end
    }

    /// The positions before `queries`, which are the last of the one sequence that `cache` has.
    fn past(&self, queries: View<'_>, cache: View<'_>) -> Result<usize> {
        let [new, all] = [queries, cache].map(|it| it.shape()[0]);
        queries.having(cache.dtype(), [new.clamp(1, all.max(1)), self.queries * self.width])?;
        cache.having(cache.dtype(), [all.max(1), 2 * self.key_values * self.width])?;
        self.rope.rows(0..all).having(DType::F32, [all, self.width])?;
        Ok(all - new)
    }

    /// Refuses a block, or a result in `dtype`, that does not go with `input`.
    fn check_block(
        &self,
        input: View<'_>,
        block: KeyBlock<'_>,
        dtype: DType,
        result: Attended<'_>,
    ) -> Result<()> {
        let (tokens, longest) = (input.shape()[0], self.sequences.iter().map(Range::len).max());
        let longest = longest.unwrap_or(0);
        block.key_values.having(input.dtype(), [tokens, 2 * self.key_values * self.width])?;
        block.rope.rows(0..longest).having(DType::F32, [longest, self.width])?;
        result.output.having(dtype, [tokens, self.queries * self.width])?;
        result.log_sums.having(DType::F32, [tokens, self.queries]).map(drop)
    }
}

/// One rank's keys and values under context parallelism. They have as many rows as the queries, in the same
/// sequences.
#[derive(Clone, Copy)]
pub struct KeyBlock<'a> {
    /// The key heads and then the value heads, not yet rotated.
    pub key_values: View<'a>,
    /// As [`Attention::rope`], for the positions of these keys.
    pub rope: View<'a>,
    /// Whether each key comes after the query of its row, which then sees one key less than its window.
    pub is_later: bool,
}

/// The result of attention over all blocks of keys.
#[derive(Clone, Copy)]
pub struct Attended<'a> {
    /// `[tokens, queries * width]`.
    pub output: View<'a>,
    /// `[tokens, queries]` in `f32`: the logarithm of each softmax's denominator.
    pub log_sums: View<'a>,
}

/// Which values a dropout sets to zero. It follows from their places in a matrix, of which a rank may have
/// only some columns.
#[derive(Clone, Copy, Default)]
pub struct Mask {
    /// What tells it from other masks.
    pub key: u64,
    /// A value is dropped if its random word is below this.
    pub threshold: u64,
    /// The first of this rank's columns.
    pub first_column: usize,
    /// The columns of the whole matrix.
    pub width: usize,
}

/// The attention probabilities that a forward pass has kept, if it has kept any.
#[derive(Default)]
pub struct Probabilities(Vec<Vec<Vec<f32>>>);

/// What one optimizer step works on. All but `working` are `f32` and contiguous.
pub struct Update<'a> {
    /// `[rows, width]`.
    pub weights: ViewMut<'a>,
    /// It has the weights' shape, or only the `rows`.
    pub gradient: View<'a>,
    /// Of a sparse gradient, the rows that it has, ascending.
    pub rows: Option<&'a [usize]>,
    /// The optimizer's moments, one after another.
    pub moments: ViewMut<'a>,
    /// Gets a copy of the new weights, in its own type.
    pub working: Option<ViewMut<'a>>,
}

/// The operations of a device. Values are `f32` or `bf16`, and all arithmetic is in `f32`.
///
/// A GPU only queues its work. The methods that give the host a result wait for it.
pub trait Kernels: Send + Sync {
    /// The GPU that it runs on, or `None` for the host.
    fn gpu(&self) -> Option<&Device>;

    /// A tensor whose values are yet to be set.
    fn empty(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor>;

    /// A tensor of zeros.
    fn zeros(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        Tensor::zeros(self.gpu(), dtype, shape)
    }

    /// Moves a tensor from the host to this device.
    fn upload(&self, tensor: Tensor) -> Result<Tensor>;

    /// Copies contiguous values to the host.
    fn download(&self, values: View<'_>) -> Result<Tensor>;

    /// Moves a tensor from this device to the host.
    fn to_host(&self, tensor: Tensor) -> Result<Tensor> {
        if self.gpu().is_some() { self.download(tensor.view()) } else { Ok(tensor) }
    }

    /// Waits until all work that is queued has ended.
    fn synchronize(&self) -> Result<()>;

    /// Sets contiguous `f32` values.
    fn fill(&self, values: ViewMut<'_>, value: f32) -> Result<()>;

    /// Copies values, and rounds them to the nearest of another type. That may also be `f16`.
    fn copy(&self, from: View<'_>, to: ViewMut<'_>) -> Result<()>;

    /// A contiguous copy in the type `dtype`.
    fn cast(&self, values: View<'_>, dtype: DType) -> Result<Tensor> {
        let mut copy = self.empty(dtype, values.shape())?;
        self.copy(values, copy.view_mut()).map(|()| copy)
    }

    /// `values` in the type `dtype`. They are copied only if they have another type.
    fn to_dtype(&self, values: Tensor, dtype: DType) -> Result<Tensor> {
        if values.dtype() == dtype { Ok(values) } else { self.cast(values.view(), dtype) }
    }

    /// Adds `values` to `sums`. A single row of values is added to each row.
    fn add(&self, values: View<'_>, sums: ViewMut<'_>) -> Result<()>;

    /// `values` times `factor`, with zeros where the mask drops them. The default mask drops none.
    fn scale(&self, values: View<'_>, factor: f32, mask: Mask, result: Target<'_>) -> Result<()>;

    /// The sum of the rows, in `f32`.
    fn sum_rows(&self, values: View<'_>, sum: Target<'_>) -> Result<()>;

    /// The product of two matrices of one type, in that type or in `f32`.
    fn matmul(&self, left: Operand<'_>, right: Operand<'_>, product: Target<'_>) -> Result<()>;

    /// Those `rows` of `table`, and zeros for [`NO_ROW`].
    fn gather_rows(&self, table: View<'_>, rows: &[u32]) -> Result<Tensor>;

    /// Adds each row of `values` to its row of an `f32` table, in order, unless that is [`NO_ROW`].
    fn add_rows(&self, values: View<'_>, rows: &[u32], table: ViewMut<'_>) -> Result<()>;

    /// RMSNorm of each piece of a row that is as long as `weight`.
    fn rms_norm(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        output: ViewMut<'_>,
    ) -> Result<()>;

    /// Stores the input's gradient, and returns each piece's reciprocal root mean square.
    fn rms_norm_backward(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        upstream: View<'_>,
        gradient: ViewMut<'_>,
    ) -> Result<Tensor>;

    /// The weight's gradient, in `f32`, from the `scales` of [`rms_norm_backward`](Self::rms_norm_backward).
    fn rms_norm_weight_backward(
        &self,
        input: View<'_>,
        upstream: View<'_>,
        scales: View<'_>,
        gradient: Target<'_>,
    ) -> Result<()>;

    /// The SiLU of each row's first half, times its second half.
    fn swiglu(&self, input: View<'_>) -> Result<Tensor>;

    /// The gradient of the input of [`swiglu`](Self::swiglu).
    fn swiglu_backward(&self, input: View<'_>, upstream: View<'_>) -> Result<Tensor>;

    /// A result for each query head. Only the host heeds `keeps`, and keeps the probabilities.
    fn attention(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        keeps: bool,
    ) -> Result<(Tensor, Probabilities)>;

    /// [`attention`](Self::attention) for the last tokens of one sequence. `cache` has the key heads and then
    /// the value heads of all its tokens, not yet rotated. The `sequences` are not used.
    fn cached_attention(
        &self,
        attention: Attention<'_>,
        queries: View<'_>,
        cache: View<'_>,
    ) -> Result<Tensor>;

    /// The gradient of the input of [`attention`](Self::attention).
    fn attention_backward(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        kept: Probabilities,
        upstream: View<'_>,
    ) -> Result<Tensor>;

    /// Has the queries of `input` attend to one more block of keys, and merges that into the `f32` parts of an
    /// [`Attended`]. Before the first block, those are zeros and `f32::MIN`.
    fn attend_to_block(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        block: KeyBlock<'_>,
        output: ViewMut<'_>,
        log_sums: ViewMut<'_>,
    ) -> Result<()>;

    /// One block's terms of the gradient, in `f32`: those of the queries, and then those of its keys and values.
    fn attend_to_block_backward(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        block: KeyBlock<'_>,
        result: Attended<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor>;

    /// `[rows, 2]`: for each row of `f32` logits, the logarithm of the sum of their exponentials, and
    /// the logit of its target, or 0 for [`NO_ROW`].
    fn log_sum_exp(&self, logits: View<'_>, targets: &[u32]) -> Result<Tensor>;

    /// Joins the [`log_sum_exp`](Self::log_sum_exp) of each part of a vocabulary, `[parts, 2 * rows]`.
    /// It adds the rows' losses to the one `f64` of `loss`, and returns their whole log-sum-exp.
    fn cross_entropy(&self, parts: View<'_>, loss: ViewMut<'_>) -> Result<Tensor>;

    /// `scale` times the gradient of the logits, in `dtype`, from the `totals` of
    /// [`cross_entropy`](Self::cross_entropy).
    fn cross_entropy_backward(
        &self,
        logits: Tensor,
        totals: View<'_>,
        targets: &[u32],
        scale: f32,
        dtype: DType,
    ) -> Result<Tensor>;

    /// The sum of the squares of contiguous `f32` values, as one `f64`.
    fn sum_of_squares(&self, values: &[View<'_>]) -> Result<Tensor>;

    /// Adds up tensors of one `f64` each, in order, with one wait for the device.
    fn total(&self, terms: &[&Tensor]) -> Result<f64> {
        terms.iter().try_fold(0.0, |sum, term| Ok(sum + term.view().to_f64()?))
    }

    /// `[terms, DIGITS]` in `u32`: each row is an [`ExactSquares`], of a part of contiguous `f32` values.
    fn exact_squares(&self, values: View<'_>) -> Result<Tensor>;

    /// Adds up results of [`exact_squares`](Self::exact_squares), which may also be the host's.
    fn exact_total(&self, terms: &[&Tensor]) -> Result<ExactSquares> {
        let total = |term: View<'_>| {
            let rows = term.flat()?.host::<u32>()?.as_chunks().0;
            Ok(rows.iter().copied().map(ExactSquares).sum::<ExactSquares>())
        };
        let terms = terms.iter().map(|term| term.view());
        terms
            .map(|it| if it.is_on_gpu() { total(self.download(it)?.view()) } else { total(it) })
            .sum()
    }

    /// One step of AdamW or SGD, in one pass over memory.
    fn update(&self, step: OptimizerStep, update: Update<'_>) -> Result<()>;
}

/// The error for arguments that a kernel cannot take, which the ops above it never give.
fn misfit(problem: impl std::fmt::Display) -> Error {
    error::system("run a kernel", problem)
}

/// Refuses a row or a target that is not below `count`.
fn check_rows(rows: &[u32], count: usize) -> Result<()> {
    let outside = rows.iter().find(|&&row| row != NO_ROW && row as usize >= count);
    outside.map_or(Ok(()), |row| Err(misfit(format!("{row} is not among {count} rows"))))
}
