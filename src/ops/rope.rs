//! Rotary positions, as Hugging Face's Llama has them: element `i` of a head pairs with element
//! `i + width / 2`.

use std::ops::Range;

use super::Tensor;

/// The frequencies of a rotary position embedding (RoPE). Create one from the base `rope_theta`, as in
/// `Rotary::from(10_000.0)`. As in Hugging Face's Llama, element `i` of a head is rotated with element `i + width / 2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotary {
    theta: f64,
    /// The arguments of [`llama3`](Self::llama3).
    stretch: Option<(f64, [f64; 2], usize)>,
}

impl From<f64> for Rotary {
    fn from(theta: f64) -> Self {
        Self { theta, stretch: None }
    }
}

impl Rotary {
    /// Adds Llama 3's RoPE scaling. The arguments are `factor`, `[low_freq_factor, high_freq_factor]` and
    /// `original_max_position_embeddings` from Hugging Face's `rope_scaling`.
    ///
    /// Frequencies that make fewer than `low` rotations within `context` positions are divided by `factor`, those that
    /// make more than `high` are unchanged, and those between are interpolated.
    #[must_use]
    pub fn llama3(self, factor: f64, [low, high]: [f64; 2], context: usize) -> Self {
        Self { stretch: Some((factor, [low, high], context)), ..self }
    }

    /// Checkpoints hold this text, so it must stay as it is.
    #[cfg(feature = "train")]
    pub(crate) fn describe(self) -> String {
        let stretch = |(factor, [low, high], context): (f64, [f64; 2], usize)| {
            format!(", llama3 {factor} {low} {high} {context}")
        };
        format!("{}{}", self.theta, self.stretch.map(stretch).unwrap_or_default())
    }

    fn frequency(self, pair: usize, head_width: usize) -> f32 {
        let plain = (self.theta as f32).powf((2 * pair) as f32 / head_width as f32).recip();
        let Some((factor, [low, high], context)) = self.stretch else { return plain };
        let turns = context as f32 / (std::f32::consts::TAU / plain);
        let kept = ((turns - low as f32) / (high - low) as f32).clamp(0.0, 1.0);
        (1.0 - kept) * plain / factor as f32 + kept * plain
    }

    /// `[positions, head_width]` on the host: the cosine for each pair, and then the sines. The angles are
    /// rounded to `f32`, since the models were trained with those.
    pub(crate) fn table(self, head_width: usize, positions: Range<usize>) -> crate::Result<Tensor> {
        let frequencies =
            Vec::from_iter((0..head_width / 2).map(|pair| self.frequency(pair, head_width)));
        let mut table = Vec::with_capacity(positions.len() * head_width);
        for position in positions.clone() {
            let angles = || frequencies.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles().map(f32::cos).chain(angles().map(f32::sin)));
        }
        Tensor::from(table).reshape([positions.len(), head_width])
    }
}
