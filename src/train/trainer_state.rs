//! What a training run keeps in a checkpoint beside the weights: its name, its model, its settings, and its
//! place in the data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::best::Best;
use super::data::{Position, Version1};
use super::inputs::{DATA_FILES, Inputs, digest};
use super::models::lora::Lora;
use super::origin::Origin;
use super::{Error, Result, Setup, launcher};
use crate::Config;
use crate::checkpoint::Progress;

/// Version 1 has nothing after `position`.
const VERSION: u32 = 2;
/// The key of the model's first weights.
const WEIGHTS: &str = "weights";
const FROZEN_WEIGHTS: &str = "frozen weights";

type Fields = BTreeMap<String, String>;

/// It is JSON, in each rank's own bytes.
#[derive(Serialize, Deserialize)]
pub(super) struct TrainerState {
    version: u32,
    run: String,
    /// What the position is within.
    data: Fields,
    position: Position,
    /// What tells the model that the run began with from others.
    #[serde(default)]
    model: Fields,
    /// Those that a resume may change.
    #[serde(default)]
    settings: Fields,
    pub(super) origin: Option<Origin>,
    pub(super) lora: Option<Lora>,
    pub(super) best: Option<Best>,
    /// On rank 0, the text of the model's files but its weights, by name.
    #[serde(default)]
    pub(super) files: Fields,
}

fn fields<const N: usize>(fields: [(&str, String); N]) -> Fields {
    fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// Checkpoints hold these texts, so they must stay as they are. Shapes are checked when weights are loaded.
fn model_of(inputs: &Inputs, weights: String) -> Fields {
    let (model, lora) = (&inputs.source.architecture, inputs.source.lora.as_ref());
    let windows = model.windows.iter().filter(|&&it| it != usize::MAX);
    let window = windows.clone().next().map(|it| format!("{it} in {} layers", windows.count()));
    fields([
        (WEIGHTS, weights),
        (FROZEN_WEIGHTS, inputs.frozen_weights.clone()),
        ("head_dim", model.heads.width.to_string()),
        ("rms_norm_eps", model.norm_eps.to_string()),
        ("rope", model.rotary.describe()),
        ("sliding_window", window.unwrap_or("none".to_owned())),
        ("lora", lora.map_or("none".to_owned(), Lora::describe)),
    ])
}

fn settings_of(Config { train, lora, optimizer, .. }: &Config) -> Fields {
    let or_none = |count: Option<usize>| count.map_or("none".to_owned(), |it| it.to_string());
    fields([
        ("train.steps", or_none(train.steps)),
        ("train.epochs", or_none(train.epochs)),
        ("train.global_batch", train.global_batch.to_string()),
        ("train.precision", train.precision.to_string()),
        ("train.reproducible", train.reproducible.to_string()),
        ("train.micro_batch", or_none(train.micro_batch.filter(|_| train.reproducible))),
        ("optimizer.lr", optimizer.lr.to_string()),
        ("optimizer.min_lr", optimizer.min_lr.to_string()),
        ("optimizer.schedule", format!("{:?}", optimizer.schedule).to_lowercase()),
        ("optimizer.warmup_steps", optimizer.warmup_steps.to_string()),
        ("optimizer.warmup_ratio", optimizer.warmup_ratio.to_string()),
        ("lora.dropout", lora.dropout.map_or("none".to_owned(), |it| it.to_string())),
        ("optimizer.betas", format!("{:?}", optimizer.betas)),
        ("optimizer.eps", optimizer.eps.to_string()),
        ("optimizer.momentum", optimizer.momentum.to_string()),
        ("optimizer.weight_decay", optimizer.weight_decay.to_string()),
        ("optimizer.clip_norm", optimizer.clip_norm.to_string()),
    ])
}

/// Each field that both have and that differs: its key, its value then, and its value now.
fn changes<'a>(then: &'a Fields, now: &'a Fields) -> impl Iterator<Item = [&'a String; 3]> {
    then.iter()
        .filter_map(|(key, then)| Some([key, then, now.get(key).filter(|&now| now != then)?]))
}

impl TrainerState {
    pub(super) fn write(
        Setup { is_leader, config, inputs, .. }: &Setup,
        position: Position,
        best: Option<Best>,
    ) -> Vec<u8> {
        let own = || (inputs.weights.clone(), inputs.source.origin.clone());
        let (weights, origin) = inputs.first_model.clone().unwrap_or_else(own);
        let trainer_state = Self {
            version: VERSION,
            run: launcher::run_name(),
            data: inputs.order_of_rows(config),
            position,
            model: model_of(inputs, weights),
            settings: settings_of(config),
            origin,
            lora: inputs.source.lora.clone(),
            best,
            files: if *is_leader { inputs.source.small_files() } else { Fields::new() },
        };
        serde_json::to_vec(&trainer_state).unwrap_or_default()
    }

