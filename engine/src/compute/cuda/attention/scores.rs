//! The scores of one block of queries, and their softmax.

use std::ops::Range;

use super::{ALIGNMENT, Run};
use crate::Result;
use crate::compute::cuda::cublas::Batch;
use crate::compute::cuda::module::Argument::{Count, Dense, Null, Strided};
use crate::compute::cuda::module::Grid;
use crate::compute::{Kernels, Tensor};
use crate::element::DType;

/// One range of positions, whose queries are taken from each sequence of a run.
pub(super) struct Block<'a> {
    pub(super) run: &'a Run<'a>,
    pub(super) tokens: Range<usize>,
}

impl Block<'_> {
    /// Its rows within a matrix of query heads.
    pub(super) fn rows(&self) -> Range<usize> {
        self.tokens.start * self.run.group()..self.tokens.end * self.run.group()
    }

    /// The positions of the keys that it is scored against.
    pub(super) fn keys(&self) -> Range<usize> {
        let past = self.run.past;
        self.run.attention.seen_by(past + self.tokens.start..past + self.tokens.end)
    }

    /// The shape of all its scores, with padding.
    fn shape(&self) -> [usize; 2] {
        [self.run.count() * self.rows().len(), self.keys().len().next_multiple_of(ALIGNMENT)]
    }

    /// Its part of the query heads.
    pub(super) fn own<'t>(&self, heads: &'t Tensor) -> Batch<'t> {
        Batch::of(heads.view(), self.run.count(), |it| it.rows(self.rows()))
    }

    /// The keys or values that it sees.
    pub(super) fn seen<'t>(&self, heads: &'t Tensor) -> Batch<'t> {
        Batch::of(heads.view(), self.run.count(), |it| it.rows(self.keys()))
    }

    /// Its scores or probabilities, less their padding.
    pub(super) fn by_query<'t>(&self, scores: &'t Tensor) -> Batch<'t> {
        Batch::of(scores.view(), self.run.count(), |it| it.columns(0..self.keys().len()))
    }

    /// The product of each of its queries with each key that it sees, in `f32`.
    pub(super) fn scores(&self, scale: f32, queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
        let mut scores = self.run.cuda.empty(DType::F32, self.shape())?;
        let factors = [self.own(queries), self.seen(keys).t()];
        self.run.multiply(
            scale,
            factors,
            &mut scores,
            |it| it.columns(0..self.keys().len()),
            false,
        )?;
        Ok(scores)
    }

    /// The probabilities. It stores its queries' part of the run's `log_sums`, if that keeps them.
    pub(super) fn softmax(&self, scores: &Tensor, log_sums: Option<&mut Tensor>) -> Result<Tensor> {
        // SAFETY: the kernel writes one value for each query, and they are borrowed exclusively.
        let [probabilities] = unsafe { self.launch("softmax", [scores], log_sums.as_deref(), 1) }?;
        Ok(probabilities)
    }

    /// The probabilities and the scores' gradient. A part of a softmax needs the run's `totals`.
    pub(super) fn softmax_backward(
        &self,
        scores: &Tensor,
        upstream: &Tensor,
        totals: Option<&Tensor>,
    ) -> Result<[Tensor; 2]> {
        // SAFETY: the kernel only reads two values for each query.
        unsafe { self.launch("softmax_backward", [scores, upstream], totals, 2) }
    }

    /// Runs a softmax kernel, which gives as many arrays as it takes.
    ///
    /// # Safety
    /// It must use `each` values of `by_query` for a query, and write those only if they are borrowed exclusively.
    unsafe fn launch<const N: usize>(
        &self,
        kernel: &str,
        inputs: [&Tensor; N],
        by_query: Option<&Tensor>,
        each: usize,
    ) -> Result<[Tensor; N]> {
        let (run @ Run { cuda, dtype, .. }, shape @ [rows, stride]) = (self.run, self.shape());
        let mut outputs = [(); N].map(|()| Tensor::default());
        for (output, input) in outputs.iter_mut().zip(inputs) {
            input.view().having(DType::F32, shape)?;
            *output = cuda.empty(*dtype, shape)?;
        }
        let mut arguments =
            Vec::from_iter(inputs.into_iter().chain(&outputs).map(|it| Dense(it.view())));
        match by_query {
            Some(all) => {
                let all = all.view().having(DType::F32, run.by_query(each))?;
                arguments
                    .push(Strided(all.columns(self.rows().start * each..self.rows().end * each)));
            }
            None => arguments.extend([Null, Count(0)]),
        }
        let first = run.past + self.tokens.start - self.keys().start;
        let skipped = run.key_block.is_some_and(|it| it.is_later).into();
        let sizes =
            [rows, self.rows().len(), stride, first, run.group(), run.attention.window, skipped];
        arguments.extend(sizes.map(Count));
        // SAFETY: the caller's promise. All arrays have this block's shape, the outputs are ours, and
        // `runs` has refused a window with no key to skip.
        unsafe { cuda.module.launch(kernel, *dtype, Grid::Warps(rows), &arguments) }?;
        Ok(outputs)
    }
}
