//! The embedding and the loss, whose vocabulary the ranks divide. No rank ever has all logits.

use std::ops::Range;

use candle_core::{D, DType, Error, Module, Result, Tensor, bail};
use candle_nn::Init;

use super::linear::multiply;
use super::mappings::{along, gather, pair};
use super::shards::Weight;
use super::{ColumnLinear, Shards, token_axis};
use crate::Mesh;
use crate::nn::data_parallel::to_host;
use crate::nn::recompute::recomputed;
use crate::ops::check_ids;
use crate::ops::cross_entropy::{NO_TARGET, check_targets, chunks};
use crate::ops::exchange::{Collective, Exchange, Mapping};

/// A replacement for `candle_nn::Embedding` in which each tensor-parallel rank holds its [`share`](Mesh::share) of the
/// vocabulary, like Megatron's `VocabParallelEmbedding`. Every rank must pass all tokens.
#[derive(Clone, Debug)]
pub struct Embedding(Weight);

impl Embedding {
    /// Loads this rank's rows of a table of the shape `[vocabulary, width]` from `shards`. It fails if `vocabulary` is
    /// below `tp_size`.
    pub fn new(vocabulary: usize, width: usize, shards: &Shards) -> Result<Self> {
        let (own, first) =
            (Some((0, shards.share(vocabulary)?)), Init::Randn { mean: 0.0, stdev: 1.0 });
        shards.weight("weight", &[vocabulary, width], own, first).map(Self)
    }

    /// Returns an output layer (LM head) without bias, whose weight is tied to this embedding's table.
    pub fn tied_head(&self) -> ColumnLinear {
        ColumnLinear { weight: self.0.clone(), bias: None, gathers: false }
    }
}

impl Module for Embedding {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let (ids, Weight { mesh, tensor, variable }) = (ids_of(tokens)?, &self.0);
        check_ids(ids.iter().copied(), variable.whole_shape()[0])?;
        look_up(mesh, (tensor, self.0.first_row()), (&ids, tokens.dims()), None)
    }
}

/// Negative ones, such as PyTorch's -100, become [`NO_TARGET`].
fn ids_of(tensor: &Tensor) -> Result<Vec<u32>> {
    if !tensor.dtype().is_int() {
        bail!("tokens must be whole numbers, not {:?}", tensor.dtype());
    }
    let ids = to_host::<i64>(tensor)?.into_iter();
    ids.map(|id| if id < 0 { Ok(NO_TARGET) } else { u32::try_from(id).map_err(Error::wrap) })
        .collect()
}

/// Columns with each id's place in `own`, or else 0, and with whether it is there.
fn locate(ids: &[u32], own: Range<usize>, like: &Tensor) -> Result<[Tensor; 2]> {
    let is_own = |id: &u32| own.contains(&(*id as usize));
    let places = ids.iter().map(|id| if is_own(id) { id - own.start as u32 } else { 0 });
    let places = Tensor::from_iter(places, like.device())?.unsqueeze(1)?;
    Ok([places, column(ids.iter().map(is_own), like)?])
}

fn column(flags: impl Iterator<Item = bool>, like: &Tensor) -> Result<Tensor> {
    Tensor::from_iter(flags.map(u8::from), like.device())?.unsqueeze(1)
}

/// `values` in the rows that `flags` marks, and zeros elsewhere.
fn only(flags: &Tensor, values: &Tensor) -> Result<Tensor> {
    flags.broadcast_as(values.shape())?.where_cond(values, &values.zeros_like()?)
}

/// `table` has the rows of the tokens from `first` on.
pub(in crate::nn) fn look_up(
    mesh: &Mesh,
    (table, first): (&Tensor, usize),
    (ids, shape): (&[u32], &[usize]),
    padding: Option<u32>,
) -> Result<Tensor> {
    let [places, is_own] = locate(ids, first..first + table.dim(0)?, table)?;
    let mut rows = only(&is_own, &table.index_select(&places.squeeze(1)?, 0)?)?;
    if padding.is_some() {
        let is_padding = column(ids.iter().map(|&id| Some(id) == padding), table)?;
        rows = is_padding.broadcast_as(rows.shape())?.where_cond(&rows.detach(), &rows)?;
    }
    let rows = rows.reshape([shape, &[table.dim(1)?]].concat())?;
    along(mesh, Mapping::out_of_layer(mesh), &rows, token_axis(&rows))
}

/// Returns the mean cross-entropy loss of `logits` whose last axis is this rank's share of the vocabulary. It replaces
/// `candle_nn::loss::cross_entropy`, and like Megatron's `vocab_parallel_cross_entropy` it never gathers the logits.
///
/// Targets that are negative or [`NO_TARGET`] are ignored. If all are ignored, the loss is 0.
pub fn cross_entropy(mesh: &Mesh, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    let (width, targets) = (logits.dim(D::Minus1)?, ids_of(targets)?);
    let (shares, logits) =
        (Exchange::before(Collective::AllGather, mesh, width)?, logits.reshape(((), width))?);
    check_targets(&targets, logits.dim(0)?, shares.all())?;
    mean(&sum_of_losses(mesh, &logits, shares.own().start, &targets)?, &targets)
}

fn mean(sum: &Tensor, targets: &[u32]) -> Result<Tensor> {
    sum / targets.iter().filter(|&&id| id != NO_TARGET).count().max(1) as f64
}

