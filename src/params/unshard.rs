//! A variable's weights for one use.

use std::sync::Arc;

use rankwise_actors::offload::{tensor, tensor_mut};
use rankwise_engine::compute::{Kernels, Tensor, View};

use super::ParamStore;
use super::tiered::Tiered;
use crate::offload::OnDevice;
use crate::{DType, Result};

/// A variable's weights for one use, which later steps leave as they are. Dropping them frees their room.
#[derive(Clone)]
pub(crate) enum Unsharded {
    /// The first values of a buffer's words.
    Leased(Arc<OnDevice>, DType, [usize; 2]),
    /// A copy that is outside the device's budget.
    Apart(Arc<Tensor>),
}

impl Unsharded {
    /// They are a matrix.
    pub(crate) fn view(&self) -> Result<View<'_>> {
        match self {
            Self::Leased(words, dtype, shape) => tensor(words).view().prefix_as(*dtype, *shape),
            Self::Apart(copy) => Ok(copy.view()),
        }
    }

    /// Those that [`ParamStore::unshard_to_host`] has given.
    pub(crate) fn as_slice(&self) -> &[f32] {
        self.view().and_then(View::host).unwrap_or_default()
    }
}

impl From<Tensor> for Unsharded {
    fn from(copy: Tensor) -> Self {
        Self::Apart(Arc::new(copy))
    }
}

impl ParamStore {
    /// A variable's present weights on the device, in the type that ops compute in. At stage 3 this is a
    /// collective. It blocks until they are there.
    pub(crate) fn unshard(&mut self, variable: usize) -> Result<Unsharded> {
        let (stored, sharding) = (self.unshard_stored(variable)?, self.params[variable].sharding);
        if !sharding.is_widened {
            return Ok(stored);
        }
        let wide = self.widen(stored.view()?, sharding.padded());
        Ok(Unsharded::Leased(Arc::new(self.or_fail(wide)?), DType::F32, stored.view()?.shape()))
    }

    /// Does as [`unshard`](Self::unshard), but leaves them in `zero.param_dtype`.
    pub(crate) fn unshard_stored(&mut self, variable: usize) -> Result<Unsharded> {
        let shape = self.reducer.variable(variable, "a gather")?.matrix();
        let (sharding, precision) = (self.params[variable].sharding, self.compute().precision);
        if self.plan.is_remote(variable) {
            let (pulled, kernels) = (self.pulled(variable)?, self.memory.kernels());
            if kernels.gpu().is_none() && precision == DType::F32 {
                return Ok(pulled.clone());
            }
            return Ok(kernels
                .upload(self.compute().host.cast(pulled.view()?, precision)?)?
                .into());
        }
        let words = match &self.params[variable].working {
            Tiered::Device(_, Some(words)) if !sharding.travels() => words.clone(),
            _ => {
                self.check_health()?;
                let fetched = self.fetch(variable);
                Arc::new(self.or_fail(fetched)?)
            }
        };
        Ok(Unsharded::Leased(words, sharding.dtype, shape))
    }

    /// Does as [`unshard`](Self::unshard), and gives them as `f32` on the host.
    pub(crate) fn unshard_to_host(&mut self, variable: usize) -> Result<Unsharded> {
        let weights = self.unshard(variable)?;
        match weights.view()?.host::<f32>() {
            Ok(_) => Ok(weights),
            Err(_) => Ok(Tensor::from(self.compute().to_vec(weights.view()?)?).into()),
        }
    }

    fn widen(&mut self, narrow: View<'_>, len: usize) -> Result<OnDevice> {
        self.reducer.buckets.make_room(len)?;
        let mut wide = self.memory.empty(len)?;
        let values = tensor_mut(&mut wide).view_mut().prefix_as(DType::F32, narrow.shape())?;
        self.memory.kernels().copy(narrow, values).map(|()| wide)
    }
}
