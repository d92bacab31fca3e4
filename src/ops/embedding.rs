//! The lookup of tokens in a table whose rows the tensor-parallel ranks divide.

use std::ops::Range;

use rankwise_engine::compute::NO_ROW;

use super::exchange::{Exchange, Mapping, Values};
use super::{Context, Op, Param, Result, Tensor, View, bail};

/// It brings its own input, and ignores the one that it is given.
pub(crate) struct Embedding {
    table: [Param; 1],
    /// The tokens whose rows are on this rank.
    pub(crate) own: Range<usize>,
    pub(crate) tokens: Vec<u32>,
    /// This token adds nothing to the gradient.
    pub(crate) padding: Option<u32>,
    exchange: Exchange,
}

pub(crate) fn check_ids(mut ids: impl Iterator<Item = u32>, vocabulary: usize) -> Result<()> {
    match ids.find(|&id| id as usize >= vocabulary) {
        Some(id) => bail!("token {id} is not in a vocabulary of {vocabulary}"),
        None => Ok(()),
    }
}

/// A token's row in a part of the vocabulary, or [`NO_ROW`].
pub(super) fn row_in(part: &Range<usize>, token: u32) -> u32 {
    if part.contains(&(token as usize)) { token - part.start as u32 } else { NO_ROW }
}

/// The places of the rows that are not [`NO_ROW`], and those rows.
fn present(rows: &[u32]) -> (Vec<u32>, Vec<usize>) {
    (0..)
        .zip(rows)
        .filter(|(_, row)| **row != NO_ROW)
        .map(|(place, &row)| (place, row as usize))
        .unzip()
}

impl Embedding {
    pub(crate) fn new(
        context: &Context,
        table: &Param,
        tokens: &[u32],
        padding: Option<u32>,
    ) -> Result<Self> {
        table.check_width(table.shape().last().map_or(1, |&width| width.max(1)))?;
        check_ids(tokens.iter().copied(), table.variable().whole_shape()[0])?;
        let exchange =
            context.exchange(Mapping::out_of_layer(context.mesh()).forward, tokens.len())?;
        Ok(Self {
            own: table.range_of(0)?,
            table: [table.clone()],
            tokens: tokens.to_vec(),
            padding,
            exchange,
        })
    }

    /// Each token's row on this rank, if it has one and is not `skipped`.
    fn rows(&self, skipped: Option<u32>) -> Vec<u32> {
        let row =
            |&token: &u32| if Some(token) == skipped { NO_ROW } else { row_in(&self.own, token) };
        self.tokens.iter().map(row).collect()
    }

    /// Of a sparse table, servers send only the rows that are used.
    fn pull(&self, context: &Context, rows: &[u32]) -> Result<Tensor> {
        let ([table], compute, (places, wanted)) =
            (&self.table, &context.params.compute, present(rows));
        let pulled = Tensor::from(table.params.store().host_rows(table.index, &wanted)?);
        let pulled = compute.to_device(pulled.reshape([wanted.len(), table.shape()[1]])?)?;
        let mut rows = vec![NO_ROW; rows.len()];
        (0..).zip(places).for_each(|(row, place)| rows[place as usize] = row);
        Ok(compute.kernels.gather_rows(pulled.view(), &rows)?)
    }
}

impl Op for Embedding {
    fn parameters(&self) -> &[Param] {
        &self.table
    }

    fn check(&self, _: [usize; 2]) -> Result<()> {
        Ok(())
    }

    fn forward(&mut self, context: &Context, _: View<'_>) -> Result<Tensor> {
        let ([table], kernels, rows) = (&self.table, context.kernels(), self.rows(None));
        let is_remote = table.params.store().is_remote(table.index);
        let own = if is_remote {
            self.pull(context, &rows)?
        } else {
            let own = kernels.gather_rows(table.unshard_stored()?.view()?, &rows)?;
            kernels.to_dtype(own, context.compute().precision)?
        };
        let sum = self.exchange.run(
            context.compute(),
            Mapping::out_of_layer(context.mesh()).forward,
            Values::Owned(own),
        )?;
        Ok(sum.into_tensor(kernels)?)
    }

    fn backward(&mut self, context: &Context, _: View<'_>, upstream: View<'_>) -> Result<Tensor> {
        let ([table], kernels, rows) = (&self.table, context.kernels(), self.rows(self.padding));
        if !table.requires_grad() {
            context.close_use(table, |_| Ok(()))?;
            return Ok(kernels.empty(upstream.dtype(), [0, 0])?);
        }
        let gather = Mapping::out_of_layer(context.mesh()).backward;
        let upstream = self.exchange.run(context.compute(), gather, Values::Borrowed(upstream))?;
        context.close_use(table, |reducer| {
            if !table.variable().is_sparse {
                return reducer.add_rows(table.index, &rows, upstream.view());
            }
            let (places, rows) = present(&rows);
            let values =
                context.params.compute.take_vec(kernels.gather_rows(upstream.view(), &places)?)?;
            reducer.add_row_slices(table.index, &rows, &values)
        })?;
        Ok(kernels.empty(upstream.view().dtype(), [0, 0])?)
    }
}
