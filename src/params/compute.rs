//! Where a store's state lives, and in which type ops compute on it.

use std::sync::Arc;

#[cfg(feature = "candle")]
use rankwise_engine::compute::Tensor;
use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::{Kernels, View};

use crate::{DType, Group, Result};

#[derive(Clone)]
pub(crate) struct Compute {
    pub(crate) kernels: Arc<dyn Kernels>,
    /// For state that is offloaded. Without a GPU, these are the `kernels` too.
    pub(crate) host: Arc<Cpu>,
    /// The type of the weights that ops get, and of their activations: `f32` or `bf16`.
    pub(crate) precision: DType,
    /// Whether calls and copies are ordered by a device's streams, real or simulated, while the host runs
    /// ahead. All ranks must then make their calls in one program order.
    pub(crate) has_streams: bool,
    /// Whether gradients are added in the order of the micro-batches, as `train.reproducible` asks. They are
    /// then not divided by the number of ranks.
    pub(crate) is_ordered: bool,
}

/// What the layout of a store's state depends on, beside its settings.
#[derive(Clone, Copy)]
pub(crate) struct Execution {
    pub(crate) precision: DType,
    pub(crate) has_streams: bool,
    pub(crate) is_ordered: bool,
}

impl Compute {
    /// In `f32` on the host.
    pub(crate) fn on_host(threads: usize) -> Result<Self> {
        Ok(Self::of_host(Arc::new(Cpu::new(threads)?)))
    }

    pub(crate) fn of_host(host: Arc<Cpu>) -> Self {
        Self {
            kernels: host.clone(),
            host,
            precision: DType::F32,
            has_streams: false,
            is_ordered: false,
        }
    }

    pub(crate) fn execution(&self) -> Execution {
        let Self { precision, has_streams, is_ordered, .. } = *self;
        Execution { precision, has_streams, is_ordered }
    }

    /// The handle for the next call of `group` on the device's values. Take it in program order.
    pub(crate) fn next_call(&self, group: &Group) -> Group {
        if self.has_streams { group.next_in_order() } else { group.clone() }
    }

    /// Calls `read` with the host's values on the device. On the host that takes no copy.
    pub(crate) fn with_uploaded<R>(
        &self,
        values: &[f32],
        read: impl FnOnce(View<'_>) -> Result<R>,
    ) -> Result<R> {
        match self.kernels.gpu() {
            None => read(values.into()),
            Some(_) => read(self.kernels.upload(values.to_vec().into())?.view()),
        }
    }

    /// Moves the host's `f32` values to the device, in the type that ops compute in.
    #[cfg(feature = "candle")]
    pub(crate) fn to_device(&self, values: Tensor) -> Result<Tensor> {
        let is_wide = self.precision == DType::F32;
        self.kernels.upload(if is_wide {
            values
        } else {
            self.host.cast(values.view(), self.precision)?
        })
    }

    /// Moves the device's values to the host, as `f32`.
    #[cfg(feature = "candle")]
    pub(crate) fn take_vec(&self, values: Tensor) -> Result<Vec<f32>> {
        if values.dtype() == DType::F32 {
            self.kernels.to_host(values)?.into_vec()
        } else {
            self.to_vec(values.view())
        }
    }

    /// A copy of the device's values, as `f32` on the host.
    pub(crate) fn to_vec(&self, values: View<'_>) -> Result<Vec<f32>> {
        match values.flat() {
            Ok(flat) if values.dtype() == DType::F32 => self.kernels.download(flat),
            _ => self.kernels.to_host(self.kernels.cast(values, DType::F32)?),
        }?
        .into_vec()
    }
}
