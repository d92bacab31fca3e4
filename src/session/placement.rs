//! Decides which ranks this process holds, and how they reach the others.

use std::sync::atomic::{AtomicU64, Ordering};

use rankwise_engine::machine::Machine;
use rankwise_engine::sim::Node;
use rankwise_engine::transport::mesh::{Address, Meeting, Placement};

use super::launchers::{self, Launch, Variables};
use crate::config::{ClusterConfig, Launcher, Token, refuse};
use crate::{CommunicationBackend, Config, Result};

/// Each is a thread with a runtime, and every pair may need a link.
const MAX_THREAD_RANKS: usize = 1024;
const DEFAULT_PORT: u16 = 29_500;
const SIMULATED_PORT: u16 = 29_501;

#[derive(Clone)]
pub(super) enum Plan {
    /// All ranks are threads here, and need no sockets.
    InMemory(usize),
    /// These ranks are here, and reach the others through sockets.
    Mesh(Vec<Placement>),
}

pub(super) fn plan(config: &Config) -> Result<(Option<Launcher>, Plan)> {
    let cluster = &config.cluster;
    let variables = Variables::PROCESS;
    let world_size = cluster.world_size;
    let (launcher, launch) = match (launchers::detect(&variables, cluster)?, cluster.rank) {
        (Some((launcher, launch)), _) => (Some(launcher), launch),
        (None, Some(rank)) if rank < world_size => {
            (None, Launch { rank, world_size, ..Launch::default() })
        }
        (None, Some(_)) => {
            return Err(refuse("cluster.rank", "it must be below cluster.world_size"));
        }
        (None, None) => return Ok((None, threads(config)?)),
    };
    let (rank, size, source) =
        (launch.rank, launch.world_size, launcher.map_or("the settings", Launcher::name));
    if let Some(ignored) = cluster.rank.filter(|&it| it != rank) {
        tracing::warn!(
            "cluster.rank = {ignored} has no effect, since {source} makes this rank {rank}"
        );
    }
    if rank == 0 {
        tracing::info!("rank {rank} of {size}, from {source}");
    } else {
        tracing::debug!("rank {rank} of {size}, from {source}");
    }
    if size == 1 {
        return Ok((launcher, alone(config)?));
    }
    let mut placement = place(config, launch, launcher)?;
    if launcher == Some(Launcher::Rankwise) {
        placement.token = placement.token.or(variables.get("RANKWISE_TOKEN").map(Token::from));
        placement.launcher =
            variables.get("RANKWISE_LAUNCHER_PID").and_then(|pid| pid.parse().ok());
    }
    Ok((launcher, Plan::Mesh(vec![placement])))
}

/// Whether ranks listen on TCP. Those of an elastic job do so for joiners, even if their data goes through memory.
fn listens(config: &Config) -> bool {
    config.cluster.backend != CommunicationBackend::InMemory || config.elastic.is_on()
}

/// The place among its host's ranks of a process that `rankwise run --elastic` starts as a replacement.
pub(super) fn replaced_local_rank() -> Option<usize> {
    Variables::PROCESS.get("RANKWISE_REPLACES")?.parse().ok()
}

/// The plan of a process that asks the members of a running job to admit it.
pub(super) fn joiner(config: &Config) -> Result<Plan> {
    let backend = config.cluster.backend;
    if !listens(config) || backend == CommunicationBackend::MPI {
        let problem = format!("a job on {} admits nobody; use tcp, gloo or nccl", backend.name());
        return Err(refuse("cluster.join", problem));
    }
    let contact = |text: &String| match text.parse() {
        Ok(Address { host, port: Some(port @ 1..) }) => Ok((host, port)),
        _ => Err(refuse(
            "cluster.join",
            format!("{text:?} needs the port of that member's cluster.listen"),
        )),
    };
    let contacts = config.cluster.join.iter().map(contact).collect::<Result<_>>()?;
    let launch = Launch { one_host: Some(String::new()), ..Launch::default() };
    let mut placement = Placement { contacts, ..place(config, launch, None)? };
    let launchers_token = replaced_local_rank().and(Variables::PROCESS.get("RANKWISE_TOKEN"));
    placement.token = placement.token.or(launchers_token.map(Token::from));
    Ok(Plan::Mesh(vec![placement]))
}

/// A job of one rank opens no socket, unless its settings say where joiners are to find it.
fn alone(config: &Config) -> Result<Plan> {
    let ClusterConfig { listen, token, .. } = &config.cluster;
    let port = listen.as_ref().and_then(|text| text.parse::<Address>().ok()?.port);
    if !listens(config) || token.is_none() || port.is_none() {
        return Ok(Plan::InMemory(1));
    }
    Ok(Plan::Mesh(vec![place(config, on_this_host(1), None)?]))
}

