//! Optimizer steps over flat `f32` buffers, each in one pass.

use super::vectorized;

/// The constants of one AdamW step.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the first and second moments.
    pub betas: [f64; 2],
    /// Added to the root of the second moment.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Multiplies each gradient first, which is how it is clipped.
    pub gradient_scale: f64,
    /// How many steps these moments have seen, this one included.
    pub step: u64,
}

/// An [`AdamWStep`] as the numbers that each device's loop multiplies by.
pub(crate) struct AdamWFactors {
    pub(crate) scale: f32,
    pub(crate) first_rate: f32,
    pub(crate) second_kept: f32,
    pub(crate) second_rate: f32,
    pub(crate) root_scale: f32,
    pub(crate) eps: f32,
    pub(crate) weight_kept: f32,
    pub(crate) step_size: f32,
}

#[cfg(feature = "cuda")]
impl AdamWFactors {
    /// As the CUDA kernel takes them.
    pub(crate) fn in_order(self) -> [f32; 8] {
        [
            self.scale,
            self.first_rate,
            self.second_kept,
            self.second_rate,
            self.root_scale,
            self.eps,
            self.weight_kept,
            self.step_size,
        ]
    }
}

impl AdamWStep {
    pub(crate) fn factors(&self) -> AdamWFactors {
        let corrections = self.betas.map(|beta| 1.0 - beta.powf(self.step as f64));
        AdamWFactors {
            scale: self.gradient_scale as f32,
            first_rate: (1.0 - self.betas[0]) as f32,
            second_kept: self.betas[1] as f32,
            second_rate: (1.0 - self.betas[1]) as f32,
            root_scale: corrections[1].sqrt().recip() as f32,
            eps: self.eps as f32,
            weight_kept: (1.0 - self.lr * self.weight_decay) as f32,
            step_size: (self.lr / corrections[0]) as f32,
        }
    }

    /// Updates `weights` and both moments.
    pub fn apply(
        &self,
        weights: &mut [f32],
        gradient: &[f32],
        first: &mut [f32],
        second: &mut [f32],
    ) {
        let AdamWFactors {
            scale,
            first_rate,
            second_kept,
            second_rate,
            root_scale,
            eps,
            weight_kept,
            step_size,
        } = self.factors();
        let elements = weights.iter_mut().zip(gradient).zip(first.iter_mut().zip(second));
        vectorized(
            #[inline(always)]
            || {
                for ((weight, &gradient), (first, second)) in elements {
                    let gradient = gradient * scale;
                    *first += (gradient - *first) * first_rate;
                    *second = *second * second_kept + gradient * gradient * second_rate;
                    let change = *first / (second.sqrt() * root_scale + eps);
                    *weight = *weight * weight_kept - step_size * change;
                }
            },
        );
    }
}

/// The constants of one step of stochastic gradient descent.
#[derive(Clone, Copy, Debug)]
pub struct SgdStep {
    /// The learning rate.
    pub lr: f64,
    /// The share of the velocity that is kept.
    pub momentum: f64,
    /// This times the weight is added to the gradient.
    pub weight_decay: f64,
    /// Multiplies each gradient first, which is how it is clipped.
    pub gradient_scale: f64,
}

impl SgdStep {
    /// Updates `weights`, and the velocity if there is momentum.
    pub fn apply(&self, weights: &mut [f32], gradient: &[f32], velocity: Option<&mut [f32]>) {
        let [lr, momentum, decay, scale] =
            [self.lr, self.momentum, self.weight_decay, self.gradient_scale].map(|x| x as f32);
        let elements = weights.iter_mut().zip(gradient);
        vectorized(
            #[inline(always)]
            || match velocity {
                None => elements.for_each(|(w, &g)| *w -= lr * (g * scale + decay * *w)),
                Some(velocity) => elements.zip(velocity).for_each(|((w, &g), v)| {
                    *v = *v * momentum + (g * scale + decay * *w);
                    *w -= lr * *v;
                }),
            },
        );
    }
}

/// The sum of the squares, in `f64` and in an order that does not depend on the processor.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    let (chunks, tail) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    vectorized(
        #[inline(always)]
        || {
            for chunk in chunks {
                for (sum, &value) in sums.iter_mut().zip(chunk) {
                    *sum += f64::from(value) * f64::from(value);
                }
            }
        },
    );
    sums.iter().sum::<f64>() + tail.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
}
