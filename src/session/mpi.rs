//! Under the MPI back end, MPI gives each rank its place, and carries the address and the token with
//! which the ranks' own links meet.

use std::net::{Ipv4Addr, TcpListener};

use rankwise_engine::library::Loaded;
use rankwise_engine::library::mpi::Mpi;
use rankwise_engine::transport::mesh::{Address, Token, neighbourhood};
use rankwise_engine::{error, host};
use serde::{Deserialize, Serialize};

use super::launchers::{self, Launch, Variables};
use super::placement::{Plan, place};
use crate::config::{Launcher, refuse};
use crate::{Config, Result};

#[derive(Serialize, Deserialize)]
struct Greeting {
    neighbourhood: u64,
    host: String,
    /// Only rank 0's count.
    secrets: [String; 2],
}

pub(super) fn plan(config: &Config) -> Result<(Option<Launcher>, Plan, Loaded)> {
    let cluster = &config.cluster;
    let launched = launchers::detect(&Variables::PROCESS, cluster)?;
    let mpi = Mpi::start(cluster.join_timeout)?;
    let (rank, world_size) = (mpi.rank, mpi.size);
    let expected = launched.as_ref().map_or(cluster.world_size, |(_, launch)| launch.world_size);
    if world_size == 1 && expected > 1 {
        let problem = format!(
            "{expected} ranks are wanted, but MPI has only this one; start the job with the mpirun of {}, or with srun",
            mpi.version
        );
        return Err(refuse("cluster.backend", problem));
    }
    if rank == 0 {
        tracing::info!("rank 0 of {world_size}, from {}", mpi.version);
    }
    let launcher = launched.map(|(launcher, _)| launcher);
    if world_size == 1 {
        return Ok((launcher, Plan::InMemory(1), mpi.load()));
    }

    let own = Greeting {
        neighbourhood: neighbourhood(),
        host: host::name(),
        secrets: [host::secret()?, host::secret()?],
    };
    let greetings: Vec<Greeting> = share(&mpi, &own)?;
    let Greeting { host, secrets: [name, token], .. } = &greetings[0];
    let mut launch = Launch { rank, world_size, ..Launch::default() };
    let mut config = config.clone();
    if greetings.iter().all(|greeting| greeting.neighbourhood == own.neighbourhood) {
        launch.one_host = Some(name.clone());
    } else {
        let given = cluster.address.as_ref().and_then(|address| address.parse().ok());
        let Address { host, port } = given.unwrap_or(Address { host: host.clone(), port: None });
        let port =
            port.filter(|&port| port != 0 || rank != 0).map_or_else(|| free_port(rank), Ok)?;
        (launch.address, config.cluster.address) =
            (Some(Address { host, port: Some(share(&mpi, &port)?[0]) }), None);
    }
    config.cluster.token = Some(Token::from(token.as_str()));
    Ok((launcher, Plan::Mesh(vec![place(&config, launch, None)?]), mpi.load()))
}

fn share<T: Serialize + for<'de> Deserialize<'de>>(mpi: &Mpi, own: &T) -> Result<Vec<T>> {
    let all = mpi.share(rmp_serde::to_vec(own).map_err(error::join)?)?;
    all.iter().map(|bytes| rmp_serde::from_slice(bytes).map_err(error::join)).collect()
}

fn free_port(rank: usize) -> Result<u16> {
    if rank != 0 {
        return Ok(0);
    }
    let address =
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).and_then(|listener| listener.local_addr());
    Ok(address.map_err(|error| error::system("find a free port", error))?.port())
}
