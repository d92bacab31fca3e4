//! Which layers have an adapter, and the files in which PEFT keeps adapters.

use std::collections::BTreeSet;
use std::path::Path;

use rankwise_engine::compute::cpu::Cpu;
use rankwise_engine::compute::{Kernels, Target, View, ViewMut};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::architecture::{Architecture, LINEAR_LAYERS};
use super::freeze::is_named_by;
use crate::checkpoint::pretrained::TensorFiles;
use crate::config::{LoraConfig, MAX_LORA_RANK};
use crate::sync::Variable;
use crate::train::origin::Origin;
use crate::train::source::read_json;
use crate::train::{Error, Result};

pub(crate) const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// What PEFT puts before a parameter's name.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// Any other key of PEFT's that is switched on or filled in changes what an adapter computes.
const HARMLESS_KEYS: &str = "astra_config auto_mapping base_model_name_or_path corda_config ensure_weight_tying \
    eva_config exclude_modules inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config \
    lora_alpha lora_dropout lora_ga_config megatron_core peft_version qalora_group_size r revision runtime_config \
    target_modules task_type use_rslora";
/// The other ways to start an adapter also change the model's own weights.
const HARMLESS_STARTS: [&str; 4] = ["gaussian", "eva", "nora", "orthogonal"];

/// A model's adapters. Checkpoints hold this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Lora {
    pub(crate) rank: usize,
    pub(crate) alpha: f64,
    pub(crate) dropout: f64,
    /// PEFT's `use_rslora`.
    is_rank_stabilized: bool,
    /// The names of the layers that have one.
    modules: BTreeSet<String>,
    /// Whether they are saved as a part of the model's weights.
    pub(crate) merges: bool,
}

/// A folder that PEFT has written.
pub(crate) struct SavedAdapter {
    lora: Lora,
    /// The model that it was trained on, if it says so.
    pub(crate) base: Option<Origin>,
    pub(crate) weights: TensorFiles,
}

/// The layer that a parameter is a factor of, and whether it is `A`.
pub(crate) fn factor_of(name: &str) -> Option<(&str, bool)> {
    FACTORS.iter().find_map(|&factor| Some((name.strip_suffix(factor)?, factor == FACTORS[0])))
}

fn targeted(model: &Architecture, targets: &[String]) -> Result<BTreeSet<String>> {
    let names =
        |target: &String, module: &String| target == "all-linear" || is_named_by(target, module);
    if let Some(idle) =
        targets.iter().find(|it| !model.linear_layers().any(|module| names(it, &module)))
    {
        let problem = format!(
            "{idle:?} names none of a block's layers, which are {}",
            LINEAR_LAYERS.join(", ")
        );
        return Err(Error::setting("lora.targets", problem));
    }
    let is_target =
        |module: &String| targets.is_empty() || targets.iter().any(|it| names(it, module));
    Ok(model.linear_layers().filter(is_target).collect())
}

impl Lora {
    /// With a `saved` adapter, the settings must agree with its own, but for the dropout.
    pub(crate) fn new(
        config: &LoraConfig,
        model: &Architecture,
        saved: Option<&SavedAdapter>,
    ) -> Result<Option<Self>> {
        let (modules, merges) = (targeted(model, &config.targets)?, config.merge);
        let Some(SavedAdapter { lora, .. }) = saved else {
            return Ok(config.rank.map(|rank| Self {
                rank,
                alpha: config.alpha.unwrap_or(2.0 * rank as f64),
                dropout: config.dropout.unwrap_or(0.0),
                is_rank_stabilized: false,
                modules,
                merges,
            }));
        };
        let known = BTreeSet::from_iter(model.linear_layers());
        if let Some(module) = lora.modules.difference(&known).next() {
            let problem =
                format!("it adapts {module:.200}, which is no linear layer of this model's blocks");
            return Err(Error::setting("lora.path", problem));
        }
        let differences = [
            ("lora.rank", config.rank.is_some_and(|it| it != lora.rank), lora.rank.to_string()),
            ("lora.alpha", config.alpha.is_some_and(|it| it != lora.alpha), lora.alpha.to_string()),
            (
                "lora.targets",
                !config.targets.is_empty() && modules != lora.modules,
                lora.targets(model).join(", "),
            ),
        ];
        match differences.into_iter().find(|(_, differs, _)| *differs) {
            Some((key, _, own)) => Err(Error::setting(
                key,
                format!("the adapter in lora.path has {own:.200}; leave this out"),
            )),
            None => Ok(Some(Self {
                dropout: config.dropout.unwrap_or(lora.dropout),
                merges,
                ..lora.clone()
            })),
        }
    }

