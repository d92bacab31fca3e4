//! `rankwise plan`.

use std::path::PathBuf;

use bytesize::ByteSize;
use rankwise::config::Loader;
use rankwise::train::Plan;
use serde_json::json;

use crate::settings::{Common, print_line};

/// The layouts that are printed without `--all`.
const SHOWN: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The TOML file that describes the run, and in [sim] the cluster
    config: PathBuf,
    /// List every layout that fits, and not only the ten fastest
    #[arg(long, conflicts_with = "json")]
    all: bool,
    #[command(flatten)]
    common: Common,
}

pub(crate) fn main(arguments: &Arguments) -> anyhow::Result<()> {
    let config = arguments.common.load(Loader::new(), Some(&arguments.config))?;
    let plan @ Plan { rates, row_len, .. } = &Plan::new(&config)?;
    if arguments.common.json {
        return print_line(json!(plan));
    }
    let (ranks, rows, memory) =
        (config.cluster.world_size, config.train.global_batch, ByteSize(plan.device_memory));
    let source =
        if rates.is_measured { "as measured on this machine's CPU" } else { "from sim.flops" };
    print_line(format!("a step has {rows} rows of {} tokens", row_len + 1))?;
    print_line(format!(
        "each of {ranks} ranks has {memory} and {:.2e} flops, {source}\n",
        rates.flops
    ))?;
    print_line(format!(
        "{plan:.*}\n",
        if arguments.all { plan.layouts.len().min(u16::MAX.into()) } else { SHOWN }
    ))?;
    print_line(format!("# The settings of the fastest:\n{}", plan.layouts[0].to_toml().trim_end()))
}
