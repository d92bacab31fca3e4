//! Reads a process's place in its job from the variables that its launcher set.

mod slurm;
#[cfg(test)]
mod tests;
mod tf_config;

use std::str::FromStr;

use rankwise_engine::error;
use rankwise_engine::transport::mesh::Address;

use crate::config::{ClusterConfig, Launcher, MAX_RANKS, refuse};
use crate::{Error, Result};

/// What a launcher says.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Launch {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    /// The job's name, if all its hosts know one.
    pub(super) job: String,
    pub(super) address: Option<Address>,
    /// If all ranks are on this host: a text that no other job here has.
    pub(super) one_host: Option<String>,
}

/// The environment.
pub(super) struct Variables<'a>(pub(super) &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// This process's own.
    pub(super) const PROCESS: Self = Self(&|name| std::env::var(name).ok());

    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn optional<T: FromStr>(&self, name: &str, allowed: &str) -> Result<Option<T>> {
        let parse = |text: String| text.trim().parse().map_err(|_| bad(name, allowed, &text));
        self.get(name).map(parse).transpose()
    }

    /// A launch with the rank and the size that these variables give.
    fn ranks(&self, rank: &str, size: &str) -> Result<Launch> {
        let sizes = "a number from 1 to 65536";
        let world_size = self.optional(size, sizes)?.filter(|size| (1..=MAX_RANKS).contains(size));
        self.rank_of(rank, world_size.ok_or_else(|| self.bad(size, sizes))?)
    }

    fn rank_of(&self, name: &str, world_size: usize) -> Result<Launch> {
        let allowed = format!("a number below the world size of {world_size}");
        let rank = self.optional(name, &allowed)?.filter(|&rank| rank < world_size);
        Ok(Launch {
            rank: rank.ok_or_else(|| self.bad(name, &allowed))?,
            world_size,
            ..Launch::default()
        })
    }

    fn bad(&self, name: &str, allowed: &str) -> Error {
        bad(name, allowed, &self.get(name).unwrap_or_default())
    }

    fn master(&self) -> Result<Option<Address>> {
        let port = self.optional("MASTER_PORT", "a port")?;
        let address = self.optional::<Address>("MASTER_ADDR", "a host")?;
        Ok(address.map(|address| Address { port: port.or(address.port), ..address }))
    }

    /// Whether this count of the ranks on one host is that of the whole job.
    fn is_all(&self, local_size: &str, launch: &Launch) -> bool {
        self.get(local_size).is_some_and(|size| size == launch.world_size.to_string())
    }
}

fn bad(name: &str, allowed: &str, text: &str) -> Error {
    let text: String = text.chars().take(100).collect();
    error::config(name, "the environment", format!("expected {allowed}, but got {text:?}"))
}

