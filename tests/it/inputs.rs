//! The forms that models and data come in, good and bad.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::assert_says;
use crate::support::training::{assert_close, expected, figures, tiny_llama, train};

type Weights = HashMap<String, Tensor>;

fn set(key: &str, path: impl AsRef<Path>) -> String {
    format!("{key}={}", path.as_ref().display())
}

/// A copy of the reference model, with these keys of `config.json` replaced.
fn variant(keys: &Value, change: impl FnOnce(&mut Weights)) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let text = fs::read_to_string(tiny_llama().join("config.json")).unwrap();
    let mut config: Value = serde_json::from_str(&text).unwrap();
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let source = tiny_llama().join("model.safetensors");
    let mut weights = candle_core::safetensors::load(source, &Device::Cpu).unwrap();
    change(&mut weights);
    candle_core::safetensors::save(&weights, folder.path().join("model.safetensors")).unwrap();
    folder
}

fn train_model(folder: &TempDir) -> rankwise::train::Result<Vec<[f64; 2]>> {
    Ok(figures(&train(&[&set("model.path", folder), "train.steps=2"])?))
}

#[test]
fn the_old_and_the_new_spelling_of_a_config_mean_the_same() {
    let old = json!({"rope_parameters": null, "rope_scaling": null, "rope_theta": 77.0, "head_dim": null});
    let new = json!({"rope_parameters": {"rope_theta": 77.0, "rope_type": "default"}});
    let [old, new] = [old, new].map(|keys| train_model(&variant(&keys, |_| ())).unwrap());
    assert_eq!(old, new);
    assert!((old[0][0] - expected("expected.json", "clipped")[0][0]).abs() > 1e-3);
}

#[test]
fn half_precision_weights_load_as_their_exact_values() {
    for dtype in [DType::F16, DType::BF16] {
        let [stored, widened] = [dtype, DType::F32].map(|stored| {
            let round = |w: &mut Tensor| *w = w.to_dtype(dtype).unwrap().to_dtype(stored).unwrap();
            train_model(&variant(&json!({}), |weights| weights.values_mut().for_each(round)))
                .unwrap()
        });
        assert_eq!(stored, widened);
    }
}

#[test]
fn weights_may_be_spread_over_files() {
    let mut all = Weights::new();
    let folder = variant(&json!({}), |weights| all.clone_from(weights));
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let mut map = HashMap::new();
    for (index, (name, tensor)) in all.into_iter().enumerate() {
        tensor.save_safetensors(&name, folder.path().join(format!("{index}.safetensors"))).unwrap();
        map.insert(name, format!("{index}.safetensors"));
    }
    let index = json!({"weight_map": map}).to_string();
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    assert_close(&train_model(&folder).unwrap(), &expected("expected.json", "clipped")[..2], 2e-5);
}

#[test]
fn an_untied_head_is_a_parameter_of_its_own() {
    let untied = variant(&json!({"tie_word_embeddings": false}), |weights| {
        weights.insert("lm_head.weight".into(), weights["model.embed_tokens.weight"].clone());
    });
    let ([loss, norm], [tied_loss, tied_norm]) =
        (train_model(&untied).unwrap()[0], expected("expected.json", "clipped")[0]);
    assert!((loss / tied_loss - 1.0).abs() < 2e-5 && (norm / tied_norm - 1.0).abs() > 1e-4);
}

#[test]
fn a_model_that_cannot_be_computed_exactly_is_refused_by_name() {
    for (keys, said) in [
        (json!({"model_type": "gpt2"}), "\"gpt2\""),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}), "\"yarn\""),
        (json!({"rope_parameters": {"rope_type": "dynamic"}}), "\"dynamic\""),
        (
            json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}),
            "low_freq_factor is missing",
        ),
        (json!({"use_sliding_window": true}), "use_sliding_window"),
        (json!({"model_type": "mistral", "sliding_window": 0}), "sliding_window"),
        (json!({"model_type": "qwen2"}), "q_proj.bias is missing"),
        (json!({"hidden_act": "gelu"}), "\"gelu\""),
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"attention_dropout": 0.1}), "attention_dropout"),
        (json!({"num_key_value_heads": 4}), "must divide"),
        (json!({"num_hidden_layers": 1}), "model.layers.1."),
        (json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
        (json!({"intermediate_size": 100}), "[101, 48]"),
        (json!({"eos_token_id": "2"}), "eos_token_id must be a whole number"),
        (json!({"vocab_size": -1}), "vocab_size"),
        (json!({"hidden_size": 262_144, "vocab_size": 16_000_000}), "TiB of memory"),
    ] {
        assert_says(train_model(&variant(&keys, |_| ())).unwrap_err(), &[said]);
    }
    let cut = variant(&json!({}), |_| ());
    fs::File::options()
        .write(true)
        .open(cut.path().join("model.safetensors"))
        .unwrap()
        .set_len(9000)
        .unwrap();
    assert_says(train_model(&cut).unwrap_err(), &["model.safetensors", "not a whole"]);
    assert_says(train(&["model.path=./nowhere"]).unwrap_err(), &["nowhere", "no such folder"]);
    assert_says(train(&["model.hidden_size=8"]).unwrap_err(), &["not both"]);
}

