//! AdamW and SGD over [`Parameters`], with clipping.

use std::fmt;

use rankwise_engine::kernel::optimizer::{AdamWStep, SgdStep, sum_of_squares};

use super::{Parameters, Result};
use crate::Config;
use crate::config::{OptimizerConfig, OptimizerKind};

/// The elements of one task. It is fixed so that no sum depends on the number of threads.
const TASK: usize = 1 << 18;

/// One parameter's moments, made when it first has a gradient.
#[derive(Default)]
struct State {
    steps: u64,
    first: Vec<f32>,
    second: Vec<f32>,
}

/// Updates a model's parameters from their summed gradients, alike on every rank.
pub struct Optimizer {
    parameters: Parameters,
    config: OptimizerConfig,
    states: Vec<State>,
}

impl Optimizer {
    /// An optimizer that has taken no step.
    pub fn new(parameters: &Parameters, config: &OptimizerConfig) -> Result<Self> {
        Config { optimizer: config.clone(), ..Config::default() }.validate()?;
        let states = parameters.iter().map(|_| State::default()).collect();
        Ok(Self { parameters: parameters.clone(), config: config.clone(), states })
    }

    /// Waits for this step's gradients, clips them, updates the parameters at the rate `lr`, and
    /// clears the gradients. It returns their norm before clipping.
    ///
    /// If that norm is not finite, nothing is updated. Neither is a parameter that no rank used.
    pub fn step(&mut self, lr: f64) -> Result<f64> {
        let store = &*self.parameters.0;
        let mut gradients = store.gradients.lock();
        gradients.finish()?;
        let in_order = gradients.order().iter().filter_map(|&index| gradients.get(index));
        let tasks = in_order.flat_map(|gradient| gradient.chunks(TASK));
        let norm = store.pool.map(tasks, sum_of_squares).iter().fold(0.0, |a, b| a + b).sqrt();

        let OptimizerConfig { kind, betas, eps, momentum, clip_norm, .. } = self.config;
        let gradient_scale =
            if clip_norm > 0.0 { (clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        for (index, (entry, state)) in store.entries.iter().zip(&mut self.states).enumerate() {
            let Some(gradient) = gradients.get(index).filter(|_| norm.is_finite()) else {
                continue;
            };
            let weight_decay = if entry.shape.len() > 1 { self.config.weight_decay } else { 0.0 };
            let zeros_if =
                |needed: bool| if needed { vec![0.0; gradient.len()] } else { Vec::new() };
            if state.steps == 0 {
                state.first = zeros_if(kind == OptimizerKind::AdamW || momentum > 0.0);
                state.second = zeros_if(kind == OptimizerKind::AdamW);
            }
            state.steps += 1;
            let adamw =
                AdamWStep { lr, betas, eps, weight_decay, gradient_scale, step: state.steps };
            let sgd = SgdStep { lr, momentum, weight_decay, gradient_scale };
            let mut weights = entry.values.write();
            let mut moments = [&mut state.first, &mut state.second].map(|m| m.chunks_mut(TASK));
            let tasks = weights.chunks_mut(TASK).zip(gradient.chunks(TASK));
            let tasks = tasks.map(|task| (task, moments.each_mut().map(Iterator::next)));
            store.pool.map(tasks, |((weights, gradient), moments)| match moments {
                [Some(first), Some(second)] => adamw.apply(weights, gradient, first, second),
                [velocity, _] => sgd.apply(weights, gradient, velocity),
            });
        }
        gradients.clear()?;
        Ok(norm)
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer").field("config", &self.config).finish_non_exhaustive()
    }
}