    pub(super) fn of(progress: &Progress) -> Option<Self> {
        let trainer_state = serde_json::from_slice::<Self>(&progress.user_bytes).ok();
        trainer_state.filter(|it| (1..=VERSION).contains(&it.version))
    }

    /// The digest of the weights that its run began with.
    pub(super) fn weights(&self) -> Option<&str> {
        self.model.get(WEIGHTS).map(String::as_str)
    }

    pub(super) fn frozen_weights(&self) -> Option<&str> {
        self.model.get(FROZEN_WEIGHTS).map(String::as_str)
    }

    pub(super) fn began_fresh(&self) -> bool {
        self.weights() == Some(&digest(None))
    }

    pub(super) fn is_of_this_run(progress: &Progress) -> bool {
        Self::of(progress).is_some_and(|it| launcher::is_this_run(&it.run))
    }

    /// Refuses another model than the run's own, whose config would be saved beside the run's weights.
    pub(super) fn check_model(
        &self,
        checkpoint: &Path,
        inputs: &Inputs,
        config: &Config,
    ) -> Result<()> {
        // A run's output folder has the model that it has saved, with the config of its first.
        let [source, output] = [inputs.source.folder.as_deref(), checkpoint.ancestors().nth(2)]
            .map(|it| it?.canonicalize().ok());
        let is_own_export = source.is_some() && source == output;
        let now = model_of(inputs, inputs.weights.clone());
        let changed = changes(&self.model, &now).filter(|it| it[0] != WEIGHTS || !is_own_export);
        // The frozen weights also differ with any other cause, which says more.
        let Some([key, then, now]) = changed.min_by_key(|it| it[0] == FROZEN_WEIGHTS) else {
            return Ok(());
        };
        let key_to_change = match config.model.path {
            _ if key == "lora" => "lora",
            Some(_) => "model.path",
            None => "model",
        };
        let problem = format!(
            "{} is of another model ({key}: {then:.40} then, {now} now); give the model and the train.freeze that its \
             run began with, or start a new run in another train.output",
            checkpoint.display()
        );
        Err(Error::setting(key_to_change, problem))
    }

    pub(super) fn log_changed_settings(&self, config: &Config) {
        for [key, then, now] in changes(&self.settings, &settings_of(config)) {
            tracing::warn!("{key} was {then:.40} when the checkpoint was saved, and is now {now}");
        }
    }

    /// Where the data goes on, and a warning if its rows are not those that the run would have had. If it may
    /// have changed and has, its pass starts again.
    pub(super) fn position(
        (checkpoint, saved): (&Path, Option<&Self>),
        inputs: &Inputs,
        config: &Config,
    ) -> Result<(Position, Option<String>)> {
        let checkpoint = checkpoint.display();
        let refuse = |change: String| {
            let advice = "set train.allow_changed_data = true to go on from the start of this data";
            Err(Error::setting("train.resume", format!("{checkpoint} {change}; {advice}")))
        };
        let Some(saved) = saved else {
            return match config.train.allow_changed_data {
                true => Ok((Position::default(), None)),
                false => refuse("does not say what data it is of".to_owned()),
            };
        };
        // The files are as they were if the first release's rules still give the digest that it has saved.
        let earlier =
            (saved.version == 1).then(|| Version1::read(&config.data.path, &inputs.source));
        let earlier = earlier
            .flatten()
            .filter(|it| saved.data.get(DATA_FILES) == Some(&digest(Some(it.digest))));
        let (now, again) = (inputs.order_of_rows(config), Position::start_of(saved.position.epoch));
        let keys = BTreeSet::from_iter(now.keys().chain(saved.data.keys()));
        let changed =
            Vec::from_iter(keys.into_iter().filter(|&key| saved.data.get(key) != now.get(key)));
        let warning = |what: &str| {
            Some(format!(
                "{checkpoint} is of an earlier release, {what}. Its weights and moments are kept"
            ))
        };
        match (&changed[..], earlier) {
            ([], Some(Version1 { has_other_rows: true, .. })) => Ok((
                saved.position,
                warning(
                    "which gave some of these rows other tokens or labels. The data goes on from the same row, by today's rules",
                ),
            )),
            ([], _) => Ok((saved.position, None)),
            ([key], Some(_)) if *key == DATA_FILES => Ok((
                again,
                warning(
                    "which chose or read the files of data.path in another way. The pass over the data starts again, by today's rules",
                ),
            )),
            _ if config.train.allow_changed_data => Ok((again, None)),
            ([key, ..], _) => {
                let [then, now] =
                    [&saved.data, &now].map(|it| it.get(*key).map_or("none", String::as_str));
                refuse(format!("is of other data: {key} was {then:.40}, and is {now}"))
            }
        }
    }
}
