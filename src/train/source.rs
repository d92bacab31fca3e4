//! A model as its files or the settings describe it, with its adapters and what is frozen of it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::inputs::digest;
use super::models::architecture::{Architecture, EMBEDDING, HEAD, Place};
use super::models::freeze;
use super::models::lora::{ADAPTER_CONFIG_FILE, Lora, SavedAdapter};
use super::origin::{Download, Origin};
use super::tokenizer::{self, Tokenizer};
use super::{Error, Result};
use crate::checkpoint::pretrained::TensorFiles;
use crate::config::{ModelConfig, SyncConfig, read_at_most};
use crate::sync::Variable;
use crate::{Config, DType};

pub(super) const CONFIG_FILE: &str = "config.json";
pub(super) const TOKENIZER_FILE: &str = "tokenizer.json";
/// Files that belong to a tokenizer, and that an export carries over.
pub(super) const TOKENIZER_COMPANIONS: [&str; 7] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    TOOL_USE_FILE,
];
pub(super) const TOOL_USE_FILE: &str = "additional_chat_templates/tool_use.jinja";
pub(super) const GENERATION_FILE: &str = "generation_config.json";

/// Whether it is one of a model's files beside its weights.
pub(super) fn is_small_file(name: &str) -> bool {
    [CONFIG_FILE, TOKENIZER_FILE, GENERATION_FILE].contains(&name)
        || TOKENIZER_COMPANIONS.contains(&name)
}

/// Everything about a model but its weights' values.
pub(super) struct Source {
    /// Where the weights are, unless they are to be made fresh.
    pub(super) folder: Option<PathBuf>,
    pub(super) origin: Option<Origin>,
    pub(super) config_json: Map<String, Value>,
    pub(super) architecture: Architecture,
    pub(super) tokenizer: Option<Tokenizer>,
    /// The generation config and the tokenizer's companions, by name. They may be gone by the time of a save.
    companions: BTreeMap<String, String>,
    /// The headers of the weights there, once they have been [opened](Self::with_weights).
    pub(super) weights: Option<TensorFiles>,
    pub(super) lora: Option<Lora>,
    /// The weights in `lora.path`.
    pub(super) first_adapter: Option<TensorFiles>,
    /// The parameters that `train.freeze` names.
    pub(super) frozen: BTreeSet<String>,
}

fn tokenizer_in(folder: Option<&Path>) -> Result<Option<Tokenizer>> {
    let path = folder.map(|it| it.join(TOKENIZER_FILE)).filter(|it| it.exists());
    path.as_deref().map(Tokenizer::from_file).transpose()
}

impl Source {
    pub(super) fn open(config: &Config) -> Result<Self> {
        Self::open_with(config, Download::All)
    }

    pub(super) fn open_with(config: &Config, download: Download) -> Result<Self> {
        let Config { model, lora, train, .. } = config;
        let adapter = lora.path.as_deref().map(SavedAdapter::open).transpose()?;
        let chosen = match &model.tokenizer {
            Some(path) => Some(Tokenizer::from_file(path)?),
            None => tokenizer_in(lora.path.as_deref())?,
        };
        let has_sizes =
            ModelConfig { path: None, revision: None, tokenizer: None, ..model.clone() }
                != ModelConfig::default();
        if has_sizes && model.path.is_some() {
            return Err(Error::setting(
                "model.path",
                "give a path or the sizes of a fresh model, not both",
            ));
        }
        let given =
            model.path.clone().map(|path| Origin { path, revision: model.revision.clone() });
        if model.revision.is_some() && given.as_ref().and_then(Origin::hub_name).is_none() {
            return Err(Error::setting(
                "model.revision",
                "it needs a model.path that is a name on the hub",
            ));
        }
        let mut source = match given
            .or(adapter.as_ref().filter(|_| !has_sizes).and_then(|it| it.base.clone()))
        {
            Some(origin) => Self::of_model(&origin, chosen, download)?,
            None => {
                Self::fresh(model, chosen.map_or_else(tokenizer::of_bytes, Ok)?, train.seq_len)?
            }
        };
        source.lora = Lora::new(lora, &source.architecture, adapter.as_ref())?;
        // An adapter is of no use without its model, and a fresh one is nowhere else.
        source.lora.iter_mut().for_each(|lora| lora.merges |= source.origin.is_none());
        source.first_adapter = adapter.map(|it| it.weights);
        let variables = source.trained_variables((1, 0), &config.sync)?;
        source.frozen = freeze::frozen(&train.freeze, &variables, source.architecture.is_tied)?;
        Ok(source)
    }

