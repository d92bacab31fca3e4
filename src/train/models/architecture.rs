//! A model's sizes and options, from its `config.json`. Whatever would change the arithmetic is refused.

use serde_json::{Map, Value, json};

use crate::config::SyncConfig;
use crate::mesh::share;
use crate::ops::{HeadShare, Heads, Rotary};
use crate::sync::Variable;
use crate::train::Error;

/// The number of tensor-parallel ranks, and a rank's place among them.
pub(crate) type Place = (usize, usize);

#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub(crate) vocabulary: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) layers: usize,
    pub(crate) heads: Heads,
    pub(crate) norm_eps: f64,
    pub(crate) rotary: Rotary,
    /// For each layer, the most keys that a query sees: a sliding window, or `usize::MAX`.
    pub(crate) windows: Vec<usize>,
    /// Whether queries, keys and values have a bias, as in Qwen2.
    pub(crate) has_biases: bool,
    /// Whether query and key heads have a norm, as in Qwen3.
    pub(crate) has_head_norms: bool,
    pub(crate) is_tied: bool,
    pub(crate) end_of_text: Option<u32>,
    /// `transformers` gives this token's row no gradient from the lookup.
    pub(crate) padding: Option<u32>,
}

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const FINAL_NORM: &str = "model.norm.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Those of each block.
pub(crate) const LINEAR_LAYERS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];

pub(crate) fn layer_weight(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}.weight")
}

pub(crate) fn layer_bias(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}.bias")
}

/// The layer that a parameter of this name is in.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("model.layers.")?.split('.').next()?.parse().ok()
}

/// The keys of a `config.json`. A null counts as absent.
struct Keys<'a>(&'a Map<String, Value>);

/// Those that have a default, so that another spelling would change the model in silence.
const OPTIONAL_KEYS: &str = "attention_bias attention_dropout eos_token_id factor head_dim hidden_act layer_types \
    max_window_layers mlp_bias num_key_value_heads pad_token_id partial_rotary_factor quantization_config rms_norm_eps \
    rope_parameters rope_scaling rope_theta rope_type sliding_window tie_word_embeddings type use_sliding_window";

impl<'a> Keys<'a> {
    fn new(keys: &'a Map<String, Value>) -> Result<Self, String> {
        let check = |key| crate::train::check_case(key, keys.keys().map(String::as_str));
        OPTIONAL_KEYS.split(' ').try_for_each(check).map(|()| Self(keys))
    }

