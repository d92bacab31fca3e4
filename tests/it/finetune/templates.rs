//! Chat templates and tokenizers as models ship them, and the limits on what they and a row may cost.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::data::{chat_model, lines, marked, rows_of};
use super::{FRESH, show_rows, write};
use crate::cli::json_lines;
use crate::support::training::{figures, train_with};
use crate::support::{assert_says, data};

const TURNS: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}";
const ASKS: &str = "{% if add_generation_prompt %}a:{% endif %}";

/// Each word is a message, whose first letter is that of its role.
fn chat(words: &str) -> Value {
    let message = |word: &str| {
        let role = ["system", "user", "assistant"].into_iter().find(|it| it[..1] == word[..1]);
        json!({"role": role, "content": word[1..]})
    };
    json!({"messages": Vec::from_iter(words.split(' ').map(message))})
}

fn rendered(model: &TempDir, template: &str, rows: &Value) -> rankwise::train::Result<Vec<String>> {
    write(model, "chat_template.jinja", template);
    let settings = format!("model.path={} train.seq_len=20000", model.path().display());
    Ok(rows_of("rows.jsonl", &lines(rows), &settings)?.iter().map(marked).collect())
}

#[test]
fn replies_are_found_whatever_the_template_moves() {
    let (model, rows) = (chat_model("plain"), json!([chat("sS u1 a2 u3 a4")]));
    let always_asks = format!("{TURNS}a:");
    assert_eq!(rendered(&model, &always_asks, &rows).unwrap(), ["s:S;u:1;a:«2;»u:3;a:«4;»"]);

    let system_before_the_last_user = "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}\
        {% for m in messages if m.role != 'system' %}{{ m.role[0] }}:\
        {% if m == last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}\
        {{ m.content }};{% endfor %}";
    let found = rendered(&model, &format!("{system_before_the_last_user}{ASKS}"), &rows);
    assert_eq!(found.unwrap(), ["u:1;a:«2;»u:S 3;a:«4;»"]);
}

#[test]
fn a_template_may_end_only_its_last_turn_in_the_end_of_text() {
    let folder = tempfile::tempdir().unwrap();
    let tokenizer = write(
        &folder,
        "tokenizer.json",
        std::fs::read(data("inputs/tokenizers/plain/tokenizer.json")).unwrap(),
    );
    let template =
        format!("{}{}", TURNS.replace(';', "<|end|>"), ASKS.replace("a:", "a:{% else %}<|start|>"));
    write(&folder, "chat_template.jinja", template);
    let rows = rows_of(
        "a.jsonl",
        &chat("u1 a2 u3 a4").to_string(),
        &format!("{FRESH} model.tokenizer={}", tokenizer.display()),
    );
    let losses =
        String::from_iter(rows.unwrap()[0].is_target.iter().map(|&it| if it { 'x' } else { '-' }));
    assert_eq!(losses, "------xx------xxx");
}

#[test]
fn rows_with_tools_take_the_tool_use_template_which_an_export_keeps() {
    let mut with_tools = chat("u1 a2");
    with_tools["tools"] = json!([{"name": "f"}]);
    let (rows, default) = (json!([chat("u1 a2"), with_tools]), format!("{TURNS}{ASKS}"));
    let tool_use = format!("{{{{ tools | map(attribute='name') | join }}}}|{default}");
    let expected = ["u:1;a:«2;»", "f|u:1;a:«2;»"];

    let (model, output) = (chat_model("plain"), tempfile::tempdir().unwrap());
    let named = [("default", &default), ("tool_use", &tool_use)];
    let named = named.map(|(name, template)| json!({"name": name, "template": template}));
    write(&model, "tokenizer_config.json", json!({"chat_template": named}).to_string());
    assert_eq!(rendered(&model, &default, &rows).unwrap(), expected);

    write(&model, "tokenizer_config.json", "{}");
    std::fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
    write(&model, "additional_chat_templates/tool_use.jinja", &tool_use);
    let paths =
        format!("model.path={} train.output={}", model.path().display(), output.path().display());
    for _ in 0..2 {
        train_with(&format!("{paths} train.steps=1 train.overwrite=true")).unwrap();
        assert_eq!(rendered(&output, &default, &rows).unwrap(), expected);
    }
}

#[test]
fn each_kind_of_part_that_a_template_drops_gets_one_warning() {
    let mut row = chat("u1 a2 u3 a4");
    row["messages"][1]["reasoning_content"] = "why".into();
    row["messages"][3]["tool_calls"] = json!([{"function": {"name": "f", "arguments": {}}}]);
    let folder = tempfile::tempdir().unwrap();
    let file = write(&folder, "rows.jsonl", lines(&json!([chat("u1 a2"), row, row])));
    let log = show_rows(&format!("data.path={} cluster.world_size=2", file.display())).stderr;
    let counts =
        ["drops", "drops a tool call", "drops the thoughts"].map(|it| log.matches(it).count());
    assert_eq!(counts, [2, 1, 1], "{log}");
}

