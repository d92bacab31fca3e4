//! The output layer and its loss in one, over a vocabulary that the tensor-parallel ranks divide.

use std::ops::Range;

use rankwise_engine::compute::{NO_ROW, Target};

use super::embedding::row_in;
use super::exchange::{Collective, Exchange, Mapping, Transfer, Values};
use super::{Context, Op, Param, Result, Tensor, View, bail, check_ids};
use crate::params::Unsharded;
use crate::{Axis, DType, Mesh};

/// The target that excludes a token from the cross-entropy loss, like PyTorch's `ignore_index`.
pub const NO_TARGET: u32 = NO_ROW;
/// At level 3, the tokens whose logits exist at once. With fewer, the products slow down.
const SMALLEST_CHUNK: usize = 128;
/// Below that level, the logits that exist at once on the ranks that divide a row: a gibibyte.
const MAX_LOGITS: usize = 1 << 28;

/// The most rows whose logits exist at once, for `width` logits a row on the rank that has the most.
pub(crate) fn chunk_rows(level: u8, width: usize, cp_size: usize) -> usize {
    let fitting = MAX_LOGITS / cp_size / width.max(1) / SMALLEST_CHUNK * SMALLEST_CHUNK;
    if level == 3 { SMALLEST_CHUNK } else { fitting.max(SMALLEST_CHUNK) }
}

/// The chunks of `rows`, which are the same on all ranks that divide `vocabulary`.
pub(crate) fn chunks(
    mesh: &Mesh,
    vocabulary: usize,
    rows: usize,
) -> impl Iterator<Item = Range<usize>> + use<> {
    let len =
        chunk_rows(mesh.level(), vocabulary.div_ceil(mesh.tp_size()), mesh.size(Axis::Context));
    (0..rows).step_by(len).map(move |start| start..rows.min(start + len))
}

pub(crate) fn check_targets(targets: &[u32], rows: usize, vocabulary: usize) -> Result<()> {
    if targets.len() != rows {
        bail!("there are {} targets for {rows} rows", targets.len());
    }
    check_ids(targets.iter().copied().filter(|&id| id != NO_TARGET), vocabulary)
}

/// Its output is one `f64`: the sum of the losses of the rows that have a target.
pub(crate) struct CrossEntropy {
    weight: [Param; 1],
    /// This rank's part of the vocabulary.
    pub(crate) own: Range<usize>,
    pub(crate) targets: Vec<u32>,
    /// The rows that have a target. No other has logits.
    scored: Vec<u32>,
    pub(crate) exchange: Exchange,
    /// The loss's own gradient, if that is known beforehand.
    upstream: Option<f32>,
    kept: Option<Kept>,
}

enum Kept {
    /// With a known upstream, each chunk runs backward at once, so that no logits are computed twice.
    Gradient(Tensor),
    Chunks(Vec<Chunk>),
}

struct Chunk {
    /// Among the scored rows.
    rows: Range<usize>,
    /// Each row's log-sum-exp over the whole vocabulary.
    totals: Tensor,
    logits: Option<Tensor>,
}

/// What the logits are the product of.
#[derive(Clone, Copy)]
struct Factors<'a> {
    scored: View<'a>,
    weight: View<'a>,
}

impl CrossEntropy {
    /// For this rank's `rows`. All ranks give all targets.
    pub(crate) fn new(
        context: &Context,
        rows: usize,
        weight: &Param,
        targets: &[u32],
        upstream: Option<f32>,
    ) -> Result<Self> {
        Ok(Self {
            exchange: context.exchange(Mapping::into_layer(context.mesh()).forward, rows)?,
            own: weight.range_of(0)?,
            weight: [weight.clone()],
            scored: (0..)
                .zip(targets)
                .filter(|(_, target)| **target != NO_TARGET)
                .map(|(row, _)| row)
                .collect(),
            targets: targets.to_vec(),
            upstream,
            kept: None,
        })
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.weight[0].variable().whole_shape()[0]
    }

    /// A narrow weight is widened whole only if several chunks would each have to do that in tiles.
    fn unshard(&self, context: &Context) -> crate::Result<Unsharded> {
        match chunks(context.mesh(), self.vocabulary(), self.scored.len()).nth(1) {
            Some(_) => self.weight[0].unshard(),
            None => self.weight[0].unshard_stored(),
        }
    }

