//! A use of each kernel that runs on any device, with the same inputs.

use std::fmt;

use rankwise::{DType, Result};
use rankwise_engine::compute::{
    Attended, Attention, Kernels, KeyBlock, Mask, NO_ROW, Target, Tensor, Update, View,
};
use rankwise_engine::mix::mix;
use rankwise_engine::update::{Method, Rates};

/// Inputs lie between -1 and 1, so a result that is much smaller has only their rounding in it.
pub(super) const SMALLEST_SCALE: f32 = 0.05;

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) tokens: usize,
    pub(super) width: usize,
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.tokens, self.width)
    }
}

/// Runs kernels on inputs that are on the device already, and gives their results.
type Run<'a> = Box<dyn FnMut() -> Result<Vec<Tensor>> + 'a>;

pub(super) struct Twin {
    pub(super) name: &'static str,
    pub(super) prepare: fn(&dyn Kernels, DType, Size) -> Result<Run<'_>>,
}

const fn twin(
    name: &'static str,
    prepare: fn(&dyn Kernels, DType, Size) -> Result<Run<'_>>,
) -> Twin {
    Twin { name, prepare }
}

pub(super) const ALL: [Twin; 13] = [
    twin("casts", casts),
    twin("sums", sums),
    twin("matmul", matmul),
    twin("embedding", embedding),
    twin("rms norm", rms_norm),
    twin("swiglu", swiglu),
    twin("dropout", dropout),
    twin("attention", |kernels, dtype, size| attention(kernels, dtype, size, Keys::All)),
    twin("windows", |kernels, dtype, size| attention(kernels, dtype, size, Keys::Window)),
    twin("ring", |kernels, dtype, size| attention(kernels, dtype, size, Keys::Blocks)),
    twin("loss", loss),
    twin("adamw", |kernels, dtype, size| {
        optimizer(kernels, dtype, size, Method::AdamW { betas: [0.9, 0.99], eps: 1e-6 })
    }),
    twin("sgd", |kernels, dtype, size| optimizer(kernels, dtype, size, Method::Sgd(0.9))),
];

/// Values from -1 to 1, which `bf16` holds exactly.
fn random(kernels: &dyn Kernels, dtype: DType, shape: [usize; 2], seed: u64) -> Result<Tensor> {
    let values =
        (0..shape[0] * shape[1]).map(|index| (mix(seed, index as u64) % 257) as f32 / 128.0 - 1.0);
    let wide = kernels.upload(Tensor::from(Vec::from_iter(values)).reshape(shape)?)?;
    kernels.cast(wide.view(), dtype)
}

/// All but the first column, so that its rows have gaps and are not aligned.
fn inner(padded: &Tensor) -> View<'_> {
    padded.view().columns(1..usize::MAX)
}

/// `count` rows below `limit`, with repeats and with some that are none.
fn rows(count: usize, limit: usize) -> Vec<u32> {
    (0..count as u64)
        .map(|place| if place % 7 == 3 { NO_ROW } else { (mix(9, place) % limit as u64) as u32 })
        .collect()
}

fn casts(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let values = (0..tokens * (width + 1))
        .map(|index| (mix(1, index as u64) % 100_003) as f32 / 50_000.0 - 1.0);
    let values =
        kernels.upload(Tensor::from(Vec::from_iter(values)).reshape([tokens, width + 1])?)?;
    // No op computes in f16, so it takes the turn of f32.
    let narrow = if dtype == DType::F32 { DType::F16 } else { dtype };
    Ok(Box::new(move || {
        let (rounded, mut filled) =
            (kernels.cast(inner(&values), narrow)?, kernels.empty(DType::F32, [tokens, width])?);
        kernels.fill(filled.view_mut(), 0.5)?;
        let copied = kernels.cast(rounded.view(), narrow)?;
        // As `f32`, a wrong rounding is beyond the tolerance.
        Ok(vec![
            kernels.cast(copied.view(), DType::F32)?,
            kernels.cast(inner(&values), DType::F32)?,
            filled,
        ])
    }))
}

fn sums(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let (values, wide) = (
        random(kernels, dtype, [tokens, width + 1], 1)?,
        random(kernels, DType::F32, [tokens, width], 2)?,
    );
    Ok(Box::new(move || {
        let (mut added, mut sum) =
            (kernels.cast(wide.view(), dtype)?, kernels.empty(DType::F32, [1, width])?);
        kernels.add(inner(&values), added.view_mut())?;
        kernels.add(inner(&values).rows(0..1), added.view_mut())?;
        kernels.sum_rows(inner(&values), sum.view_mut().into())?;
        kernels.sum_rows(added.view(), Target { view: sum.view_mut(), adds: true })?;
        let squares = kernels.sum_of_squares(&[wide.view(), wide.view().rows(0..1)])?;
        let squares = kernels.total(&[&squares, &squares])?;
        // Even the lowest digits must be the host's.
        let exact = kernels.exact_total(&[&kernels.exact_squares(wide.view())?])?;
        let bits = exact.0.map(|digit| (0..32).map(move |bit| (digit >> bit & 1) as f32));
        let exact = kernels.upload(Vec::from_iter(bits.into_iter().flatten()).into())?;
        Ok(vec![added, sum, kernels.upload(vec![squares as f32].into())?, exact])
    }))
}