/// `transformers` 5 gives these ids, and marks a word's start after a special token only with `legacy`.
#[test]
fn a_llama_tokenizer_follows_its_legacy_flag() {
    let folder = tempfile::tempdir().unwrap();
    let end = json!({
        "id": 0, "content": "</s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let normalizers = json!([
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]);
    let definition = json!({
        "version": "1.0", "added_tokens": [end],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": {"</s>": 0, "▁": 1, "a": 2, "▁a": 3}, "merges": ["▁ a"]},
    });
    let tokenizer = write(&folder, "tokenizer.json", definition.to_string());
    for (legacy, ids) in [(false, [3, 0, 2, 3, 0]), (true, [3, 0, 3, 3, 0])] {
        let config = json!({"tokenizer_class": "LlamaTokenizer", "legacy": legacy});
        write(&folder, "tokenizer_config.json", config.to_string());
        let settings = format!("{FRESH} model.tokenizer={}", tokenizer.display());
        assert_eq!(rows_of("a.txt", "a</s>a a", &settings).unwrap()[0].tokens, ids);
    }
    // A long text is tokenized in pieces, and only the first starts a word.
    let settings = format!("{FRESH} model.tokenizer={} train.seq_len=9999", tokenizer.display());
    let rows = rows_of("a.txt", &"a".repeat(300_000), &settings).unwrap();
    assert_eq!(rows.iter().flat_map(|it| &it.tokens).filter(|&&it| it == 3).count(), 1);

    write(&folder, "tokenizer_config.json", r#"{"tokenizer_class": "LlamaTokenizer"}"#);
    write(&folder, "config.json", r#"{"model_type": "mistral"}"#);
    assert_eq!(rows_of("a.txt", "a</s>a a", &settings).unwrap()[0].tokens, [3, 0, 3, 3, 0]);
}

#[test]
fn an_export_stops_at_the_token_that_ends_a_turn() {
    let [tokenizer, output] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for name in ["tokenizer.json", "chat_template.jinja"] {
        write(&tokenizer, name, std::fs::read(data("inputs/tokenizers/plain").join(name)).unwrap());
    }
    write(&tokenizer, "tokenizer_config.json", r#"{"eos_token": "<|start|>"}"#);
    let (tokenizer, output) = (tokenizer.path().join("tokenizer.json"), output.path());
    let paths =
        format!("model.tokenizer={} train.output={}", tokenizer.display(), output.display());
    train_with(&format!("{FRESH} train.steps=1 {paths}")).unwrap();
    let config = std::fs::read_to_string(output.join("config.json")).unwrap();
    assert_eq!(config.parse::<Value>().unwrap()["eos_token_id"], json!([256, 258]));
}

#[test]
fn a_tied_model_may_store_only_its_head() {
    let (tied, model) = (data("families/qwen2"), tempfile::tempdir().unwrap());
    let device = candle_core::Device::Cpu;
    let mut weights =
        candle_core::safetensors::load(tied.join("model.safetensors"), &device).unwrap();
    let embedding = weights.remove("model.embed_tokens.weight").unwrap();
    assert!(weights.insert("lm_head.weight".to_owned(), embedding).is_none());
    candle_core::safetensors::save(&weights, model.path().join("model.safetensors")).unwrap();
    std::fs::copy(tied.join("config.json"), model.path().join("config.json")).unwrap();
    let [renamed, usual] = [model.path(), &tied].map(|it| {
        figures(&train_with(&format!("model.path={} train.steps=2", it.display())).unwrap())
    });
    assert_eq!(renamed, usual);
}

#[test]
fn a_template_that_would_exhaust_the_memory_or_the_stack_is_refused() {
    let (model, rows) = (chat_model("plain"), json!([chat("u1 a2")]));
    let loops = |body: &str| {
        format!(
            "{{% for a in range(9999) %}}{{% for b in range(9999) %}}{body}{{% endfor %}}{{% endfor %}}"
        )
    };
    for (template, said) in [
        (loops(&"x".repeat(9000)), "fuel"),
        (format!("{{% set kept %}}{}{{% endset %}}", loops(&"x".repeat(9000))), "fuel"),
        ("{{ ['x' * 100000] * 100000 }}".to_owned(), "256 MB"),
        ("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns | tojson }}".to_owned(), "too deep"),
        (format!("{{{{ 1{} }}}}", "+1".repeat(200_000)), "terms"),
        (format!("{{% if a %}}{}{{% endif %}}", "{% elif a %}".repeat(50_000)), "terms"),
        (format!("{{{{ {}1{} }}}}", "(".repeat(900), ")".repeat(900)), "recursion"),
    ] {
        assert_says(rendered(&model, &template, &rows).unwrap_err(), &["chat template", said]);
    }
}

#[test]
fn every_reply_of_the_longest_chat_is_found() {
    let words = Vec::from_iter((0..500).map(|at| format!("u{at} a{at}")));
    let found =
        rendered(&chat_model("plain"), &format!("{TURNS}{ASKS}"), &json!([chat(&words.join(" "))]));
    assert_eq!(found.unwrap(), [String::from_iter((0..500).map(|at| format!("u:{at};a:«{at};»")))]);
}

#[test]
fn too_few_steps_for_the_epochs_and_rows_past_the_models_positions_get_a_warning() {
    let train = |settings: [&str; 2]| {
        let ended = crate::cli::run(&[
            "train",
            "train.toml",
            "--json",
            "--set",
            settings[0],
            "--set",
            settings[1],
        ]);
        json_lines(&ended);
        ended.stderr
    };
    assert_says(
        train(["train.epochs=9", "train.steps=1"]),
        &["train.steps = 1 ends the run early"],
    );
    assert_says(train(["train.seq_len=9999", "train.steps=1"]), &["max_position_embeddings"]);
    assert!(!train(["train.epochs=1", "train.steps=999"]).contains("early"));
}
