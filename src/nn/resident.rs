//! Training whose weights, gradients and optimizer state all stay on one of candle's devices.

use std::fmt;

use candle_core::{Device, Tensor, Var};

use super::parameters::to_tensor;
use super::{Form, Parameters, Pass, Result, interop};
use crate::config::OptimizerConfig;
use crate::params::ParamStore;
use crate::sync::{Strategy, Variable};
use crate::{Config, Group};

/// A copy of some [`Parameters`] on a device, where it is trained as a [`Replica`](crate::sync::Replica)
/// is with the default strategy. Its passes take the plain form.
pub struct Resident {
    store: ParamStore,
    parameters: Parameters,
    device: Device,
    /// The weights as candle's tensors, by the parameter's index. Those that are not frozen are variables.
    weights: Vec<Tensor>,
    /// The indices of those. The store has only them, in this order.
    trained: Vec<usize>,
}

impl Resident {
    /// Copies the parameters to `device`. Their gradients will be averaged over `group`. This is a
    /// collective, and it blocks.
    pub fn new(
        group: &Group,
        parameters: &Parameters,
        device: &Device,
        config: &OptimizerConfig,
    ) -> Result<Self> {
        Config { optimizer: config.clone(), ..Config::default() }.validate()?;
        let params = &parameters.params;
        if parameters.store().replica().is_none_or(|replica| replica.0.has_servers()) {
            let problem = "parameters that are sharded or on servers cannot stay on a device";
            return Err(rankwise_engine::error::strategy(problem).into());
        }
        let trained =
            Vec::from_iter(params.iter().filter(|it| it.requires_grad()).map(|it| it.index));
        let dense = |&index: &usize| {
            Variable::dense(&params.variables[index].name, &*params.variables[index].shape)
        };
        let variables = Vec::from_iter(trained.iter().map(dense));
        let compute = interop::compute_on(group, device).inspect_err(|error| group.abort(error))?;
        let store = ParamStore::replicated(
            group.into(),
            &variables,
            &Strategy::default(),
            config,
            compute,
        )?;
        let store = store.load(|place, _| params.store().master_weights(trained[place]))?;
        let weights =
            params.iter().map(|it| to_tensor(&it, device, true)).collect::<Result<_>>()?;
        Ok(Self { store, parameters: parameters.clone(), device: device.clone(), weights, trained })
    }

    /// Starts a pass on the device's copy. Give its loss to [`accumulate`](Self::accumulate).
    pub fn pass(&self) -> Result<Pass> {
        Ok(self.parameters.pass(Form::Plain(self.device.clone()))?.with_variables(&self.weights))
    }

    /// Adds the gradients of `loss` to the step's.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        let mut gradients = loss.backward()?;
        for (place, &index) in self.trained.iter().enumerate() {
            if let Some(gradient) = gradients.remove(&self.weights[index]) {
                self.store.with_reducer(|reducer| {
                    Ok(interop::add_gradient(reducer, place, &gradient))
                })??;
            }
        }
        Ok(())
    }

    /// Averages the gradients over the ranks, clips them, and updates the weights at the rate `lr`. It
    /// returns their norm before clipping, and updates nothing if that is not finite.
    pub fn step(&mut self, lr: f64) -> Result<f64> {
        let norm = self.store.step(lr)?.grad_norm;
        for (place, &index) in self.trained.iter().enumerate() {
            let (weight, new) = (&self.weights[index], self.store.unshard(place)?);
            Var::from_tensor(weight)?.set(&interop::to_tensor(
                self.store.reducer(),
                new.view()?,
                weight,
            )?)?;
        }
        Ok(norm)
    }

    /// Fails the reduction of gradients on all ranks, for a rank that cannot finish its step.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.store.abort(reason);
    }

    /// Copies the weights back into the parameters.
    pub fn store(&self) -> Result<()> {
        for (place, &index) in self.trained.iter().enumerate() {
            self.parameters.params.store().set_weights(index, self.store.master_weights(place)?)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Resident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resident").field("device", &self.device).finish_non_exhaustive()
    }
}
