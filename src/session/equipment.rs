//! Gives a rank its device, and the library that its back end names.

use std::sync::Arc;

use rankwise_actors::rank::Resources;
use rankwise_actors::stats::Ledger;
use rankwise_engine::library::{Backend, KeyValueStore, Loaded};
use rankwise_engine::transport::Fabric;

use crate::config::{DeviceChoice, refuse};
use crate::{CommunicationBackend, Config, Device, Result};

/// Finds what is missing before the ranks wait for each other.
pub(super) fn probe(config: &Config) -> Result<()> {
    let second = config.second_backend().map(|it| ("tensor_parallel.communication_backend", it));
    for (key, backend) in [("cluster.backend", config.cluster.backend)].into_iter().chain(second) {
        let (feature, is_built) = match backend {
            CommunicationBackend::MPI => ("mpi", cfg!(feature = "mpi")),
            CommunicationBackend::Gloo => ("gloo", cfg!(feature = "gloo")),
            CommunicationBackend::NCCL => ("cuda", cfg!(feature = "cuda")),
            CommunicationBackend::TCP | CommunicationBackend::InMemory => ("", true),
        };
        if !is_built {
            let name = backend.name();
            let problem = format!("this build has no {name}; build it with `--features {feature}`");
            return Err(refuse(key, problem));
        }
    }
    if let DeviceChoice::Cuda(_) = config.device() {
        Device::cuda_count()?;
    }
    #[cfg(feature = "cuda")]
    if config.uses(CommunicationBackend::NCCL) {
        rankwise_engine::library::nccl::version()?;
    }
    Ok(())
}

/// `started` is the library that has given the rank its place, if one has.
pub(super) fn equip(
    config: &Config,
    fabric: &Fabric,
    ledger: Arc<Ledger>,
    store: Arc<KeyValueStore>,
    started: Option<Loaded>,
) -> Result<Resources> {
    let device = match config.device() {
        DeviceChoice::Cuda(Some(ordinal)) => Some(Device::cuda(ordinal)?),
        // A launcher may show each rank only its own GPU.
        DeviceChoice::Cuda(None) => {
            let place = super::placement::replaced_local_rank().unwrap_or(fabric.local_rank);
            Some(Device::cuda(place % Device::cuda_count()?)?)
        }
        _ => None,
    };
    let device = device.map(|device| ledger.observe(device));
    let (checks, is_reproducible) =
        (config.collective.check_signatures, config.collective.reproducible);
    let open = |backend, started: Option<Loaded>| -> Result<_> {
        let library = match (backend, &device) {
            #[cfg(feature = "gloo")]
            (Some(CommunicationBackend::Gloo), _) => {
                Some(rankwise_engine::library::gloo::load(&fabric.address)?)
            }
            #[cfg(feature = "cuda")]
            (Some(CommunicationBackend::NCCL), Some(device)) => {
                Some(rankwise_engine::library::nccl::load(device.clone())?)
            }
            _ => started,
        };
        Ok(library.map(|library| Backend::new(library, store.clone(), checks, is_reproducible)))
    };
    let backend = open(Some(config.cluster.backend), started)?;
    Ok(Resources { second_backend: open(config.second_backend(), None)?, ledger, backend, device })
}
