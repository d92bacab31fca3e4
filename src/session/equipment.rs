//! Gives a rank its device, and the library that its back end names.

use std::sync::Arc;

use rankwise_actors::rank::Equipment;
use rankwise_actors::stats::Ledger;
use rankwise_engine::library::{Backend, Board, Loaded};
use rankwise_engine::transport::Fabric;

use crate::config::{ClusterConfig, DeviceChoice, refuse};
use crate::{CommunicationBackend, Config, Device, Result};

/// Finds what is missing before the ranks wait for each other.
pub(super) fn probe(cluster: &ClusterConfig) -> Result<()> {
    let (feature, is_built) = match cluster.backend {
        CommunicationBackend::MPI => ("mpi", cfg!(feature = "mpi")),
        CommunicationBackend::Gloo => ("gloo", cfg!(feature = "gloo")),
        CommunicationBackend::NCCL => ("cuda", cfg!(feature = "cuda")),
        CommunicationBackend::TCP | CommunicationBackend::InMemory => ("", true),
    };
    if !is_built {
        let name = cluster.backend.name();
        return Err(refuse(
            "cluster.backend",
            format!("this build has no {name}; build it with `--features {feature}`"),
        ));
    }
    if let DeviceChoice::Cuda(_) = choice(cluster) {
        Device::cuda_count()?;
    }
    #[cfg(feature = "cuda")]
    if cluster.backend == CommunicationBackend::NCCL {
        rankwise_engine::library::nccl::version()?;
    }
    Ok(())
}

fn choice(cluster: &ClusterConfig) -> DeviceChoice {
    match (cluster.device, cluster.backend) {
        (DeviceChoice::Auto, CommunicationBackend::NCCL) => DeviceChoice::Cuda(None),
        (choice, _) => choice,
    }
}

/// `started` is the library that has given the rank its place, if one has.
pub(super) fn equip(
    config: &Config,
    fabric: &Fabric,
    ledger: Arc<Ledger>,
    board: Arc<Board>,
    started: Option<Loaded>,
) -> Result<Equipment> {
    let device = match choice(&config.cluster) {
        DeviceChoice::Cuda(Some(ordinal)) => Some(Device::cuda(ordinal)?),
        // A launcher may show each rank only its own GPU.
        DeviceChoice::Cuda(None) => Some(Device::cuda(fabric.local_rank % Device::cuda_count()?)?),
        _ => None,
    };
    let device = device.map(|device| ledger.observe(device));
    let library = match (config.cluster.backend, &device) {
        #[cfg(feature = "gloo")]
        (CommunicationBackend::Gloo, _) => {
            Some(rankwise_engine::library::gloo::load(&fabric.address)?)
        }
        #[cfg(feature = "cuda")]
        (CommunicationBackend::NCCL, Some(device)) => {
            Some(rankwise_engine::library::nccl::load(device.clone())?)
        }
        _ => started,
    };
    let (checks, is_reproducible) =
        (config.collective.check_signatures, config.collective.reproducible);
    let backend = library.map(|library| Backend::new(library, board, checks, is_reproducible));
    Ok(Equipment { ledger, backend, device })
}
