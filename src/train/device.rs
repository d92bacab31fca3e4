//! The device that a rank trains on.

use std::sync::Arc;

use rankwise_engine::compute::Kernels;
use serde::Serialize;

use super::Result;
use super::simulated::Simulated;
use crate::config::DeviceChoice;
use crate::group::agreement::all_gather_object;
use crate::params::Compute;
use crate::{Config, Group, Session};

/// The peak GPU memory of one rank's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuMemory {
    /// The most bytes in use at once, like `torch.cuda.max_memory_allocated`.
    pub allocated: u64,
    /// The most bytes reserved from the driver, like `torch.cuda.max_memory_reserved`.
    pub reserved: u64,
}

/// Its kernels, and the bytes that have been reserved.
#[cfg(feature = "cuda")]
pub(super) struct Gpu(Arc<rankwise_engine::compute::cuda::Cuda>, parking_lot::Mutex<u64>);

#[cfg(feature = "cuda")]
impl Gpu {
    fn open(session: &Session) -> crate::Result<Self> {
        use rankwise_engine::{compute::cuda::Cuda, device::Reuse};
        Ok(Self(Arc::new(Cuda::new(&session.device()?, Reuse::Split)?), 0.into()))
    }

    fn kernels(&self) -> Arc<dyn Kernels> {
        self.0.clone()
    }

    fn uuid(&self) -> crate::Result<[u8; 16]> {
        self.0.uuid()
    }

    pub(super) fn free_memory(&self) -> Result<u64> {
        Ok(self.0.free_memory()? as u64)
    }

    /// Takes `bytes` in all from the driver, so that no step has to.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        let mut reserved = self.1.lock();
        if bytes > *reserved {
            self.0.reserve((bytes - *reserved) as usize)?;
            *reserved = bytes;
        }
        Ok(())
    }

    pub(super) fn peak(&self) -> GpuMemory {
        let peak = self.0.peak();
        GpuMemory { allocated: peak.allocated as u64, reserved: peak.reserved as u64 }
    }
}

/// A build without CUDA has none.
#[cfg(not(feature = "cuda"))]
pub(super) enum Gpu {}

#[cfg(not(feature = "cuda"))]
impl Gpu {
    fn open(_: &Session) -> crate::Result<Self> {
        Err(crate::config::refuse("cluster.device", "this build lacks the feature `cuda`"))
    }

    fn kernels(&self) -> Arc<dyn Kernels> {
        match *self {}
    }

    fn uuid(&self) -> crate::Result<[u8; 16]> {
        match *self {}
    }

    pub(super) fn free_memory(&self) -> Result<u64> {
        match *self {}
    }

    pub(super) fn reserve(&self, _: u64) -> Result<()> {
        match *self {}
    }

    pub(super) fn peak(&self) -> GpuMemory {
        match *self {}
    }
}

/// The session's GPU, with its kernels loaded. If that was only found and not asked for, and cannot
/// train, the rank warns and does without.
pub(super) fn open_gpu(session: &Session, config: &Config) -> Result<Option<Gpu>> {
    match session.runtime().gpu().map(|_| Gpu::open(session)).transpose() {
        Err(cause) if config.cluster.device == DeviceChoice::Auto => {
            tracing::warn!(
                "rank {} trains on the CPU, which is far slower: {cause}",
                session.rank()
            );
            Ok(None)
        }
        gpu => Ok(gpu?),
    }
}

/// This rank, and those of `world` that share its GPU. This is a collective.
pub(super) fn ranks_on(gpu: &Gpu, world: &Group) -> Result<Vec<usize>> {
    let all = all_gather_object(world, "their GPUs", gpu.uuid())?;
    Ok((0..all.len()).filter(|&rank| all[rank] == all[world.rank()]).collect())
}

pub(super) fn compute(session: &Session, config: &Config, gpu: Option<&Gpu>) -> Result<Compute> {
    let on_host = Compute::on_host(config.train.threads.unwrap_or(session.cores()))?;
    let simulated = || Arc::new(Simulated::new(session, on_host.host.clone())) as _;
    let of_device =
        gpu.map(Gpu::kernels).or_else(|| Simulated::is_wanted(session, config).then(simulated));
    Ok(Compute {
        has_streams: of_device.is_some(),
        kernels: of_device.unwrap_or(on_host.kernels),
        host: on_host.host,
        precision: config.train.precision,
        is_ordered: config.train.reproducible,
    })
}