    /// A pretrained model, with its own tokenizer unless one is `chosen`.
    pub(super) fn of_model(
        origin: &Origin,
        chosen: Option<Tokenizer>,
        download: Download,
    ) -> Result<Self> {
        let (folder, origin) = origin.find(download)?;
        if folder.join(ADAPTER_CONFIG_FILE).exists() && !TensorFiles::is_in(&folder) {
            return Err(Error::model(
                folder,
                "it is an adapter and no model; give it as lora.path",
            ));
        }
        let (config_json, mut architecture) = read_config(&folder.join(CONFIG_FILE))?;
        let tokenizer = chosen.map_or_else(|| tokenizer_in(Some(&folder)), |it| Ok(Some(it)))?;
        let named_end = tokenizer.as_ref().and_then(|tokenizer| tokenizer.named_end);
        let named_end = named_end.filter(|&end| (end as usize) < architecture.vocabulary);
        architecture.end_of_text = named_end.or(architecture.end_of_text);
        let source = Self::new(Some(folder), config_json, architecture, tokenizer)?;
        Ok(Self { origin: Some(origin), ..source })
    }

    fn new(
        folder: Option<PathBuf>,
        config_json: Map<String, Value>,
        architecture: Architecture,
        tokenizer: Option<Tokenizer>,
    ) -> Result<Self> {
        let of_tokenizer = tokenizer.as_ref().and_then(|it| it.folder.as_ref());
        let wanted = TOKENIZER_COMPANIONS.map(|name| (of_tokenizer, name));
        let mut companions = BTreeMap::new();
        for (folder, name) in wanted.into_iter().chain([(folder.as_ref(), GENERATION_FILE)]) {
            if let Some(path) = folder.map(|it| it.join(name)).filter(|it| it.exists()) {
                companions.insert(name.to_owned(), read_text(&path)?);
            }
        }
        Ok(Self {
            folder,
            origin: None,
            config_json,
            architecture,
            tokenizer,
            companions,
            weights: None,
            lora: None,
            first_adapter: None,
            frozen: BTreeSet::new(),
        })
    }

    pub(super) fn with_weights(self) -> Result<Self> {
        let weights = self.folder.as_deref().map(|folder| self.open_weights(folder)).transpose()?;
        Ok(Self { weights, ..self })
    }

    pub(super) fn open_weights(&self, folder: &Path) -> Result<TensorFiles> {
        let mut files = TensorFiles::open(folder)?;
        // `safetensors` keeps one name of tied weights, and that may be the head's.
        if self.architecture.is_tied {
            files.rename_unless_present(HEAD, EMBEDDING);
        }
        Ok(files)
    }

    /// The text of each of its files but the weights, by name.
    pub(super) fn small_files(&self) -> BTreeMap<String, String> {
        let mut files = self.companions.clone();
        files.insert(CONFIG_FILE.to_owned(), Value::from(self.config_json.clone()).to_string());
        files.extend(self.tokenizer.iter().map(|it| (TOKENIZER_FILE.to_owned(), it.json.clone())));
        files
    }

    /// The keys of its generation config, if it has one that can be read.
    pub(super) fn generation_config(&self) -> Option<Map<String, Value>> {
        serde_json::from_str(self.companions.get(GENERATION_FILE)?.trim_start_matches('\u{feff}'))
            .ok()
    }

    /// A rank's parameters as a strategy's builder sees them.
    pub(super) fn variables(&self, place: Place) -> Result<Vec<Variable>> {
        self.architecture.variables(place).map(|all| self.as_trained(all))
    }

    /// A rank's parameters as they are trained, in the order in which the model uses them.
    pub(super) fn trained_variables(
        &self,
        place: Place,
        sync: &SyncConfig,
    ) -> Result<Vec<Variable>> {
        self.architecture.trained_variables(place, sync).map(|all| self.as_trained(all))
    }

    /// Each parameter's place in that order, by name. Random values follow from it on any mesh.
    pub(super) fn numbers(&self) -> Result<HashMap<String, usize>> {
        let all = self.trained_variables((1, 0), &SyncConfig::default())?;
        Ok(all.into_iter().map(|it| it.name).zip(0..).collect())
    }

    /// Freezes what is not trained, and puts each adapter's factors right after their layer's weight.
    fn as_trained(&self, parameters: Vec<Variable>) -> Vec<Variable> {
        let mut all = Vec::new();
        for mut own in parameters {
            own.is_frozen = self.lora.is_some() || self.frozen.contains(&own.name);
            own.is_sparse &= !own.is_frozen;
            let dtype =
                self.weights.as_ref().map_or_else(|| self.stated_dtype(), |it| it.dtype(&own.name));
            own.pretrained = (own.is_frozen && self.origin.is_some()).then_some(dtype);
            let factors = self.lora.as_ref().and_then(|lora| lora.factors(&own));
            all.push(own);
            for mut factor in factors.into_iter().flatten() {
                factor.is_frozen = self.frozen.contains(&factor.name);
                all.push(factor);
            }
        }
        all
    }

