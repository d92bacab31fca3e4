use candle_core::{Result, Shape, Tensor};

use super::{Op, Pool, Tape, check_ids};
use crate::nn::{self, Parameter, Pass};

impl Pass {
    /// The row of `table` for each token. The `padding` token adds nothing to the gradient.
    pub fn embed(
        &self,
        table: &Parameter,
        tokens: &[u32],
        padding: Option<u32>,
    ) -> nn::Result<Tensor> {
        let width = table.shape().last().map_or(1, |&width| width.max(1));
        check_ids(tokens, table.rows_of_width(width)?)?;
        self.apply(
            Embedding { table: [table.clone()], tokens: tokens.to_vec(), padding, width },
            None,
        )
    }
}

struct Embedding {
    table: [Parameter; 1],
    tokens: Vec<u32>,
    padding: Option<u32>,
    width: usize,
}

impl Op for Embedding {
    fn parameters(&self) -> &[Parameter] {
        &self.table
    }

    fn output_shape(&self, _: usize, _: usize) -> Result<Shape> {
        Ok((self.tokens.len(), self.width).into())
    }

    fn forward(&self, _: &Pool, _: &[f32], _: usize, output: &mut [f32]) -> Result<()> {
        let table = self.table[0].fetch();
        for (row, &token) in output.chunks_mut(self.width).zip(&self.tokens) {
            row.copy_from_slice(&table[token as usize * self.width..][..self.width]);
        }
        Ok(())
    }

    fn backward(
        &self,
        tape: &Tape,
        _: &[f32],
        _: usize,
        output_gradient: &[f32],
        _: &mut [f32],
    ) -> Result<()> {
        tape.gradient(&self.table[0], |table, adds| {
            if !adds {
                table.fill(0.0);
            }
            let rows = output_gradient.chunks(self.width).zip(&self.tokens);
            for (row, &token) in rows.filter(|(_, token)| Some(**token) != self.padding) {
                let sums = &mut table[token as usize * self.width..];
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
            Ok(())
        })
    }

    fn plain(&self, _: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let device = weights[0].device();
        let rows = weights[0].index_select(&Tensor::new(self.tokens.as_slice(), device)?, 0)?;
        let is_padding = self.tokens.iter().map(|&token| u8::from(Some(token) == self.padding));
        let is_padding = Tensor::from_iter(is_padding, device)?.unsqueeze(1)?;
        is_padding.broadcast_as(rows.shape())?.where_cond(&rows.detach(), &rows)
    }
}