/// The three products of a linear layer. Only odd sizes get gaps, so that the others are timed as a step has them.
fn matmul(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let (gap, outputs) = (width % 2, width + 2 * (width % 2));
    let (input, weight) = (
        random(kernels, dtype, [tokens, width + gap], 1)?,
        random(kernels, dtype, [outputs, width], 2)?,
    );
    let upstream = random(kernels, dtype, [tokens, outputs], 3)?;
    Ok(Box::new(move || {
        let (input, upstream) = (input.view().columns(gap..usize::MAX), upstream.view());
        let (mut output, mut of_input) = (
            kernels.zeros(dtype, [tokens, outputs + gap])?,
            kernels.empty(dtype, [tokens, width])?,
        );
        let mut of_weight = kernels.cast(weight.view(), DType::F32)?;
        kernels.matmul(
            input.into(),
            weight.view().t(),
            output.view_mut().columns(gap..usize::MAX).into(),
        )?;
        kernels.matmul(upstream.into(), weight.view().into(), of_input.view_mut().into())?;
        kernels.matmul(
            upstream.t(),
            input.into(),
            Target { view: of_weight.view_mut(), adds: true },
        )?;
        Ok(vec![output, of_input, of_weight])
    }))
}

fn embedding(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let (table, ids) =
        (random(kernels, dtype, [tokens / 2 + 1, width], 1)?, rows(tokens, tokens / 2 + 1));
    Ok(Box::new(move || {
        let (gathered, mut sums) =
            (kernels.gather_rows(table.view(), &ids)?, kernels.cast(table.view(), DType::F32)?);
        kernels.add_rows(gathered.view(), &ids, sums.view_mut())?;
        Ok(vec![gathered, sums])
    }))
}

fn rms_norm(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    // Odd widths are heads, of which a row has several. With one value, a head would have no gradient.
    let (pieces, width) = (1 + 2 * (width % 2), width.max(2));
    let [input, upstream] =
        [1, 2].map(|seed| random(kernels, dtype, [tokens, pieces * width + 1], seed));
    let (input, upstream, weight) = (input?, upstream?, random(kernels, dtype, [1, width], 3)?);
    Ok(Box::new(move || {
        let (input, upstream, weight) = (inner(&input), inner(&upstream), weight.view());
        let (mut output, mut of_input) =
            (kernels.empty(dtype, input.shape())?, kernels.empty(dtype, input.shape())?);
        let mut of_weight = kernels.empty(DType::F32, [1, width])?;
        kernels.rms_norm(input, weight, 1e-3, output.view_mut())?;
        let scales =
            kernels.rms_norm_backward(input, weight, 1e-3, upstream, of_input.view_mut())?;
        kernels.rms_norm_weight_backward(
            input,
            upstream,
            scales.view(),
            of_weight.view_mut().into(),
        )?;
        Ok(vec![output, of_input, of_weight])
    }))
}

fn swiglu(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let (input, upstream) = (
        random(kernels, dtype, [tokens, 2 * width], 1)?,
        random(kernels, dtype, [tokens, width], 2)?,
    );
    Ok(Box::new(move || {
        Ok(vec![
            kernels.swiglu(input.view())?,
            kernels.swiglu_backward(input.view(), upstream.view())?,
        ])
    }))
}

fn dropout(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let values = random(kernels, dtype, [tokens, width + 1], 1)?;
    let mask =
        Mask { key: u64::MAX - 5, threshold: u64::MAX / 4 * 3, first_column: 3, width: width + 7 };
    Ok(Box::new(move || {
        let mut result = kernels.empty(dtype, [tokens, width])?;
        kernels.scale(inner(&values), 0.5, Mask::default(), result.view_mut().into())?;
        kernels.scale(inner(&values), 4.0, mask, Target { view: result.view_mut(), adds: true })?;
        Ok(vec![result])
    }))
}

#[derive(Clone, Copy, PartialEq)]
enum Keys {
    All,
    /// Within a window. The last tokens of the first sequence also attend to a cache.
    Window,
    /// One block after another, as under context parallelism.
    Blocks,
}

