//! The keys and values of a sequence so far, for generating its next tokens.

use rankwise_engine::compute::Attention;

use super::{Context, Result, Sequences, Tensor, View};

/// Of one layer, and this rank's heads.
#[derive(Default)]
pub(crate) struct KvCache {
    /// A row for each token, and spare ones.
    rows: Tensor,
    len: usize,
}

impl KvCache {
    /// Forgets all but the first `len` tokens.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Adds the keys and values of the next tokens, and gives those tokens' attention. `input` is as for
    /// [`Attend`](super::Attend), and the rotary table of `sequences` covers all tokens.
    pub(crate) fn attend(
        &mut self,
        context: &Context,
        sequences: &Sequences,
        window: usize,
        input: View<'_>,
    ) -> Result<Tensor> {
        let (kernels, edge) = (context.kernels(), sequences.heads.output_width());
        let (new, past) = (input.columns(edge..usize::MAX), self.len);
        let [count, width] = new.shape();
        if past == 0 || self.rows.shape()[0] < past + count {
            let mut larger = kernels.empty(new.dtype(), [(past + count) * 3 / 2, width])?;
            if past > 0 {
                kernels.copy(self.rows.view().rows(0..past), larger.view_mut().rows(0..past))?;
            }
            self.rows = larger;
        }
        self.len += count;
        kernels.copy(new, self.rows.view_mut().rows(past..self.len))?;
        let (seen, all) =
            ((past + 1).saturating_sub(window)..self.len, sequences.attention(window));
        let attention = Attention { rope: all.rope.rows(seen.clone()), ..all };
        Ok(kernels.cached_attention(
            attention,
            input.columns(0..edge),
            self.rows.view().rows(seen),
        )?)
    }
}
