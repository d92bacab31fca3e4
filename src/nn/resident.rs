//! Training whose weights, gradients and optimizer state all stay on one of candle's devices.

use std::fmt;

use candle_core::{Device, Tensor, Var};
#[cfg(feature = "candle-cuda")]
use rankwise_engine::compute::cuda::Cuda;

use super::data_parallel::to_host;
use super::parameters::to_tensor;
use super::{Form, Parameters, Pass, Result};
use crate::config::OptimizerConfig;
use crate::params::{Compute, ParamStore};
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
        if parameters.keeper().replica().is_none_or(|replica| replica.0.has_servers()) {
            let problem = "parameters that are sharded or on servers cannot stay on a device";
            return Err(rankwise_engine::error::strategy(problem).into());
        }
        let dense = |it: &Variable| {
            let dense = Variable::dense(&it.name, it.shape.clone());
            if it.is_frozen { dense.frozen() } else { dense }
        };
        let variables = Vec::from_iter(params.variables.iter().map(dense));
        let compute = compute_on(group, device).inspect_err(|error| group.abort(error))?;
        let store = ParamStore::replicated(
            group.into(),
            &variables,
            &Strategy::default(),
            config,
            compute,
        )?;
        let store = store.load(|index, _| params.store().master_weights(index))?;
        let weights =
            params.iter().map(|it| to_tensor(&it, device, true)).collect::<Result<_>>()?;
        Ok(Self { store, parameters: parameters.clone(), device: device.clone(), weights })
    }

    /// Starts a pass on the device's copy. Give its loss to [`accumulate`](Self::accumulate).
    pub fn pass(&self) -> Result<Pass> {
        Ok(self.parameters.pass(Form::Plain(self.device.clone()))?.with_variables(&self.weights))
    }

    /// Adds the gradients of `loss` to the step's.
    pub fn accumulate(&mut self, loss: &Tensor) -> Result<()> {
        let mut gradients = loss.backward()?;
        for (index, weight) in self.weights.iter().enumerate() {
            let Some(gradient) = gradients.remove(weight) else { continue };
            #[cfg(feature = "candle-cuda")]
            if self.device.is_cuda() {
                let gradient = self.lend(&gradient.contiguous()?)?;
                self.store.with_reducer(|reducer| reducer.add(index, gradient.view()))?;
                self.store.compute().kernels.synchronize()?;
                continue;
            }
            let gradient = to_host(&gradient)?;
            self.store.with_reducer(|reducer| reducer.add_slice(index, &gradient))?;
        }
        Ok(())
    }

    /// Averages the gradients over the ranks, clips them, and updates the weights at the rate `lr`. It
    /// returns their norm before clipping, and updates nothing if that is not finite.
    pub fn step(&mut self, lr: f64) -> Result<f64> {
        let norm = self.store.step(lr)?.grad_norm;
        for (index, weight) in self.weights.iter().enumerate().filter(|(_, it)| it.is_variable()) {
            #[cfg(feature = "candle-cuda")]
            if self.device.is_cuda() {
                let (mut copy, new) = (self.lend(weight)?, self.store.unshard(index)?);
                let kernels = &self.store.compute().kernels;
                kernels
                    .copy(new.view()?.flat()?, copy.view_mut())
                    .and_then(|()| kernels.synchronize())?;
                continue;
            }
            let new =
                Tensor::from_slice(self.store.host_values(index)?, weight.shape(), &self.device)?;
            Var::from_tensor(weight)?.set(&new)?;
        }
        Ok(norm)
    }

    /// A tensor's memory for our kernels, which must have ended before candle uses it again.
    #[cfg(feature = "candle-cuda")]
    fn lend(&self, tensor: &Tensor) -> Result<crate::ops::Tensor> {
        Ok(crate::ops::Tensor::from_gpu(super::device_buffer(self.store.group(), tensor)?)?)
    }

    /// Fails the reduction of gradients on all ranks, for a rank that cannot finish its step.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.store.abort(reason);
    }

    /// Copies the weights back into the parameters.
    pub fn store(&self) -> Result<()> {
        let copy = |index| {
            self.parameters.params.store().set_weights(index, self.store.master_weights(index)?)
        };
        Ok((0..self.weights.len())
            .filter(|&index| self.weights[index].is_variable())
            .try_for_each(copy)?)
    }
}

#[cfg(feature = "candle-cuda")]
fn compute_on(group: &Group, device: &Device) -> Result<Compute> {
    let mut compute = Compute::on_host(1)?;
    if let candle_core::DeviceLocation::Cuda { gpu_id } = device.location() {
        let gpu = group.runtime().ledger().observe(crate::Device::cuda(gpu_id)?);
        compute.kernels =
            std::sync::Arc::new(Cuda::new(&gpu, rankwise_engine::device::Reuse::Whole)?);
    }
    Ok(compute)
}

#[cfg(not(feature = "candle-cuda"))]
fn compute_on(_: &Group, _: &Device) -> Result<Compute> {
    Ok(Compute::on_host(1)?)
}

impl fmt::Debug for Resident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resident").field("device", &self.device).finish_non_exhaustive()
    }
}
