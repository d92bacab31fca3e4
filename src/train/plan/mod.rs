//! Predicts the step time and the memory of each way to divide a run among a cluster's ranks.

mod layout;
mod links;
mod rates;
mod search;
mod step_time;

use bytesize::ByteSize;
pub use layout::Layout;
use links::Links;
use rankwise_engine::host;
pub use rates::Rates;
use search::{Planner, meshes};
use serde::Serialize;

use super::data::Data;
use super::origin::Download;
use super::source::Source;
use super::{Error, Result};
use crate::Config;
use crate::config::{DeviceChoice, SyncConfig};

/// The ways to divide a run among the `cluster.world_size` ranks that `[sim]` describes, as `rankwise plan`
/// lists them. It plays the schedules of the collectives and of the pipeline with sizes in place of values, so
/// it needs only the model's `config.json`.
///
/// ```
/// let mut config = rankwise::Config::with_ranks(16);
/// (config.model.hidden_size, config.model.num_hidden_layers) = (Some(4096), Some(32));
/// config.model.num_attention_heads = Some(32);
/// (config.train.global_batch, config.train.seq_len) = (64, 4096);
/// (config.sim.flops, config.sim.device_memory) = (Some(4e14), Some(40 << 30));
///
/// let plan = rankwise::train::Plan::new(&config)?;
/// assert!(plan.layouts[0].memory <= 40 << 30);
/// println!("{plan:.5}\n{}", plan.layouts[0].to_toml());
/// # Ok::<_, rankwise::train::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// Those that fit, the fastest first. Each mesh, schedule and ZeRO stage has its best micro-batch.
    pub layouts: Vec<Layout>,
    /// The layout of the settings as they are, unless they cannot work. It may not fit.
    pub configured: Option<Layout>,
    /// The speeds that the times follow from.
    pub rates: Rates,
    /// The bytes that a rank may use.
    pub device_memory: u64,
    /// The tokens that a row predicts: the mean of `data.path`, or without that `train.seq_len` less one.
    pub row_len: usize,
}

impl Plan {
    /// Without `sim.flops`, this measures the CPU for about a second, and plans for ranks like it.
    ///
    /// # Errors
    /// No layout fits, or `[sim]` lacks a GPU's speed or memory.
    pub fn new(config: &Config) -> Result<Self> {
        let links = Links::new(config)?;
        if config.sync != SyncConfig::default() {
            return Err(Error::setting(
                "sync",
                "a plan is for plain all-reduces and ZeRO; leave it out",
            ));
        }
        let has_gpu = matches!(config.device(), DeviceChoice::Cuda(_));
        let device_memory = device_memory(config, has_gpu)?;
        let source = Source::open_with(config, Download::AllButWeights)?;
        let row_lens = match config.data.path.is_empty() {
            true => [config.train.seq_len; 2],
            false => Data::open(config, &source)?.0.row_lens(),
        };
        let row_lens = row_lens.map(|len| len.saturating_sub(1).max(1));
        let rates = Rates::new(config, &source.architecture, row_lens[0])?;
        let mut planner =
            Planner { source, row_lens, has_gpu, rates, links, variables: Default::default() };

        let (mut layouts, mut least) = (Vec::new(), None);
        for mesh in meshes(config) {
            // The model may have too few heads or layers for it.
            let Ok(parts) = planner.parts(&mesh) else { continue };
            // With offloading, a stage saves memory even on a rank that is alone.
            let is_offloaded = config.offload != Default::default();
            for stage in
                if parts.sizes.data_and_context().size > 1 || is_offloaded { 0..4 } else { 0..1 }
            {
                let mut settings = mesh.clone();
                settings.zero.stage = stage;
                match planner.best(settings, &parts, device_memory) {
                    Ok(Ok(layout)) => layouts.push(layout),
                    Ok(Err(needed)) => least = Some(needed.min(least.unwrap_or(needed))),
                    Err(_) => {}
                }
            }
        }
        let configured = planner.parts(config).and_then(|parts| planner.configured(config, &parts));
        if layouts.is_empty() {
            layouts.extend(configured.iter().filter(|it| it.memory <= device_memory).cloned());
        }
        if layouts.is_empty() {
            let ranks = config.cluster.world_size;
            return Err(match (least, configured) {
                (Some(least), _) | (None, Ok(Layout { memory: least, .. })) => {
                    let [least, memory] = [least, device_memory].map(ByteSize);
                    let problem = format!(
                        "no layout of {ranks} ranks fits into {memory}, and the smallest needs {least}; \
                         add ranks, lower train.seq_len, or offload"
                    );
                    Error::setting("sim.device_memory", problem)
                }
                (None, Err(error)) => error,
            });
        }
        layouts.sort_by(|one, other| {
            one.step_seconds.total_cmp(&other.step_seconds).then(one.memory.cmp(&other.memory))
        });
        Ok(Self {
            layouts,
            configured: configured.ok(),
            rates,
            device_memory,
            row_len: row_lens[0],
        })
    }
}

fn device_memory(config: &Config, has_gpu: bool) -> Result<u64> {
    let Config { sim, cluster, .. } = config;
    let sharers = if sim.flops.is_some() {
        sim.ranks_per_host.min(cluster.world_size)
    } else {
        cluster.world_size
    };
    let memory = match sim.device_memory {
        Some(bytes) => Some(bytes as u64),
        None => host::memory_limit().filter(|_| !has_gpu).map(|all| all / sharers as u64),
    };
    memory.ok_or_else(|| {
        Error::setting("sim.device_memory", "this plan needs it, such as \"80GB\" for an H100")
    })
}
