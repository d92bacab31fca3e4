//! Attention to one block of keys at a time, for the ring of context parallelism.

use super::{Run, runs};
use crate::Result;
use crate::compute::cuda::Cuda;
use crate::compute::cuda::module::Argument::{Count, Dense};
use crate::compute::cuda::module::Grid;
use crate::compute::{Attended, Attention, Kernels, KeyBlock, Tensor, View, ViewMut};
use crate::element::DType::{self, F32};

pub(in crate::compute::cuda) fn forward_block(
    cuda: &Cuda,
    attention: Attention<'_>,
    input: View<'_>,
    block: KeyBlock<'_>,
    output: ViewMut<'_>,
    log_sums: ViewMut<'_>,
) -> Result<()> {
    let (output, log_sums) = (output.view(), log_sums.view());
    attention.check_block(input, block, F32, Attended { output, log_sums })?;
    for run in runs(cuda, attention, input)? {
        let run = Run { key_block: Some(block), ..run };
        let mut own_sums = cuda.empty(F32, run.by_query(1))?;
        let heads = run.forward(input, Some(&mut own_sums))?;
        let [output, log_sums] = [output, log_sums].map(|it| it.rows(run.tokens.clone()));
        let arrays = [output, log_sums, heads.view(), own_sums.view()];
        // SAFETY: the first two have been checked and are borrowed exclusively, and the others are the run's.
        unsafe { run.launch_for_queries("merge_softmax", None, arrays) }?;
    }
    Ok(())
}

pub(in crate::compute::cuda) fn backward_block(
    cuda: &Cuda,
    attention: Attention<'_>,
    input: View<'_>,
    block: KeyBlock<'_>,
    result: Attended<'_>,
    upstream: View<'_>,
) -> Result<Tensor> {
    attention.check_block(input, block, input.dtype(), result)?;
    upstream.having(input.dtype(), result.output.shape())?;
    let mut gradient = cuda.empty(F32, input.shape())?;
    for run in runs(cuda, attention, input)? {
        let run = Run { key_block: Some(block), ..run };
        let totals = cuda.empty(F32, run.by_query(2))?;
        let [output, above, log_sums] =
            [result.output, upstream, result.log_sums].map(|it| it.rows(run.tokens.clone()));
        let arrays = [output, above, log_sums, totals.view()];
        // SAFETY: the first three have been checked, and the totals are ours, with a pair for each query.
        unsafe { run.launch_for_queries("split_totals", Some(run.dtype), arrays) }?;
        run.backward(input, upstream, Some(&totals), gradient.view_mut())?;
    }
    Ok(gradient)
}

impl Run<'_> {
    /// Runs a kernel that has a warp for each query head of each token.
    ///
    /// # Safety
    /// The arrays must have the types and the shapes that it takes, and those that it writes must be borrowed
    /// exclusively.
    unsafe fn launch_for_queries(
        &self,
        kernel: &str,
        dtype: Option<DType>,
        arrays: [View<'_>; 4],
    ) -> Result<()> {
        let Attention { key_values, width, .. } = self.attention;
        let arrays = arrays.into_iter().chain([self.starts.view()]).map(Dense);
        let sizes = [self.sequences(), self.len, key_values, self.group(), width].map(Count);
        let grid = Grid::Warps(self.count() * self.len * self.group());
        // SAFETY: the caller's promise, and `runs` has made the starts.
        unsafe {
            self.cuda.module.launch(kernel, dtype, grid, &Vec::from_iter(arrays.chain(sizes)))
        }
    }
}
