//! The host's kernels. No result depends on the number of threads.

mod attention;
mod cross_entropy;
mod math;
mod matmul;
#[cfg(target_arch = "x86_64")]
mod matmul_bf16;
mod rms_norm;
mod swiglu;
mod threads;
mod widen;

use matmul::Product;
pub use threads::Threads;
use widen::{Wide, store};

use super::{
    Attended, Attention, Kernels, KeyBlock, Mask, NO_ROW, Operand, Probabilities, Target, Tensor,
    Update, View, ViewMut, check_rows,
};
use crate::Result;
use crate::device::Device;
use crate::element::DType;
use crate::gradient::{GradientView, add};
use crate::kernel::optimizer::sum_of_squares;
use crate::kernel::squares::{DIGITS, ExactSquares};
use crate::kernel::vectorized;
use crate::mix::mix;
use crate::update::{OptimizerStep, TASK};

/// The host as a device that computes.
pub struct Cpu {
    threads: Threads,
}

impl Cpu {
    /// With one thread, the work runs on the caller's.
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self { threads: Threads::new(threads)? })
    }

    /// One row times the transpose of a `bf16` weight. Reading the weight is all that this costs, so it makes
    /// no wide copy of that.
    pub fn row_by_bf16(&self, row: View<'_>, weight: View<'_>, output: ViewMut<'_>) -> Result<()> {
        let [outputs, width] = weight.shape();
        output.view().having(output.view().dtype(), [1, outputs])?;
        let row = Wide::of(row.having(row.dtype(), [1, width])?)?;
        let (weight, at_once) = (weight.flat()?.host()?, TASK.div_ceil(width.max(1)));
        store(output, false, |output| {
            let tasks =
                output.values.chunks_mut(at_once).zip(weight.chunks(at_once * width.max(1)));
            self.threads.map(tasks, |(sums, rows)| math::dots_with_bf16(row.row(0), rows, sums));
        })
    }

    /// Whether a product of such an input and such a weight needs no cast of the weight first.
    pub fn reads_weight_as_stored(input: DType, weight: DType) -> bool {
        #[cfg(target_arch = "x86_64")]
        if (input, weight) == (DType::F32, DType::BF16) {
            return matmul_bf16::is_faster_here();
        }
        input == weight
    }

    /// Its threads, for other work of the same rank.
    pub fn threads(&self) -> &Threads {
        &self.threads
    }
}

/// Lets `add_to` add to a target's one row of `f32`, which starts as zeros unless it holds a sum.
fn sum_into(Target { view, adds }: Target<'_>, add_to: impl FnOnce(&mut [f32])) -> Result<()> {
    let sums = view.host()?;
    if !adds {
        sums.fill(0.0);
    }
    add_to(sums);
    Ok(())
}

impl Kernels for Cpu {
    fn gpu(&self) -> Option<&Device> {
        None
    }

