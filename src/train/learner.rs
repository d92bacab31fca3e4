//! Where a trainer keeps and updates its weights: on the host, or on the rank's GPU.

use std::fmt::Display;

use candle_core::{Device, Tensor};

use super::Result;
use crate::config::{DeviceChoice, refuse};
use crate::nn::{Form, Optimizer, Parameters, Pass, Resident};
use crate::{Config, Session};

pub(super) enum Learner {
    Fused(Parameters, Optimizer),
    Resident(Resident),
}

impl Learner {
    pub(super) fn new(session: &Session, config: &Config, parameters: &Parameters) -> Result<Self> {
        match session.runtime().gpu() {
            Some(ordinal) if cfg!(feature = "candle-cuda") => {
                let device = Device::new_cuda(ordinal)?;
                return Ok(Self::Resident(Resident::new(
                    session.world(),
                    parameters,
                    &device,
                    &config.optimizer,
                )?));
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
        Ok(Self::Fused(parameters.clone(), Optimizer::new(parameters, &config.optimizer)?))
    }

    pub(super) fn pass(&self) -> Result<Pass> {
        Ok(match self {
            Self::Fused(parameters, _) => parameters.pass(Form::Fused),
            Self::Resident(resident) => resident.pass(),
        }?)
    }

    pub(super) fn add_gradients(&mut self, pass: Pass, loss: &Tensor, is_last: bool) -> Result<()> {
        Ok(match self {
            Self::Fused(..) if is_last => pass.backward(loss),
            Self::Fused(..) => pass.accumulate(loss),
            Self::Resident(resident) => resident.accumulate(loss),
        }?)
    }

    /// A rank with no rows starts its buckets here, so that the others need not wait longer.
    pub(super) fn finish_gradients(&self) -> Result<()> {
        match self {
            Self::Fused(parameters, _) => Ok(parameters.finish_gradients()?),
            Self::Resident(_) => Ok(()),
        }
    }

    pub(super) fn step(&mut self, lr: f64) -> Result<f64> {
        Ok(match self {
            Self::Fused(_, optimizer) => optimizer.step(lr),
            Self::Resident(resident) => resident.step(lr),
        }?)
    }

    pub(super) fn abort(&self, reason: impl Display) {
        match self {
            Self::Fused(parameters, _) => parameters.abort(reason),
            Self::Resident(resident) => resident.abort(reason),
        }
    }

    /// Brings the parameters on the host up to date.
    pub(super) fn store(&self) -> Result<()> {
        match self {
            Self::Fused(..) => Ok(()),
            Self::Resident(resident) => Ok(resident.store()?),
        }
    }
}
