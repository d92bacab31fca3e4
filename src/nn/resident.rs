//! Training whose weights, gradients and optimizer state all stay on one of candle's devices.

use std::fmt;

use candle_core::{Device, Tensor, Var};

use super::parameters::to_tensor;
use super::{Form, Parameters, Pass, Result, interop};
use crate::config::OptimizerConfig;
use crate::params::ParamStore;
use crate::sync::{Strategy, Variable};
use crate::{Config, Group};

/// A copy of a model's [`Parameters`] that stays on one candle device, such as a GPU, while it is trained. Gradients
/// are averaged by all-reduce as in DDP, and passes use [`Form::Plain`].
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
    /// Copies `parameters` to `device`, to be trained by the optimizer of `config` with gradients averaged over
    /// `group`. This is a blocking collective. It fails if the parameters are sharded or on parameter servers.
    /// Under tensor parallelism, the gradient's norm and its clipping cover only this rank's slices.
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

    /// Starts a forward pass that uses the weights on the device. Give its loss to [`Resident::accumulate`], not to a
    /// method of the pass.
    pub fn pass(&self) -> Result<Pass> {
        Ok(self.parameters.pass(Form::Plain(self.device.clone()))?.with_variables(&self.weights))
    }

    /// Runs the backward pass of `loss` and adds the gradients to the current step's.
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

    /// Averages the gradients over the ranks, clips them, and updates the weights with the learning rate `lr`. It
    /// returns the gradient norm before clipping, and skips the update if that norm is not finite.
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

    /// Fails the gradient reduction on all ranks, with an error that gives `reason`. Call it when this rank cannot
    /// finish its step, so that the others do not wait for it.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.store.abort(reason);
    }

    /// Copies the trained weights back into the [`Parameters`] that were given to [`new`](Self::new).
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
