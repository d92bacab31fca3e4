//! A run's model and data, and the check that all ranks have the same.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::Result;
use super::data::Data;
use super::source::Source;
use super::tokenizer::Tokenizer;
use crate::config::TrainConfig;
use crate::group::agreement::agree_on_each;
use crate::{Config, Group};

pub(super) struct Inputs {
    pub(super) source: Source,
    /// The digest of the source's weights, in words. It is taken at the start, since a save may replace them.
    pub(super) weights: String,
    pub(super) data: Data,
    pub(super) evaluation: Option<Data>,
}

fn digest(digest: Option<u64>) -> String {
    digest.map_or("none".to_owned(), |digest| format!("digest {digest:016x}"))
}

/// What shuffles the rows, if anything does.
pub(super) fn order_seed(config: &Config) -> Option<u64> {
    config.data.shuffle.then_some(config.train.seed)
}

impl Inputs {
    pub(super) fn read(source: Source, Config { data, train, .. }: &Config) -> Result<Self> {
        let evaluation = (!data.eval_path.is_empty())
            .then(|| Data::open((&data.eval_path, &data.columns), &source, train.seq_len, false));
        let (evaluation, data) = (
            evaluation.transpose()?,
            Data::open((&data.path, &data.columns), &source, train.seq_len, data.shuffle)?,
        );
        let weights = source.weights.as_ref().map(|files| files.digest()).transpose()?;
        Ok(Self { weights: digest(weights.map(u64::from)), source, data, evaluation })
    }

    /// All that decides which row comes when. Checkpoints hold it, so the texts must stay as they are.
    pub(super) fn order_of_rows(&self, config: &Config) -> BTreeMap<String, String> {
        let fields = [
            ("data.path", digest(Some(self.data.digest()))),
            ("data.shuffle", config.data.shuffle.to_string()),
            ("tokenizer", digest(self.source.tokenizer.as_ref().map(Tokenizer::digest))),
            ("train.seed", order_seed(config).map_or("unused".to_owned(), |seed| seed.to_string())),
            ("train.seq_len", config.train.seq_len.to_string()),
        ];
        fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// Each rank has read its own settings and files. If those differ, the copies would drift apart.
    pub(super) fn agree(&self, world: &Group, config: &Config, has_gpu: bool) -> Result<()> {
        let (Config { train, zero, optimizer, .. }, Source { architecture, .. }) =
            (config, &self.source);
        let TrainConfig { steps, epochs, global_batch, seed, checkpoint_every, eval_every, .. } =
            train;
        let shares_passes = zero.stage >= 2 || config.tensor_parallel.tp_size > 1;
        let settings: [(&str, &dyn Debug); 16] = [
            ("train.precision", &train.precision),
            ("use of a GPU", &has_gpu),
            ("train.steps", steps),
            ("train.epochs", epochs),
            ("train.global_batch", global_batch),
            ("train.seed", seed),
            ("train.micro_batch", &train.micro_batch.filter(|_| shares_passes)),
            ("train.eval_every", eval_every),
            ("train.checkpoint_every", checkpoint_every),
            ("train.output is set", &train.output.is_some()),
            ("train.resume is set", &train.resume.is_some()),
            ("train.allow_changed_data", &train.allow_changed_data),
            ("[zero] settings", zero),
            ("sharding", &config.is_sharded()),
            ("[optimizer] settings", optimizer),
            ("model's config", architecture),
        ];
        let (mut fields, order) = (
            settings.map(|(key, it)| (key, format!("{it:?}"))).to_vec(),
            self.order_of_rows(config),
        );
        fields.extend(order.iter().map(|(key, value)| (key.as_str(), value.clone())));
        fields.push(("data.eval_path", digest(self.evaluation.as_ref().map(Data::digest))));
        fields.push(("model's weights", self.weights.clone()));
        // One rank may take much longer than another to download or read.
        Ok(agree_on_each(
            &world.with_timeout(None).named("inputs are read"),
            "this run",
            Ok(fields),
        )?)
    }
}