    fn get(&self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn size(&self, key: &str, limit: u64, default: Option<usize>) -> Result<usize, String> {
        let Some(value) = self.get(key) else { return default.ok_or(format!("{key} is missing")) };
        let size = value.as_u64().filter(|size| (1..=limit).contains(size));
        size.map(|size| size as usize)
            .ok_or(format!("{key} must be a whole number from 1 to {limit}, not {value}"))
    }

    fn positive(&self, key: &str, default: Option<f64>) -> Result<f64, String> {
        let Some(value) = self.get(key) else { return default.ok_or(format!("{key} is missing")) };
        value.as_f64().filter(|&x| x > 0.0).ok_or(format!("{key} must be above 0, not {value}"))
    }

    /// Refuses any value of `key` but one that means the same as `supported`.
    fn require(&self, key: &str, supported: &Value) -> Result<(), String> {
        let is_same = |value: &Value| match (value.as_f64(), supported.as_f64()) {
            (Some(given), Some(supported)) => given == supported,
            _ => value == supported,
        };
        match self.get(key).filter(|value| !is_same(value)) {
            Some(value) => Err(format!("{key} = {value} is not supported, only {supported}")),
            None => Ok(()),
        }
    }

    /// Each layer's window, by the rules of `transformers`. Its Llama has none, whatever the config says.
    fn windows(&self, family: &str, layers: usize) -> Result<Vec<usize>, String> {
        let flag = self.get("use_sliding_window").map_or(Some(false), Value::as_bool);
        let is_used = flag.ok_or("use_sliding_window must be true or false")?;
        if family == "llama" {
            self.require("use_sliding_window", &json!(false))?;
        }
        // Here a null is no window, and only an absent key has the default.
        let has_window =
            (family == "mistral" || is_used) && self.0.get("sliding_window") != Some(&Value::Null);
        let window =
            has_window.then(|| self.size("sliding_window", 1 << 32, Some(4096))).transpose()?;
        let Some(kinds) = self.get("layer_types") else {
            let full_layers = match self.get("max_window_layers").filter(|_| has_window) {
                _ if family == "mistral" => 0,
                Some(count) => {
                    count.as_u64().ok_or("max_window_layers must be a whole number")? as usize
                }
                None => 28,
            };
            return Ok((0..layers)
                .map(|it| window.filter(|_| it >= full_layers).unwrap_or(usize::MAX))
                .collect());
        };
        let of_kind = |kind: &Value| match (kind.as_str(), window) {
            (Some("full_attention"), _) => Ok(usize::MAX),
            (Some("sliding_attention"), Some(window)) => Ok(window),
            (Some("sliding_attention"), None) => {
                Err(format!("layer_types has {kind}, and this model has no window"))
            }
            _ => Err(format!("layer_types has {kind}, which is not supported")),
        };
        let windows =
            kinds.as_array().into_iter().flatten().map(of_kind).collect::<Result<Vec<_>, _>>()?;
        // A model that was cut down to its first layers may still list all.
        let slides = windows.iter().any(|&it| it != usize::MAX);
        match windows.get(..layers) {
            Some(own) => Ok(own.to_vec()),
            None if slides => Err(format!("layer_types must name each of the {layers} layers")),
            None => Ok(vec![usize::MAX; layers]),
        }
    }

    /// The rotary frequencies, in the new spelling or the old. As in `transformers`, the old one wins.
    fn rotary(&self) -> Result<Rotary, String> {
        let theta = self.positive("rope_theta", Some(10_000.0))?;
        let mut sections = ["rope_scaling", "rope_parameters"].into_iter();
        let Some((section, value)) = sections.find_map(|it| Some((it, self.get(it)?))) else {
            return Ok(theta.into());
        };
        let rope = Keys::new(value.as_object().ok_or(format!("{section} must be an object"))?)?;
        rope.require("partial_rotary_factor", &json!(1))?;
        let plain = Rotary::from(rope.positive("rope_theta", Some(theta))?);
        match rope.get("rope_type").or(rope.get("type")).filter(|&kind| kind != "default") {
            None => rope.require("factor", &json!(1)).map(|()| plain),
            Some(kind) if kind == "llama3" => {
                let [factor, low, high] = ["factor", "low_freq_factor", "high_freq_factor"]
                    .map(|key| rope.positive(key, None));
                let (low, high, key) = (low?, high?, "original_max_position_embeddings");
                if low >= high {
                    return Err("high_freq_factor must be above low_freq_factor".to_owned());
                }
                Ok(plain.llama3(factor?, [low, high], rope.size(key, 1 << 32, None)?))
            }
            Some(kind) => Err(format!("the rope scaling {kind} is not supported, only \"llama3\"")),
        }
    }
}

impl Architecture {
    pub(crate) fn from_json(config: &Map<String, Value>) -> Result<Self, String> {
        let keys = Keys::new(config)?;
        let family = keys.get("model_type").ok_or("model_type is missing")?;
        let Some(family) =
            ["llama", "mistral", "qwen2", "qwen3"].into_iter().find(|known| family == known)
        else {
            return Err(format!(
                "the architecture {family} is not supported, only llama, mistral, qwen2 and qwen3"
            ));
        };
        // Qwen2 has its biases whatever the config says.
        if family != "qwen2" {
            keys.require("attention_bias", &json!(false))?;
        }
        for (key, supported) in [
            ("hidden_act", json!("silu")),
            ("mlp_bias", json!(false)),
            ("attention_dropout", json!(0)),
            ("partial_rotary_factor", json!(1)),
            ("quantization_config", Value::Null),
        ] {
            keys.require(key, &supported)?;
        }
        let hidden = keys.size("hidden_size", 1 << 18, None)?;
        let heads = keys.size("num_attention_heads", 1 << 12, None)?;
        let is_usual = family == "mistral" && !config.contains_key("num_key_value_heads");
        let key_value_heads =
            keys.size("num_key_value_heads", 1 << 12, Some(if is_usual { 8 } else { heads }))?;
        if !heads.is_multiple_of(key_value_heads) {
            return Err(format!(
                "num_key_value_heads ({key_value_heads}) must divide num_attention_heads ({heads})"
            ));
        }
        let usual_width = (family == "qwen3").then_some(128);
        if keys.get("head_dim").is_none() && usual_width.is_none() && !hidden.is_multiple_of(heads)
        {
            return Err(format!(
                "num_attention_heads ({heads}) must divide hidden_size ({hidden})"
            ));
        }
        let head_width = keys.size("head_dim", 1 << 18, usual_width.or(Some(hidden / heads)))?;
        if !head_width.is_multiple_of(2) {
            return Err(format!(
                "a head's width must be even for rotary positions, not {head_width}"
            ));
        }
        let tie = keys.get("tie_word_embeddings").map_or(Some(false), Value::as_bool);
        let vocabulary = keys.size("vocab_size", 1 << 24, None)?;
        // A negative id counts from the end, as in Python.
        let token = |key| {
            let Some(id) = keys.get(key).map(|ids| ids.get(0).unwrap_or(ids)) else {
                return Ok(None);
            };
            let id = id
                .as_i64()
                .ok_or(format!("{key} must be a whole number or a list of them, not {id}"))?;
            Ok::<_, String>(u32::try_from(if id < 0 { id + vocabulary as i64 } else { id }).ok())
        };
        let layers = keys.size("num_hidden_layers", 1 << 10, None)?;
        Ok(Self {
            vocabulary,
            intermediate: keys.size("intermediate_size", 1 << 20, None)?,
            layers,
            windows: keys.windows(family, layers)?,
            norm_eps: keys.positive("rms_norm_eps", Some(1e-6))?,
            rotary: keys.rotary()?,
            has_biases: family == "qwen2",
            has_head_norms: family == "qwen3",
            is_tied: tie.ok_or("tie_word_embeddings must be true or false")?,
            end_of_text: token("eos_token_id")?,
            padding: token("pad_token_id")?,
            hidden,
            heads: Heads::new(heads, key_value_heads, head_width).map_err(|it| it.to_string())?,
        })
    }