    pub(crate) fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank }) as f32
    }

    /// Checkpoints hold this text, so it must stay as it is.
    pub(crate) fn describe(&self) -> String {
        format!("rank {}, scale {}, {} layers", self.rank, self.scale(), self.modules.len())
    }

    /// The last parts of the layers' names if those say it all, or else their whole names.
    pub(crate) fn targets(&self, model: &Architecture) -> Vec<&str> {
        let last = BTreeSet::from_iter(self.modules.iter().filter_map(|it| it.rsplit('.').next()));
        match self.modules.len() == last.len() * model.layers {
            true => last.into_iter().collect(),
            false => self.modules.iter().map(String::as_str).collect(),
        }
    }

    /// The names of `A` and `B`, if the weight of this name has an adapter.
    pub(crate) fn factor_names(&self, weight: &str) -> Option<[String; 2]> {
        let module = self.modules.get(weight.strip_suffix(".weight")?)?;
        Some(FACTORS.map(|factor| format!("{module}{factor}")))
    }

    /// `A` is divided as the weight's inputs are, and `B` as its outputs are.
    pub(crate) fn factors(&self, weight: &Variable) -> Option<[Variable; 2]> {
        let ([a, b], shape) = (self.factor_names(&weight.name)?, weight.whole_shape());
        let (a, b) =
            (Variable::dense(a, [self.rank, shape[1]]), Variable::dense(b, [shape[0], self.rank]));
        Some(match weight.slice() {
            Some(slice) if slice.axis == 0 => [a, b.sliced(0, slice.range())],
            Some(slice) => [a.sliced(1, slice.range()), b],
            None => [a, b],
        })
    }

    /// Adds an adapter's product to its layer's whole `weight`.
    pub(crate) fn merge(&self, weight: &mut [f32], a: &[f32], mut b: Vec<f32>) -> Result<()> {
        let (outputs, inputs, scale) = (b.len() / self.rank, a.len() / self.rank, self.scale());
        b.iter_mut().for_each(|value| *value *= scale);
        let a = View::from(a).reshape([self.rank, inputs])?;
        let b = View::from(&b[..]).reshape([outputs, self.rank])?;
        let sum = Target { view: ViewMut::from(weight).reshape([outputs, inputs])?, adds: true };
        Ok(Cpu::new(1)?.matmul(b.into(), a.into(), sum)?)
    }

    /// The content of PEFT's config file.
    pub(crate) fn peft_config(&self, model: &Architecture, base: Option<&Origin>) -> Value {
        // Some readers take only a whole number.
        let is_whole = self.alpha == f64::from(self.alpha as u32);
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.map(|it| it.path.to_string_lossy()),
            "revision": base.and_then(|it| it.revision.as_ref()),
            "r": self.rank,
            "lora_alpha": if is_whole { json!(self.alpha as u32) } else { json!(self.alpha) },
            "lora_dropout": self.dropout,
            "use_rslora": self.is_rank_stabilized,
            "target_modules": self.targets(model),
            "bias": "none",
            "inference_mode": true,
        })
    }
}

fn check_supported(keys: &Map<String, Value>) -> Result<(), String> {
    for key in ["peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "bias"] {
        crate::train::check_case(key, keys.keys().map(String::as_str))?;
    }
    for (key, value) in keys {
        let is_supported = match (key.as_str(), value) {
            ("peft_type", _) => value == "LORA",
            ("bias", Value::String(kind)) => kind == "none",
            ("init_lora_weights", Value::String(start)) => {
                HARMLESS_STARTS.iter().any(|it| it.eq_ignore_ascii_case(start))
            }
            _ if HARMLESS_KEYS.split(' ').any(|it| it == key) => true,
            (_, Value::Bool(is_on)) => !is_on,
            (_, Value::Array(list)) => list.is_empty(),
            (_, Value::Object(table)) => table.is_empty(),
            _ => value.is_null(),
        };
        if !is_supported {
            return Err(format!(
                "{key:.40} = {:.100} is not supported, only plain LoRA",
                value.to_string()
            ));
        }
    }
    Ok(())
}

/// The keys that decide what an adapter computes, with PEFT's defaults.
#[derive(Deserialize)]
#[serde(default)]
struct PeftConfig {
    r: usize,
    lora_alpha: f64,
    lora_dropout: f64,
    use_rslora: bool,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
}

impl Default for PeftConfig {
    fn default() -> Self {
        Self {
            r: 8,
            lora_alpha: 8.0,
            lora_dropout: 0.0,
            use_rslora: false,
            base_model_name_or_path: None,
            revision: None,
        }
    }
}

impl SavedAdapter {
    /// Its layers are those that it has weights for, in whichever way its config names them.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(ADAPTER_CONFIG_FILE);
        let keys = read_json(&path)?;
        check_supported(&keys).map_err(|problem| Error::model(&path, problem))?;
        let config: PeftConfig = read_json(&path)?;
        if !(1..=MAX_LORA_RANK).contains(&config.r) || !(0.0..1.0).contains(&config.lora_dropout) {
            let problem =
                format!("r must be from 1 to {MAX_LORA_RANK}, and lora_dropout from 0 to below 1");
            return Err(Error::model(path, problem));
        }
        let path = folder.join(ADAPTER_WEIGHTS_FILE);
        let (mut weights, mut modules) = (TensorFiles::open(&path)?, BTreeSet::new());
        for stored in Vec::from_iter(weights.names().map(str::to_owned)) {
            let name = stored.strip_prefix(PEFT_PREFIX).unwrap_or(&stored);
            let foreign = || {
                Error::model(
                    &path,
                    format!("{stored:.200} is no factor of a linear layer's adapter"),
                )
            };
            modules.insert(factor_of(name).ok_or_else(foreign)?.0.to_owned());
            weights.rename_unless_present(&stored, name);
        }
        if modules.is_empty() {
            return Err(Error::model(path, "it has no weights"));
        }
        let listed = keys.get("target_modules").and_then(Value::as_array);
        let is_left_out = |module: &&String| {
            let names = |it: &str| format!(".{module}").ends_with(&format!(".{it}"));
            listed.is_some_and(|all| !all.iter().filter_map(Value::as_str).any(names))
        };
        if let Some(module) = modules.iter().find(is_left_out) {
            return Err(Error::model(path, format!("target_modules does not name {module:.200}")));
        }
        let lora = Lora {
            rank: config.r,
            alpha: config.lora_alpha,
            dropout: config.lora_dropout,
            is_rank_stabilized: config.use_rslora,
            modules,
            merges: false,
        };
        let base = config.base_model_name_or_path.filter(|it| !it.is_empty());
        Ok(Self {
            lora,
            base: base.map(|path| Origin { path: path.into(), revision: config.revision }),
            weights,
        })
    }
}