    /// The type that its `config.json` gives its weights.
    fn stated_dtype(&self) -> DType {
        match ["dtype", "torch_dtype"]
            .into_iter()
            .find_map(|key| self.config_json.get(key)?.as_str())
        {
            Some("bfloat16") => DType::BF16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        }
    }

    /// That of the values in `files` which a checkpoint leaves out, in words. It does not depend on their type.
    pub(super) fn frozen_digest(&self, files: Option<&TensorFiles>) -> Result<String> {
        let mut frozen = self.architecture.parameters((1, 0))?;
        frozen.retain(|it| self.lora.is_some() || self.frozen.contains(&it.name));
        let files = files.filter(|_| !frozen.is_empty());
        Ok(digest(files.map(|it| it.digest_of_values(&frozen)).transpose()?.map(u64::from)))
    }

    /// Refuses an output that would replace what the adapters and their checkpoints need.
    pub(super) fn check_output(&self, output: &Path, first_adapter: Option<&Path>) -> Result<()> {
        let Some((lora, place)) = self.lora.as_ref().zip(output.canonicalize().ok()) else {
            return Ok(());
        };
        let is_output = |folder: &Path| folder.canonicalize().is_ok_and(|it| it == place);
        let problem = if self.folder.as_deref().is_some_and(is_output) {
            "the adapter would replace its own model"
        } else if lora.merges && first_adapter.is_some_and(is_output) {
            "the merged model would replace the adapter in lora.path"
        } else {
            return Ok(());
        };
        Err(Error::output(output, format!("{problem}; choose another folder")))
    }

    /// The most tokens that it was made for, if it says so.
    pub(super) fn positions(&self) -> Option<usize> {
        Some(self.config_json.get("max_position_embeddings")?.as_u64()? as usize)
    }

    /// Whether the tokenizer can give a token that the model lacks.
    pub(super) fn has_unknown_tokens(&self) -> bool {
        self.tokenizer.as_ref().is_some_and(|it| it.vocabulary() > self.architecture.vocabulary)
    }

    fn fresh(model: &ModelConfig, tokenizer: Tokenizer, seq_len: usize) -> Result<Self> {
        let needed = |key, size: Option<usize>| {
            size.ok_or_else(|| {
                Error::setting(key, "a fresh model needs it; or else set model.path")
            })
        };
        let hidden = needed("model.hidden_size", model.hidden_size)?;
        let heads = needed("model.num_attention_heads", model.num_attention_heads)?;
        let keys = [
            ("architectures", json!(["LlamaForCausalLM"])),
            ("model_type", json!("llama")),
            ("hidden_act", json!("silu")),
            ("hidden_size", json!(hidden)),
            ("intermediate_size", json!(model.intermediate_size.unwrap_or(3 * hidden))),
            (
                "num_hidden_layers",
                json!(needed("model.num_hidden_layers", model.num_hidden_layers)?),
            ),
            ("num_attention_heads", json!(heads)),
            ("num_key_value_heads", json!(model.num_key_value_heads.unwrap_or(heads))),
            ("vocab_size", json!(model.vocab_size.unwrap_or(tokenizer.vocabulary()))),
            ("tie_word_embeddings", json!(model.tie_word_embeddings.unwrap_or(true))),
            ("max_position_embeddings", json!(seq_len)),
            ("rms_norm_eps", json!(1e-6)),
            ("rope_theta", json!(10_000.0)),
            ("bos_token_id", Value::Null),
            ("eos_token_id", json!(tokenizer.end_of_text())),
        ];
        let config_json = keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let architecture = Architecture::from_json(&config_json);
        let architecture = architecture.map_err(|problem| Error::setting("model", problem))?;
        Self::new(None, config_json, architecture, Some(tokenizer))
    }
}

pub(super) fn read_config(path: &Path) -> Result<(Map<String, Value>, Architecture)> {
    let config = read_json(path)?;
    let architecture =
        Architecture::from_json(&config).map_err(|problem| Error::model(path, problem))?;
    Ok((config, architecture))
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = read_at_most(path, 256 << 20).map_err(|error| Error::model(path, error))?;
    String::from_utf8(bytes).map_err(|error| Error::model(path, error))
}

/// Reads one of a model's JSON files.
pub(super) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(read_text(path)?.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::model(path, error))
}