    /// The weights of one block's linear layers.
    pub(crate) fn layer_weights(&self) -> usize {
        let Heads { queries, key_values, width } = self.heads;
        self.hidden * (2 * (queries + key_values) * width + 3 * self.intermediate)
    }

    /// The mean number of keys that a query of this layer sees, in a row of `len` tokens.
    pub(crate) fn keys_seen(&self, layer: usize, len: usize) -> f64 {
        let most = len.min(self.windows[layer]) as f64;
        most - most * (most - 1.0) / (2 * len.max(1)) as f64
    }

    /// The names of the blocks' linear layers.
    pub(crate) fn linear_layers(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.layers)
            .flat_map(|layer| LINEAR_LAYERS.map(|part| format!("model.layers.{layer}.{part}")))
    }

    /// A rank's slice of each parameter, in the order in which the model uses them.
    pub(crate) fn parameters(&self, (tp_size, rank): Place) -> crate::train::Result<Vec<Variable>> {
        let Self { vocabulary, hidden, intermediate, heads, .. } = *self;
        for (key, len) in [("vocab_size", vocabulary), ("intermediate_size", intermediate)] {
            if len < tp_size {
                let problem = format!("it is {tp_size}, and the model's {key} is only {len}");
                return Err(Error::setting("tensor_parallel.tp_size", problem));
            }
        }
        let HeadShare { queries, key_values, .. } = heads.share(tp_size, rank)?;
        let (all_queries, all_keys) = (heads.queries * heads.width, heads.key_values * heads.width);
        let inner = share(intermediate, tp_size, rank);
        let table = |name| {
            Variable::dense(name, [vocabulary, hidden]).sliced(0, share(vocabulary, tp_size, rank))
        };
        let mut parameters = vec![table(EMBEDDING)];
        for layer in 0..self.layers {
            let whole = |part, shape: &[usize]| Variable::dense(layer_weight(layer, part), shape);
            parameters.push(whole("input_layernorm", &[hidden]));
            for (part, all, own) in [
                ("self_attn.q_proj", all_queries, &queries),
                ("self_attn.k_proj", all_keys, &key_values),
                ("self_attn.v_proj", all_keys, &key_values),
            ] {
                let bias = self.has_biases.then(|| Variable::dense(layer_bias(layer, part), [all]));
                let both = [whole(part, &[all, hidden])].into_iter().chain(bias);
                parameters.extend(both.map(|it| it.sliced(0, own.clone())));
            }
            if self.has_head_norms {
                parameters.extend(
                    ["self_attn.q_norm", "self_attn.k_norm"].map(|it| whole(it, &[heads.width])),
                );
            }
            parameters.extend([
                whole("self_attn.o_proj", &[hidden, all_queries]).sliced(1, queries.clone()),
                whole("post_attention_layernorm", &[hidden]),
                whole("mlp.gate_proj", &[intermediate, hidden]).sliced(0, inner.clone()),
                whole("mlp.up_proj", &[intermediate, hidden]).sliced(0, inner.clone()),
                whole("mlp.down_proj", &[hidden, intermediate]).sliced(1, inner.clone()),
            ]);
        }
        parameters.push(Variable::dense(FINAL_NORM, [hidden]));
        parameters.extend((!self.is_tied).then(|| table(HEAD)));
        Ok(parameters)
    }

    /// The parameters as a strategy's builder sees them: in the order of `transformers`, which has a
    /// layer's norms last, and with a sparse embedding.
    pub(crate) fn variables(&self, place: Place) -> crate::train::Result<Vec<Variable>> {
        let mut variables = self.parameters(place)?;
        variables[0].is_sparse = true;
        let layer_len = (variables.len() - 2 - usize::from(!self.is_tied)) / self.layers;
        for layer in variables[1..].chunks_exact_mut(layer_len) {
            layer.sort_by_key(|variable| variable.name.ends_with("layernorm.weight"));
        }
        Ok(variables)
    }

    /// The parameters as they are trained. The output layer touches every row of a tied embedding.
    pub(crate) fn trained_variables(
        &self,
        place: Place,
        sync: &SyncConfig,
    ) -> crate::train::Result<Vec<Variable>> {
        let mut variables = self.parameters(place)?;
        variables[0].is_sparse = !self.is_tied && *sync != SyncConfig::default();
        Ok(variables)
    }
}
