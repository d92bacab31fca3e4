//! Where a trainer keeps and updates its weights: on the host, or on the rank's GPU.

use std::fmt::Display;

use candle_core::{Device, Tensor};

use super::Result;
use crate::config::{DeviceChoice, SyncConfig, refuse};
use crate::nn::{Form, Parameters, Pass, Resident};
use crate::{Config, Group, ReduceOp, Session};

pub(super) enum Learner {
    Replica(Parameters, Form),
    Resident(Box<Resident>, Group),
}

/// Whether the weights and the optimizer stay on a GPU. A strategy keeps them on the host.
pub(super) fn is_resident(session: &Session, config: &Config) -> bool {
    let has_gpu = cfg!(feature = "candle-cuda") && session.runtime().gpu().is_some();
    has_gpu && config.sync == SyncConfig::default()
}

impl Learner {
    pub(super) fn new(session: &Session, config: &Config, parameters: &Parameters) -> Result<Self> {
        let mut form = Form::Fused;
        match session.runtime().gpu() {
            Some(ordinal) if is_resident(session, config) => {
                let (world, device) = (session.world(), Device::new_cuda(ordinal)?);
                let resident = Resident::new(world, parameters, &device, &config.optimizer)?;
                return Ok(Self::Resident(Box::new(resident), world.named("loss")));
            }
            Some(ordinal) if cfg!(feature = "candle-cuda") => {
                form = Form::Plain(Device::new_cuda(ordinal)?)
            }
            Some(_) if config.cluster.device != DeviceChoice::Auto => {
                return Err(refuse(
                    "cluster.device",
                    "training on a GPU needs a build with `--features candle-cuda`",
                )
                .into());
            }
            Some(_) if session.rank() == 0 => tracing::warn!(
                "the model runs on the processor, since this build lacks the feature candle-cuda"
            ),
            _ => {}
        }
        Ok(Self::Replica(parameters.clone(), form))
    }

    pub(super) fn pass(&self) -> Result<Pass> {
        Ok(match self {
            Self::Replica(parameters, form) => parameters.pass(form.clone()),
            Self::Resident(resident, _) => resident.pass(),
        }?)
    }

    pub(super) fn add_gradients(&mut self, pass: Pass, loss: &Tensor, is_last: bool) -> Result<()> {
        Ok(match self {
            Self::Replica(..) if is_last => pass.backward(loss),
            Self::Replica(..) => pass.accumulate(loss),
            Self::Resident(resident, _) => resident.accumulate(loss),
        }?)
    }

    /// Waits for the all-reduces, so that the optimizer's span does not count that time.
    pub(super) fn finish_gradients(&self) -> Result<()> {
        match self {
            Self::Replica(parameters, _) => Ok(parameters.replica().finish_gradients()?),
            Self::Resident(..) => Ok(()),
        }
    }

    /// Takes this rank's summed loss and its count of tokens. It returns the ranks' mean loss and the
    /// gradient's norm.
    pub(super) fn step(&mut self, lr: f64, mut loss: [f64; 2]) -> Result<[f64; 2]> {
        match self {
            Self::Replica(parameters, _) => {
                let mut replica = parameters.replica();
                replica.add_loss(loss[0], loss[1]);
                let update = replica.step(lr)?;
                Ok([update.loss.unwrap_or(0.0), update.grad_norm])
            }
            Self::Resident(resident, world) => {
                world.blocking().all_reduce(&mut loss, ReduceOp::Sum)?;
                Ok([loss[0] / loss[1].max(1.0), resident.step(lr)?])
            }
        }
    }

    /// Waits until all ranks have taken their last step.
    pub(super) fn leave(&self) -> Result<()> {
        match self {
            Self::Replica(parameters, _) => Ok(parameters.replica().leave()?),
            Self::Resident(..) => Ok(()),
        }
    }

    pub(super) fn abort(&self, reason: impl Display) {
        match self {
            Self::Replica(parameters, _) => parameters.replica().abort(reason),
            Self::Resident(resident, _) => resident.abort(reason),
        }
    }

    /// Brings the parameters on the host up to date.
    pub(super) fn store(&self) -> Result<()> {
        match self {
            Self::Replica(..) => Ok(()),
            Self::Resident(resident, _) => Ok(resident.store()?),
        }
    }
}
