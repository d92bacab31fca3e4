//! An optimizer's state for one buffer, and its step as tasks that any thread can run.

use crate::gradient::GradientView;
use crate::kernel::optimizer::{AdamWStep, SgdStep, sum_of_squares};

/// The elements of one task. It is fixed so that no sum depends on the number of threads.
pub const TASK: usize = 1 << 18;

/// The optimizers.
#[derive(Clone, Copy, Debug)]
pub enum Method {
    /// See [`AdamWStep`].
    AdamW {
        /// The decay of the first and second moments.
        betas: [f64; 2],
        /// Added to the root of the second moment.
        eps: f64,
    },
    /// Stochastic gradient descent with this momentum.
    Sgd(f64),
}

impl Method {
    /// How many numbers it keeps for each weight.
    pub fn moments(self) -> usize {
        match self {
            Self::AdamW { .. } => 2,
            Self::Sgd(momentum) => usize::from(momentum > 0.0),
        }
    }

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        if let Self::AdamW { .. } = self { "adamw" } else { "sgd" }
    }

    /// Its step with this number, counted from 1.
    pub fn step(
        self,
        weight_decay: f64,
        step: u64,
        Rates { lr, gradient_scale }: Rates,
    ) -> OptimizerStep {
        match self {
            Self::AdamW { betas, eps } => OptimizerStep::AdamW(AdamWStep {
                lr,
                betas,
                eps,
                weight_decay,
                gradient_scale,
                step,
            }),
            Self::Sgd(momentum) => {
                OptimizerStep::Sgd(SgdStep { lr, momentum, weight_decay, gradient_scale })
            }
        }
    }
}

/// What changes from step to step.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// The learning rate.
    pub lr: f64,
    /// Multiplies the gradient first, which averages and clips it.
    pub gradient_scale: f64,
}

/// The optimizer of one matrix. Its moments are made when it first has a gradient.
#[derive(Clone, Debug)]
pub struct Optimizer {
    method: Method,
    weight_decay: f64,
    /// The length of a row of the matrix.
    width: usize,
    steps: u64,
    moments: [Vec<f32>; 2],
}

impl Optimizer {
    /// One that has taken no step.
    pub fn new(method: Method, weight_decay: f64, width: usize) -> Self {
        Self { method, weight_decay, width: width.max(1), steps: 0, moments: Default::default() }
    }

    /// How many steps it has taken, and its moments, which are empty before the first.
    pub fn state(&self) -> (u64, &[Vec<f32>]) {
        (self.steps, &self.moments[..self.method.moments()])
    }

    /// Goes on from a [`state`](Self::state).
    pub fn restore(&mut self, steps: u64, moments: impl IntoIterator<Item = Vec<f32>>) {
        self.steps = steps;
        self.moments.iter_mut().zip(moments).for_each(|(own, moment)| *own = moment);
    }

    /// Takes one step, which is done once all its tasks have run. A sparse gradient gives the
    /// result of the dense one that it stands for.
    pub fn step<'a>(
        &'a mut self,
        weights: &'a mut [f32],
        gradient: GradientView<'a>,
        rates: Rates,
    ) -> impl Iterator<Item = Task<'a>> {
        let Self { method, weight_decay, width, .. } = *self;
        if self.steps == 0 {
            self.moments[..method.moments()].fill_with(|| vec![0.0; weights.len()]);
        }
        self.steps += 1;
        let moments = self.moments.each_mut().map(|moment| Some(&mut moment[..]));
        method.step(weight_decay, self.steps, rates).tasks(weights, width, gradient, moments)
    }
}

/// One step of either optimizer.
#[derive(Clone, Copy)]
pub enum OptimizerStep {
    /// Of AdamW.
    AdamW(AdamWStep),
    /// Of stochastic gradient descent.
    Sgd(SgdStep),
}

impl OptimizerStep {
    /// The step on a matrix with rows of `width`, which is done once all its tasks have run.
    pub(crate) fn tasks<'a>(
        self,
        weights: &'a mut [f32],
        width: usize,
        gradient: GradientView<'a>,
        moments: [Option<&'a mut [f32]>; 2],
    ) -> impl Iterator<Item = Task<'a>> {
        let len = if gradient.rows.is_some() { TASK.next_multiple_of(width.max(1)) } else { TASK };
        let mut moments = moments.map(|moment| moment.unwrap_or_default().chunks_mut(len));
        weights.chunks_mut(len).enumerate().map(move |(index, weights)| Task {
            moments: moments.each_mut().map(Iterator::next),
            start: index * len,
            step: self,
            weights,
            gradient,
            width,
        })
    }

    /// Scales the gradient, and updates the weights and as many moments as it has, in one pass.
    fn apply(
        &self,
        weights: &mut [f32],
        gradient: &[f32],
        [first, second]: [Option<&mut [f32]>; 2],
    ) {
        match self {
            Self::Sgd(sgd) => sgd.apply(weights, gradient, first),
            Self::AdamW(adamw) => {
                let [first, second] = [first, second].map(Option::unwrap_or_default);
                adamw.apply(weights, gradient, first, second);
            }
        }
    }
}

/// A part of one step.
pub struct Task<'a> {
    step: OptimizerStep,
    weights: &'a mut [f32],
    moments: [Option<&'a mut [f32]>; 2],
    /// Where those start in the matrix, whose whole gradient follows.
    start: usize,
    gradient: GradientView<'a>,
    width: usize,
}

impl<'a> Task<'a> {
    /// The number of its weights.
    pub(crate) fn size(&self) -> usize {
        self.weights.len()
    }

    /// Updates its weights and moments.
    pub fn run(self) {
        self.updated_weights();
    }

    /// Runs it, and returns the new weights.
    pub(crate) fn updated_weights(self) -> &'a [f32] {
        let Self { start, width, gradient: GradientView { rows, values }, .. } = self;
        let len = self.weights.len();
        let Some(rows) = rows else { return self.apply(&values[start..][..len]) };
        let [first, end] =
            [start, start + len].map(|edge| rows.partition_point(|row| row * width < edge));
        let touched = (first..end).map(|index| {
            let place = rows[index] * width - start;
            (place..place + width, &values[index * width..][..width])
        });
        match self.step {
            // Nothing else moves a row that has no gradient.
            OptimizerStep::Sgd(sgd) if sgd.momentum == 0.0 && sgd.weight_decay == 0.0 => {
                touched.for_each(|(place, row)| sgd.apply(&mut self.weights[place], row, None));
                self.weights
            }
            _ => {
                let mut dense = vec![0.0; len];
                touched.for_each(|(place, row)| dense[place].copy_from_slice(row));
                self.apply(&dense)
            }
        }
    }

    fn apply(self, gradient: &[f32]) -> &'a [f32] {
        self.step.apply(self.weights, gradient, self.moments);
        self.weights
    }
}

/// The sum of the squares, as tasks of [`TASK`] elements would make it.
pub fn squares(values: &[f32]) -> f64 {
    values.chunks(TASK).map(sum_of_squares).fold(0.0, |sum, part| sum + part)
}