fn train_on(
    name: &str,
    content: &[u8],
    overrides: &[&str],
) -> rankwise::train::Result<Vec<rankwise::train::Step>> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), content).unwrap();
    train(&[&[set("data.path", folder.path().join(name)).as_str()], overrides].concat())
}

#[test]
fn a_byte_order_mark_crlf_and_blank_rows_change_nothing() {
    let rows = fs::read_to_string(tiny_llama().join("data.jsonl")).unwrap();
    let messy = format!("\u{feff}{}", rows.replace('\n', "\r\n \r\n\n"));
    let steps = train_on("rows.jsonl", messy.trim_end().as_bytes(), &[]).unwrap();
    assert_close(&figures(&steps), &expected("expected.json", "clipped"), 2e-5);
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (row, said) in [
        (&b"{\"input_ids\": [1, 2"[..], "not a JSON object"),
        (b"[1, 2]", "not a JSON object"),
        (b"{\"input_ids\": [1, 251]}", "token 251"),
        (b"{\"input_ids\": [1, -2]}", "whole numbers"),
        (b"{\"input_ids\": \"1 2\"}", "must be a list"),
        (b"{\"words\": \"a\"}", "needs text, messages"),
        (b"{\"input_ids\": [1, 2], \"labels\": [2, 3]}", "its input id or -100"),
        (b"{\"messages\": [{\"from\": \"human\"}]}", "a role and a content"),
        (b"{\"messages\": [{\"role\": \"user\", \"content\": \"\"}]}", "no reply"),
        (b"{\"prompt\": \"a\", \"completion\": []}", "both be strings"),
        (b"{\"text\": \"a b\"}", "needs a tokenizer"),
        (b"{\"text\": \"\xff\"}", "not UTF-8"),
    ] {
        let error = train_on("rows.jsonl", &[b"{\"input_ids\": [1, 2]}\n\n", row].concat(), &[]);
        assert_says(error.unwrap_err(), &["rows.jsonl, line 3", said]);
    }
    assert_says(train_on("rows.jsonl", b"\n", &[]).unwrap_err(), &["nothing to predict"]);
}

#[test]
fn rows_with_nothing_to_predict_add_zero_and_long_rows_are_cut() {
    let rows = b"{\"input_ids\": [1]}\n{\"input_ids\": []}\n{\"input_ids\": [1, 2, 3, 4, 5]}\n{\"input_ids\": [7]}";
    let steps = train_on("rows.jsonl", rows, &["train.global_batch=2", "train.seq_len=3"]).unwrap();
    assert_eq!((steps[0].loss, steps[0].grad_norm, steps[1].tokens), (0.0, 0.0, 4));
    let alone = train_on("rows.jsonl", b"{\"input_ids\": [1, 2, 3]}", &["train.global_batch=1"]);
    assert_eq!(figures(&steps)[1], figures(&alone.unwrap())[0]);
}

const FRESH: [&str; 5] = [
    "model.path=none",
    "model.hidden_size=16",
    "model.num_hidden_layers=1",
    "model.num_attention_heads=2",
    "train.seq_len=4",
];

#[test]
fn a_fresh_model_reads_text_as_packed_bytes_and_follows_the_seed() {
    let run = |name, content: &str, seed| {
        figures(&train_on(name, content.as_bytes(), &[&FRESH[..], &[seed]].concat()).unwrap())
    };
    let ids = "{\"input_ids\": [104, 195, 169, 10]}\n{\"input_ids\": [32, 33, 0]}";
    let from_ids = run("ids.jsonl", ids, "train.seed=1");
    assert_eq!(run("text.txt", "\u{feff}hé\r\n !", "train.seed=1"), from_ids);
    assert_eq!(run("text.jsonl", "{\"text\": \"hé\\n !\"}", "train.seed=1"), from_ids);
    assert_ne!(run("ids.jsonl", ids, "train.seed=2"), from_ids);
    assert!(from_ids[7][0] < from_ids[0][0]);
}
