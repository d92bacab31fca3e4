//! Causal grouped-query attention with rotary positions.

use std::ops::Range;
use std::sync::Arc;

use rankwise_engine::compute::{Attention, Probabilities};

use super::context_parallel::{Kept, Layer};
use super::{Context, Heads, Op, Result, Tensor, View, bail};
use crate::Axis;

/// The sequences of a pass, which lie end to end. All its layers share them.
#[derive(Clone, Debug)]
pub(crate) struct Sequences {
    pub(crate) heads: Heads,
    pub(crate) rows: Arc<[Range<usize>]>,
    /// A [`Rotary::table`](super::Rotary::table) that covers the longest, with the positions that
    /// other context-parallel ranks have.
    pub(crate) rope: Arc<Tensor>,
}

impl Sequences {
    /// `rope` gives a table for at least so many positions.
    pub(crate) fn new(
        heads: Heads,
        lengths: &[usize],
        rope: impl FnOnce(usize) -> Result<Arc<Tensor>>,
    ) -> Result<Self> {
        heads.check_rotary()?;
        let longest = lengths.iter().copied().max().unwrap_or(0);
        if longest.saturating_mul(heads.width) > 1 << 34 {
            bail!("a sequence is too long for any memory");
        }
        let mut end = 0;
        let rows = lengths.iter().filter(|&&len| len > 0).map(|len| {
            end += len;
            end - len..end
        });
        Ok(Self { heads, rows: rows.collect(), rope: rope(longest)? })
    }

    pub(crate) fn longest(&self) -> usize {
        self.rows.iter().map(Range::len).max().unwrap_or(0)
    }

    pub(super) fn attention(&self, window: usize) -> Attention<'_> {
        let (Heads { queries, key_values, width }, rope) = (self.heads, self.rope.view());
        Attention { queries, key_values, width, sequences: &self.rows, rope, window }
    }
}

/// An input row has all query heads, then all key heads, then all value heads.
pub(crate) struct Attend {
    pub(crate) sequences: Sequences,
    window: usize,
    /// From level 1, they are computed again.
    kept: Probabilities,
    /// What it keeps under context parallelism.
    divided: Option<Kept>,
}

impl Attend {
    pub(crate) fn new(sequences: &Sequences) -> Self {
        Self::within(sequences, usize::MAX)
    }

    /// With a sliding window: a query sees only the last `window` keys, with its own.
    pub(crate) fn within(sequences: &Sequences, window: usize) -> Self {
        Self { sequences: sequences.clone(), window, kept: Probabilities::default(), divided: None }
    }

    /// What runs it, if ranks divide the tokens.
    fn layer<'a>(&'a self, context: &'a Context) -> Option<Layer<'a>> {
        let (mesh, compute, sequences) = (context.mesh(), context.compute(), &self.sequences);
        Some(Layer {
            group: mesh.group(Axis::Context)?,
            mesh,
            compute,
            sequences,
            window: self.window,
        })
    }
}

impl Op for Attend {
    fn check(&self, [tokens, width]: [usize; 2]) -> Result<()> {
        let Sequences { heads, rows, .. } = &self.sequences;
        let expected = (
            rows.last().map_or(0, |last| last.end),
            (heads.queries + 2 * heads.key_values) * heads.width,
        );
        if (tokens, width) != expected {
            bail!("attention takes the shape {expected:?}, not {:?}", (tokens, width));
        }
        Ok(())
    }

    fn forward(&mut self, context: &Context, input: View<'_>) -> Result<Tensor> {
        if let Some(layer) = self.layer(context) {
            let (output, kept) = layer.forward(input)?;
            self.divided = Some(kept);
            return Ok(output);
        }
        let keeps = context.mesh().level() == 0;
        let (output, kept) =
            context.kernels().attention(self.sequences.attention(self.window), input, keeps)?;
        self.kept = kept;
        Ok(output)
    }

    fn kept_output(&mut self) -> Option<&mut Arc<Tensor>> {
        self.divided.as_mut()?.output()
    }

    #[cfg(feature = "train")]
    fn needs_input(&self) -> bool {
        self.divided.as_ref().is_none_or(Kept::needs_input)
    }

    fn backward(
        &mut self,
        context: &Context,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        match (self.divided.take(), self.layer(context)) {
            (Some(kept), Some(layer)) => return layer.backward(kept, input, upstream),
            (None, Some(_)) => bail!("context-parallel attention runs backward only once"),
            (_, None) => {}
        }
        let kept = std::mem::take(&mut self.kept);
        Ok(context.kernels().attention_backward(
            self.sequences.attention(self.window),
            input,
            kept,
            upstream,
        )?)
    }
}
