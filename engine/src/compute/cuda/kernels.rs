//! Each kernel's launch. It checks the shapes first, since a kernel trusts them.

use super::module::Argument::{self, Count, Dense, Null, Real, Strided};
use super::module::Grid;
use super::{Cuda, attention};
use crate::Result;
use crate::compute::{
    Attended, Attention, Kernels, KeyBlock, Mask, NO_ROW, Operand, Probabilities, Target, Tensor,
    Update, View, ViewMut, check_rows, misfit,
};
use crate::device::Device;
use crate::element::DType::{self, F32, F64, U32};
use crate::kernel::squares::DIGITS;
use crate::update::OptimizerStep;

/// A sum over rows has at most this many partial sums, each of at least 16 rows.
const MAX_PARTIALS: usize = 256;
/// The fewest values that a block of a sum of squares takes.
const SQUARES_OF_A_BLOCK: usize = 1 << 14;

/// Two matrices of one shape, as one long row each if both are contiguous.
fn flattened<'a>(one: View<'a>, other: View<'a>) -> [View<'a>; 2] {
    one.flat().and_then(|one| Ok([one, other.flat()?])).unwrap_or([one, other])
}

/// How many pieces of `width` a row of `input` has.
fn pieces(input: View<'_>, width: usize) -> Result<usize> {
    match input.shape()[1] {
        columns if width > 0 && columns.is_multiple_of(width) => Ok(columns / width),
        _ => Err(misfit(format!("{input:?} has no pieces of {width}"))),
    }
}

impl Cuda {
    pub(super) fn upload_view(&self, values: View<'_>) -> Result<Tensor> {
        let mut tensor = self.empty(values.dtype(), values.shape())?;
        self.staging.lock().upload(values, tensor.view_mut()).map(|()| tensor)
    }

    /// One target for each row of `logits`.
    fn upload_targets(&self, targets: &[u32], logits: View<'_>) -> Result<Tensor> {
        let [rows, width] = logits.having(F32, logits.shape())?.shape();
        check_rows(targets, width)?;
        self.upload_view(View::from(targets).having(U32, [1, rows])?)
    }

    /// Runs a kernel that sums runs of rows into partial sums, and then adds those up.
    ///
    /// # Safety
    /// `inputs` must be the kernel's first arguments, with `rows` rows of pieces as wide as `sum`.
    unsafe fn sum_over_rows(
        &self,
        kernel: &str,
        dtype: DType,
        inputs: &[Argument<'_>],
        rows: usize,
        sum: Target<'_>,
    ) -> Result<()> {
        let sums = sum.view.view().flat()?;
        let width = sums.having(F32, sums.shape())?.len();
        let rows_at_once = rows.div_ceil(MAX_PARTIALS).max(16);
        let count = rows.div_ceil(rows_at_once);
        let partials = self.empty(F32, [count, width])?;
        let rest = [Dense(partials.view()), Count(rows), Count(width), Count(rows_at_once)];
        let last = [
            Dense(partials.view()),
            Dense(sums),
            Count(count),
            Count(width),
            Count(sum.adds.into()),
        ];
        // SAFETY: the caller's promise, the partial sums are ours, and the sum is borrowed exclusively.
        unsafe {
            self.module.launch(
                kernel,
                dtype,
                Grid::Threads(count * width),
                &[inputs, &rest].concat(),
            )?;
            self.module.launch("sum_partials", None, Grid::Threads(width), &last)
        }
    }
}

impl Kernels for Cuda {
    fn gpu(&self) -> Option<&Device> {
        Some(&self.memory.0)
    }

    fn empty(&self, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
        Tensor::empty_on(&self.memory.0, dtype, shape)
    }

    fn upload(&self, tensor: Tensor) -> Result<Tensor> {
        self.upload_view(tensor.view())
    }

    fn download(&self, values: View<'_>) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(None, values.dtype(), values.shape())?;
        self.staging.lock().download(values, tensor.view_mut()).map(|()| tensor)
    }

    fn synchronize(&self) -> Result<()> {
        self.staging.lock().synchronize()
    }

    fn fill(&self, values: ViewMut<'_>, value: f32) -> Result<()> {
        let values = values.view().having(F32, values.view().shape())?;
        let arguments = [Dense(values), Count(values.len()), Real(value)];
        // SAFETY: it is given the values' own length.
        unsafe { self.module.launch("fill", None, Grid::Threads(values.len()), &arguments) }
    }

    fn copy(&self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        let [from, to] = flattened(from, to.view().having(to.view().dtype(), from.shape())?);
        let (kernel, dtype) = match (from.dtype(), to.dtype()) {
            (one, other) if one == other => ("copy", one),
            (F32, narrow) => ("narrow", narrow),
            (narrow, F32) => ("widen", narrow),
            (one, other) => return Err(misfit(format!("there is no cast from {one} to {other}"))),
        };
        let shape @ [rows, columns] = from.shape();
        let arguments = [Strided(from), Strided(to), Count(rows), Count(columns)];
        // SAFETY: both have this shape, and the types that the kernel is chosen by.
        unsafe { self.module.launch(kernel, dtype, Grid::Cells(shape), &arguments) }
    }