type Reader = fn(&Variables<'_>, &ClusterConfig) -> Result<Launch>;

/// Innermost first: each launcher is often run inside those below it, whose variables it inherits.
/// With each are the variables that must all be set for it to count.
const LAUNCHERS: [(Launcher, &[&str], Reader); 8] = [
    (Launcher::Rankwise, &["RANKWISE_RANK"], rankwise),
    (Launcher::Torchrun, &["TORCHELASTIC_RUN_ID", "RANK"], torchrun),
    (Launcher::OpenMpi, &["OMPI_COMM_WORLD_RANK"], open_mpi),
    // Slurm's PMI sets `PMI_RANK` too.
    (Launcher::Mpich, &["PMI_RANK", "MPI_LOCALNRANKS"], mpich),
    (Launcher::Env, &["RANK", "WORLD_SIZE"], plain),
    // `sbatch` sets the task count and id even for a script that never calls `srun`.
    (Launcher::Slurm, &["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"], slurm::read),
    (Launcher::TfConfig, &["TF_CONFIG"], tf_config::read),
    (Launcher::Kubernetes, &["JOB_COMPLETION_INDEX"], kubernetes),
];

/// `None` if no launcher started this process.
pub(super) fn detect(
    variables: &Variables<'_>,
    cluster: &ClusterConfig,
) -> Result<Option<(Launcher, Launch)>> {
    for (launcher, signs, read) in LAUNCHERS {
        let unset = signs.iter().find(|name| !variables.has(name));
        match (cluster.launcher, unset) {
            (chosen, Some(name)) if chosen == launcher => {
                let problem = format!("it is {}, but {name} is not set", launcher.name());
                return Err(refuse("cluster.launcher", problem));
            }
            (Launcher::Auto, None) if launcher == Launcher::Slurm && slurm::is_shell(variables) => {
            }
            (chosen, None) if chosen == launcher || chosen == Launcher::Auto => {
                return Ok(Some((launcher, read(variables, cluster)?)));
            }
            _ => {}
        }
    }
    Ok(None)
}

fn rankwise(variables: &Variables<'_>, _: &ClusterConfig) -> Result<Launch> {
    let launch = variables.ranks("RANKWISE_RANK", "RANKWISE_WORLD_SIZE")?;
    let address = variables.optional("RANKWISE_ADDRESS", "a host and a port")?;
    let job = variables.get("RANKWISE_JOB").unwrap_or_default();
    let one_host = (address.is_none() && !job.is_empty()).then(|| job.clone());
    Ok(Launch { job, address, one_host, ..launch })
}

fn torchrun(variables: &Variables<'_>, cluster: &ClusterConfig) -> Result<Launch> {
    let mut launch = plain(variables, cluster)?;
    launch.job = variables.get("TORCHELASTIC_RUN_ID").unwrap_or_default();
    if variables.is_all("LOCAL_WORLD_SIZE", &launch) {
        launch.one_host = Some(format!("{} {:?}", launch.job, launch.address));
    }
    // torchrun's own store listens on `MASTER_PORT`.
    if let Some(Address { port: Some(port), .. }) = &mut launch.address {
        *port = port.checked_add(1).unwrap_or(u16::MAX - 1);
    }
    Ok(launch)
}

fn open_mpi(variables: &Variables<'_>, _: &ClusterConfig) -> Result<Launch> {
    let launch = variables.ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    let job = variables.get("PMIX_NAMESPACE");
    let one_host = job.clone().filter(|_| variables.is_all("OMPI_COMM_WORLD_LOCAL_SIZE", &launch));
    Ok(Launch { job: job.unwrap_or_default(), address: variables.master()?, one_host, ..launch })
}

fn mpich(variables: &Variables<'_>, _: &ClusterConfig) -> Result<Launch> {
    let launch = variables.ranks("PMI_RANK", "PMI_SIZE")?;
    let is_one_host = variables.is_all("MPI_LOCALNRANKS", &launch);
    let one_host = is_one_host.then(|| format!("hydra {}", hydra_proxy()));
    Ok(Launch { address: variables.master()?, one_host, ..launch })
}

/// MPICH names no job, but one proxy process starts all the ranks of a host, perhaps through a
/// wrapper.
fn hydra_proxy() -> u32 {
    let parent = std::os::unix::process::parent_id();
    let status = |pid: u32, key: &str| {
        let text = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
    };
    let mut ancestors =
        std::iter::successors(Some(parent), |&pid| status(pid, "PPid:")?.parse().ok());
    ancestors
        .find(|&pid| status(pid, "Name:").is_some_and(|name| name.starts_with("hydra")))
        .unwrap_or(parent)
}

fn plain(variables: &Variables<'_>, _: &ClusterConfig) -> Result<Launch> {
    Ok(Launch { address: variables.master()?, ..variables.ranks("RANK", "WORLD_SIZE")? })
}

/// A pod is told its index but not the number of completions.
fn kubernetes(variables: &Variables<'_>, cluster: &ClusterConfig) -> Result<Launch> {
    const INDEX: &str = "JOB_COMPLETION_INDEX";
    let launch = match variables.has("WORLD_SIZE") {
        true => variables.ranks(INDEX, "WORLD_SIZE")?,
        false => variables.rank_of(INDEX, cluster.world_size)?,
    };
    Ok(Launch { address: variables.master()?, ..launch })
}