fn attention(
    kernels: &dyn Kernels,
    dtype: DType,
    Size { tokens, width: all }: Size,
    keys: Keys,
) -> Result<Run<'_>> {
    let (queries, key_values, width) = if all % 2 == 1 {
        (6, 2, (all % 64).next_multiple_of(2))
    } else {
        (all / 64, all / 256, 64)
    };
    // Two sequences of one length and a short one, or many of 1024.
    let len = (tokens / 2).clamp(1, 1024);
    let sequences =
        Vec::from_iter((0..tokens).step_by(len).map(|start| start..tokens.min(start + len)));
    let input = random(kernels, dtype, [tokens, (queries + 2 * key_values) * width], 1)?;
    let (upstream, rope) = (
        random(kernels, dtype, [tokens, queries * width], 2)?,
        random(kernels, DType::F32, [len, width], 3)?,
    );
    let has_window = keys == Keys::Window;
    Ok(Box::new(move || {
        let (window, rope) = (if has_window { len.div_ceil(3) } else { usize::MAX }, rope.view());
        let attention =
            Attention { queries, key_values, width, sequences: &sequences, rope, window };
        if keys == Keys::Blocks {
            return in_blocks(kernels, attention, input.view(), upstream.view());
        }
        let (output, kept) = kernels.attention(attention, input.view(), false)?;
        let mut results = vec![
            output,
            kernels.attention_backward(attention, input.view(), kept, upstream.view())?,
        ];
        if has_window {
            let (first, edge) = (input.view().rows(0..len), queries * width);
            let last = first.rows(len / 2..len).columns(0..edge);
            results.push(kernels.cached_attention(
                attention,
                last,
                first.columns(edge..usize::MAX),
            )?);
        }
        Ok(results)
    }))
}

/// The second block has other columns of the input as its keys, which come after their queries.
fn in_blocks(
    kernels: &dyn Kernels,
    attention: Attention<'_>,
    input: View<'_>,
    upstream: View<'_>,
) -> Result<Vec<Tensor>> {
    let (rope, [tokens, edge]) = (attention.rope, upstream.shape());
    let own = KeyBlock { key_values: input.columns(edge..usize::MAX), rope, is_later: false };
    let key_values = input.columns(0..own.key_values.shape()[1]);
    let blocks = [own, KeyBlock { key_values, rope, is_later: true }];
    let mut merged = kernels.zeros(DType::F32, upstream.shape())?;
    let mut log_sums = kernels.empty(DType::F32, [tokens, attention.queries])?;
    kernels.fill(log_sums.view_mut(), f32::MIN)?;
    for block in blocks {
        kernels.attend_to_block(attention, input, block, merged.view_mut(), log_sums.view_mut())?;
    }
    let output = kernels.cast(merged.view(), input.dtype())?;
    let result = Attended { output: output.view(), log_sums: log_sums.view() };
    let backward = |block| {
        let terms = kernels.attend_to_block_backward(attention, input, block, result, upstream)?;
        kernels.cast(terms.view(), input.dtype())
    };
    let rounded = kernels.cast(log_sums.view(), input.dtype())?;
    Ok(vec![backward(blocks[0])?, backward(blocks[1])?, output, rounded])
}

/// Over two parts of a vocabulary, of which the second has no targets.
fn loss(kernels: &dyn Kernels, dtype: DType, Size { tokens, width }: Size) -> Result<Run<'_>> {
    let (own, other) = (
        random(kernels, DType::F32, [tokens, width], 1)?,
        random(kernels, DType::F32, [tokens, 3], 2)?,
    );
    let targets = rows(tokens, width);
    Ok(Box::new(move || {
        let (mut parts, mut loss) =
            (kernels.empty(DType::F32, [2, 2 * tokens])?, kernels.zeros(DType::F64, [1, 1])?);
        for (part, (logits, targets)) in
            [(&own, &targets), (&other, &vec![NO_ROW; tokens])].into_iter().enumerate()
        {
            let pairs = kernels.log_sum_exp(logits.view(), targets)?;
            kernels.copy(pairs.view().flat()?, parts.view_mut().rows(part..part + 1))?;
        }
        let totals = kernels.cross_entropy(parts.view(), loss.view_mut())?;
        let logits = kernels.cast(own.view(), DType::F32)?;
        Ok(vec![
            kernels.cross_entropy_backward(logits, totals.view(), &targets, 2.0, dtype)?,
            totals,
            loss,
        ])
    }))
}

/// Two steps, of which the second reads the moments of the first.
fn optimizer(
    kernels: &dyn Kernels,
    dtype: DType,
    Size { tokens, width }: Size,
    method: Method,
) -> Result<Run<'_>> {
    let shape = [tokens, width];
    let (first, gradient) =
        (random(kernels, DType::F32, shape, 1)?, random(kernels, DType::F32, shape, 2)?);
    Ok(Box::new(move || {
        let mut weights = kernels.cast(first.view(), DType::F32)?;
        let mut moments = kernels.zeros(DType::F32, [1, method.moments() * first.len()])?;
        let mut working =
            kernels.empty(if dtype == DType::F32 { DType::F16 } else { dtype }, shape)?;
        for number in 1..=2 {
            let step = method.step(0.1, number, Rates { lr: 0.05, gradient_scale: 0.7 });
            let (weights, moments, working) =
                (weights.view_mut(), moments.view_mut(), (number == 2).then(|| working.view_mut()));
            kernels.update(
                step,
                Update { weights, gradient: gradient.view(), rows: None, moments, working },
            )?;
        }
        Ok(vec![weights, moments, working])
    }))
}