    fn add(&self, values: View<'_>, sums: ViewMut<'_>) -> Result<()> {
        let sums = sums.view();
        let ([values, sums], stride) = match values.shape()[0] {
            1 => ([values.having(sums.dtype(), [1, sums.shape()[1]])?, sums], 0),
            _ => (flattened(values.having(sums.dtype(), sums.shape())?, sums), values.stride()),
        };
        let shape @ [rows, columns] = sums.shape();
        let arguments =
            [Dense(values.rows(0..1)), Count(stride), Strided(sums), Count(rows), Count(columns)];
        // SAFETY: the values have the type and the shape of the sums, or one row and no stride.
        unsafe { self.module.launch("add", sums.dtype(), Grid::Cells(shape), &arguments) }
    }

    fn scale(&self, values: View<'_>, factor: f32, mask: Mask, result: Target<'_>) -> Result<()> {
        let (dtype, shape @ [rows, columns]) = (values.dtype(), values.shape());
        let arguments = [
            Strided(values),
            Strided(result.view.view().having(dtype, shape)?),
            Count(rows),
            Count(columns),
            Real(factor),
            Count(result.adds.into()),
            Count(mask.key as usize),
            Count(mask.threshold as usize),
            Count(mask.first_column),
            Count(mask.width),
        ];
        // SAFETY: the result has the type and the shape of the values, and is borrowed exclusively.
        unsafe { self.module.launch("scale", dtype, Grid::Cells(shape), &arguments) }
    }

    fn sum_rows(&self, values: View<'_>, sum: Target<'_>) -> Result<()> {
        let rows = values.shape()[0];
        let inputs = [Strided(values.having(values.dtype(), [rows, sum.view.view().len()])?)];
        // SAFETY: the rows are as wide as the sum.
        unsafe { self.sum_over_rows("sum_rows", values.dtype(), &inputs, rows, sum) }
    }

    fn matmul(&self, left: Operand<'_>, right: Operand<'_>, product: Target<'_>) -> Result<()> {
        self.cublas.lock().matmul(left, right, product)
    }

    fn gather_rows(&self, table: View<'_>, rows: &[u32]) -> Result<Tensor> {
        check_rows(rows, table.shape()[0])?;
        let shape @ [count, width] = [rows.len(), table.shape()[1]];
        let (rows, output) = (self.upload_view(rows.into())?, self.empty(table.dtype(), shape)?);
        let arguments =
            [Dense(table), Dense(rows.view()), Dense(output.view()), Count(count), Count(width)];
        // SAFETY: the table has every row, and the output is ours.
        unsafe {
            self.module.launch("gather_rows", table.dtype(), Grid::Cells(shape), &arguments)
        }?;
        Ok(output)
    }

    fn add_rows(&self, values: View<'_>, rows: &[u32], table: ViewMut<'_>) -> Result<()> {
        let table = table.view().having(F32, table.view().shape())?;
        let [height, width] = table.shape();
        check_rows(rows, height)?;
        values.having(values.dtype(), [rows.len(), width])?;
        let all = 0..u32::try_from(rows.len()).map_err(misfit)?;
        let mut places = Vec::from_iter(all.filter(|&place| rows[place as usize] != NO_ROW));
        places.sort_by_key(|&place| rows[place as usize]);
        let (mut distinct, mut starts) = (Vec::new(), vec![0]);
        for alike in places.chunk_by(|&one, &other| rows[one as usize] == rows[other as usize]) {
            starts.push(starts[distinct.len()] + alike.len() as u32);
            distinct.push(rows[alike[0] as usize]);
        }
        let count = distinct.len();
        let lists = self.upload_view([distinct, starts, places].concat()[..].into())?;
        let [rows, starts, places] =
            [0, count, 2 * count + 1].map(|start| Dense(lists.view().columns(start..usize::MAX)));
        let arguments =
            [Dense(values), rows, starts, places, Dense(table), Count(count), Count(width)];
        // SAFETY: the table has every row, and the values every place.
        unsafe {
            self.module.launch("add_rows", values.dtype(), Grid::Cells([count, width]), &arguments)
        }
    }

    fn rms_norm(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        output: ViewMut<'_>,
    ) -> Result<()> {
        let (dtype, rows, width) = (input.dtype(), input.shape()[0], weight.len());
        let pieces = pieces(input, width)?;
        let arguments = [
            Strided(input),
            Dense(weight.having(dtype, weight.shape())?),
            Strided(output.view().having(dtype, input.shape())?),
            Count(rows),
            Count(pieces),
            Count(width),
            Real(eps),
        ];
        // SAFETY: all have one type, and the rows consist of such pieces.
        unsafe { self.module.launch("rms_norm", dtype, Grid::Warps(rows * pieces), &arguments) }
    }

