//! Training whose weights, gradients and optimizer state all stay on one of candle's devices.

use std::fmt;

use candle_core::{DType, Device, Tensor, Var};

use super::data_parallel::to_host;
use super::tensors::reduce_gradients;
use super::{Form, Parameter, Parameters, Pass, Result};
use crate::config::{OptimizerConfig, OptimizerKind};
use crate::{Config, Group, ReduceOp};

#[derive(Default)]
struct State {
    steps: i32,
    /// AdamW's first moment, or SGD's velocity.
    first: Option<Tensor>,
    second: Option<Tensor>,
}

/// A copy of some [`Parameters`] on a device, with the all-reduce and the optimizer of a
/// [`Replica`](crate::sync::Replica) in candle's own ops. It follows no strategy.
pub struct Resident {
    group: Group,
    parameters: Parameters,
    device: Device,
    config: OptimizerConfig,
    /// By the parameter's index.
    variables: Vec<Var>,
    gradients: Vec<Option<Tensor>>,
    states: Vec<State>,
}

impl Resident {
    /// Copies the parameters to `device`. Their gradients will be averaged over `group`, whose ranks must
    /// have given them in the same order. This is a collective, and it blocks.
    pub fn new(
        group: &Group,
        parameters: &Parameters,
        device: &Device,
        config: &OptimizerConfig,
    ) -> Result<Self> {
        Config { optimizer: config.clone(), ..Config::default() }.validate()?;
        if parameters.keeper().replica().is_none_or(|replica| replica.has_servers()) {
            let problem = "parameters that are sharded or on servers cannot stay on a device";
            return Err(rankwise_engine::error::strategy(problem).into());
        }
        let names = Vec::from_iter(parameters.0.variables.iter().map(|variable| &variable.name));
        let group = group.blocking().split(0, 0)?.ok_or(crate::Error::Closed)?;
        group.set_label("gradients");
        group
            .named(format!("order {:016x}", rankwise_engine::call::digest(&names)))
            .blocking()
            .barrier()?;
        let copy = |parameter: Parameter| Ok(Var::from_tensor(&parameter.to_tensor(device)?)?);
        let variables = parameters.iter().map(copy).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            parameters: parameters.clone(),
            device: device.clone(),
            config: config.clone(),
            gradients: vec![None; variables.len()],
            states: variables.iter().map(|_| State::default()).collect(),
            group: group.named("gradients"),
            variables,
        })
    }

    /// Starts a pass on the device's copy. Give its loss to [`accumulate`](Self::accumulate).
    pub fn pass(&self) -> Result<Pass> {
        Ok(self.parameters.pass(Form::Plain(self.device.clone()))?.with_variables(&self.variables))
    }

    /// Adds the gradients of `loss` to the step's.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        let mut store = loss.backward()?;
        for (variable, sum) in self.variables.iter().zip(&mut self.gradients) {
            if let Some(gradient) = store.remove(variable) {
                *sum =
                    Some(sum.take().map_or(Ok(gradient.clone()), |sum| sum + gradient)?.detach());
            }
        }
        Ok(())
    }

    /// Averages the gradients over the ranks, clips them, and updates the weights at the rate `lr`. It
    /// returns their norm before clipping, and updates nothing if that is not finite.
    pub fn step(&mut self, lr: f64) -> Result<f64> {
        let own = std::mem::replace(&mut self.gradients, vec![None; self.variables.len()]);
        let gradients = reduce_gradients(&self.group, &self.variables, own, ReduceOp::Average)?;
        let mut squares = Tensor::zeros((), DType::F64, &self.device)?;
        for gradient in gradients.iter().flatten() {
            // Row by row, since one sum of millions of `f32` loses digits.
            let rows = gradient.sqr()?.sum(Vec::from_iter(gradient.rank().checked_sub(1)));
            squares = (squares + rows?.flatten_all()?.to_dtype(DType::F64)?.sum_all()?)?;
        }
        let norm = squares.to_scalar::<f64>()?.sqrt();
        let Some(scale) = self.config.clip_factor(norm) else { return Ok(norm) };
        for ((variable, state), gradient) in
            self.variables.iter().zip(&mut self.states).zip(gradients)
        {
            if let Some(gradient) = gradient {
                variable.set(&state.update(
                    &self.config,
                    lr,
                    variable.as_detached_tensor(),
                    (gradient * scale)?,
                )?)?;
            }
        }
        Ok(norm)
    }

    /// Fails the reduction of gradients on all ranks, for a rank that cannot finish its step.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.group.abort(reason);
    }

    /// Copies the weights back into the parameters.
    pub fn store(&self) -> Result<()> {
        for (index, variable) in self.variables.iter().enumerate() {
            if let Some(replica) = self.parameters.keeper().replica() {
                replica.replace_values(index, to_host(variable)?);
            }
        }
        Ok(())
    }
}

impl State {
    /// The new weights.
    fn update(
        &mut self,
        config: &OptimizerConfig,
        lr: f64,
        weights: Tensor,
        gradient: Tensor,
    ) -> candle_core::Result<Tensor> {
        let decay = config.decay_of(weights.dims());
        let blend =
            |old: &mut Option<Tensor>, keep: f64, new: Tensor| -> candle_core::Result<Tensor> {
                let blended = old.take().map_or(Ok(new.clone()), |old| (old * keep)? + new)?;
                Ok(old.insert(blended).clone())
            };
        self.steps = self.steps.saturating_add(1);
        if config.kind == OptimizerKind::Sgd {
            let mut direction = (gradient + (&weights * decay)?)?;
            if config.momentum > 0.0 {
                direction = blend(&mut self.first, config.momentum, direction)?;
            }
            return weights - (direction * lr)?;
        }
        let [keep_first, keep_second] = config.betas;
        let second =
            blend(&mut self.second, keep_second, (gradient.sqr()? * (1.0 - keep_second))?)?;
        let first = blend(&mut self.first, keep_first, (gradient * (1.0 - keep_first))?)?;
        let [first_bias, second_bias] = config.betas.map(|keep| 1.0 - keep.powi(self.steps));
        let spread = second.sqrt()?.affine(second_bias.sqrt().recip(), config.eps)?;
        (weights * (1.0 - lr * decay))? - ((first / spread)? * (lr / first_bias))?
    }
}

impl fmt::Debug for Resident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resident").field("device", &self.device).finish_non_exhaustive()
    }
}
