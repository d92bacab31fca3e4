//! Where a model comes from: a folder, the hub, or sizes in the settings.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::architecture::{Architecture, EMBEDDING, HEAD};
use super::tokenizer::{self, Tokenizer};
use super::{Error, Result, hub};
use crate::Config;
use crate::checkpoint::pretrained::TensorFiles;
use crate::config::{ModelConfig, is_hub_name};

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

/// Everything about a model but its weights' values.
pub(super) struct Source {
    /// Where the weights are, unless they are to be made fresh.
    pub(super) folder: Option<PathBuf>,
    pub(super) config_json: Map<String, Value>,
    pub(super) architecture: Architecture,
    pub(super) tokenizer: Option<Tokenizer>,
    /// The headers of the weights there, once they have been [opened](Self::with_weights).
    pub(super) weights: Option<TensorFiles>,
}

impl Source {
    pub(super) fn open(config: &Config) -> Result<Self> {
        let model = &config.model;
        let chosen = model.tokenizer.as_deref().map(Tokenizer::from_file).transpose()?;
        let name = model.path.as_ref().filter(|it| !it.is_dir()).and_then(|it| it.to_str());
        let name = name.filter(|name| is_hub_name(name));
        if model.revision.is_some() && name.is_none() {
            return Err(Error::setting(
                "model.revision",
                "it needs a model.path that is a name on the hub",
            ));
        }
        let Some(path) = &model.path else {
            return Self::fresh(
                model,
                chosen.map_or_else(tokenizer::of_bytes, Ok)?,
                config.train.seq_len,
            );
        };
        let only_paths = ModelConfig {
            path: model.path.clone(),
            tokenizer: model.tokenizer.clone(),
            revision: model.revision.clone(),
            ..ModelConfig::default()
        };
        if *model != only_paths {
            return Err(Error::setting(
                "model.path",
                "give a path or the sizes of a fresh model, not both",
            ));
        }
        let folder = match name {
            Some(name) => {
                hub::fetch(name, model.revision.as_deref(), |config| read_config(config).map(drop))?
            }
            None if path.is_dir() => path.clone(),
            None => {
                return Err(Error::model(
                    path,
                    "there is no such folder, and a name on the hub has the form owner/model",
                ));
            }
        };
        let (config_json, mut architecture) = read_config(&folder.join(CONFIG_FILE))?;
        let own = Some(folder.join(TOKENIZER_FILE)).filter(|own| chosen.is_none() && own.exists());
        let own = own.as_deref().map(Tokenizer::from_file).transpose()?;
        let (tokenizer, weights) = (chosen.or(own), None);
        let named_end = tokenizer.as_ref().and_then(|tokenizer| tokenizer.named_end);
        let named_end = named_end.filter(|&end| (end as usize) < architecture.vocabulary);
        architecture.end_of_text = named_end.or(architecture.end_of_text);
        Ok(Self { folder: Some(folder), config_json, architecture, tokenizer, weights })
    }

    pub(super) fn with_weights(self) -> Result<Self> {
        let mut weights = self.folder.as_deref().map(TensorFiles::open).transpose()?;
        // `safetensors` keeps one name of tied weights, and that may be the head's.
        if let Some(files) = weights.as_mut().filter(|_| self.architecture.is_tied) {
            files.rename_unless_present(HEAD, EMBEDDING);
        }
        Ok(Self { weights, ..self })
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
        let tokenizer = Some(tokenizer);
        Ok(Self { folder: None, config_json, architecture, tokenizer, weights: None })
    }
}

fn read_config(path: &Path) -> Result<(Map<String, Value>, Architecture)> {
    let config = read_json(path)?;
    let architecture =
        Architecture::from_json(&config).map_err(|problem| Error::model(path, problem))?;
    Ok((config, architecture))
}

/// Reads one of a model's JSON files.
pub(super) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    const MAX_BYTES: u64 = 256 << 20;
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|f| f.take(MAX_BYTES).read_to_string(&mut text));
    read.map_err(|error| Error::model(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::model(path, error))
}
