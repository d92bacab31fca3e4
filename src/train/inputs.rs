//! A run's model and data, and the check that all ranks have the same.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::Result;
use super::data::Data;
use super::models::lora::ADAPTER_CONFIG_FILE;
use super::origin::Origin;
use super::source::Source;
use super::tokenizer::Tokenizer;
use crate::Config;
use crate::config::TrainConfig;

pub(super) struct Inputs {
    pub(super) source: Source,
    /// The digest of the source's weights, in words. It is taken at the start, since a save may replace them.
    pub(super) weights: String,
    /// That of its frozen weights alone.
    pub(super) frozen_weights: String,
    /// The first digest and the origin of the model that the run began with, if the source is the run's own export.
    pub(super) first_model: Option<(String, Option<Origin>)>,
    pub(super) data: Data,
    pub(super) evaluation: Option<Data>,
}

/// The key of the files' digest in the [order of rows](Inputs::order_of_rows).
pub(super) const DATA_FILES: &str = "data.path";

pub(super) fn digest(digest: Option<u64>) -> String {
    digest.map_or("none".to_owned(), |digest| format!("digest {digest:016x}"))
}

/// What shuffles the rows, if anything does.
pub(super) fn order_seed(config: &Config) -> Option<u64> {
    config.data.shuffle.then_some(config.train.seed)
}

impl Inputs {
    pub(super) fn read(source: Source, config: &Config) -> Result<Self> {
        let (data, evaluation) = Data::open(config, &source)?;
        let weights = source.weights.as_ref().map(|files| files.digest()).transpose()?;
        Ok(Self {
            weights: digest(weights.map(u64::from)),
            frozen_weights: source.frozen_digest(source.weights.as_ref())?,
            first_model: None,
            source,
            data,
            evaluation,
        })
    }

    /// For a run that began with a fresh model, whose checkpoints hold the frozen weights too.
    pub(super) fn count_as_fresh(&mut self) {
        (self.source.origin, self.frozen_weights) = (None, digest(None));
    }

    pub(super) fn log_warnings(&self, config: &Config) {
        for (key, need) in config.unused_keys() {
            tracing::warn!("{key} has no effect without {need}");
        }
        let adapter = self.source.folder.as_ref().map(|it| it.join(ADAPTER_CONFIG_FILE));
        if config.lora.path.is_none() && adapter.is_some_and(|it| it.exists()) {
            tracing::warn!(
                "the adapter beside the model is left out; give it as lora.path to use it"
            );
        }
        let all = [&self.data].into_iter().chain(&self.evaluation);
        all.flat_map(Data::warnings).for_each(|warning| tracing::warn!("{warning}"));
        if self.source.lora.is_some() && self.source.origin.is_none() && !config.lora.merge {
            tracing::warn!(
                "the adapters will be merged into the model, since a fresh one is nowhere else"
            );
        }
        let seq_len = config.train.seq_len;
        if let Some(positions) = self.source.positions().filter(|&it| it < seq_len) {
            tracing::warn!(
                "train.seq_len = {seq_len} is more than the model's max_position_embeddings of {positions}"
            );
        }
    }

    /// All that decides which row comes when. Checkpoints hold it, so the texts must stay as they are.
    pub(super) fn order_of_rows(&self, config: &Config) -> BTreeMap<String, String> {
        let fields = [
            (DATA_FILES, digest(Some(self.data.digest()))),
            ("data.shuffle", config.data.shuffle.to_string()),
            ("tokenizer", digest(self.source.tokenizer.as_ref().map(Tokenizer::digest))),
            ("train.seed", order_seed(config).map_or("unused".to_owned(), |seed| seed.to_string())),
            ("train.seq_len", config.train.seq_len.to_string()),
        ];
        // Earlier checkpoints lack these two.
        let fraction =
            config.data.eval_fraction.map(|it| ("data.eval_fraction", it.get().to_string()));
        let pack = config.data.pack.then(|| ("data.pack", "true".to_owned()));
        fields
            .into_iter()
            .chain(fraction)
            .chain(pack)
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }

    /// Each rank has read its own settings and files. If these differ, the copies would drift apart.
    pub(super) fn terms(&self, config: &Config, has_gpu: bool) -> Result<Vec<(String, String)>> {
        let (Config { train, zero, optimizer, .. }, Source { architecture, .. }) =
            (config, &self.source);
        let adapter = self.source.first_adapter.as_ref().map(|files| files.digest()).transpose()?;
        let TrainConfig { steps, epochs, global_batch, seed, checkpoint_every, eval_every, .. } =
            train;
        let axes = [
            config.tensor_parallel.tp_size,
            config.context_parallel.cp_size,
            config.pipeline_parallel.pp_size,
        ];
        let shares_passes = zero.stage >= 2 || train.reproducible || axes != [1; 3];
        let settings: [(&str, &dyn Debug); 24] = [
            ("train.reproducible", &train.reproducible),
            ("train.precision", &train.precision),
            ("use of a GPU", &has_gpu),
            ("train.steps", steps),
            ("train.epochs", epochs),
            ("train.global_batch", global_batch),
            ("train.seed", seed),
            ("train.micro_batch", &train.micro_batch.filter(|_| shares_passes)),
            ("train.eval_every", eval_every),
            ("train.checkpoint_every", checkpoint_every),
            ("train.async_save", &train.async_save),
            ("train.output is set", &train.output.is_some()),
            ("train.resume is set", &train.resume.is_some()),
            ("train.allow_changed_data", &train.allow_changed_data),
            ("[zero] settings", zero),
            ("sharding", &config.is_sharded()),
            ("[optimizer] settings", optimizer),
            ("model's config", architecture),
            ("[lora] settings", &self.source.lora),
            ("adapter's weights", &adapter),
            ("train.freeze", &self.source.frozen),
            ("data.eval_fraction", &config.data.eval_fraction),
            ("data.pack", &config.data.pack),
            ("[elastic] settings", &config.elastic),
        ];
        let (mut fields, order) = (
            settings.map(|(key, it)| (key, format!("{it:?}"))).to_vec(),
            self.order_of_rows(config),
        );
        fields.extend(order.iter().map(|(key, value)| (key.as_str(), value.clone())));
        fields.push(("data.eval_path", digest(self.evaluation.as_ref().map(Data::digest))));
        let template = self.source.tokenizer.as_ref().and_then(|it| it.template().ok());
        fields.push((
            "tool_use template",
            digest(template.and_then(|it| it.tool_use_digest).map(u64::from)),
        ));
        fields.push(("model's weights", self.weights.clone()));
        if config.elastic.is_on() {
            // The mesh and the store compare these too, but that would fail the job for one joiner's mistake.
            let Config { tensor_parallel, collective, offload, .. } = config;
            let tiers = (offload.params, offload.grads, offload.optimizer, offload.device_budget);
            fields.push(("[tensor_parallel] settings", format!("{tensor_parallel:?}")));
            fields.push(("[context_parallel] settings", format!("{:?}", config.context_parallel)));
            fields
                .push(("[pipeline_parallel] settings", format!("{:?}", config.pipeline_parallel)));
            fields.push(("[collective] settings", format!("{collective:?}")));
            fields.push(("[offload] settings", format!("{tiers:?}")));
        }
        Ok(fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }
}