    fn rms_norm_backward(
        &self,
        input: View<'_>,
        weight: View<'_>,
        eps: f32,
        upstream: View<'_>,
        gradient: ViewMut<'_>,
    ) -> Result<Tensor> {
        let (dtype, rows, width) = (input.dtype(), input.shape()[0], weight.len());
        let pieces = pieces(input, width)?;
        let scales = self.empty(F32, [1, rows * pieces])?;
        let arguments = [
            Strided(input),
            Dense(weight.having(dtype, weight.shape())?),
            Strided(upstream.having(dtype, input.shape())?),
            Strided(gradient.view().having(dtype, input.shape())?),
            Dense(scales.view()),
            Count(rows),
            Count(pieces),
            Count(width),
            Real(eps),
        ];
        // SAFETY: all have one type, the rows consist of such pieces, and each piece has a scale.
        unsafe {
            self.module.launch("rms_norm_backward", dtype, Grid::Warps(rows * pieces), &arguments)
        }?;
        Ok(scales)
    }

    fn rms_norm_weight_backward(
        &self,
        input: View<'_>,
        upstream: View<'_>,
        scales: View<'_>,
        gradient: Target<'_>,
    ) -> Result<()> {
        let (dtype, rows) = (input.dtype(), input.shape()[0]);
        let pieces = pieces(input, gradient.view.view().len())?;
        let inputs = [
            Strided(input),
            Strided(upstream.having(dtype, input.shape())?),
            Dense(scales.having(F32, [1, rows * pieces])?),
            Count(pieces),
        ];
        // SAFETY: the rows consist of pieces as wide as the gradient, and each has a scale.
        unsafe { self.sum_over_rows("rms_norm_weight_backward", dtype, &inputs, rows, gradient) }
    }

    fn swiglu(&self, input: View<'_>) -> Result<Tensor> {
        let shape @ [rows, width] = [input.shape()[0], input.shape()[1] / 2];
        let output = self.empty(input.dtype(), shape)?;
        let arguments = [Dense(input), Dense(output.view()), Count(rows), Count(width)];
        // SAFETY: the input has twice the values of the output, which is ours.
        unsafe { self.module.launch("swiglu", input.dtype(), Grid::Cells(shape), &arguments) }?;
        Ok(output)
    }

    fn swiglu_backward(&self, input: View<'_>, upstream: View<'_>) -> Result<Tensor> {
        let (dtype, shape @ [rows, width]) = (upstream.dtype(), upstream.shape());
        let gradient = self.empty(dtype, input.having(dtype, [rows, 2 * width])?.shape())?;
        let arguments =
            [Dense(input), Dense(upstream), Dense(gradient.view()), Count(rows), Count(width)];
        // SAFETY: the input and its gradient, which is ours, are twice as wide as `upstream`.
        unsafe { self.module.launch("swiglu_backward", dtype, Grid::Cells(shape), &arguments) }?;
        Ok(gradient)
    }

    fn attention(
        &self,
        attention: Attention<'_>,
        input: View<'_>,
        _: bool,
    ) -> Result<(Tensor, Probabilities)> {
        Ok((attention::forward(self, attention, input)?, Probabilities::default()))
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
        _: Probabilities,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        attention::backward(self, attention, input, upstream)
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
        let [rows, width] = logits.shape();
        let (targets, pairs) = (self.upload_targets(targets, logits)?, self.empty(F32, [rows, 2])?);
        let arguments =
            [Dense(logits), Dense(targets.view()), Dense(pairs.view()), Count(rows), Count(width)];
        // SAFETY: each row has a pair, and a target within it or none.
        unsafe { self.module.launch("log_sum_exp", None, Grid::Blocks(rows), &arguments) }?;
        Ok(pairs)
    }

    fn cross_entropy(&self, parts: View<'_>, loss: ViewMut<'_>) -> Result<Tensor> {
        let (count, rows) = (parts.shape()[0], parts.shape()[1] / 2);
        let totals = self.empty(F32, [1, rows])?;
        let arguments = [
            Dense(parts.having(F32, [count, 2 * rows])?),
            Dense(totals.view()),
            Dense(loss.view().having(F64, [1, 1])?),
            Count(count),
            Count(rows),
        ];
        // SAFETY: each row has a total, and a pair in each part.
        unsafe { self.module.launch("cross_entropy", None, Grid::Blocks(1), &arguments) }?;
        Ok(totals)
    }

