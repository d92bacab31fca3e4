//! The choice of the next token.

use rankwise_engine::mix::mix;

use crate::train::{Error, Result};

/// The options for generating text, named as in Hugging Face's `GenerationConfig`. The default is greedy decoding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to generate for one prompt; 256 by default.
    pub max_new_tokens: usize,
    /// The number that the logits are divided by before a token is sampled. At 0, the default, the likeliest token is
    /// always taken.
    pub temperature: f64,
    /// Limits sampling to this many of the likeliest tokens; there is no limit by default.
    pub top_k: Option<usize>,
    /// Limits sampling, after `top_k`, to the fewest likeliest tokens whose probabilities add up to at least this
    /// (nucleus sampling); 1 by default.
    pub top_p: f64,
    /// The random seed. The same seed and prompt give the same samples.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { max_new_tokens: 256, temperature: 0.0, top_k: None, top_p: 1.0, seed: 0 }
    }
}

impl Sampling {
    pub(super) fn check(&self) -> Result<()> {
        let rules = [
            (
                "temperature",
                (0.0..=1e6).contains(&self.temperature),
                "expected a number from 0 to 1e6",
            ),
            ("top_k", self.top_k != Some(0), "expected a whole number from 1 up"),
            (
                "top_p",
                self.top_p > 0.0 && self.top_p <= 1.0,
                "expected a number above 0 and up to 1",
            ),
        ];
        let broken = rules.into_iter().find(|(_, holds, _)| !holds);
        broken.map_or(Ok(()), |(key, _, problem)| Err(Error::setting(key, problem)))
    }

    /// The token for this `position` of the sequence. Of equal logits, the first counts as the likelier.
    pub(super) fn choose(&self, logits: &[f32], position: usize) -> u32 {
        let by_logit = |one: &usize, other: &usize| logits[*other].total_cmp(&logits[*one]);
        if self.temperature == 0.0 {
            return (0..logits.len()).min_by(by_logit).unwrap_or(0) as u32;
        }
        let mut tokens = Vec::from_iter(0..logits.len());
        tokens.sort_by(by_logit);
        tokens.truncate(self.top_k.unwrap_or(usize::MAX));
        let sums = Vec::from_iter(tokens.iter().scan(0.0, |sum, &token| {
            *sum += (f64::from(logits[token] - logits[tokens[0]]) / self.temperature).exp();
            Some(*sum)
        }));
        let last = sums.partition_point(|&sum| sum < self.top_p * sums[sums.len() - 1]);
        let uniform = (mix(mix(0, self.seed), position as u64) >> 11) as f64 / (1_u64 << 53) as f64;
        tokens[sums[..last].partition_point(|&sum| sum <= uniform * sums[last])] as u32
    }
}

#[cfg(test)]
mod tests {
    use super::Sampling;

    #[test]
    fn tokens_are_drawn_as_often_as_their_probabilities_say() {
        let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
        for (temperature, top_k, top_p, shares) in [
            (0.0, None, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (1.0, None, 1.0, [1.0, 4.0, 2.0, 3.0]),
            (0.5, None, 1.0, [1.0, 16.0, 4.0, 9.0]),
            (1.0, Some(3), 1.0, [0.0, 4.0, 2.0, 3.0]),
            (1.0, None, 0.5, [0.0, 4.0, 0.0, 3.0]),
        ] {
            let (sampling, mut counts) =
                (Sampling { temperature, top_k, top_p, ..Sampling::default() }, [0.0; 4]);
            (0..10_000)
                .for_each(|position| counts[sampling.choose(&logits, position) as usize] += 1e-4);
            for (count, share) in counts.into_iter().zip(shares) {
                let expected = share / shares.iter().sum::<f64>();
                assert!((count - expected).abs() <= 0.1 * expected, "{sampling:?}: {counts:?}");
            }
        }
    }
}