fn log_sum_exp(rows: &Tensor) -> Result<Tensor> {
    // A rank whose logits are all masked has no finite peak, and must not give the logarithm of 0.
    let peak = rows.detach().max_keepdim(1)?.maximum(f32::MIN)?;
    rows.broadcast_sub(&peak)?.exp()?.sum_keepdim(1)?.maximum(0.5_f32)?.log()? + peak
}

/// Two numbers a row travel.
fn sum_of_losses(mesh: &Mesh, logits: &Tensor, first: usize, targets: &[u32]) -> Result<Tensor> {
    let logits = logits.to_dtype(DType::F32)?.contiguous()?;
    let [places, is_own] = locate(targets, first..first + logits.dim(1)?, &logits)?;
    let own =
        Tensor::stack(&[log_sum_exp(&logits)?, only(&is_own, &logits.gather(&places, 1)?)?], 0)?;
    let all = gather(mesh, &own, 2)?;
    let losses = (log_sum_exp(&all.get(0)?)? - all.get(1)?.sum_keepdim(1)?)?;
    only(&column(targets.iter().map(|&id| id != NO_TARGET), &logits)?, &losses)?.sum_all()
}

/// The summed loss of an output layer that has the rows of a `vocabulary` from `first` on.
pub(in crate::nn) fn summed_loss(
    exchange: &Exchange,
    input: &Tensor,
    (weight, bias): (&Tensor, Option<&Tensor>),
    first: usize,
    vocabulary: usize,
    targets: &[u32],
) -> Result<Tensor> {
    let mesh = &exchange.mesh;
    let rows = pair(exchange, Mapping::into_layer(mesh), input, token_axis(input))?;
    let rows = rows.reshape(((), input.dim(D::Minus1)?))?;
    // No rows are one empty chunk.
    let losses = chunks(mesh, vocabulary, targets.len().max(1)).map(|chunk| {
        let chunk = chunk.start..chunk.end.min(targets.len());
        let rows = rows.narrow(0, chunk.start, chunk.len())?;
        let (own, weight, bias, targets) =
            (mesh.clone(), weight.clone(), bias.cloned(), targets[chunk].to_vec());
        let loss = move |rows: &Tensor| {
            let logits = multiply(&own, rows, &weight.t()?)?;
            let logits =
                bias.as_ref().map_or(Ok(logits.clone()), |bias| logits.broadcast_add(bias))?;
            sum_of_losses(&own, &logits, first, &targets)
        };
        if mesh.level() == 3 {
            recomputed(mesh, &rows, 1, move |_, rows| loss(rows))
        } else {
            loss(&rows)
        }
    });
    Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?.sum_all()
}

pub(super) fn mean_loss(
    head: &Weight,
    bias: Option<&Tensor>,
    input: &Tensor,
    targets: &Tensor,
) -> Result<Tensor> {
    let (enter, targets) = (Mapping::into_layer(&head.mesh).forward, ids_of(targets)?);
    let vocabulary = head.variable.whole_shape()[0];
    let tokens = input.dim(D::Minus2)?;
    let exchange = Exchange::before(enter, &head.mesh, tokens)?;
    let rows = input.dims()[..token_axis(input)].iter().product::<usize>()
        * exchange.rows_after(enter, tokens);
    check_targets(&targets, rows, vocabulary)?;
    mean(
        &summed_loss(
            &exchange,
            input,
            (&head.tensor, bias),
            head.first_row(),
            vocabulary,
            &targets,
        )?,
        &targets,
    )
}

/// Returns the token with the largest logit in each row, as a `u32` index into the whole vocabulary. Ties go to the
/// lowest index. The last axis of `logits` is this rank's share of the vocabulary, so this is a collective of the
/// tensor-parallel ranks.
pub fn argmax(mesh: &Mesh, logits: &Tensor) -> Result<Tensor> {
    let width = logits.dim(D::Minus1)?;
    let first = Exchange::before(Collective::AllGather, mesh, width)?.own().start;
    let better = |best: [f64; 2], next: [f64; 2]| if next[0] > best[0] { next } else { best };
    let best_of = |row: &[f32]| {
        let candidates = (first..).zip(row).map(|(id, &logit)| [logit.into(), id as f64]);
        candidates.fold([f64::NEG_INFINITY, first as f64], better)
    };
    let own = Vec::from_iter(to_host::<f32>(logits)?.chunks(width).map(best_of));
    let all = gather_pairs(mesh, &own)?;
    let best =
        |row: usize| all[row..].iter().step_by(own.len()).copied().fold(all[row], better)[1] as u32;
    Tensor::from_iter((0..own.len()).map(best), logits.device())?
        .reshape(&logits.dims()[..logits.rank() - 1])
}

/// All ranks' pairs, end to end.
fn gather_pairs(mesh: &Mesh, own: &[[f64; 2]]) -> Result<Vec<[f64; 2]>> {
    let mut all = own.repeat(mesh.tp_size());
    if let Some(group) = mesh.tensor().map(|group| group.named("the vocabulary's shares")) {
        group
            .blocking()
            .all_gather(own.as_flattened(), all.as_flattened_mut())
            .map_err(Error::wrap)?;
    }
    Ok(all)
}
