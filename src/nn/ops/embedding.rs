use candle_core::{Result, Shape, Tensor};

use super::{Op, Pool, Tape, check_ids};
use crate::nn::{self, Form, Parameter, Pass};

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
        let numbers = Vec::from_iter(tokens.iter().map(|&token| token as usize));
        let rows = match self.form {
            Form::Fused => table.store.keeper.lock().rows(table.index, &numbers)?,
            Form::Plain(_) => Vec::new(),
        };
        let (table, tokens) = ([table.clone()], tokens.to_vec());
        self.apply(Embedding { table, tokens, rows, padding, width }, None)
    }
}

struct Embedding {
    table: [Parameter; 1],
    tokens: Vec<u32>,
    /// The fused form's result. Of a sparse table, a server sends only these.
    rows: Vec<f32>,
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
        output.copy_from_slice(&self.rows);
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
        let rows = self.tokens.iter().zip(output_gradient.chunks(self.width));
        let rows = rows.filter(|(token, _)| Some(**token) != self.padding);
        let (numbers, rows): (Vec<_>, Vec<_>) =
            rows.map(|(&token, row)| (token as usize, row)).unzip();
        let [table] = &self.table;
        tape.close_use(table, |keeper| keeper.add_rows(table.index, &numbers, &rows.concat()))
    }

    fn plain(&self, _: &Tensor, weights: &[Tensor]) -> Result<Tensor> {
        let device = weights[0].device();
        let rows = weights[0].index_select(&Tensor::new(self.tokens.as_slice(), device)?, 0)?;
        let is_padding = self.tokens.iter().map(|&token| u8::from(Some(token) == self.padding));
        let is_padding = Tensor::from_iter(is_padding, device)?.unsqueeze(1)?;
        is_padding.broadcast_as(rows.shape())?.where_cond(&rows.detach(), &rows)
    }
}