fn on_this_host(world_size: usize) -> Launch {
    static JOBS: AtomicU64 = AtomicU64::new(0);
    // Containers that share a network may have the same process ids.
    let unique =
        (std::process::id(), JOBS.fetch_add(1, Ordering::Relaxed), std::time::SystemTime::now());
    Launch { world_size, one_host: Some(format!("{unique:?}")), ..Launch::default() }
}

/// A simulated rank reaches all others by the simulator's TCP, whatever a real one would use. A process that
/// starts later asks each earlier one in turn to admit it, the newest first.
pub(super) fn simulated(cluster: &ClusterConfig, process: usize, machine: Machine) -> Plan {
    let earlier = (0..process).rev().filter(|_| process >= cluster.world_size);
    Plan::Mesh(vec![Placement {
        rank: process,
        world_size: cluster.world_size,
        job: String::new(),
        contacts: earlier.map(|it| (Node::ip_of(it).to_string(), SIMULATED_PORT)).collect(),
        is_rejoining: false,
        meeting: Meeting::Tcp(Node::ip_of(0).to_string(), DEFAULT_PORT),
        token: Some("simulated".into()),
        listen: Some(Address {
            host: Node::ip_of(process).to_string(),
            port: Some(SIMULATED_PORT),
        }),
        advertise: None,
        join_timeout: cluster.join_timeout,
        tcp: true,
        terms: String::new(),
        shared_memory: false,
        memory_on_request: false,
        single_copy: false,
        launcher: None,
        machine,
    }])
}

fn threads(config: &Config) -> Result<Plan> {
    let (cluster, world_size) = (&config.cluster, config.cluster.world_size);
    if world_size > MAX_THREAD_RANKS {
        let problem = format!("at most {MAX_THREAD_RANKS} ranks can be threads, not {world_size}");
        return Err(refuse("cluster.world_size", problem));
    }
    if world_size == 1 {
        return alone(config);
    }
    if cluster.shared_memory {
        let ClusterConfig { address, listen, advertise, .. } = cluster;
        let keys = [("address", address), ("listen", listen), ("advertise", advertise)];
        for (key, _) in keys.iter().filter(|(_, value)| value.is_some()) {
            tracing::warn!(
                "cluster.{key} has no effect without a launcher or cluster.rank: all ranks are threads"
            );
        }
        return Ok(Plan::InMemory(world_size));
    }
    let first = place(config, on_this_host(world_size), None)?;
    Ok(Plan::Mesh((0..world_size).map(|rank| Placement { rank, ..first.clone() }).collect()))
}

pub(super) fn place(
    config: &Config,
    launch: Launch,
    launcher: Option<Launcher>,
) -> Result<Placement> {
    let Config { cluster, collective, .. } = config;
    let (backend, shared_memory) = (cluster.backend, cluster.shared_memory);
    let mut terms = format!("backend = {}, shared_memory = {shared_memory}", backend.name());
    let tensor_backend = config.second_backend();
    if let Some(backend) = tensor_backend {
        terms += &format!(", communication_backend = {}", backend.name());
    }
    if config.has_library() {
        terms += &format!(
            ", reproducible = {}, check_signatures = {}",
            collective.reproducible, collective.check_signatures
        );
    }
    let parsed =
        |text: &Option<String>| text.as_ref().and_then(|text| text.parse::<Address>().ok());
    let Launch { rank, world_size, job, address, one_host } = launch;
    // Other launchers only suggest an address, but that of `rankwise run` is the user's own.
    let address = match launcher {
        Some(Launcher::Rankwise) => address.or(parsed(&cluster.address)),
        _ => parsed(&cluster.address).or(address),
    };
    let mut listen = parsed(&cluster.listen);
    let meeting = match (one_host, address) {
        // Nobody could be told which port was free, so the ranks must be neighbours.
        (name, Some(Address { host, port: Some(0) })) => {
            let name = name.unwrap_or_else(|| format!("{job} {host}"));
            listen.get_or_insert(Address { host, port: None });
            Meeting::Local(name)
        }
        (Some(name), _) => Meeting::Local(name),
        (None, Some(Address { host, port })) => Meeting::Tcp(host, port.unwrap_or(DEFAULT_PORT)),
        (None, None) => {
            let problem = "the ranks need rank 0's host and port, from this key or from MASTER_ADDR and \
                           MASTER_PORT; to ignore a launcher, set cluster.launcher = \"none\"";
            return Err(refuse("cluster.address", problem));
        }
    };
    Ok(Placement {
        rank,
        world_size,
        job,
        meeting,
        contacts: Vec::new(),
        is_rejoining: false,
        token: cluster.token.clone(),
        listen,
        advertise: parsed(&cluster.advertise),
        join_timeout: cluster.join_timeout,
        tcp: listens(config),
        terms,
        shared_memory,
        memory_on_request: tensor_backend == Some(CommunicationBackend::InMemory),
        single_copy: cluster.single_copy,
        launcher: None,
        machine: Machine::Real,
    })
}