    fn empty(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        Tensor::zeros(None, dtype, shape)
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

    fn download(&self, values: View<'_>) -> Result<Tensor> {
        self.cast(values, values.dtype())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn fill(&self, values: ViewMut<'_>, value: f32) -> Result<()> {
        values.view().flat()?;
        values.host().map(|values| values.fill(value))
    }

    fn copy(&self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        widen::copy(from, to)
    }

    fn add(&self, values: View<'_>, sums: ViewMut<'_>) -> Result<()> {
        let last = values.shape()[0].saturating_sub(1);
        let values = Wide::of(values)?;
        store(sums, true, |sums| {
            sums.rows().enumerate().for_each(|(row, sums)| add(sums, values.row(row.min(last))));
        })
    }

    fn scale(&self, values: View<'_>, factor: f32, mask: Mask, result: Target<'_>) -> Result<()> {
        result.view.view().having(values.dtype(), values.shape())?;
        let (values, Target { view, adds }) = (Wide::of(values)?, result);
        store(view, adds, |results| {
            self.threads.map(results.rows().enumerate(), |(row, results)| {
                let (values, first) = (values.row(row), row * mask.width + mask.first_column);
                vectorized(
                    #[inline(always)]
                    || {
                        for (column, (result, value)) in results.iter_mut().zip(values).enumerate()
                        {
                            let is_kept = mix(mask.key, (first + column) as u64) >= mask.threshold;
                            let own = if is_kept { value * factor } else { 0.0 };
                            *result = if adds { *result + own } else { own };
                        }
                    },
                );
            });
        })
    }

    fn sum_rows(&self, values: View<'_>, sum: Target<'_>) -> Result<()> {
        let values = Wide::of(values)?;
        sum_into(sum, |sum| values.rows().for_each(|row| add(sum, row)))
    }

    fn matmul(&self, left: Operand<'_>, right: Operand<'_>, product: Target<'_>) -> Result<()> {
        let Target { view, adds } = product;
        view.view().having(view.view().dtype(), [left.shape()[0], right.shape()[1]])?;
        if view.view().is_empty() && left.shape()[1] == right.shape()[0] {
            return Ok(());
        }
        #[cfg(target_arch = "x86_64")]
        if (left.view.dtype(), right.view.dtype()) == (DType::F32, DType::BF16)
            && matmul_bf16::is_faster_here()
            && !left.is_transposed
            && !left.view.is_empty()
        {
            let left = (&Wide::of(left.view)?, left.shape());
            return store(view, adds, |into| {
                let product = Product { values: into.values, stride: into.stride, adds };
                matmul_bf16::store(product, &self.threads, left, right)
            })?;
        }
        let factors = [(Wide::of(left.view)?, left), (Wide::of(right.view)?, right)];
        let [left, right] = factors.each_ref().map(|(wide, operand)| {
            if operand.is_transposed { wide.matrix().transposed() } else { wide.matrix() }
        });
        store(view, adds, |into| {
            Product { values: into.values, stride: into.stride, adds }.store(
                &self.threads,
                1.0,
                left,
                right,
            )
        })?
    }

    fn gather_rows(&self, table: View<'_>, rows: &[u32]) -> Result<Tensor> {
        check_rows(rows, table.shape()[0])?;
        let mut output = self.zeros(table.dtype(), [rows.len(), table.shape()[1]])?;
        for (place, &row) in rows.iter().enumerate().filter(|(_, row)| **row != NO_ROW) {
            let row = row as usize;
            self.copy(table.rows(row..row + 1), output.view_mut().rows(place..place + 1))?;
        }
        Ok(output)
    }

    fn add_rows(&self, values: View<'_>, rows: &[u32], mut table: ViewMut<'_>) -> Result<()> {
        check_rows(rows, table.view().shape()[0])?;
        for (values, &row) in Wide::of(values)?.rows().zip(rows).filter(|(_, row)| **row != NO_ROW)
        {
            let row = row as usize;
            add(table.reborrow().rows(row..row + 1).host()?, values);
        }
        Ok(())
    }

    fn rms_norm(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        output: ViewMut<'_>,
    ) -> Result<()> {
        rms_norm::forward(&self.threads, input, weight, eps, output)
    }

    fn rms_norm_backward(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        upstream: View<'_>,
        gradient: ViewMut<'_>,
    ) -> Result<Tensor> {
        rms_norm::backward(&self.threads, input, weight, eps, upstream, gradient)
    }

    fn rms_norm_weight_backward(
        &self,
        input: View<'_>,
        upstream: View<'_>,
        scales: View<'_>,
        gradient: Target<'_>,
    ) -> Result<()> {
        rms_norm::weight_backward(input, upstream, scales, gradient)
    }

    fn swiglu(&self, input: View<'_>) -> Result<Tensor> {
        swiglu::forward(self, input)
    }

    fn swiglu_backward(&self, input: View<'_>, upstream: View<'_>) -> Result<Tensor> {
        swiglu::backward(self, input, upstream)
    }

    fn attention(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        keeps: bool,
    ) -> Result<(Tensor, Probabilities)> {
        attention::forward(self, attention, input, keeps)
    }

    fn cached_attention(
        &self,
        attention: Attention<'_>,
        queries: View<'_>,
        cache: View<'_>,
    ) -> Result<Tensor> {
        attention::cached(self, attention, queries, cache)
    }

    fn attention_backward(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        kept: Probabilities,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        attention::backward(self, attention, input, kept, upstream)
    }

    fn attend_to_block(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        block: KeyBlock<'_>,
        output: ViewMut<'_>,
        log_sums: ViewMut<'_>,
    ) -> Result<()> {
        attention::forward_block(self, attention, input, block, output, log_sums)
    }

    fn attend_to_block_backward(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        block: KeyBlock<'_>,
        result: Attended<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        attention::backward_block(self, attention, input, block, result, upstream)
    }

    fn log_sum_exp(&self, logits: View<'_>, targets: &[u32]) -> Result<Tensor> {
        cross_entropy::log_sum_exp(&self.threads, logits, targets)
    }

    fn cross_entropy(&self, parts: View<'_>, loss: ViewMut<'_>) -> Result<Tensor> {
        cross_entropy::join(parts, loss)
    }

    fn cross_entropy_backward(
        &self,
        mut logits: Tensor,
        totals: View<'_>,
        targets: &[u32],
        scale: f32,
        dtype: DType,
    ) -> Result<Tensor> {
        cross_entropy::backward(&self.threads, logits.view_mut(), totals, targets, scale)?;
        if dtype == DType::F32 { Ok(logits) } else { self.cast(logits.view(), dtype) }
    }

    fn sum_of_squares(&self, values: &[View<'_>]) -> Result<Tensor> {
        let slices =
            values.iter().map(|values| values.flat()?.host()).collect::<Result<Vec<_>>>()?;
        let tasks = slices.into_iter().flat_map(|values| values.chunks(TASK));
        let sum = self.threads.map(tasks, sum_of_squares).iter().fold(0.0, |sum, part| sum + part);
        Tensor::from(bytemuck::cast::<f64, [f32; 2]>(sum).to_vec()).reinterpret(DType::F64, [1, 1])
    }

    fn exact_squares(&self, values: View<'_>) -> Result<Tensor> {
        let terms = self.threads.map(values.flat()?.host()?.chunks(TASK), ExactSquares::of);
        let digits = terms.into_iter().sum::<ExactSquares>().0;
        Tensor::from(digits.map(f32::from_bits).to_vec()).reinterpret(DType::U32, [1, DIGITS])
    }

    fn update(&self, step: OptimizerStep, update: Update<'_>) -> Result<()> {
        let Update { weights, gradient, rows, moments, working } = update;
        let [height, width] = weights.view().shape();
        gradient.having(DType::F32, [rows.map_or(height, <[_]>::len), width])?;
        let gradient = GradientView { rows, values: gradient.host()? };
        let weights = weights.host()?;
        let mut moments = moments.host()?.chunks_mut(weights.len().max(1));
        let dtype = working.as_ref().map_or(DType::F32, |working| working.view().dtype());
        let mut working = working.map(ViewMut::bytes).transpose()?;
        let tasks =
            step.tasks(weights, width, gradient, [moments.next(), moments.next()]).map(|task| {
                let bytes = working
                    .as_mut()
                    .and_then(|rest| rest.split_off_mut(..task.size() * dtype.size()));
                (task, bytes)
            });
        // A task's weights are copied while they are still in the cache.
        let copied = self.threads.map(tasks, |(task, bytes)| {
            let weights = task.updated_weights();
            bytes.map_or(Ok(()), |bytes| {
                widen::copy(weights.into(), ViewMut::of_bytes(bytes, dtype))
            })
        });
        copied.into_iter().collect()
    }
}