    fn cross_entropy_backward(
        &self,
        logits: Tensor,
        totals: View<'_>,
        targets: &[u32],
        scale: f32,
        dtype: DType,
    ) -> Result<Tensor> {
        let shape @ [rows, width] = logits.shape();
        let targets = self.upload_targets(targets, logits.view())?;
        let narrow = (dtype != F32).then(|| self.empty(dtype, shape)).transpose()?;
        let arguments = [
            Dense(logits.view()),
            Dense(totals.having(F32, [1, rows])?),
            Dense(targets.view()),
            Dense(narrow.as_ref().unwrap_or(&logits).view()),
            Count(rows),
            Count(width),
            Real(scale),
        ];
        // SAFETY: each row has a total and a target, and both tensors are ours.
        unsafe {
            self.module.launch("cross_entropy_backward", dtype, Grid::Cells(shape), &arguments)
        }?;
        Ok(narrow.unwrap_or(logits))
    }

    fn sum_of_squares(&self, values: &[View<'_>]) -> Result<Tensor> {
        let blocks =
            |it: &View<'_>| self.module.blocks(Grid::Blocks(it.len().div_ceil(SQUARES_OF_A_BLOCK)));
        let count = values.iter().map(blocks).sum();
        let (partials, total) = (self.empty(F64, [1, count])?, self.empty(F64, [1, 1])?);
        let mut start = 0;
        for values in values {
            let own = partials.view().columns(start..start + blocks(values));
            let arguments =
                [Dense(values.having(F32, values.shape())?), Count(values.len()), Dense(own)];
            // SAFETY: it is given the values' own length, and each block has a partial sum.
            unsafe {
                self.module.launch("sum_of_squares", None, Grid::Blocks(own.len()), &arguments)
            }?;
            start += own.len();
        }
        let arguments = [Dense(partials.view()), Count(count), Dense(total.view())];
        // SAFETY: both tensors are ours, and it is given their length.
        unsafe { self.module.launch("sum_doubles", None, Grid::Blocks(1), &arguments) }?;
        Ok(total)
    }

    fn exact_squares(&self, values: View<'_>) -> Result<Tensor> {
        let blocks = self.module.blocks(Grid::Blocks(values.len().div_ceil(SQUARES_OF_A_BLOCK)));
        let partials = self.empty(U32, [blocks, DIGITS])?;
        let arguments = [
            Dense(values.having(F32, values.shape())?),
            Count(values.len()),
            Dense(partials.view()),
        ];
        // SAFETY: it is given the values' own length, and each block has a row of digits.
        unsafe { self.module.launch("exact_squares", None, Grid::Blocks(blocks), &arguments) }?;
        Ok(partials)
    }

    fn total(&self, terms: &[&Tensor]) -> Result<f64> {
        let terms = Vec::from_iter(terms.iter().map(|term| term.view()));
        Ok(self.staging.lock().read_doubles(&terms)?.iter().fold(0.0, |sum, term| sum + term))
    }

    fn update(&self, step: OptimizerStep, update: Update<'_>) -> Result<()> {
        let Update { weights, gradient, rows, moments, working } = update;
        let (shape, len) = (weights.view().shape(), weights.view().len());
        let densify = |rows: &[usize]| {
            let rows = rows.iter().map(|&row| u32::try_from(row).map_err(misfit));
            let mut dense = self.zeros(F32, shape)?;
            self.add_rows(gradient, &rows.collect::<Result<Vec<_>>>()?, dense.view_mut())
                .map(|()| dense)
        };
        let dense = rows.map(densify).transpose()?;
        let working = working.as_ref().map(ViewMut::view);
        let dtype = working.map_or(F32, View::dtype);
        let moments = moments.view().flat()?;
        let moment = |index: usize| {
            moments.columns(index * len..(index + 1) * len).having(F32, [1, len]).map(Dense)
        };
        let mut arguments = vec![
            Dense(weights.view().having(F32, shape)?),
            Dense(dense.as_ref().map_or(gradient, Tensor::view).having(F32, shape)?),
            working.map_or(Ok(Null), |it| it.reshape(shape).map(Dense))?,
            Count(len),
        ];
        let kernel = match step {
            OptimizerStep::AdamW(adamw) => {
                arguments.extend([moment(0)?, moment(1)?]);
                arguments.extend(adamw.factors().in_order().map(Real));
                "adamw"
            }
            OptimizerStep::Sgd(sgd) => {
                arguments.push(if moments.is_empty() { Null } else { moment(0)? });
                arguments.extend(
                    [sgd.gradient_scale, sgd.lr, sgd.momentum, sgd.weight_decay]
                        .map(|it| Real(it as f32)),
                );
                "sgd"
            }
        };
        // SAFETY: every array has `len` values, and those that change are borrowed exclusively.
        unsafe { self.module.launch(kernel, dtype, Grid::Threads(len), &arguments) }
    }
}
