//! `rankwise sim`: runs a checked mix of collectives on a simulated cluster, or times an all-reduce or a
//! training step.

mod checks;
mod history;
mod mix;
mod service;
mod step;
mod sweep;
mod train;
mod trial;

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use bytesize::ByteSize;
use clap::value_parser;
use rankwise::CollectiveCommunication::{AUTO, RING};
use rankwise::Config;
use rankwise::config::Loader;
use rankwise::sim::{Report, Simulation};
use serde::Serialize;
use serde_json::json;
use sweep::Sweep;
use trial::{Trial, Workload};

use crate::settings::{Common, parse_bytes, print_line};
use crate::trace_file::TraceFile;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A TOML file with [cluster] and [sim] settings; without one, four ranks and no faults
    config: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
    /// Sets sim.seed
    #[arg(long)]
    seed: Option<u64>,
    /// Run this many consecutive seeds, starting at sim.seed
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    seeds: Option<u64>,
    /// Sets cluster.world_size; with several, the seed chooses one, and --estimate and --train run each
    #[arg(long, value_delimiter = ',')]
    ranks: Vec<usize>,
    /// Sets sim.bandwidth, as in 25Gbit/s
    #[arg(long)]
    bandwidth: Option<String>,
    /// How many collectives the default workload, a random mix, makes
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=1_000_000))]
    steps: u32,
    /// In place of the mix, run a service whose ranks join and leave
    #[arg(long, conflicts_with_all = ["estimate", "train"])]
    membership: bool,
    /// Print all ranks' stats too
    #[arg(long, conflicts_with = "seeds")]
    stats: bool,
    /// Write all ranks' timeline to this file, as a Chrome trace
    #[arg(long, value_name = "FILE", conflicts_with = "seeds")]
    trace: Option<PathBuf>,
    /// In place of the mix, say how long an all-reduce of each of these sizes would take
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_bytes)]
    #[arg(conflicts_with_all = ["seeds", "steps", "stats", "trace"])]
    estimate: Vec<usize>,
    /// In place of the mix, say how long a step of the config's training would take
    #[arg(long, conflicts_with_all = ["seeds", "steps", "estimate"])]
    train: bool,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let configs = arguments.configs()?;
    if !arguments.estimate.is_empty() {
        return configs.iter().try_for_each(|config| estimate(config, arguments));
    }
    let config_of = |index: u64| {
        let seed = arguments.seed.unwrap_or(configs[0].sim.seed).wrapping_add(index);
        let mut config = configs[(seed % configs.len() as u64) as usize].clone();
        config.sim.seed = seed;
        config
    };
    if arguments.train {
        for mut config in configs {
            config.sim.seed = arguments.seed.unwrap_or(config.sim.seed);
            let trace_file = arguments.trace.as_deref().map(TraceFile::check).transpose()?;
            let (prediction, report) = train::predict(&config)?;
            arguments.show(&prediction)?;
            arguments.show_details(&report, trace_file)?;
        }
        return Ok(());
    }
    let workload = if arguments.membership { Workload::Service } else { Workload::Mix };
    let work = (workload, arguments.steps as usize);
    if let Some(count) = arguments.seeds {
        let sweep = Sweep::run(count, work, config_of)?;
        arguments.show(&sweep)?;
        let Some(first) = sweep.failures.first() else { return Ok(()) };
        bail!(
            "{} seeds broke a promise; replay one with --seed {} in place of --seeds",
            sweep.failed_seeds,
            first.seed
        );
    }
    let trace_file = arguments.trace.as_deref().map(TraceFile::check).transpose()?;
    let (trial, report) = Trial::run(&config_of(0), work)?;
    arguments.show(&trial)?;
    if let Some(report) = report {
        arguments.show_details(&report, trace_file)?;
    } else if arguments.stats || trace_file.is_some() {
        tracing::error!("a run that hangs or panics has no stats and no trace");
    }
    ensure!(trial.broken.is_empty(), "a promise was broken; --seed {} replays it", trial.seed);
    Ok(())
}

impl Arguments {
    /// The settings for each number of ranks.
    fn configs(&self) -> anyhow::Result<Vec<Config>> {
        let defaults = TraceFile::defaults(self.trace.is_some())?.text("cluster.world_size = 4")?;
        let mut loader = self.common.layer(defaults, self.config.as_deref())?;
        if let Some(bandwidth) = &self.bandwidth {
            loader = loader.set(&format!("sim.bandwidth={bandwidth}"))?;
        }
        let sized = |ranks| {
            loader.clone().set(&format!("cluster.world_size={ranks}")).and_then(Loader::load)
        };
        Ok(match &self.ranks[..] {
            [] => vec![loader.load()?],
            ranks => ranks.iter().map(sized).collect::<Result<_, _>>()?,
        })
    }

    fn show_details<T>(
        &self,
        report: &Report<T>,
        trace_file: Option<TraceFile>,
    ) -> anyhow::Result<()> {
        if self.stats {
            self.show(&report.stats)?;
        }
        trace_file.iter().try_for_each(|file| file.write(&report.trace))
    }

    fn show(&self, value: &(impl Serialize + Display)) -> anyhow::Result<()> {
        if self.common.json { print_line(serde_json::to_string(value)?) } else { print_line(value) }
    }
}

fn estimate(config: &Config, arguments: &Arguments) -> anyhow::Result<()> {
    let simulation =
        Simulation::from_config(config).seed(arguments.seed.unwrap_or(config.sim.seed));
    let (ranks, sim) = (config.cluster.world_size, &config.sim);
    let hosts = ranks.div_ceil(sim.ranks_per_host);
    let own = |host| {
        sim.hosts
            .iter()
            .rev()
            .find_map(|line| line.bandwidth.filter(|_| line.hosts.contains(&host)))
    };
    let bandwidth =
        (0..hosts).map(|host| own(host).unwrap_or(sim.bandwidth)).min().unwrap_or(sim.bandwidth);
    for &bytes in &arguments.estimate {
        let (auto, ring) =
            (simulation.all_reduce_time(bytes, AUTO)?, simulation.all_reduce_time(bytes, RING)?);
        // The least that any algorithm sends out of each host.
        let bound = 2.0 * (hosts - 1) as f64 / hosts as f64 * 8.0 * bytes as f64 / bandwidth as f64;
        if arguments.common.json {
            print_line(json!({
                "ranks": ranks, "bytes": bytes, "bits_per_second": bandwidth, "bound_seconds": bound,
                "auto_seconds": auto.as_secs_f64(), "ring_seconds": ring.as_secs_f64(),
            }))?;
        } else {
            print_line(format!(
                "{} on {ranks} ranks at {} Gbit/s: AUTO {auto:.2?}, RING {ring:.2?}, bandwidth bound {:.2?}",
                ByteSize(bytes as u64),
                bandwidth as f64 / 1e9,
                std::time::Duration::from_secs_f64(bound),
            ))?;
        }
    }
    Ok(())
}