    fn scored_rows<'a>(&self, context: &Context, input: View<'a>) -> crate::Result<Values<'a>> {
        let gather = Mapping::into_layer(context.mesh()).forward;
        let all = self.exchange.run(context.compute(), gather, Values::Borrowed(input))?;
        if self.scored.len() == self.targets.len() {
            return Ok(all);
        }
        context.kernels().gather_rows(all.view(), &self.scored).map(Values::Owned)
    }

    /// Where the targets of some scored rows are among this rank's logits.
    fn own_targets(&self, rows: Range<usize>) -> Vec<u32> {
        self.scored[rows].iter().map(|&row| row_in(&self.own, self.targets[row as usize])).collect()
    }

    fn logits(
        &self,
        context: &Context,
        factors: Factors<'_>,
        rows: Range<usize>,
    ) -> crate::Result<Tensor> {
        let mut logits = context.kernels().empty(DType::F32, [rows.len(), self.own.len()])?;
        context
            .linear(factors.scored.rows(rows), factors.weight, logits.view_mut())
            .map(|()| logits)
    }

    /// Adds a chunk's losses to `loss`. Two numbers a row travel, and no logits.
    fn score(
        &self,
        context: &Context,
        factors: Factors<'_>,
        rows: Range<usize>,
        loss: &mut Tensor,
    ) -> crate::Result<Chunk> {
        let (kernels, logits) = (context.kernels(), self.logits(context, factors, rows.clone())?);
        let own = kernels.log_sum_exp(logits.view(), &self.own_targets(rows.clone()))?;
        let own = Values::Owned(own.reshape([1, 2 * rows.len()])?);
        let parts = Exchange::of_single_rows(context.mesh()).run(
            context.compute(),
            Collective::AllGather,
            own,
        )?;
        Ok(Chunk {
            rows,
            totals: kernels.cross_entropy(parts.view(), loss.view_mut())?,
            logits: Some(logits),
        })
    }

    /// Stores the weight's gradient, and gives the input's, which travels during the last product.
    fn gradients(
        &self,
        context: &Context,
        factors: Factors<'_>,
        chunks: impl Iterator<Item = crate::Result<Chunk>>,
        upstream: f32,
    ) -> crate::Result<Tensor> {
        let (kernels, Factors { scored, weight }) = (context.kernels(), factors);
        let (mut of_scored, mut leaving) = (kernels.empty(scored.dtype(), scored.shape())?, None);
        for chunk in chunks {
            let Chunk { rows, totals, logits } = chunk?;
            let logits = logits.map_or_else(|| self.logits(context, factors, rows.clone()), Ok)?;
            let targets = self.own_targets(rows.clone());
            let of_logits = kernels.cross_entropy_backward(
                logits,
                totals.view(),
                &targets,
                upstream,
                scored.dtype(),
            )?;
            context.linear_backward(
                of_logits.view(),
                weight,
                of_scored.view_mut().rows(rows.clone()).into(),
            )?;
            if rows.end == self.scored.len() {
                leaving = Some(self.send_back(context, std::mem::take(&mut of_scored))?);
            }
            context.write(&self.weight[0], |sum| {
                context.matmul(of_logits.view().t(), scored.rows(rows), sum)
            })?;
        }
        if leaving.is_none() {
            // The weight has been used, though for no row.
            context.write(
                &self.weight[0],
                |Target { view, adds }| if adds { Ok(()) } else { kernels.fill(view, 0.0) },
            )?;
        }
        leaving.map_or_else(|| self.send_back(context, of_scored), Ok)?.wait()?.into_tensor(kernels)
    }

    /// Spreads the scored rows' gradient over all rows, and starts its sum over the ranks.
    fn send_back(
        &self,
        context: &Context,
        mut gradient: Tensor,
    ) -> crate::Result<Transfer<'static>> {
        if self.scored.len() < self.targets.len() {
            let mut places = vec![NO_ROW; self.targets.len()];
            (0..).zip(&self.scored).for_each(|(place, &row)| places[row as usize] = place);
            gradient = context.kernels().gather_rows(gradient.view(), &places)?;
        }
        self.exchange.start(
            context.compute(),
            Mapping::into_layer(context.mesh()).backward,
            Values::Owned(gradient),
        )
    }
}

impl Op for CrossEntropy {
    fn parameters(&self) -> &[Param] {
        &self.weight
    }

    fn check(&self, [tokens, width]: [usize; 2]) -> Result<()> {
        self.weight[0].check_width(width)?;
        let rows =
            self.exchange.rows_after(Mapping::into_layer(&self.exchange.mesh).forward, tokens);
        check_targets(&self.targets, rows, self.vocabulary())
    }

    fn forward(&mut self, context: &Context, input: View<'_>) -> Result<Tensor> {
        let (scored, weight) = (self.scored_rows(context, input)?, self.unshard(context)?);
        let factors = Factors { scored: scored.view(), weight: weight.view()? };
        let mut loss = context.kernels().zeros(DType::F64, [1, 1])?;
        let chunks = chunks(context.mesh(), self.vocabulary(), self.scored.len());
        let chunks = chunks.map(|rows| self.score(context, factors, rows, &mut loss));
        let lighten = |Chunk { rows, totals, logits }| {
            let is_only = rows.len() == self.scored.len() && context.mesh().level() < 3;
            Chunk { rows, totals, logits: logits.filter(|_| is_only) }
        };
        self.kept = Some(match self.upstream {
            Some(upstream) => Kept::Gradient(self.gradients(context, factors, chunks, upstream)?),
            None => {
                Kept::Chunks(chunks.map(|chunk| chunk.map(lighten)).collect::<crate::Result<_>>()?)
            }
        });
        Ok(loss)
    }

    fn backward(
        &mut self,
        context: &Context,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        let gradient = match self.kept.take() {
            None => bail!("a loss can run backward only once"),
            Some(Kept::Gradient(gradient)) => gradient,
            Some(Kept::Chunks(chunks)) => {
                let upstream = context.params.compute.to_vec(upstream)?[0];
                let (scored, weight) = (self.scored_rows(context, input)?, self.unshard(context)?);
                let factors = Factors { scored: scored.view(), weight: weight.view()? };
                self.gradients(context, factors, chunks.into_iter().map(Ok), upstream)?
            }
        };
        context.close_use(&self.weight[0], |_| Ok(()))?;
        Ok(gradient)
    }
}
